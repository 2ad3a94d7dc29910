"""An actor-critic that learns in a few episodes, inside a model that it fits to them.

The env reports the noise b that it adds to the action, so the dynamics are one regression away:

    (s' - s) / dt = g(s) + h(s) (a + b) + noise

Each round plays one real episode, fits that model to all the steps so far, and improves the actor
on simulated paths. Each path draws its own g and h from the posterior, so a policy must do well in
all the models that the data allow. A backward pass along a path proposes Newton's step for each of
its actions, the critic's slope proposes another, and fresh paths decide between them. The agent
knows the reward functions, and never the dynamics. docs/ct_ac_model_based.md has the details.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike

import ct_core
from ct_core.envs import check_known_rewards
from ct_core.nets import ArrayModule, KernelNetwork, embedded, regress, size_of
from custom_envs.checks import Array

AGENT = Path(__file__).stem

EPISODES = 20
PLANS = 16  # action sequences that a search optimises side by side
RIDGES = 1e-5, 1e-3, 0.1  # for targets from exact to noisy
COST_OF_EXPLORING = 0.3  # as a share of the return
MAX_REAL_STEPS, MAX_JACOBIAN_ENTRIES = 100_000, 2**27
WHAT_TO_TRY = "Its model is wrong where the policy goes. Try more --episodes, or more --features."


@dataclass
class Args(ct_core.CommonArgs):
    """Train a linearized actor and critic inside a learned model. The default is 20 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 256
    """the number of hidden units n of each network"""
    threads: int | None = 1
    """the most threads; the matrices are small, so more are seldom quicker"""
    features: int = 400
    """the nonlinear features from which the model chooses"""
    paths: int | None = None
    """simulated episodes in a batch; None means 12,800 / (steps (d + m)), between 24 and 128"""
    iterations: int = 8
    """the most steps of an actor in a round; a search for a plan takes four times as many"""
    fit_points: int = 800
    """the simulated steps at which a network's kernel is formed"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("features", 0, 2048)
        self.check_integer("paths", 4, 4096)
        self.check_integer("iterations", 1, 1000)
        self.check_integer("fit_points", 16, 8192)
        if self.cuda or self.learning_rate is not None:
            raise ValueError("this agent takes neither --cuda nor --learning-rate")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return replace(self, episodes=self.episodes or EPISODES)

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", 40 * self.width * (sizes.state_dim + 2) * sizes.action_dim

    def simulation(self, steps: int, dt: float, size: int, continuing: bool) -> tuple[int, int]:
        """The paths and the steps of a batch. A continuing problem goes on until t = 4 / beta."""
        if continuing:
            steps = max(steps, min(round(4 / self.beta / dt), 10 * steps))
        return self.paths or min(max(12_800 // (steps * size), 24), 128), steps


def check_env(args: Args, env: gym.Env[Any, Any]) -> None:
    """Raise a ValueError unless this model can describe the env, and fits in memory."""
    if getattr(env.unwrapped, "has_controlled_diffusion", False):
        raise ValueError("it has a controlled_diffusion, and this model's noise ignores the action")
    if getattr(env.unwrapped, "has_exits", False):
        raise ValueError("it has exits, and this agent's steps would not see them")
    if not (env.has_wrapper_attr("exploration") and env.has_wrapper_attr("exp_noise")):
        raise ValueError("the env must have the attributes exploration and exp_noise")
    if (scheme := env.get_wrapper_attr("exploration")) != "white":
        raise ValueError(f"exploration must be 'white', as the model's is, and not {scheme!r}")
    (d, m), dt, steps = check_known_rewards(env, info=["exploration_noise"])
    if (real := steps * (args.episodes or EPISODES)) > MAX_REAL_STEPS:
        raise ValueError(f"--episodes makes {real:,} steps, above the limit of {MAX_REAL_STEPS:,}")
    paths, steps = args.simulation(steps, dt, d + m, getattr(env.unwrapped, "continuing", False))
    if paths * steps * max(d * (d + m), args.width, args.features) > MAX_JACOBIAN_ENTRIES:
        raise ValueError(f"--paths {paths} of {steps} steps are too many for this d and --width")


def usual_size(values: Array) -> Array:
    """Of each column: its median size, which a runaway does not move, kept above 0."""
    return np.asarray(np.median(np.abs(values), axis=0) + 1e-3 * size_of(values))


class Model(ArrayModule):
    """g(s) + h(s) u = features(s, u) weights, with a Gaussian posterior for each output's weights.

    The features are 1, u and s, and sigmoids of a few coordinates each, half of them times a u_j.
    `states`, `inputs` and `rates` are the real steps' s, a + b and (s' - s) / dt.
    """

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__()
        (d, m), self.seed, self.candidates = sizes, seeds[0], args.features
        self.states, self.inputs, self.rates = np.zeros((0, d)), np.zeros((0, m)), np.zeros((0, d))
        self.starts, self.periods = np.zeros((0, d)), np.full(d, np.inf)
        self.terminates = np.array(True)  # and so pays the terminal reward
        self.first_layer, self.factors = np.zeros((d + 1, 0)), np.zeros(0, int)
        self.weights, self.roots = np.zeros((1 + m + d, d)), np.zeros((d, 1 + m + d, 1 + m + d))
        self.sigma = np.zeros((d, d))

    def features(self, states: Array, inputs: Array) -> Array:
        x, one = embedded(states, self.periods), np.ones((*states.shape[:-1], 1))
        linear = np.concatenate([one, inputs, x], axis=-1)
        units = x @ self.first_layer[1:] + self.first_layer[0]
        units /= np.sqrt(1 + units * units)
        units *= linear.take(self.factors, axis=-1)
        return np.concatenate([linear, units], axis=-1)

    def drift(self, states: ArrayLike) -> Array:
        """The learned g(s): (N, d) -> (N, d)."""
        s = np.array(states, float, ndmin=2)
        return self.features(s, np.zeros((len(s), self.inputs.shape[1]))) @ self.weights

    def control_matrix(self, states: ArrayLike) -> Array:
        """The learned h(s): (N, d) -> (N, d, m)."""
        s, pushes = np.array(states, float, ndmin=2), np.eye(self.inputs.shape[1])
        pushed = [self.features(s, np.tile(u, (len(s), 1))) @ self.weights for u in pushes]
        return np.asarray(np.stack(pushed, axis=-1) - self.drift(s)[..., None])

    def draw(self, count: int, rng: Generator) -> Array:
        """(count, features, d) weights from the posterior, in opposite pairs."""
        errors = (self.roots @ rng.normal(size=(*self.roots.shape[:2], (count + 1) // 2))).T
        return np.asarray(self.weights + np.concatenate([errors, -errors])[:count])

    def learn(self, states: Array, inputs: Array, envs: ct_core.EnvBatch) -> dict[str, float]:
        """Add an episode, and fit all the data. Returns the old fit's error on the episode."""
        rates = envs.known_rewards.wrapped(np.diff(states, axis=0)) / envs.dt
        error = np.linalg.norm(rates - self.features(states[:-1], inputs) @ self.weights)
        self.periods, self.starts = envs.known_rewards.periods, np.vstack([self.starts, states[0]])
        self.states = np.vstack([self.states, states[:-1]])
        self.inputs, self.rates = np.vstack([self.inputs, inputs]), np.vstack([self.rates, rates])

        rng, x = np.random.default_rng(self.seed), embedded(self.states, self.periods)
        shape, mean = (x.shape[1], self.candidates), x.mean(axis=0)[:, None]
        is_used = rng.random(shape).argsort(axis=0) < rng.choice([1, 1, 2, 3], shape[1])
        spread = size_of(x - mean.T)[:, None]
        layer = is_used * rng.normal(size=shape) / spread
        centres = mean + 1.5 * spread * rng.normal(size=shape)
        self.first_layer = np.vstack([-(layer * centres).sum(axis=0), layer])
        self.factors = rng.integers(1, inputs.shape[1] + 1, shape[1]) * (np.arange(shape[1]) % 2)
        # A runaway's states are huge, and so are their rounding errors.
        usual = usual_size(self.states)
        trust = 1 / np.median(np.abs(self.states) / usual / 30, axis=1, keepdims=True).clip(1)
        linear = 1 + inputs.shape[1] + x.shape[1]
        kept, self.weights, self.roots, noise = regress(
            trust * self.features(self.states, self.inputs), trust * self.rates, linear
        )
        self.first_layer = self.first_layer[:, kept[linear:] - linear]
        self.factors, self.sigma = self.factors[kept[linear:] - linear], noise * math.sqrt(envs.dt)
        error /= math.sqrt(len(rates))
        return {"model_error": float(error), "model_noise": float(np.linalg.norm(noise))}


