"""Improve a controller under the real noise, by the gradient of simulated returns.

A small network corrects the controller's actions. On a simulated path with its noise held fixed,
the return's derivatives follow backwards from lambda_K = the terminal reward's gradient:

    (q_s, q_a) = gamma^k dt grad r(s_k, a_k) + lambda_{k+1} d s_{k+1} / d(s_k, a_k)
    lambda_k = q_s + q_a d policy / ds

q_a is the gradient in the action, and the network's weights get theirs from it.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter, OutOfTimeError
from custom_envs.oracles.offer import NoOracleError
from custom_envs.oracles.search.ilqr import Follower
from custom_envs.sde import ControlAffineSystem, Simulator
from custom_envs.sde.simulation import Episodes, at_the_end, simulate

MAX_SIZE = 96  # d + m: differences in more directions leave time for too few updates
HIDDEN = 96
PATHS, CHECK_PATHS = 64, 512
FIRST_UPDATES, MOST_UPDATES = 12, 48  # in a round: each success doubles them
SETBACKS = 2  # rounds without progress, after which it ends
RATES = 0.04, 0.01  # Adam's first steps, for the hidden and the output weights
SLOWDOWN = 3  # their fall after a round without progress
MOMENTUM, MEMORY = 0.8, 0.98  # Adam's two decays, both short as there are few updates
LEAST_GAIN = 2e-3  # of the rewards' size, for a round to count as progress
# As shares of a coordinate's spread. The reward's is wide, so that a path near a jump feels it.
STEP_NUDGE, REWARD_NUDGE = 1e-5, 0.05
LARGEST_PATH = 10  # times the upper quartile: a path that is about to escape has a huge gradient
SECONDS_PER_STEP = 4e-4  # of a batch, in the network: forwards and backwards


class Corrected:
    """`base`, plus a network of the state and the time with one hidden layer of ReLUs."""

    def __init__(
        self, system: ControlAffineSystem, base: Follower, seen: Episodes, action_sizes: Array
    ) -> None:
        self._system, self._base = system, base
        states = seen.states.reshape(-1, system.state_dim)
        self._centre = np.nanmedian(states, axis=0)
        self.state_spread = _spread(system.wrap(states - self._centre), np.abs(self._centre) / 10)
        actions = seen.actions.reshape(-1, system.action_dim)
        usual = _spread(actions - np.median(actions, axis=0), 0 * action_sizes)
        self.action_spread = np.maximum(usual, action_sizes / 30)

        generator, inputs = np.random.default_rng(0), self._features(states[:1], 0).shape[1]
        self.first = generator.standard_normal((inputs, HIDDEN)) / math.sqrt(inputs)
        self.second = np.zeros((HIDDEN + inputs, system.action_dim))

    def __call__(self, state: Array, step: int) -> Array:
        correction = self.action_spread * (self._layer(self._features(state, step)) @ self.second)
        return self._system.clipped(self._base.unclipped(state, step) + correction)

    def linearised(self, states: Array) -> tuple[Array, Callable[[Array], list[Array]]]:
        """The (steps, N, m, d) gains along paths, and a map of action slopes to the weights'."""
        (steps, count, d), m = states.shape, len(self.action_spread)
        features = np.concat([self._features(state, step) for step, state in enumerate(states)])
        layer = self._layer(features)
        is_on = (layer[:, :HIDDEN] > 0).astype(np.float64)
        hidden, linear = self.second[:HIDDEN], self.second[HIDDEN : HIDDEN + d]
        by_unit = np.einsum("hm,dh->hmd", hidden, self.first[:d]).reshape(HIDDEN, -1)
        gains = (is_on @ by_unit).reshape(steps, count, m, d) + linear.T
        gains *= self.action_spread[:, None] / self.state_spread
        gains += [self._base.gains(state, step) for step, state in enumerate(states)]

        def of_weights(slopes: Array) -> list[Array]:
            of_output = (slopes * self.action_spread).reshape(-1, m)
            return [features.T @ (is_on * (of_output @ hidden.T)), layer.T @ of_output]

        return gains, of_weights

    def _features(self, state: Array, step: int) -> Array:
        """The state in units of its spread, a constant, and the time, most finely near the end."""
        system, d = self._system, state.shape[1]
        left = 1.0 if system.continuing else 1 - step / system.steps
        features = np.empty((len(state), d + 4))
        features[:, :d] = system.wrap(state - self._centre) / self.state_spread
        features[:, d:] = 1, 2 * left - 1, 2 * math.exp(-5 * left), 2 * math.exp(-25 * left)
        return features

    def _layer(self, features: Array) -> Array:
        """The hidden units, and the features themselves for a linear part."""
        return np.concat([np.maximum(features @ self.first, 0), features], axis=1)


