"""An agent that learns in a few episodes: it fits a model, calls the solver in it, and explores.

The env reports the noise b that it adds to the action, so the dynamics are one regression away:

    (s' - s) / dt = g(s) + h(s) (a + b) + noise

Each round plays one real episode, and fits that model to all the steps so far. The problem is
solved in the model in rounds 1, 2, 4, 8 and so on, as the data double, in the last, and for as long
as no policy has beaten the zero policy.

Each simulated path draws its own g and h from the posterior, so a policy must do well in all the
models that the data allow. The agent knows the reward functions, and never the dynamics.
docs/ct_ac_model_based.md has the details.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, special
from torch import nn

import ct_core
from ct_core.envs import check_known_rewards, first_push
from ct_core.nets import ControllerModule
from custom_envs import Simulator, Traits, solver
from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem, Time, matvec
from custom_envs.sde.features import ANGLES, CONTINUING, TIMED_REWARDS
from custom_envs.sde.integrators import exploration_noise
from custom_envs.sde.runaways import SHORTFALL, runs_away
from custom_envs.solver import Controller, Testbed, Traces

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

EPISODES = 20
# The regression
LEAST_NOISE = 1e-9  # a target's unexplained share of its variance; float32 data tell little more
FIRST_NOISE = 1e-4  # that share, before the evidence has spoken
LEAST_LOG_ODDS = 8  # for a target's optional features
FEWEST_SPARE_STEPS = 10  # beyond the linear features' number, for the optional ones to be tried
SHARED_PRIORS = np.logspace(-7, 3, 21)  # those that are tried for them, over the noise
EVIDENCE_ITERATIONS = 10
FIRST_PRUNING = 3  # the iteration from which features are dropped
LEAST_DETERMINED = 0.02  # the share of a weight's prior variance that the data must remove
DOUBTFUL = 12  # a weight whose square is under so many posterior variances
PRIOR_RANGE = 0.03, 1e3  # the least is a share of the variance of a mean of the data
NEAR_SHARE = 0.1  # of the real steps: those that are nearest to a centre set the unit of distance
TRUSTED_DISTANCES = 3, 10, 30, 100  # in that unit; the likeliest is taken
CENTRE_SPREAD = 1.5  # of the sigmoids, over that of the states
COORDINATES = 1, 1, 2, 3  # how many a sigmoid reads is drawn from these
# Solving
DRAWS = 64  # pairs of opposite models, of which each simulated path takes one
LINEAR_EFFORT, CURVED_EFFORT = 0.03, 0.3  # the solver's, in a model without sigmoids and with
WIDER_STARTS = 1.5  # a policy is found for these, or it would run away from a rare real one
PATHS = 128  # that judge a policy
CLEAR_ERRORS = 3  # a gain on the zero policy is clear at so many standard errors
CLEAR_SHARE = 0.8  # or on this share of the paths
CRITIC_POINTS, CRITIC_RIDGE = 2000, 1e-6
# Exploring
FREE_SIZE = 200  # of an action that costs nothing, over the first guess of its push
LARGEST_SIZE = 1 / 3  # of an action's range
JUMPS = 8  # of random actions in an episode, and two more for each action
COST_OF_EXPLORING = 0.3  # as a share of the return
EXPLORING_SHARES = np.append(0.4 ** np.arange(8), 0)  # of the random actions: the first affordable
EXPLORING_PATHS = 32  # that show what each share costs
MAX_REAL_STEPS, MAX_SIZE = 100_000, 200
WHAT_TO_TRY = "Its model is wrong where the policy goes. Try more --episodes, or more --features."


@dataclass
class Args(ct_core.CommonArgs):
    """Learn a model from a few episodes, and solve the problem in it. The default is 20 of them."""

    supports = frozenset({ANGLES, CONTINUING, TIMED_REWARDS})
    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 256
    """the hidden units of the critic, which reports the policy's value in the model"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    features: int = 400
    """the nonlinear features from which the model chooses"""
    effort: float = 1.0
    """multiplies the solver's budget of work"""
    discount_runaways: bool = True
    """give little weight to real steps that have run away"""
    draw_models: bool = True
    """give each simulated path a model of its own from the posterior, and not the mean"""
    demand_clear_gain: bool = True
    """keep the zero policy unless the solver's clearly beats it in the model"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("width", 1, 8192)
        self.check_integer("features", 0, 2048)
        self.check_number("effort", positive=True, at_most=solver.MAX_EFFORT)
        if self.cuda or self.learning_rate is not None:
            raise ValueError("this agent takes neither --cuda nor --learning-rate")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return self.filled_in(episodes=EPISODES)


def check_env(args: Args, env: gym.Env[Any, Any]) -> None:
    """Raise a ValueError unless this model can describe the env, and fits in memory."""
    traits = Traits.of(env)
    if traits.exploration is None or traits.exp_noise is None:
        raise ValueError("the env must have the attributes exploration and exp_noise")
    if traits.exploration != "white":
        raise ValueError(
            f"exploration must be 'white', as the model's is, and not {traits.exploration!r}"
        )
    info = check_known_rewards(env)
    if np.shape(info.get("exploration_noise", 0)) != env.action_space.shape:
        raise ValueError(
            "each step's info must hold 'exploration_noise', in the shape of the action"
        )
    real = traits.steps * (args.episodes or EPISODES)
    if real > MAX_REAL_STEPS:
        raise ValueError(f"--episodes makes {real:,} steps, above the limit of {MAX_REAL_STEPS:,}")
    if (size := traits.state_dim + traits.action_dim) > MAX_SIZE:
        raise ValueError(f"it takes up to {MAX_SIZE} states and actions in all, not {size}")


def size_of(values: Array) -> Array:
    """The RMS over all axes but the last, or 1 where that is 0."""
    size = np.sqrt(np.square(values).reshape(-1, values.shape[-1]).mean(axis=0))
    return np.where(size > 0, size, 1)


class Posterior(NamedTuple):
    """Independent Gaussian weights for each of d targets, on the p features that any one uses."""

    kept: NDArray[np.intp]  # (p,)
    mean: Array  # (p, d)
    roots: Array  # (d, p, p): times its transpose, each is a covariance
    noise: Array  # (d, d): its transpose times itself is the covariance of the residuals


def regress(features: Array, targets: Array, required: int) -> Posterior:
    """Bayesian regression of (N, d) targets. The evidence chooses the features, priors and noise.

    Only the first `required` columns of `features` are sure to be kept.
    """
    scales = size_of(features)
    sizes = size_of(targets)
    x = features / scales
    y = targets / sizes
    optional = features.shape[1] - required
    priors = np.ones((y.shape[1], x.shape[1]))
    priors[:, required:] = wants_more(x, y, required)[:, None] / max(optional, 1)
    gram = x.T @ x
    fits = [fit_target(x, gram, *own, required) for own in zip(y.T, priors, strict=True)]

    kept = np.unique(np.concatenate([used for used, *_ in fits]))
    means = np.zeros((len(kept), len(fits)))
    roots = np.zeros((len(fits), len(kept), len(kept)))
    for j, (used, mean, root, _) in enumerate(fits):
        rows = np.searchsorted(kept, used)
        units = sizes[j] / scales[used]
        means[rows, j] = mean * units
        roots[j][np.ix_(rows, rows)] = root * units[:, None]
    residuals = (targets - features[:, kept] @ means) / np.sqrt([spare for *_, spare in fits])
    residuals /= sizes  # or the small coordinates would be lost in the rounding of the large
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    return Posterior(kept, means, roots, axes * np.sqrt(variances.clip(0)) @ axes.T * sizes)


def wants_more(x: Array, targets: Array, required: int) -> NDArray[np.bool_]:
    """For each target, whether one prior for all the optional features clearly beats none."""
    basis = linalg.orth(x[:, :required])
    optional = x[:, required:]
    spare = len(x) - basis.shape[1]
    if spare < FEWEST_SPARE_STEPS or not optional.size:
        return np.zeros(targets.shape[1], bool)
    rest = optional - basis @ (basis.T @ optional)
    residuals = targets - basis @ (basis.T @ targets)
    strengths, directions = np.linalg.eigh(rest.T @ rest)
    along = np.square(directions.T @ (rest.T @ residuals))
    total = np.square(residuals).sum(axis=0)
    priors = SHARED_PRIORS[:, None]
    floor = LEAST_NOISE * len(targets)
    gains = 1 + priors * strengths.clip(0)
    unexplained = (total - priors / gains @ along).clip(0) + floor
    evidence = spare * np.log((total + floor) / unexplained) - np.log(gains).sum(axis=1)[:, None]
    return np.asarray(evidence.max(axis=0) / 2 > LEAST_LOG_ODDS)


def fit_target(
    x: Array, gram: Array, target: Array, prior: Array, required: int
) -> tuple[NDArray[np.intp], Array, Array, float]:
    """MacKay's updates of the noise and of each weight's prior variance, which prune the features.

    Returns those used, their weights' mean and root, and the degrees of freedom that are left.
    """
    used = np.flatnonzero(prior)
    prior = prior[used]
    noise = FIRST_NOISE
    moments = x.T @ target
    for step in range(EVIDENCE_ITERATIONS + 1):
        spread = np.sqrt(prior)
        own = gram[np.ix_(used, used)]
        identity = np.eye(len(used))
        factor = linalg.cholesky(spread[:, None] * own * spread / noise + identity)
        root = spread[:, None] * linalg.solve_triangular(factor, identity)
        mean = root @ (root.T @ moments[used]) / noise
        variances = np.square(root).sum(axis=1)
        determined = (1 - variances / prior).clip(1e-12)
        spare = max(len(target) - determined.sum(), 1)
        if step == EVIDENCE_ITERATIONS:
            break
        squares = target @ target - mean @ (2 * moments[used] - own @ mean)
        noise = max(squares / spare, LEAST_NOISE)
        # A prior of its own would make much of a doubtful weight, so those share one.
        own_priors = np.square(mean) / determined
        is_doubtful = (used < required) & (own_priors < DOUBTFUL * variances)
        shared = np.square(mean) @ is_doubtful / max(determined @ is_doubtful, 1e-12)
        least, most = PRIOR_RANGE
        prior = np.where(is_doubtful, shared, own_priors).clip(least * noise / len(target), most)
        stays = (used < required) | (determined > LEAST_DETERMINED) | (step < FIRST_PRUNING)
        used = used[stays]
        prior = prior[stays]
    return used, mean, root, spare


def trust_in_steps(linear: Array, rates: Array, action_dim: int) -> Array:
    """Safeguard: a weight for each step, which falls as 1 / its distance beyond a trusted one.

    A model's errors grow with the state, so a runaway's few steps would outweigh all the others.
    `linear` has the features 1, u and x. The distance is from the start or from the median state,
    and is the one that suits a linear fit best.
    """
    if len(rates) < linear.shape[1] + FEWEST_SPARE_STEPS:
        return np.ones((len(rates), 1))

    def log_likelihood(trust: Array) -> float:
        basis = linalg.orth(trust * linear / size_of(trust * linear))
        targets = trust * rates
        errors = size_of(targets - basis @ (basis.T @ targets))
        return float(np.log(trust).mean() - np.log(errors).mean())

    x = linear[:, 1 + action_dim :]
    choices = [np.ones((len(rates), 1))]
    for centre in (0, np.median(x, axis=0)):
        distances = np.linalg.norm(x - centre, axis=1, keepdims=True)
        if near := np.quantile(distances, NEAR_SHARE):
            choices += [1 / (distances / near / trusted).clip(1) for trusted in TRUSTED_DISTANCES]
    return np.asarray(max(choices, key=log_likelihood))


class Model(nn.Module):
    """g(s) + h(s) u = features(s, u) weights, with a Gaussian posterior for each output's weights.

    The features are 1, u and s in `units`, and sigmoids of a few coordinates, half of them times a
    u_j. All else is in the plant's own units.
    `states`, `inputs` and `rates` are the real steps' s, a + b and (s' - s) / dt.
    """

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__()
        d, m = sizes
        self.units = ct_core.Units(sizes)
        self.seed = seeds[0]
        self.candidates = args.features
        self.discounts_runaways = args.discount_runaways
        self.states = np.zeros((0, d))
        self.inputs = np.zeros((0, m))
        self.rates = np.zeros((0, d))
        self.starts = np.zeros((0, d))
        self.periods = np.full(d, np.inf)
        self.terminates = np.array(True)  # and so pays the terminal reward
        self.first_layer = np.zeros((d + 1, 0))
        self.factors = np.zeros(0, int)  # of each sigmoid: 0 for 1, and j for u_j
        self.weights = np.zeros((1 + m + d, d))
        self.roots = np.zeros((d, 1 + m + d, 1 + m + d))
        self.sigma = np.zeros((d, d))

    def get_extra_state(self) -> dict[str, Any]:
        """Its NumPy attributes, which may change in shape."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if differing := state.keys() ^ self.get_extra_state().keys():
            raise ValueError(f"only one of the two has {', '.join(sorted(differing))}")
        vars(self).update(state)

    def embedded(self, states: Array) -> Array:
        """States in `units`, with each angle's sine in its place and its cosine at the end."""
        x = self.units.scaled_states(states)
        (angles,) = (self.periods < np.inf).nonzero()
        if not angles.size:
            return x
        phases = states[..., angles] * (2 * np.pi / self.periods[angles])
        x[..., angles] = np.sin(phases)
        return np.concatenate([x, np.cos(phases)], axis=-1)

    def features(self, states: Array, inputs: Array) -> Array:
        x = self.embedded(states)
        u = self.units.scaled_actions(inputs)
        linear = np.concatenate([np.ones((*states.shape[:-1], 1)), u, x], axis=-1)
        sigmoids = x @ self.first_layer[1:] + self.first_layer[0]
        sigmoids /= np.sqrt(1 + sigmoids * sigmoids)
        sigmoids *= linear.take(self.factors, axis=-1)
        return np.concatenate([linear, sigmoids], axis=-1)

    def drift(self, states: ArrayLike) -> Array:
        """The learned g(s): (N, d) -> (N, d)."""
        s = np.array(states, float, ndmin=2)
        return self.features(s, np.zeros((len(s), self.inputs.shape[1]))) @ self.weights

    def control_matrix(self, states: ArrayLike) -> Array:
        """The learned h(s): (N, d) -> (N, d, m)."""
        s = np.array(states, float, ndmin=2)
        pushes = np.eye(self.inputs.shape[1])
        pushed = [self.features(s, np.tile(u, (len(s), 1))) @ self.weights for u in pushes]
        return np.asarray(np.stack(pushed, axis=-1) - self.drift(s)[..., None])

    def draw(self, pairs: int, rng: Generator) -> Array:
        """(2 pairs + 1, features, d) weights from the posterior, mirrored around the mean."""
        errors = (self.roots @ rng.normal(size=(*self.roots.shape[:2], pairs))).T
        none = np.zeros((1, *self.weights.shape))
        return np.asarray(self.weights + np.concatenate([-errors[::-1], none, errors]))

    def learn(self, states: Array, inputs: Array, envs: ct_core.EnvBatch) -> tuple[Array, Array]:
        """Add an episode, and fit all the data.

        Returns the old fit's RMS error on the episode and the new fit's noise, for each coordinate.
        """
        rates = envs.known_rewards.wrapped(np.diff(states, axis=0)) / envs.dt
        misses = rates - self.features(states[:-1], inputs) @ self.weights
        self.periods = envs.known_rewards.periods
        self.starts = np.vstack([self.starts, states[0]])
        self.states = np.vstack([self.states, states[:-1]])
        self.inputs = np.vstack([self.inputs, inputs])
        self.rates = np.vstack([self.rates, rates])

        self._draw_candidates()
        features = self.features(self.states, self.inputs)
        linear = features.shape[1] - self.candidates
        trust = np.ones((len(features), 1))
        if self.discounts_runaways:
            trust = trust_in_steps(features[:, :linear], self.rates, self.inputs.shape[1])
        posterior = regress(trust * features, trust * self.rates, linear)
        sigmoids = posterior.kept[linear:] - linear
        self.first_layer = self.first_layer[:, sigmoids]
        self.factors = self.factors[sigmoids]
        self.weights = posterior.mean
        self.roots = posterior.roots
        self.sigma = posterior.noise.T * math.sqrt(envs.dt)
        return np.sqrt(np.square(misses).mean(axis=0)), np.linalg.norm(posterior.noise, axis=0)

    def _draw_candidates(self) -> None:
        """Sigmoids of one to three coordinates each, spread over the states that were seen."""
        rng = np.random.default_rng(self.seed)
        x = self.embedded(self.states)
        shape = x.shape[1], self.candidates
        mean = x.mean(axis=0)[:, None]
        spread = size_of(x - mean.T)[:, None]
        is_used = rng.random(shape).argsort(axis=0) < rng.choice(COORDINATES, self.candidates)
        layer = is_used * rng.normal(size=shape) / spread
        centres = mean + CENTRE_SPREAD * spread * rng.normal(size=shape)
        self.first_layer = np.vstack([-(layer * centres).sum(axis=0), layer])
        actions = rng.integers(1, self.inputs.shape[1] + 1, self.candidates)
        self.factors = actions * (np.arange(self.candidates) % 2)


