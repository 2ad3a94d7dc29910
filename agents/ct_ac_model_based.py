"""An actor-critic that learns in a few episodes, inside a model that it fits to them.

The env reports the noise b that it adds to the action, so the dynamics are one regression away:

    (s' - s) / dt = g(s) + h(s) (a + b) + noise

Each round plays one real episode, fits that model to all the steps so far, and improves the actor
on simulated paths. Each path draws its own g and h from the posterior, so a policy must do well in
all the models that the data allow. A backward pass along a path proposes Newton's step for each of
its actions, the critic's slope proposes another, and fresh paths decide between them. The agent
knows the reward functions, and never the dynamics. docs/ct_ac_model_based.md has the details.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy import linalg
from torch import Tensor, nn

import ct_core
from ct_core.envs import check_known_rewards, first_push
from custom_envs import Traits
from custom_envs.checks import Array
from custom_envs.sde.features import ANGLES, CONTINUING, TIMED_REWARDS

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
NEAR_SHARE = 0.1  # of the real steps: those that are nearest to the start set the unit of distance
TRUSTED_DISTANCES = 3, 10, 30, 100, math.inf  # in that unit; the likeliest is taken
CENTRE_SPREAD = 1.5  # of the sigmoids, over that of the states
COORDINATES = 1, 1, 2, 3  # how many a sigmoid reads is drawn from these
# The networks
ACTOR_CURVED = 0.1  # C_k of the actor's nonlinear units
STATE_WEIGHTS = 0.3, 2.5  # the least and the largest spread of a unit's weights on the state
TIME_WEIGHTS = 0.3, 50  # the sharpest unit responds for about a fiftieth of an episode
WHITENING_RIDGE = 1e-3
RIDGES = 1e-5, 1e-3, 0.1  # of a network's fit, for targets from exact to noisy
SMALLEST_SMOOTHING_RIDGE = 0.05
# A step
RUNAWAY = 10  # a path that loses so many times the usual return has run away
LARGEST_LOSS = 1e100  # of a path that overflows
CURVATURE_POINTS = 8  # at which the cost's Hessian is taken
CURVATURE_SPAN = 0.05  # of its differences, over a usual size, so that a kink counts as a bend
LARGEST_STIFFNESS = 10  # the most weight of one path's step in a fit, over the median path's
TRACE_DECAY = 2  # the critic's lambda T
CRITIC_STEP = 0.7  # the share of the way to each batch's fit that the critic moves
SHORT_NEWTON_STEP = 0.3  # the share of a smoothed step that is tried beside the whole
CRITIC_SHARES = 0.5, 0.12  # of the step that the critic proposes
CLIP_MARGIN = 0.125  # of an action's range: the actor aims so far past a bound, to stay on it
LEAST_GAIN = 1e-3  # a step that gains a smaller share of the return has failed
FAILURES = 2  # end the steps of a round
# Exploring
FREE_SIZE = 200  # of an action that costs nothing, over the first guess of its push
LARGEST_SIZE = 1 / 3  # of an action's range
JUMPS = 8  # of random actions in an episode, and two more for each action
COST_OF_EXPLORING = 0.3  # as a share of the return
EXPLORING_SHARES = np.append(0.4 ** np.arange(8), 0)  # of the random actions: the first affordable
# The search, and the choice of an actor
SURPRISE = 1.5  # an episode's error over the model's noise, beyond which a search is due
PLANS = 16  # action sequences that a search optimises side by side
PLAN_SHARES = 0, 1, 0.4, 0.1  # of Newton's step
PLAN_TOLERANCE = 1e-4  # the median gain at which a search ends
PLAN_MARGIN = 0.02  # the share of its return by which a plan must beat the actor
SHAKE = 0.1  # the noise around a plan that a rival imitates, over an action's size
WORST_PATHS = 0.2  # the share that it does not imitate
CLEAR_ERRORS = 3  # a gain on the zero policy is clear at so many standard errors
CLEAR_SHARE = 0.8  # or on this share of the paths
MAX_REAL_STEPS = 100_000
MAX_JACOBIAN_ENTRIES = 2**27
WHAT_TO_TRY = "Its model is wrong where the policy goes. Try more --episodes, or more --features."


@dataclass
class Args(ct_core.CommonArgs):
    """Train a linearized actor and critic inside a learned model. The default is 20 episodes."""

    supports = frozenset({ANGLES, CONTINUING, TIMED_REWARDS})
    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 256
    """the number of hidden units n of each network"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    features: int = 400
    """the nonlinear features from which the model chooses"""
    paths: int | None = None
    """simulated episodes in a batch; None means 12,800 / (steps (d + m)), between 24 and 128"""
    iterations: int = 8
    """the most steps of an actor in a round; a search for a plan takes four times as many"""
    fit_points: int = 800
    """the simulated steps at which a network's kernel is formed"""
    search: bool = True
    """keep searching for plans that beat the actor, once there is an actor"""
    discount_runaways: bool = True
    """give little weight to real steps and simulated paths that have run away"""
    draw_models: bool = True
    """give each simulated path a model of its own from the posterior, and not the mean"""
    follow_critic: bool = True
    """in a nonlinear model, try a step up the critic's slope beside Newton's"""
    demand_clear_gain: bool = True
    """keep the zero policy unless an actor clearly beats it in the model"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("features", 0, 2048)
        self.check_integer("paths", 4, 4096)
        self.check_integer("iterations", 1, 1000)
        self.check_integer("fit_points", 16, 8192)
        if self.cuda or self.learning_rate is not None:
            raise ValueError("this agent takes neither --cuda nor --learning-rate")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return self.filled_in(episodes=EPISODES)

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", 40 * self.width * (sizes.state_dim + 2) * sizes.action_dim

    def simulation(self, steps: int, dt: float, size: int, continuing: bool) -> tuple[int, int]:
        """The paths and the steps of a batch. A continuing problem goes on until t = 4 / beta."""
        if continuing:
            steps = max(steps, min(round(4 / self.beta / dt), 10 * steps))
        return self.paths or min(max(12_800 // (steps * size), 24), 128), steps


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
    size = traits.state_dim + traits.action_dim
    paths, steps = args.simulation(traits.steps, traits.dt, size, traits.continuing)
    if (
        paths * steps * max(traits.state_dim * size, args.width, args.features)
        > MAX_JACOBIAN_ENTRIES
    ):
        raise ValueError(f"--paths {paths} of {steps} steps are too many for this d and --width")


def size_of(values: Array) -> Array:
    """The RMS over all axes but the last, or 1 where that is 0."""
    size = np.sqrt(np.square(values).reshape(-1, values.shape[-1]).mean(axis=0))
    return np.where(size > 0, size, 1)


def usual_size(values: Array) -> Array:
    """Of each column: its median size, which a runaway does not move, kept above 0."""
    return np.asarray(np.median(np.abs(values), axis=0) + 1e-3 * size_of(values))


def embedded(states: Array, units: ct_core.Units, periods: Array) -> Array:
    """(..., d) states in `units`, with each angle's sine in its place and its cosine at the end."""
    x = units.scaled_states(states)
    (angles,) = (periods < np.inf).nonzero()
    if not angles.size:
        return x
    phases = states[..., angles] * (2 * np.pi / periods[angles])
    x[..., angles] = np.sin(phases)
    return np.concatenate([x, np.cos(phases)], axis=-1)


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
    `linear` has the features 1, u and x. The distance is the one that suits a linear fit best.
    """
    distances = np.linalg.norm(linear[:, 1 + action_dim :], axis=1, keepdims=True)
    near = np.quantile(distances, NEAR_SHARE)
    if near == 0 or len(rates) < linear.shape[1] + FEWEST_SPARE_STEPS:
        return np.ones((len(rates), 1))

    def log_likelihood(trust: Array) -> float:
        basis = linalg.orth(trust * linear / size_of(trust * linear))
        targets = trust * rates
        errors = size_of(targets - basis @ (basis.T @ targets))
        return float(np.log(trust).mean() - np.log(errors).mean())

    choices = [1 / (distances / near / trusted).clip(1) for trusted in TRUSTED_DISTANCES]
    return np.asarray(max(choices, key=log_likelihood))


class ArrayModule(nn.Module):
    """Its state is its `units` and its NumPy attributes, which may change in shape."""

    def __init__(self, sizes: ct_core.Sizes) -> None:
        super().__init__()
        self.units = ct_core.Units(sizes)

    def get_extra_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if differing := state.keys() ^ self.get_extra_state().keys():
            raise ValueError(f"only one of the two has {', '.join(sorted(differing))}")
        vars(self).update(state)


class Model(ArrayModule):
    """g(s) + h(s) u = features(s, u) weights, with a Gaussian posterior for each output's weights.

    The features are 1, u and s in `units`, and sigmoids of a few coordinates, half of them times a
    u_j. All else is in the plant's own units.
    `states`, `inputs` and `rates` are the real steps' s, a + b and (s' - s) / dt.
    """

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__(sizes)
        d, m = sizes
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

    def features(self, states: Array, inputs: Array) -> Array:
        x = embedded(states, self.units, self.periods)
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

    def draw(self, count: int, rng: Generator) -> Array:
        """Safeguard: (count, features, d) weights from the posterior, in opposite pairs.

        A policy that is trained in the mean model alone exploits that model's errors.
        """
        normals = rng.normal(size=(*self.roots.shape[:2], (count + 1) // 2))
        errors = (self.roots @ normals).T
        return np.asarray(self.weights + np.concatenate([errors, -errors])[:count])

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
        x = embedded(self.states, self.units, self.periods)
        shape = x.shape[1], self.candidates
        mean = x.mean(axis=0)[:, None]
        spread = size_of(x - mean.T)[:, None]
        is_used = rng.random(shape).argsort(axis=0) < rng.choice(COORDINATES, self.candidates)
        layer = is_used * rng.normal(size=shape) / spread
        centres = mean + CENTRE_SPREAD * spread * rng.normal(size=shape)
        self.first_layer = np.vstack([-(layer * centres).sum(axis=0), layer])
        actions = rng.integers(1, self.inputs.shape[1] + 1, self.candidates)
        self.factors = actions * (np.arange(self.candidates) % 2)


class KernelNetwork(ArrayModule):
    """f_j(x) = n^(-1/2) sum_k C_k (D_kj.x) tanh'(W_k.x), with x = (s, t, 1) in `units`.

    Each output is a two-layer network, linearized in its first layer and less its value at D = 0.
    Half of the W_k ignore s, so those units are linear in it. They have C_k = 1, and the others
    have C_k = `curved`. With a small one, a fit is as linear as it can be, and extrapolates well.
    """

    def __init__(self, width: int, sizes: ct_core.Sizes, outputs: int, curved: float) -> None:
        super().__init__(sizes)
        self.periods = np.full(sizes.state_dim, np.inf)
        self.first_layer = np.zeros((sizes.state_dim + 2, width), np.float32)
        self.head = np.where(np.arange(width) % 2, curved, 1) / math.sqrt(width)
        self.displacement = np.zeros((width, sizes.state_dim + 2, outputs))

    @property
    def is_blank(self) -> bool:
        """Whether it is the zero function that it was built as, and awaits `restart`."""
        return not self.first_layer.any()

    def restart(self, states: Array, periods: Array, horizon: float, rng: Generator) -> None:
        """Become 0, with new hidden units among these states. An infinite horizon has no time."""
        n, _, outputs = self.displacement.shape
        self.periods = periods
        visited = states.reshape(-1, len(periods))
        self.units.origin.copy_(torch.from_numpy(visited.mean(axis=0)))
        self.units.size.copy_(torch.from_numpy(size_of(visited - visited.mean(axis=0))))
        has_time = horizon < np.inf
        self.units.duration.fill_(horizon if has_time else 1)
        self.units.latest.fill_(horizon if has_time else 0)
        d = len(periods) + np.isfinite(periods).sum()
        of_state = rng.normal(size=(d, n)) * np.geomspace(*STATE_WEIGHTS, n) * (np.arange(n) % 2)
        of_time = rng.permutation(np.geomspace(*TIME_WEIGHTS, n)) * has_time
        bias = rng.normal(size=n) / 2 - of_time * rng.uniform(0, 1, n)
        self.first_layer = np.vstack([of_state / math.sqrt(d), of_time, bias]).astype(np.float32)
        self.displacement = np.zeros((n, d + 2, outputs))

    def output(self, states: Array, times: Array | float, variants: Array | None = None) -> Array:
        """f at (..., d) states. With V `variants` in place of D, the states are (V, N, d)."""
        x, slopes = self._layer(states, times)
        weights = self.displacement if variants is None else variants
        gains = slopes @ weights.reshape(*weights.shape[:-2], -1)
        return np.asarray(x[..., None, :] @ gains.reshape(*x.shape, -1))[..., 0, :]

    def changes(
        self, points: tuple[Array, Array, Array, Array], ridges: Sequence[float], centres: int
    ) -> Array:
        """For each ridge, the change of D that moves the outputs by their targets.

        `points` are the states, times, targets and weights, in random order. The kernel is formed
        at the first `centres` of them. A small ridge fits those alone. A large one is for noisy
        targets, and first projects the targets of all the points onto them.
        """
        states, times, targets, weights = points
        if not len(states):
            return np.zeros((len(ridges), *self.displacement.shape))
        x, slopes = self._layer(states, times)
        roots = np.sqrt(weights / weights.mean())[:, None]
        x = x * roots
        targets = targets * roots
        # Whitened, so that a small deviation from a large path still gets its feedback gain.
        scaled = x / size_of(x)
        moments = scaled.T @ scaled / len(x) + WHITENING_RIDGE * np.eye(x.shape[1])
        whitened = scaled @ np.linalg.inv(moments) / size_of(x)

        def gradient(duals: Array) -> Array:
            products = whitened[: len(duals), :, None] * duals[:, None]
            return np.asarray(slopes[: len(duals)].T @ products.reshape(len(duals), -1))

        few = slice(centres)
        kernel = (slopes[few] @ slopes[few].T) * (whitened[few] @ x[few].T)
        identity = np.eye(len(kernel)) * (kernel.diagonal().mean() or 1)
        changes = []
        for ridge in ridges:
            factor = linalg.cho_factor(kernel + ridge * identity, check_finite=False)
            wanted = targets[few]
            if ridge >= SMALLEST_SMOOTHING_RIDGE:
                gains = (slopes[few] @ gradient(targets)).reshape(*x[few].shape, -1)
                overall = (x[few, None] @ gains)[:, 0] * len(kernel) / len(x)
                wanted = linalg.cho_solve(factor, overall, check_finite=False)
            changes.append(gradient(linalg.cho_solve(factor, wanted, check_finite=False)))
        return np.reshape(changes, (len(ridges), *self.displacement.shape))

    def _layer(self, states: Array, times: Array | float) -> tuple[Array, Array]:
        """x, and each unit's slope times its C_k / sqrt(n)."""
        x = np.ones((*states.shape[:-1], len(self.first_layer)))
        x[..., :-2] = embedded(states, self.units, self.periods)
        x[..., -2] = self.units.scaled_times(np.asarray(times))
        hidden = x.reshape(-1, x.shape[-1]).astype(np.float32) @ self.first_layer  # a quicker tanh
        np.tanh(hidden, out=hidden)
        slopes = (1 - np.square(hidden, out=hidden)) * self.head
        return x, slopes.reshape(*x.shape[:-1], len(self.head))