NETWORKS: dict[str, Any] = {
    "actor": lambda args, sizes: KernelNetwork(args.width, sizes[0], sizes[1], curved=0.1),
    "critic": lambda args, sizes: KernelNetwork(args.width, sizes.state_dim, 1),
    "model": Model,
}
Controller = Callable[[Array, int], Array]  # from the states and the step's number to the actions


class Paths(NamedTuple):
    """Simulated episodes. Their leading axes are (variants, paths), or (paths,) once chosen."""

    states: Array  # (..., steps + 1, d)
    actions: Array  # (..., steps, m), before the clip
    returns: Array

    def chosen(self, index: Any) -> "Paths":
        return Paths(*(part[index] for part in self))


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
        self.model, self.rewards, self.args, self.rng = model, envs.known_rewards, args, rng
        self.dt, self.d, self.m = envs.dt, model.states.shape[1], model.inputs.shape[1]
        self.paths, self.steps = args.simulation(
            len(envs.times), envs.dt, self.d + self.m, envs.continuing
        )
        self.horizon = np.inf if envs.continuing else envs.horizon
        self.times: Array = np.arange(self.steps, dtype=float) * self.dt
        self.discount = math.exp(-args.beta * self.dt)
        self.discounts = np.exp(-args.beta * self.times)
        self.noise = envs.exp_noise / math.sqrt(self.dt)  # of b
        self.weights = model.weights[None]  # the models of the paths that were played last

    def terminal(self, z: Array) -> Array:
        return self.rewards.terminal(z) * (self.model.terminates and self.horizon < np.inf)

    def play(
        self, controller: Controller, variants: int = 1, noisy: bool = True, shake: Any = 0
    ) -> Paths:
        """Each of a controller's variants meets the same starts, models and noise.

        Without noise there are `PLANS` paths, all in the mean model and from the last real start.
        """
        model, rewards, count = self.model, self.rewards, self.paths if noisy else PLANS
        self.weights = model.draw(count, self.rng) if noisy else model.weights[None]
        normal = self.rng.normal(size=(self.steps + 1, count, self.d + self.m)) * noisy
        kicks = math.sqrt(self.dt) * normal[..., : self.d] @ model.sigma
        pushes = (self.noise + shake) * normal[..., self.d :]
        offsets, seen = rewards.wrapped(model.starts - model.starts[-1]), len(model.starts)
        spread = offsets.std(axis=0) * math.sqrt((seen + 1) / max(seen - 1, 1))
        states = np.empty((variants, count, self.steps + 1, self.d))
        actions = np.empty((variants, count, self.steps, self.m))
        states[:, :, 0] = model.starts[-1] + noisy * offsets.mean(axis=0)
        states[:, :, 0] += spread * normal[-1, :, : self.d]
        for k in range(self.steps):
            actions[:, :, k] = controller(state := states[:, :, k], k)
            features = model.features(state, rewards.clip(actions[:, :, k]) + pushes[k])
            rates = (features.swapaxes(0, 1) @ self.weights).swapaxes(0, 1)
            states[:, :, k + 1] = state + rates * self.dt + kicks[k]
        z = np.concatenate([states[:, :, :-1], rewards.clip(actions)], axis=-1)
        returns = rewards.rate(z) @ self.discounts * self.dt
        returns += self.discounts[-1] * self.terminal(states[:, :, -1])
        is_sound = np.isfinite(returns) & (np.abs(states).max(axis=(2, 3)) < 1e30)
        return Paths(states, actions, np.where(is_sound, returns, -np.inf))

    def expand(self, paths: Paths) -> Expansion:
        model, rewards, d = self.model, self.rewards, self.d
        z = np.concatenate([paths.states[:, :-1], rewards.clip(paths.actions)], axis=-1)
        sizes = usual_size(np.hstack([model.states, model.inputs]))
        sizes = np.minimum(sizes, np.append(model.periods, rewards.widths))

        def ahead(z: Array) -> Array:
            rates = model.features(z[..., :d], z[..., d:]) @ self.weights
            return np.asarray(z[..., :d] + rates * self.dt)

        expected, steps = ahead(z), 1e-5 * sizes
        jacobians = np.stack([ahead(z + step) - expected for step in np.diag(steps)], -1) / steps
        probes = z[self.rng.integers(len(z), size=8), self.rng.integers(self.steps, size=8)]
        slopes = -rewards.gradient(rewards.rate, z, sizes) * self.dt
        curvature = rewards.curvature(rewards.rate, probes, sizes) * self.dt
        return Expansion(z, expected, jacobians, slopes, curvature, sizes)

    def fit(
        self, network: KernelNetwork, paths: Paths, targets: Array, weights: Any, ridges: Any
    ) -> Array:
        """For each ridge, the change of a network's weights that adds `targets` along the paths."""
        weights = np.broadcast_to(weights * self.discounts, targets.shape[:2])
        is_sound = np.isfinite(targets.sum(axis=-1) * weights) & (weights > 0)
        i, k = self.rng.permutation(np.argwhere(is_sound)).T
        points = paths.states[i, k], self.times[k], targets[i, k], weights[i, k]
        return network.changes(points, ridges, self.args.fit_points)