NETWORKS: dict[str, Any] = {
    "actor": lambda args, sizes: ControllerModule(*sizes),
    "critic": lambda args, sizes: ControllerModule(sizes.state_dim, 1),
    "model": Model,
}


class DrawnModels(Simulator):
    """Safeguard: each path has one of the `weights`, whose number ends its state and is not seen.

    A policy that is found in the mean model alone exploits that model's errors.
    """

    def __init__(self, system: ControlAffineSystem, model: Model, weights: Array) -> None:
        super().__init__(system)
        self.model = model
        self.weights = weights
        self.state_size += 1
        self.normals_per_start += 1

    def with_system(self, system: ControlAffineSystem) -> "DrawnModels":
        return DrawnModels(system, self.model, self.weights)

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        """Opposite draws get opposite models, and a draw of 0 the mean."""
        numbers = np.floor(special.ndtr(normals[:, -1]) * len(self.weights))
        return np.column_stack([super().start(normals[:, :-1], plant_state), numbers])

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        system = self.system
        s = self.observe(state)
        features = self.model.features(s, action + exploration_noise(system, normals))
        numbers = state[:, -1].round().astype(int).clip(0, len(self.weights) - 1)
        if (numbers == numbers[0]).all():  # as in a plan
            rates = features @ self.weights[numbers[0]]
        else:
            rates = np.vecmat(features, self.weights[numbers])
        kicks = math.sqrt(system.dt) * matvec(self.model.sigma, normals[:, system.action_dim :])
        return np.column_stack([system.wrap(s + rates * system.dt + kicks), state[:, -1]])

    def reward(self, state: Array, action: Array, time: Time) -> Array:
        return super().reward(self.observe(state), action, time)

    def add_final_rewards(self, after: Array, *arguments: Any) -> Any:
        return super().add_final_rewards(self.observe(after), *arguments)

    def observe(self, state: Array) -> Array:
        return state[:, :-1]