class Actor(KernelNetwork):
    """The policy. While it is blank, it holds the nominal action."""

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__(args.width, sizes, sizes.action_dim, curved=ACTOR_CURVED)

    def act(self, states: Array, times: Array | float, variants: Array | None = None) -> Array:
        """`output`, in the plant's units."""
        return self.units.plant_actions(self.output(states, times, variants))

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        """`act` in torch, which can be exported."""
        x = self.units.scaled_states(states.double())
        angles = torch.from_numpy(np.flatnonzero(self.periods < np.inf))
        if len(angles):
            frequencies = torch.from_numpy(2 * np.pi / self.periods[self.periods < np.inf])
            phases = (states.index_select(1, angles) * frequencies).float()
            x = torch.cat([x.index_copy(1, angles, phases.sin().to(x)), phases.cos().to(x)], dim=1)
        clock = self.units.scaled_times(times.double()[:, None])
        x = torch.cat([x, clock, torch.ones_like(clock)], dim=1)
        hidden = torch.tanh(x.float() @ torch.from_numpy(self.first_layer))
        slopes = (1 - hidden**2) * torch.from_numpy(self.head)
        gains = torch.tensordot(slopes, torch.from_numpy(self.displacement), dims=1)
        outputs: Tensor = (x[..., None] * gains).sum(dim=1)
        return self.units.plant_actions(outputs)