def newton_step(world: World, paths: Paths, near: Expansion) -> tuple[Array, Array, Array]:
    """The backward pass of iterative LQR: each action's step, feedback gain and curvature."""
    d, rewards, sizes, last = world.d, world.rewards, near.sizes, near.z[:, -1].copy()
    last[:, :d] = paths.states[:, -1]
    v_s = -rewards.gradient(world.terminal, last, sizes)[:, :d, None] / world.discount
    v_ss = rewards.curvature(world.terminal, last[:4], sizes)[:d, :d] / world.discount
    overall = near.curvature.diagonal() @ sizes**2 + v_ss.diagonal() @ sizes[:d] ** 2
    least = np.diag(1e-9 * (overall or 1) / sizes[d:] ** 2)  # for an action that costs nothing
    surprises, guard = (paths.states[:, 1:] - near.expected)[..., None], 1 + 1e-9 * np.eye(world.m)
    changes, gains = np.empty_like(paths.actions), np.empty((*paths.actions.shape, d))
    stiffness = np.empty(near.z.shape[:2])
    for k in reversed(range(world.steps)):
        F, action = near.jacobians[:, k], near.z[:, k, d:]
        back = world.discount * F.swapaxes(1, 2)
        # The slope at the expected next state: the noise that followed is no guide to an action.
        q = near.slopes[:, k, :, None] + back @ (v_s - v_ss @ surprises[:, k])
        Q = near.curvature + back @ v_ss @ F
        Q_aa = Q[:, d:, d:] * guard + least
        solved = -np.linalg.solve(Q_aa, np.concatenate([q[:, d:], Q[:, d:, :d]], axis=2))
        changes[:, k], stiffness[:, k] = solved[..., 0], Q_aa.diagonal(0, 1, 2) @ sizes[d:] ** 2
        allowed = rewards.clip(wanted := action + solved[..., 0])
        gains[:, k] = K = solved[..., 1:] * (allowed == wanted)[..., None]
        q, Q = q + Q[..., d:] @ (allowed - action)[..., None], Q[..., :d] + Q[..., d:] @ K
        v_s, v_ss = (part[:, :d] + K.swapaxes(1, 2) @ part[:, d:] for part in (q, Q))
        v_ss = (v_ss + v_ss.swapaxes(1, 2)) / 2
    return changes, gains, np.minimum(stiffness, 10 * np.median(stiffness, axis=0))