def in_the_model(
    run: ct_core.Run[Args], model: Model, weights: Array, rng: Generator, widening: float = 1
) -> Testbed:
    """The known rewards and the learned dynamics, from starts like those that were seen."""
    offsets = run.envs.known_rewards.wrapped(model.starts - model.starts[-1])
    spread = offsets.std(axis=0) * math.sqrt((len(offsets) + 1) / max(len(offsets) - 1, 1))
    system = run.envs.known_rewards.with_dynamics(
        model.drift,
        model.control_matrix,
        model.sigma,
        pays_at_T=bool(model.terminates),
        x0_mean=model.starts[-1] + offsets.mean(axis=0),
        x0_std=widening * spread,
        beta=run.args.beta,
    )
    simulator = DrawnModels(system, model, weights)
    effort = CURVED_EFFORT if len(model.factors) else LINEAR_EFFORT
    return solver.make_testbed(simulator, run.args.beta, effort * run.args.effort, rng)


def credible_weights(
    run: ct_core.Run[Args], index: int, played: Controller, rng: Generator
) -> Array:
    """Drawn models, without those in which the policy just `played` does far worse than it did.

    A fit of single steps leaves room for models that a whole episode refutes.
    """
    model = run.networks["model"][index]
    weights = model.draw(DRAWS * run.args.draw_models, rng)
    paths = in_the_model(run, model, weights, rng).compare([played], 4 * DRAWS).chosen(0)
    rewards = run.envs.rewards()[index].double().numpy()
    has_run_away = paths.returns < rewards.sum() - SHORTFALL * np.abs(rewards).sum()
    refuted = paths.states[0, has_run_away, -1].astype(int)
    kept = np.delete(weights, refuted, axis=0)
    half = len(kept) // 2
    return np.concatenate([kept[:half], [model.weights], kept[len(kept) - half :]])