class Critic(KernelNetwork):
    """The value estimate v(s, t)."""

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__(args.width, sizes, 1, curved=1.0)

    def value(self, states: Array, times: Array | float) -> Array:
        """`output`, in the plant's units and without its last axis."""
        return self.units.reward.item() * self.output(states, times)[..., 0]

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return torch.from_numpy(self.value(states.double().numpy(), times.double().numpy()))


NETWORKS: dict[str, Any] = {"actor": Actor, "critic": Critic, "model": Model}
Networks = tuple[Actor, Critic]
Controller = Callable[[Array, int], Array]  # from the states and the step's number to the actions
Reward = Callable[[Array], Array]  # of z = (s, a)


class Simulated(NamedTuple):
    """Episodes in the model. Their leading axes are (variants, paths), or (paths,) once chosen."""

    states: Array  # (..., steps + 1, d)
    actions: Array  # (..., steps, m), before the clip
    returns: Array

    def chosen(self, index: Any) -> "Simulated":
        return Simulated(*(part[index] for part in self))


class Expansion(NamedTuple):
    """The problem near some paths, in z = (s, a). Costs are per step, and (paths, steps, ...)."""

    z: Array
    expected: Array  # the next state, without noise
    jacobians: Array  # its derivative in z
    slopes: Array  # of the cost
    curvature: Array  # of the cost: one positive matrix for all the steps
    sizes: Array  # a usual size of each coordinate of z