def value_ahead(world: World, critic: KernelNetwork, states: Array) -> Array:
    """The discounted value of (paths, steps, d) states that follow each step."""
    values = world.discount * critic.output(states, world.times + world.dt)[..., 0]
    if world.horizon < np.inf:
        values[:, -1] = world.terminal(states[:, -1])
    return values


def fit_critic(world: World, critic: KernelNetwork, paths: Paths, near: Expansion) -> None:
    """Move v towards TD(lambda) returns. Each step's noise is averaged with its opposite."""
    after, now = paths.states[:, 1:], critic.output(paths.states[:, :-1], world.times)[..., 0]
    ahead = sum(value_ahead(world, critic, s) for s in (after, 2 * near.expected - after)) / 2
    errors = world.rewards.rate(near.z) * world.dt + ahead - now
    for k in reversed(range(world.steps - 1)):
        errors[:, k] += world.discount * math.exp(-2 / world.steps) * errors[:, k + 1]
    critic.displacement += 0.7 * world.fit(critic, paths, errors[..., None], 1, RIDGES[-1:])[0]


def critic_step(world: World, critic: KernelNetwork, near: Expansion) -> Array:
    """A change of the actions' own size, up the critic's slope, which averages over the noise."""
    d, value = world.d, partial(value_ahead, world, critic)
    pushes = np.moveaxis(near.jacobians[..., d:] * near.sizes[d:], -1, 0)
    rises = np.stack([value(near.expected + p) - value(near.expected - p) for p in pushes], -1)
    gradient = rises / 2 - near.slopes[..., d:] * near.sizes[d:]
    return np.asarray(gradient / size_of(gradient.reshape(-1, 1)) * size_of(near.z[..., d:]))