def polish(
    meter: Meter, system: ControlAffineSystem, beta: float, base: Follower, action_sizes: Array
) -> Corrected:
    """Rounds of Adam, until they gain no more or the time is up. Returns the best round's end."""
    if system.state_dim + system.action_dim > MAX_SIZE:
        raise NoOracleError(f"polishing takes d + m up to {MAX_SIZE}")
    seen = simulate(system, beta, base, CHECK_PATHS, seed=3)
    best, record = Corrected(system, base, seen, action_sizes), seen.mean
    updates, setbacks, seeds = FIRST_UPDATES, 0, itertools.count(4)
    with contextlib.suppress(OutOfTimeError):
        while setbacks < SETBACKS and updates:
            began, policy = meter.seconds, copy.copy(best)
            optimisers = [_Adam(rate / SLOWDOWN**setbacks, updates) for rate in RATES]
            for seed in itertools.islice(seeds, updates):
                meter.spend(SECONDS_PER_STEP * system.steps)
                first, second = _gradients(system, beta, policy, seed)
                policy.first = policy.first + optimisers[0].step(first)
                policy.second = policy.second + optimisers[1].step(second)
            checked = simulate(system, beta, policy, CHECK_PATHS, record=False, seed=3)
            has_progressed = checked.mean - record > LEAST_GAIN * min(checked.size, checked.swing)
            if checked.mean > record:
                best, record = policy, checked.mean
            affordable = int(0.9 * updates * meter.seconds_left / (meter.seconds - began))
            updates = min(updates * (1 + has_progressed), MOST_UPDATES, affordable)
            setbacks += not has_progressed
    return best


class _Adam:
    """For one round of so many `updates`, which sets out gently and comes to rest."""

    def __init__(self, rate: float, updates: int) -> None:
        self._rates = iter(rate * np.sin(np.linspace(0, np.pi, updates + 2))[1:])
        self._mean: Array | float = 0.0
        self._square: Array | float = 0.0
        self._weight = 0.0  # of all the squares so far

    def step(self, gradient: Array) -> Array:
        self._mean = MOMENTUM * self._mean + (1 - MOMENTUM) * gradient
        self._square = MEMORY * self._square + (1 - MEMORY) * gradient**2
        self._weight = MEMORY * self._weight + (1 - MEMORY)
        size = np.sqrt(self._square / self._weight) + np.finfo(float).tiny
        return np.asarray(next(self._rates) * self._mean / size)