class World:
    """One seed's model and the known rewards, as a problem that can be simulated."""

    def __init__(self, model: Model, envs: ct_core.EnvBatch, args: Args, rng: Generator) -> None:
        self.model = model
        self.rewards = envs.known_rewards
        self.args = args
        self.rng = rng
        self.dt = envs.dt
        self.d = model.states.shape[1]
        self.m = model.inputs.shape[1]
        self.paths, self.steps = args.simulation(
            len(envs.times), envs.dt, self.d + self.m, envs.continuing
        )
        self.horizon = np.inf if envs.continuing else envs.horizon
        self.times: Array = np.arange(self.steps, dtype=float) * self.dt
        self.discount = math.exp(-args.beta * self.dt)
        self.discounts = np.exp(-args.beta * self.times)
        self.noise = np.asarray(envs.exp_noise, float) / math.sqrt(self.dt)  # of b
        self.nominal = envs.u_nominal.double().numpy()
        self.first_push = first_push(envs).double().numpy()
        self.weights = model.weights[None]  # the models of the paths that were played last

    def terminal(self, z: Array) -> Array:
        return self.rewards.terminal(z) * (self.model.terminates and self.horizon < np.inf)

    def resting(self, _states: Array, _step: int) -> Array:
        """The zero policy, as a controller."""
        return self.nominal

    @cached_property
    def sizes(self) -> Array:
        """How far each coordinate of z = (s, a) usually lies from its origin in the real steps."""
        model = self.model
        offsets = model.states - model.units.origin.numpy(), model.inputs - self.nominal
        limits = np.append(model.periods, self.rewards.widths)
        return np.minimum(usual_size(np.hstack(offsets)), limits)

    def play(
        self, controller: Controller, variants: int = 1, noisy: bool = True, shake: Any = 0
    ) -> Simulated:
        """Each of a controller's variants meets the same starts, models and noise.

        Without noise there are `PLANS` paths, all in the mean model and from the last real start.
        """
        model = self.model
        rewards = self.rewards
        count = self.paths if noisy else PLANS
        is_drawn = noisy and self.args.draw_models
        self.weights = model.draw(count, self.rng) if is_drawn else model.weights[None]
        normal = self.rng.normal(size=(self.steps + 1, count, self.d + self.m)) * noisy
        kicks = math.sqrt(self.dt) * normal[..., : self.d] @ model.sigma.T
        pushes = (self.noise + shake) * normal[..., self.d :]
        offsets = rewards.wrapped(model.starts - model.starts[-1])
        spread = offsets.std(axis=0) * math.sqrt((len(offsets) + 1) / max(len(offsets) - 1, 1))
        states = np.empty((variants, count, self.steps + 1, self.d))
        actions = np.empty((variants, count, self.steps, self.m))
        states[:, :, 0] = model.starts[-1] + noisy * offsets.mean(axis=0)
        states[:, :, 0] += spread * normal[-1, :, : self.d]
        for k in range(self.steps):
            state = states[:, :, k]
            actions[:, :, k] = controller(state, k)
            features = model.features(state, rewards.clip(actions[:, :, k]) + pushes[k])
            rates = (features.swapaxes(0, 1) @ self.weights).swapaxes(0, 1)
            states[:, :, k + 1] = state + rates * self.dt + kicks[k]
        z = np.concatenate([states[:, :, :-1], rewards.clip(actions)], axis=-1)
        returns = rewards.rate(z, self.times) @ self.discounts * self.dt
        returns += self.discounts[-1] * self.terminal(states[:, :, -1])
        is_sound = np.isfinite(returns) & (np.abs(states).max(axis=(2, 3)) < 1e30)
        return Simulated(states, actions, np.where(is_sound, returns, -np.inf))

    def keep_models(self, is_kept: NDArray[np.bool_]) -> None:
        """Leave out the models of those paths that were played last and are not kept."""
        if len(self.weights) > 1:
            self.weights = self.weights[is_kept]

    def tempered(self, returns: Array) -> tuple[Array, NDArray[np.bool_]]:
        """Safeguard: (variants, paths) returns in which a runaway's loss counts by its logarithm.

        Far from the data a drawn model is nonsense, and one such path would decide every mean.
        Also tells which paths have run away.
        """
        returns = returns.clip(-LARGEST_LOSS)
        best = returns[np.median(returns, axis=1).argmax()]
        usual = np.median(best)
        limit = RUNAWAY * np.median(np.abs(best))
        ran_away = (usual - returns > limit) & (limit > 0) & self.args.discount_runaways
        softened = usual - limit * (1 + np.log((usual - returns) / limit))
        return np.where(ran_away, softened, returns), ran_away

    def expand(self, paths: Simulated) -> Expansion:
        model = self.model
        rewards = self.rewards
        z = np.concatenate([paths.states[:, :-1], rewards.clip(paths.actions)], axis=-1)
        sizes = self.sizes

        def ahead(z: Array) -> Array:
            rates = model.features(z[..., : self.d], z[..., self.d :]) @ self.weights
            return np.asarray(z[..., : self.d] + rates * self.dt)

        expected = ahead(z)
        steps = 1e-5 * sizes
        jacobians = np.stack([ahead(z + step) - expected for step in np.diag(steps)], -1) / steps
        slopes = -self.gradient(partial(rewards.rate, t=self.times), z, sizes) * self.dt
        some_paths = self.rng.integers(len(z), size=CURVATURE_POINTS)
        some_steps = self.rng.integers(self.steps, size=CURVATURE_POINTS)
        rate_there = partial(rewards.rate, t=self.times[some_steps, None])
        curvature = self.curvature(rate_there, z[some_paths, some_steps], sizes) * self.dt
        return Expansion(z, expected, jacobians, slopes, curvature, sizes)

    def gradient(self, reward: Reward, z: Array, sizes: Array) -> Array:
        """By forward differences. `sizes` has a usual size of each coordinate of z."""
        steps = self._inwards(z, 1e-7 * sizes + 1e-9 * np.abs(z))
        values = reward(z)
        moved = z.copy()
        slopes = []
        for axis in range(z.shape[-1]):
            moved[..., axis] += steps[..., axis]
            slopes.append((reward(moved) - values) / steps[..., axis])
            moved[..., axis] = z[..., axis]
        return np.stack(slopes, axis=-1)

    def curvature(self, reward: Reward, z: Array, sizes: Array) -> Array:
        """The mean Hessian at the points (N, d + m), with its eigenvalues made positive."""
        steps = self._inwards(z, np.broadcast_to(CURVATURE_SPAN * sizes, z.shape))
        areas = steps[:, None] * steps[..., None]
        moves = np.eye(z.shape[1] + 1, z.shape[1]) * steps[:, None]  # the last one is 0
        rows = [reward(z[:, None] + moves + move[:, None]) for move in moves.swapaxes(0, 1)]
        pairs = np.stack(rows, 1)
        hessians = pairs[:, :-1, :-1] - pairs[:, :-1, -1:] - pairs[:, -1:, :-1] + pairs[:, -1:, -1:]
        hessians *= np.sign(areas)
        values, vectors = np.linalg.eigh(np.nan_to_num(hessians, posinf=0, neginf=0))
        positive = (vectors * np.abs(values)[:, None]) @ vectors.swapaxes(1, 2)
        return np.asarray((positive / np.abs(areas)).mean(axis=0))

    def _inwards(self, z: Array, lengths: Array) -> Array:
        """Steps that point away from the upper bound, beyond which the reward need not exist."""
        high = np.concatenate([np.full(self.d, np.inf), self.rewards.high])
        return np.where(z + 2 * lengths > high, -lengths, lengths)

    def fit(
        self, network: KernelNetwork, paths: Simulated, targets: Array, weights: Any, ridges: Any
    ) -> Array:
        """For each ridge, the change of a network's weights that adds `targets` along the paths."""
        weights = np.broadcast_to(weights * self.discounts, targets.shape[:2])
        is_sound = np.isfinite(targets.sum(axis=-1) * weights) & (weights > 0)
        i, k = self.rng.permutation(np.argwhere(is_sound)).T
        points = paths.states[i, k], self.times[k], targets[i, k], weights[i, k]
        return network.changes(points, ridges, self.args.fit_points)