def improve(world: World, actor: KernelNetwork, critic: KernelNetwork) -> None:
    """Fit the actor to the proposed steps, and take the best, for as long as fresh paths gain."""
    rewards, variants, failures = world.rewards, actor.displacement[None], 0

    def fitted(changes: Array, weights: Any, ridges: Sequence[float]) -> Array:
        wanted, margin = rewards.clip(paths.actions) + changes, rewards.widths / 8
        targets = wanted.clip(rewards.low - margin, rewards.high + margin) - paths.actions
        targets[rewards.clip(wanted) == rewards.clip(paths.actions)] = 0  # beyond the same bound
        return world.fit(actor, paths, targets, weights, ridges)

    def each(states: Array, k: int) -> Array:
        return actor.output(states, world.times[k], variants)

    for iteration in range(world.args.iterations + 1):
        tried = world.play(each, len(variants))
        means = tried.returns.mean(axis=1)
        actor.displacement, paths = variants[best := means.argmax()], tried.chosen(best)
        failures += iteration > 0 and not means[best] - means[0] > 1e-3 * abs(means[best])
        if failures == 2 or iteration == world.args.iterations or means[best] == -np.inf:
            return
        changes, _, stiffness = newton_step(world, paths, near := world.expand(paths))
        steps = fitted(changes, stiffness, RIDGES)
        steps = np.concatenate([0 * steps[:1], steps, 0.3 * steps[1:]])
        fit_critic(world, critic, paths, near)
        if len(world.model.weights) > 1 + world.m + world.d:  # in a linear model Newton is exact
            step = fitted(critic_step(world, critic, near), 1, RIDGES[-1:])
            steps = np.concatenate([steps, 0.5 * step, 0.12 * step])
        variants = actor.displacement + steps