def improve(
    run: ct_core.Run[Args], index: int, played: Controller, is_due: bool, rng: Generator
) -> float:
    """If it is due, give a seed its next policy and critic. Returns what the policy will earn."""
    model = run.networks["model"][index]
    actor = run.actor[index]
    weights = credible_weights(run, index, played, rng)
    testbed = in_the_model(run, model, weights, rng)
    zero = testbed.zero_policy
    found = actor.controller
    if is_due:
        wider = in_the_model(run, model, weights, rng, WIDER_STARTS)
        found = solver.best_controller(wider, zero, [played])
    tried = testbed.compare([zero, found], PATHS)
    # Far from the data a drawn model is nonsense, and one such path would decide every mean.
    idle, earned = solver.tempered(tried.returns)
    if not is_due:
        return float(earned.mean())
    is_taken = is_clear(earned - idle) or not run.args.demand_clear_gain
    actor.controller = found if is_taken else zero
    run.critic[index].controller = fitted_value(
        testbed, tried.chosen(int(is_taken)), run.args.width
    )
    return float((earned if is_taken else idle).mean())


def is_clear(gains: Array) -> bool:
    """Safeguard: where control barely helps, a small gain in the model is a loss in the plant.

    A gain is clear in the mean or, where a runaway's tail swamps that, on most of the paths.
    """
    error = gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > CLEAR_ERRORS * error or (gains > 0).mean() > CLEAR_SHARE)