def newton_step(world: World, paths: Simulated, near: Expansion) -> tuple[Array, Array, Array]:
    """The backward pass of iterative LQR: each action's step, feedback gain and curvature."""
    d = world.d
    sizes = near.sizes
    last = np.concatenate([paths.states[:, -1], near.z[:, -1, d:]], axis=-1)
    v_s = -world.gradient(world.terminal, last, sizes)[:, :d, None] / world.discount
    v_ss = world.curvature(world.terminal, last[:4], sizes)[:d, :d] / world.discount
    overall = near.curvature.diagonal() @ sizes**2 + v_ss.diagonal() @ sizes[:d] ** 2
    least = np.diag(1e-9 * (overall or 1) / sizes[d:] ** 2)  # for an action that costs nothing
    guard = 1 + 1e-9 * np.eye(world.m)
    surprises = (paths.states[:, 1:] - near.expected)[..., None]
    changes = np.empty_like(paths.actions)
    gains = np.empty((*paths.actions.shape, d))
    stiffness = np.empty(near.z.shape[:2])
    for k in reversed(range(world.steps)):
        F = near.jacobians[:, k]
        back = world.discount * F.swapaxes(1, 2)
        # The slope at the expected next state: the noise that followed is no guide to an action.
        q = near.slopes[:, k, :, None] + back @ (v_s - v_ss @ surprises[:, k])
        Q = near.curvature + back @ v_ss @ F
        Q_aa = Q[:, d:, d:] * guard + least
        solved = -np.linalg.solve(Q_aa, np.concatenate([q[:, d:], Q[:, d:, :d]], axis=2))
        action = near.z[:, k, d:]
        wanted = action + solved[..., 0]
        allowed = world.rewards.clip(wanted)
        K = solved[..., 1:] * (allowed == wanted)[..., None]
        changes[:, k] = solved[..., 0]
        gains[:, k] = K
        stiffness[:, k] = Q_aa.diagonal(0, 1, 2) @ sizes[d:] ** 2

        q = q + Q[..., d:] @ (allowed - action)[..., None]
        Q = Q[..., :d] + Q[..., d:] @ K
        v_s = q[:, :d] + K.swapaxes(1, 2) @ q[:, d:]
        v_ss = Q[:, :d] + K.swapaxes(1, 2) @ Q[:, d:]
        v_ss = (v_ss + v_ss.swapaxes(1, 2)) / 2
    return changes, gains, np.minimum(stiffness, LARGEST_STIFFNESS * np.median(stiffness, axis=0))