def action_size(world: World, states: Array) -> Array:
    """For each action, what costs about as much as these states do, within its bounds."""
    rewards, most = world.rewards, world.rewards.widths / 3
    least = np.minimum(world.noise or 1, most)
    z = np.column_stack([states, rewards.clip(np.zeros((len(states), world.m)))])
    cost = np.median(np.abs(rewards.rate(z)) + np.abs(world.terminal(z)) / world.horizon)
    prices = rewards.curvature(rewards.rate, z[:1], np.append(size_of(states), least)).diagonal()
    size = np.minimum(np.sqrt(2 * cost / prices[world.d :] / world.m), most)
    return np.asarray(np.where(size < np.inf, size, 3 * least).clip(least, most))


def random_actions(world: World, size: Array, count: int) -> Array:
    """(count, steps, m) actions that jump ten times in an episode, and more if m is large."""
    jumps = world.rng.random((count, world.steps, 1)) < (8 + 2 * world.m) / world.steps
    levels = size * world.rng.normal(size=(count, world.steps + 1, world.m))
    return np.take_along_axis(levels, jumps.cumsum(axis=1), axis=1)


def exploration(world: World, actor: KernelNetwork, start: Array) -> Array:
    """What to add to the actor in a real episode, (steps, m): as much as the model can afford."""
    size = action_size(world, np.vstack([start, world.model.states]))
    extras, shares = random_actions(world, size, world.paths), np.append(0.4 ** np.arange(8), 0)
    if not len(world.model.starts):
        return np.asarray(extras[0])
    tried = world.play(
        lambda s, k: actor.output(s, world.times[k]) + shares[:, None, None] * extras[:, k],
        len(shares),
    )
    returns = np.median(tried.returns, axis=1)
    is_affordable = returns >= returns[-1] - COST_OF_EXPLORING * abs(returns[-1])
    return np.asarray(shares[is_affordable.argmax()] * extras[0])


def search(world: World, actor: KernelNetwork) -> Controller | None:
    """Optimise random actions in the mean model. Returns the best plan, if it beats the actor."""
    rewards, shares = world.rewards, np.array([0, 1, 0.4, 0.1])[:, None, None]

    def following(plans: Paths, shares: Any) -> Controller:
        changes, gains, _ = newton_step(world, plans, world.expand(plans))
        moves = rewards.clip((base := rewards.clip(plans.actions)) + changes) - base

        def controller(states: Array, k: int) -> Array:
            errors = rewards.wrapped(states - plans.states[:, k])[..., None]
            return np.asarray(base[:, k] + shares * moves[:, k] + (gains[:, k] @ errors)[..., 0])

        return controller

    own = world.play(lambda s, k: actor.output(s, world.times[k]), noisy=False).chosen((0, 0))
    guesses = random_actions(world, action_size(world, world.model.states), PLANS)
    guesses[0], guesses[1], each = own.actions, 0, np.arange(PLANS)
    plans = world.play(lambda _, k: guesses[:, k], noisy=False).chosen(0)
    if plans.returns.max() == -np.inf:
        return None
    for _ in range(4 * world.args.iterations):
        before = plans.chosen(np.where(plans.returns > -np.inf, each, plans.returns.argmax()))
        tried = world.play(following(before, shares), len(shares), noisy=False)
        plans = tried.chosen((tried.returns.argmax(axis=0), each))
        if not np.median((plans.returns - before.returns) / np.abs(plans.returns)) > 1e-4:
            break
    best = plans.chosen([plans.returns.argmax()])
    is_better = best.returns[0] - own.returns > 0.02 * abs(best.returns[0])
    return following(best, 0) if is_better else None