def fitted_value(testbed: Testbed, paths: Traces, width: int) -> Controller:
    """v(s, t): a regression of what the paths go on to earn. Nothing learns from it."""
    paths = paths.chosen(~runs_away(paths.returns, paths.returns))
    z = solver.points_of(testbed, paths)
    steps, rows = np.indices(z.shape[:2]).reshape(2, -1)
    to_come = testbed.reward(z[steps, rows], steps).reshape(z.shape[:2])
    to_come[-1] += testbed.last_rewards(paths.states[-1])
    for k in reversed(range(testbed.steps - 1)):
        to_come[k] += testbed.discounts[1] * to_come[k + 1]
    # A continuing problem's late steps miss much of what is to come.
    usable = len(steps) // 4 + 1 if testbed.simulator.system.continuing else len(steps)
    some = testbed.rng.permutation(usable)[:CRITIC_POINTS]
    steps, rows = steps[some], rows[some]
    basis = solver.basis_along(testbed, paths, width, timed=0.7)
    phi = basis(testbed.observe(paths.states[steps, rows]), testbed.times[steps])
    gram = phi.T @ phi + CRITIC_RIDGE * len(phi) * np.eye(basis.count)
    weights = np.linalg.solve(gram, phi.T @ to_come[steps, rows])
    return Controller(basis, np.nan_to_num(weights)[None, :, None])