def value_ahead(world: World, critic: Critic, states: Array) -> Array:
    """The discounted value of (paths, steps, d) states that follow each step."""
    values = world.discount * critic.value(states, world.times + world.dt)
    if world.horizon < np.inf:
        values[:, -1] = world.terminal(states[:, -1])
    return values


def fit_critic(world: World, critic: Critic, paths: Simulated, near: Expansion) -> None:
    """Move v towards TD(lambda) returns. Each step's noise is averaged with its opposite."""
    now = critic.value(paths.states[:, :-1], world.times)
    after = paths.states[:, 1:]
    opposite = 2 * near.expected - after
    ahead = (value_ahead(world, critic, after) + value_ahead(world, critic, opposite)) / 2
    errors = world.rewards.rate(near.z, world.times) * world.dt + ahead - now
    for k in reversed(range(world.steps - 1)):
        errors[:, k] += world.discount * math.exp(-TRACE_DECAY / world.steps) * errors[:, k + 1]
    targets = errors[..., None] / critic.units.reward.item()
    critic.displacement += CRITIC_STEP * world.fit(critic, paths, targets, 1, RIDGES[-1:])[0]


def critic_step(world: World, critic: Critic, near: Expansion) -> Array:
    """Safeguard: a change of the actions' own size, up the critic's slope.

    That averages over the noise. Newton's step along a path misses what a kick may bring about.
    """
    d = world.d
    value = partial(value_ahead, world, critic)
    pushes = np.moveaxis(near.jacobians[..., d:] * near.sizes[d:], -1, 0)
    rises = np.stack([value(near.expected + p) - value(near.expected - p) for p in pushes], -1)
    gradient = rises / 2 - near.slopes[..., d:] * near.sizes[d:]
    return np.asarray(
        gradient / size_of(gradient.reshape(-1, 1)) * size_of(near.z[..., d:] - world.nominal)
    )


def improve(world: World, actor: Actor, critic: Critic) -> None:
    """Fit the actor to the proposed steps, and take the best, for as long as fresh paths gain."""
    rewards = world.rewards
    variants = actor.displacement[None]
    failures = 0

    def fitted(changes: Array, weights: Any, ridges: Sequence[float]) -> Array:
        wanted = rewards.clip(paths.actions) + changes
        margin = CLIP_MARGIN * rewards.widths
        targets = wanted.clip(rewards.low - margin, rewards.high + margin) - paths.actions
        targets[rewards.clip(wanted) == rewards.clip(paths.actions)] = 0  # beyond the same bound
        return world.fit(actor, paths, targets / actor.units.push.numpy(), weights, ridges)

    def each(states: Array, k: int) -> Array:
        return actor.act(states, world.times[k], variants)

    for iteration in range(world.args.iterations + 1):
        tried = world.play(each, len(variants))
        returns, ran_away = world.tempered(tried.returns)
        means = returns.mean(axis=1)
        best = means.argmax()
        actor.displacement = variants[best]
        paths = tried.chosen(best)
        is_kept = ~ran_away[best] & (paths.returns > -np.inf)
        has_gained = means[best] - means[0] > LEAST_GAIN * abs(means[best])
        failures += iteration > 0 and not has_gained
        if failures == FAILURES or iteration == world.args.iterations or not is_kept.any():
            return
        paths = paths.chosen(is_kept)
        world.keep_models(is_kept)
        near = world.expand(paths)
        changes, _, stiffness = newton_step(world, paths, near)
        steps = fitted(changes, stiffness, RIDGES)
        steps = np.concatenate([0 * steps[:1], steps, SHORT_NEWTON_STEP * steps[1:]])
        fit_critic(world, critic, paths, near)
        is_linear = len(world.model.weights) == 1 + world.m + world.d  # and then Newton is exact
        if world.args.follow_critic and not is_linear:
            step = fitted(critic_step(world, critic, near), 1, RIDGES[-1:])
            steps = np.concatenate([steps, *(share * step for share in CRITIC_SHARES)])
        variants = actor.displacement + steps