def update(world: World, actor: KernelNetwork, critic: KernelNetwork, may_search: bool) -> float:
    """Improve the actor, and a rival that imitates a new plan. Keep the best, or the zero policy.

    Returns what the model predicts that it will earn.
    """
    sizes = ct_core.Sizes(world.d, world.m)
    blank = [NETWORKS[name](world.args, sizes) for name in ("actor", "critic")]
    rivals = [] if actor.is_blank else [[actor, critic]]
    plan = search(world, actor) if may_search or actor.is_blank else None
    if plan is not None or actor.is_blank:
        shake = 0.1 * action_size(world, world.model.states)
        paths = world.play(plan or (lambda *_: np.zeros(world.m)), shake=shake).chosen(0)
        paths = paths.chosen(paths.returns > np.quantile(paths.returns, 0.2, method="lower"))
        if len(paths.returns):
            rivals.append(rival := copy.deepcopy(blank))
            for network in rival:
                network.restart(paths.states, world.model.periods, world.horizon, world.rng)
            rival[0].displacement = world.fit(rival[0], paths, paths.actions, 1, RIDGES[:1])[0]
    for rival in rivals:
        improve(world, *rival)
    rivals.insert(0, blank)

    def each(states: Array, k: int) -> Array:
        pairs = zip(rivals, states, strict=True)
        return np.stack([rival[0].output(s, world.times[k]) for rival, s in pairs])

    returns = world.play(each, len(rivals)).returns
    gains = returns[best := returns.mean(axis=1).argmax()] - returns[0]
    # A gain must be clear, in the mean or, where a runaway's tail swamps that, on most paths.
    if not (gains.mean() > 3 * gains.std() / math.sqrt(len(gains)) or (gains > 0).mean() > 0.8):
        best = np.intp(0)
    for network, winner in zip((actor, critic), rivals[best], strict=True):
        network.load_state_dict(winner.state_dict())
    return float(returns[best].mean())


def play_round(run: ct_core.Run[Args, Any, Any]) -> list[dict[str, float]]:
    """One real episode for each seed, and what each learns from it. Returns their metrics."""
    envs, rngs = run.envs, (np.random.default_rng(g.initial_seed()) for g in run.generators)
    pairs = zip(run.networks["model"], rngs, strict=True)
    worlds = [World(model, envs, run.args, rng) for model, rng in pairs]
    states, actions = [envs.reset()[:, 0].double().numpy()], []
    extras = np.array([exploration(*s) for s in zip(worlds, run.actor, states[0], strict=True)])
    for k, time in enumerate(envs.times.tolist()):
        own = [actor.output(s, time) for actor, s in zip(run.actor, states[-1], strict=True)]
        actions.append(envs.clip(torch.tensor(own + extras[:, k], dtype=torch.float32)))
        states.append(envs.advance(actions[-1][:, None])[:, 0].double().numpy())
    if not envs.played().all():
        raise ct_core.BadInputError(
            "an episode ended before T, and this agent's model has no exits"
        )
    inputs = (torch.stack(actions, 1).double() + envs.info("exploration_noise")[:, 0]).numpy()
    rows = []
    for i, (world, path) in enumerate(zip(worlds, np.stack(states, 1), strict=True)):
        world.model.terminates = envs.terminated[i, 0].numpy()
        row = world.model.learn(path, inputs[i], envs)
        # Search after a surprise, and in rounds 1, 2, 4, 8 and so on.
        is_due = row["model_error"] > 1.5 * row["model_noise"] or (envs.update + 1).bit_count() == 1
        rows.append(row | {"predicted_return": update(world, run.actor[i], run.critic[i], is_due)})
    return rows


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, round by round. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=partial(check_env, args)) as run:
        while run.training:
            with run.next_update(), np.errstate(all="ignore"):  # a simulated path may overflow
                rows = play_round(run)
                run.log(**{name: np.array([row[name] for row in rows]) for name in rows[0]})
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