def action_size(envs: ct_core.EnvBatch, states: Array) -> Array:
    """For each action, what costs about as much as these states do, within its bounds."""
    rewards = envs.known_rewards
    nominal = envs.u_nominal.double().numpy()
    push = first_push(envs).double().numpy()
    z = np.column_stack([states, np.tile(nominal, (len(states), 1))])
    times = np.linspace(0, envs.horizon - envs.dt, 8)[:, None]  # a reference may start at s
    running = np.abs(rewards.rate(np.tile(z, (len(times), 1, 1)), times)).mean(axis=0)
    at_the_end = 0 if envs.continuing else np.abs(rewards.terminal(z))
    cost = np.median(running + at_the_end / envs.horizon)

    most = LARGEST_SIZE * rewards.widths
    trial = np.minimum(FREE_SIZE * push, most)
    towards_room = np.where(nominal + trial <= rewards.high, 1, -1)
    moves = np.eye(z.shape[1])[states.shape[1] :] * (towards_room * trial)[:, None]
    near, half, far = (rewards.rate(z[0] + share * moves, 0.0) for share in (0, 0.5, 1))
    price = 2 * np.abs(near - 2 * half + far)  # of the trial action, without any linear term
    is_priced = price > 1e-13 * np.abs(near)  # beyond the rounding
    size = np.where(is_priced, trial * np.sqrt(cost / price / len(nominal)), trial)
    return np.asarray(size.clip(np.minimum(push, most), most))


def random_actions(size: Array, steps: int, count: int, rng: Generator) -> Array:
    """(steps, count, m) actions of this size around 0, which jump now and then."""
    jumps = rng.random((steps, count, 1)) < (JUMPS + 2 * len(size)) / steps
    levels = size * rng.normal(size=(steps + 1, count, len(size)))
    return np.take_along_axis(levels, jumps.cumsum(axis=0), axis=0)