def action_size(world: World, states: Array) -> Array:
    """For each action, what costs about as much as these states do, within its bounds."""
    rewards = world.rewards
    z = np.column_stack([states, np.tile(world.nominal, (len(states), 1))])
    times = np.linspace(0, world.times[-1], CURVATURE_POINTS)[:, None]  # a reference may start at s
    running = np.abs(rewards.rate(np.tile(z, (len(times), 1, 1)), times)).mean(axis=0)
    cost = np.median(running + np.abs(world.terminal(z)) / world.horizon)

    most = LARGEST_SIZE * rewards.widths
    trial = np.minimum(FREE_SIZE * world.first_push, most)
    towards_room = np.where(world.nominal + trial <= rewards.high, 1, -1)
    moves = np.column_stack([np.zeros((world.m, world.d)), np.diag(towards_room * trial)])
    near, half, far = (rewards.rate(z[0] + share * moves, 0.0) for share in (0, 0.5, 1))
    price = 2 * np.abs(near - 2 * half + far)  # of the trial action, without any linear term
    is_priced = price > 1e-13 * np.abs(near)  # beyond the rounding
    size = np.where(is_priced, trial * np.sqrt(cost / price / world.m), trial)
    return np.asarray(size.clip(np.minimum(world.first_push, most), most))


def random_actions(world: World, size: Array, count: int) -> Array:
    """(count, steps, m) actions of this size around 0, which jump now and then."""
    jumps = world.rng.random((count, world.steps, 1)) < (JUMPS + 2 * world.m) / world.steps
    levels = size * world.rng.normal(size=(count, world.steps + 1, world.m))
    return np.take_along_axis(levels, jumps.cumsum(axis=1), axis=1)


def exploration(world: World, actor: Actor, start: Array) -> Array:
    """What to add to the actor in a real episode, (steps, m): as much as the model can afford."""
    size = action_size(world, np.vstack([start, world.model.states]))
    extras = random_actions(world, size, world.paths)
    if not len(world.model.starts):
        return np.asarray(extras[0])

    def exploring(states: Array, k: int) -> Array:
        added = EXPLORING_SHARES[:, None, None] * extras[:, k]
        return np.asarray(actor.act(states, world.times[k]) + added)

    returns = np.median(world.play(exploring, len(EXPLORING_SHARES)).returns, axis=1)
    is_affordable = returns >= returns[-1] - COST_OF_EXPLORING * abs(returns[-1])
    return np.asarray(EXPLORING_SHARES[is_affordable.argmax()] * extras[0])


def following(world: World, plans: Simulated, shares: Any) -> Controller:
    """Each plan with these shares of Newton's step, and with its feedback."""
    rewards = world.rewards
    changes, gains, _ = newton_step(world, plans, world.expand(plans))
    base = rewards.clip(plans.actions)
    moves = rewards.clip(base + changes) - base

    def controller(states: Array, k: int) -> Array:
        errors = rewards.wrapped(states - plans.states[:, k])[..., None]
        return np.asarray(base[:, k] + shares * moves[:, k] + (gains[:, k] @ errors)[..., 0])

    return controller


def search(world: World, actor: Actor) -> Controller | None:
    """Safeguard: optimise random actions in the mean model, as steps keep to a poor local optimum.

    Returns the best plan, if it beats the actor.
    """
    own = world.play(lambda s, k: actor.act(s, world.times[k]), noisy=False).chosen((0, 0))
    size = action_size(world, world.model.states)
    guesses = world.nominal + random_actions(world, size, PLANS)
    guesses[0] = own.actions
    guesses[1] = world.nominal
    plans = world.play(lambda _, k: guesses[:, k], noisy=False).chosen(0)
    if plans.returns.max() == -np.inf:
        return None
    shares = np.array(PLAN_SHARES)[:, None, None]
    each = np.arange(PLANS)
    for _ in range(4 * world.args.iterations):
        before = plans.chosen(np.where(plans.returns > -np.inf, each, plans.returns.argmax()))
        tried = world.play(following(world, before, shares), len(shares), noisy=False)
        plans = tried.chosen((tried.returns.argmax(axis=0), each))
        if not np.median((plans.returns - before.returns) / np.abs(plans.returns)) > PLAN_TOLERANCE:
            break
    best = plans.chosen([plans.returns.argmax()])
    is_better = best.returns[0] - own.returns > PLAN_MARGIN * abs(best.returns[0])
    return following(world, best, 0) if is_better else None