def _gradients(
    system: ControlAffineSystem, beta: float, policy: Corrected, seed: int
) -> list[Array]:
    """The gradient of a batch's returns in the network's two weights."""
    episodes, d = simulate(system, beta, policy, PATHS, seed=seed), system.state_dim
    steps = np.arange(system.steps)[:, None]
    played = (steps < episodes.lengths) & np.isfinite(episodes.returns)
    states = np.where(played[..., None], episodes.states[:-1], system.x0_mean)
    actions = system.clipped(episodes.actions)
    spreads = np.concat([policy.state_spread, policy.action_spread])
    rewards, moves = _derivatives(system, states, actions, episodes.normals, spreads)
    discounts = np.exp(-beta * system.dt * steps[:, 0])

    at_T = played[-1] & ~at_the_end(system).exits(np.nan_to_num(episodes.states[-1]))
    last = np.where(at_T[:, None], episodes.states[-1], system.x0_mean)
    costate = (
        discounts[-1] * at_T[:, None] * _terminal_slopes(at_the_end(system), last, spreads[:d])
    )
    gains, of_weights = policy.linearised(states)
    # At the clip the action does not follow the state, but it can still be drawn back inside.
    at_low, at_high = actions <= system.u_min, actions >= system.u_max
    gains[at_low | at_high] = 0
    rewards *= (discounts[:, None] * system.dt * played)[..., None]
    moves *= played[..., None, None]
    of_actions = np.empty_like(actions)
    for step in reversed(range(system.steps)):
        slopes = _tamed(rewards[step] + np.matvec(moves[step], costate), spreads)
        of_actions[step] = slopes[:, d:]
        costate = slopes[:, :d] + np.vecmat(slopes[:, d:], gains[step])
    return of_weights(of_actions * ~np.where(of_actions > 0, at_high, at_low))


def _derivatives(
    system: ControlAffineSystem, states: Array, actions: Array, normals: Array, spreads: Array
) -> tuple[Array, Array]:
    """The reward's (steps, N, d + m) gradients, and the step's (steps, N, d + m, d) Jacobians."""
    d, shape = system.state_dim, (*states.shape[:2], len(spreads))
    points = np.concat([states, actions], axis=2).reshape(-1, len(spreads))
    normals = normals.reshape(len(points), -1)
    time = system.time_of(np.arange(len(states)).repeat(states.shape[1]))

    def reward(point: Array) -> Array:
        return system.at(time).reward_rate(system.wrap(point[:, :d].copy()), point[:, d:])

    def step(point: Array) -> Array:
        return Simulator(system).step(system.wrap(point[:, :d].copy()), point[:, d:], normals, time)

    after, rewards, moves = step(points), [], []
    for axis, unit in enumerate(np.diag(spreads)):
        above, below = points + REWARD_NUDGE * unit, points - REWARD_NUDGE * unit
        above[:, d:], below[:, d:] = system.clipped(above[:, d:]), system.clipped(below[:, d:])
        rewards.append((reward(above) - reward(below)) / (above - below)[:, axis])
        moved = system.wrap(step(points + STEP_NUDGE * unit) - after)
        moves.append(moved / (STEP_NUDGE * spreads[axis]))
    return np.stack(rewards, axis=1).reshape(shape), np.stack(moves, axis=1).reshape(*shape, d)


def _terminal_slopes(system: ControlAffineSystem, states: Array, spreads: Array) -> Array:
    changes = [
        system.terminal_reward(system.wrap(states + nudge))
        - system.terminal_reward(system.wrap(states - nudge))
        for nudge in REWARD_NUDGE * np.diag(spreads)
    ]
    return np.asarray(np.column_stack(changes) / (2 * REWARD_NUDGE * spreads))


def _tamed(slopes: Array, spreads: Array) -> Array:
    """(N, d + m) `slopes`, with the largest rows cut down, and those that are not finite zero."""
    sizes = np.abs(slopes) @ spreads
    is_felt = (sizes > 0) & (sizes < np.inf)
    felt = np.sort(sizes[is_felt])
    largest = LARGEST_PATH * felt[3 * len(felt) // 4] if len(felt) else 0
    return np.where(is_felt[:, None], slopes * np.minimum(1, largest / sizes)[:, None], 0)


def _spread(deviations: Array, fallback: Array) -> Array:
    """A size that few of each column's entries exceed. A column of zeros takes `fallback`, or 1."""
    size = np.nanquantile(np.abs(deviations), 0.8, axis=0)
    return np.where(size > 1e-9 * fallback, size, np.where(fallback > 0, fallback, 1))