def exploration(
    run: ct_core.Run[Args], index: int, start: Array, rng: Generator
) -> tuple[Controller, Array]:
    """A seed's policy for an episode, and the (steps, m) actions that it can afford to add.

    The zero policy would never show where a better one goes, so the mean model's best stands in.
    """
    model = run.networks["model"][index]
    policy = run.actor[index].controller
    size = action_size(run.envs, np.vstack([start, model.states]))
    extras = random_actions(size, len(run.envs.times), 1, rng)[:, 0]
    if not len(model.starts):
        return policy, extras
    pairs = 0 if policy.is_constant else DRAWS * run.args.draw_models
    testbed = in_the_model(run, model, model.draw(pairs, rng), rng)
    if policy.is_constant:
        policy = solver.best_controller(testbed, policy)
    trials = random_actions(size, testbed.steps, EXPLORING_PATHS, rng)

    def exploring(states: Array, k: int) -> Array:
        actions = policy(testbed.observe(states), testbed.times[k])
        return np.asarray(actions + EXPLORING_SHARES[:, None, None] * trials[k])

    played = testbed.play(exploring, EXPLORING_PATHS, len(EXPLORING_SHARES), record=False)
    returns = np.median(played.returns, axis=1)
    is_affordable = returns >= returns[-1] - COST_OF_EXPLORING * abs(returns[-1])
    return policy, EXPLORING_SHARES[is_affordable.argmax()] * extras


class Rollout(NamedTuple):
    states: Array  # (seeds, steps + 1, d)
    inputs: Array  # a + b
    policies: list[Controller]


def rollout(run: ct_core.Run[Args], rngs: list[Generator]) -> Rollout:
    """A real episode of each seed."""
    envs = run.envs
    states = [envs.reset()[:, 0].double().numpy()]
    plans = [exploration(run, i, states[0][i], rng) for i, rng in enumerate(rngs)]
    actions = []
    for k, time in enumerate(envs.times.tolist()):
        pairs = zip(plans, states[-1], strict=True)
        own = np.vstack([policy(s[None], time) + extras[k] for (policy, extras), s in pairs])
        actions.append(envs.clip(torch.tensor(own, dtype=torch.float32)))
        states.append(envs.advance(actions[-1][:, None])[:, 0].double().numpy())
    if not envs.played().all():
        raise ct_core.BadInputError(
            "an episode ended before T, and this agent's model has no exits"
        )
    inputs = torch.stack(actions, 1).double() + envs.info("exploration_noise")[:, 0]
    return Rollout(np.stack(states, 1), inputs.numpy(), [policy for policy, _ in plans])


def first_rollout(run: ct_core.Run[Args], rngs: list[Generator]) -> Rollout:
    """`rollout` around the nominal action. The episode sets the units of the model."""
    nominal = run.envs.u_nominal.double().numpy()
    for actor in run.actor:
        actor.controller = Controller.holding(actor.controller.basis, nominal)
        actor.bounds = np.array([run.envs.known_rewards.low, run.envs.known_rewards.high])
    states, inputs, _ = played = rollout(run, rngs)
    push = np.array([size_of(own - nominal) for own in inputs])
    ct_core.set_units(run.networks, run.envs, *(torch.tensor(x)[:, None] for x in (states, push)))
    return played


def play_round(run: ct_core.Run[Args]) -> list[dict[str, float]]:
    """One real episode for each seed, and what each learns from it. Returns their metrics."""
    envs = run.envs
    rngs = [np.random.default_rng(generator.initial_seed()) for generator in run.generators]
    states, inputs, policies = (rollout if envs.update else first_rollout)(run, rngs)
    rows = []
    for i, model in enumerate(run.networks["model"]):
        model.terminates = envs.terminated[i, 0].numpy()
        error, noise = model.learn(states[i], inputs[i], envs)
        number = envs.update + 1
        is_due = number.bit_count() == 1 or number == run.args.episodes
        is_due |= run.actor[i].controller.is_constant
        rows.append(
            {
                "model_error": float(np.linalg.norm(error)),
                "model_noise": float(np.linalg.norm(noise)),
                "predicted_return": improve(run, i, policies[i], is_due, rngs[i]),
            }
        )
    return rows


def learn(run: ct_core.Run[Args]) -> None:
    """Train the seeds of `run`, round by round."""
    while run.training:
        with run.next_update(), np.errstate(all="ignore"):  # a simulated path may overflow
            rows = play_round(run)
            run.log(**{name: np.array([row[name] for row in rows]) for name in rows[0]})


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, spread over the cores. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=partial(check_env, args)) as run:
        run.share_out(learn)
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