def blank_networks(world: World) -> Networks:
    """The zero policy and its critic, in the model's units."""
    sizes = ct_core.Sizes(world.d, world.m)
    networks = Actor(world.args, sizes), Critic(world.args, sizes)
    for network in networks:
        network.units.load_state_dict(world.model.units.state_dict())
    return networks


def imitating(world: World, plan: Controller) -> Networks | None:
    """New networks whose actor acts as the plan does near its path. None if all paths overflow."""
    shake = SHAKE * action_size(world, world.model.states)
    paths = world.play(plan, shake=shake).chosen(0)
    paths = paths.chosen(paths.returns > np.quantile(paths.returns, WORST_PATHS, method="lower"))
    if not len(paths.returns):
        return None
    actor, critic = networks = blank_networks(world)
    for network in networks:
        network.restart(paths.states, world.model.periods, world.horizon, world.rng)
    targets = actor.units.scaled_actions(paths.actions)
    actor.displacement = world.fit(actor, paths, targets, 1, RIDGES[:1])[0]
    return actor, critic


def choose(world: World, rivals: list[Networks]) -> tuple[Networks, float]:
    """The best of the rivals, or the zero policy, and what it earns in the model."""
    rivals = [blank_networks(world), *rivals]

    def each(states: Array, k: int) -> Array:
        pairs = zip(rivals, states, strict=True)
        return np.stack([actor.act(s, world.times[k]) for (actor, _), s in pairs])

    returns, _ = world.tempered(world.play(each, len(rivals)).returns)
    best = int(returns.mean(axis=1).argmax())
    if world.args.demand_clear_gain and not is_clear(returns[best] - returns[0]):
        best = 0
    return rivals[best], float(returns[best].mean())


def is_clear(gains: Array) -> bool:
    """Safeguard: where control barely helps, a small gain in the model is a loss in the plant.

    A gain is clear in the mean or, where a runaway's tail swamps that, on most of the paths.
    """
    error = gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > CLEAR_ERRORS * error or (gains > 0).mean() > CLEAR_SHARE)


def update(world: World, actor: Actor, critic: Critic, may_search: bool) -> float:
    """Improve the actor, and a rival that imitates a new plan. Keep the best, or the zero policy.

    Returns what the model predicts that it will earn.
    """
    rivals = [] if actor.is_blank else [(actor, critic)]
    plan = search(world, actor) if actor.is_blank or (may_search and world.args.search) else None
    if plan is None and actor.is_blank:
        plan = world.resting
    if plan is not None and (rival := imitating(world, plan)) is not None:
        rivals.append(rival)
    for rival in rivals:
        improve(world, *rival)
    winner, predicted_return = choose(world, rivals)
    for network, best in zip((actor, critic), winner, strict=True):
        network.load_state_dict(best.state_dict())
    return predicted_return


def rollout(run: ct_core.Run[Args], worlds: list[World]) -> tuple[Array, Array]:
    """A real episode of each seed: its states, (seeds, steps + 1, d), and its inputs a + b."""
    envs = run.envs
    states = [envs.reset()[:, 0].double().numpy()]
    extras = np.array([exploration(*own) for own in zip(worlds, run.actor, states[0], strict=True)])
    actions = []
    for k, time in enumerate(envs.times.tolist()):
        own = [actor.act(s, time) for actor, s in zip(run.actor, states[-1], strict=True)]
        actions.append(envs.clip(torch.tensor(own + extras[:, k], dtype=torch.float32)))
        states.append(envs.advance(actions[-1][:, None])[:, 0].double().numpy())
    if not envs.played().all():
        raise ct_core.BadInputError(
            "an episode ended before T, and this agent's model has no exits"
        )
    inputs = torch.stack(actions, 1).double() + envs.info("exploration_noise")[:, 0]
    return np.stack(states, 1), inputs.numpy()


def first_rollout(run: ct_core.Run[Args], worlds: list[World]) -> tuple[Array, Array]:
    """`rollout` around the nominal action. The episode sets the units of the model and networks."""
    for actor in run.actor:
        actor.units.nominal.copy_(run.envs.u_nominal)
    states, inputs = rollout(run, worlds)
    push = np.array([size_of(own - worlds[0].nominal) for own in inputs])
    ct_core.set_units(run.networks, run.envs, *(torch.tensor(x)[:, None] for x in (states, push)))
    return states, inputs


def play_round(run: ct_core.Run[Args]) -> list[dict[str, float]]:
    """One real episode for each seed, and what each learns from it. Returns their metrics."""
    envs = run.envs
    rngs = [np.random.default_rng(generator.initial_seed()) for generator in run.generators]
    pairs = zip(run.networks["model"], rngs, strict=True)
    worlds = [World(model, envs, run.args, rng) for model, rng in pairs]
    states, inputs = (rollout if envs.update else first_rollout)(run, worlds)
    rows = []
    for i, world in enumerate(worlds):
        world.model.terminates = envs.terminated[i, 0].numpy()
        error, noise = world.model.learn(states[i], inputs[i], envs)
        size = world.sizes[: world.d]
        is_surprised = np.linalg.norm(error / size) > SURPRISE * np.linalg.norm(noise / size)
        # Search after a surprise, and in rounds 1, 2, 4, 8 and so on.
        is_due = bool(is_surprised) or (envs.update + 1).bit_count() == 1
        rows.append(
            {
                "model_error": float(np.linalg.norm(error)),
                "model_noise": float(np.linalg.norm(noise)),
                "predicted_return": update(world, run.actor[i], run.critic[i], is_due),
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
