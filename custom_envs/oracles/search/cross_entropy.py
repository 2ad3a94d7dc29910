"""Cross-entropy searches: sample, keep the best few, and sample around those."""

import contextlib
import itertools
import math
from collections.abc import Callable

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter, OutOfTimeError
from custom_envs.oracles.search.ilqr import Follower, roll_out
from custom_envs.sde import ControlAffineSystem
from custom_envs.sde.simulation import simulate

KNOTS, POPULATION, ROUNDS, ELITE = 16, 64, 6, 8
FEEDBACK_ROUNDS, FEEDBACK_PATHS = 25, 32
CONSTANT_ROUNDS = 12
FIRST_SCALES = np.geomspace(0.03, 30, POPULATION)  # a first round tries sizes far from the guess


def open_loop_guesses(
    meter: Meter,
    system: ControlAffineSystem,
    beta: float,
    starts: Array,
    action_sizes: Array,
    generator: np.random.Generator,
) -> Array:
    """(steps, starts, m) actions, each the best of a short search of its own.

    Iterative LQR alone would stay in the first local optimum, such as a pole that hangs.
    """
    count, knots = len(starts), min(KNOTS, system.steps)
    knot_of = np.arange(system.steps) * knots // system.steps
    spread = action_sizes * np.geomspace(1, 0.1, count)[:, None, None] * np.ones((knots, 1))

    def costs_of(samples: Array) -> Array:
        actions = system.u_nominal + samples.reshape(-1, knots, system.action_dim)
        every = np.tile(starts, (POPULATION, 1))
        costs = roll_out(system, beta, every, lambda _, step: actions[:, knot_of[step]])[2]
        return costs.reshape(POPULATION, -1)

    with meter.limit(meter.seconds_left / 3):
        best = _cross_entropy(costs_of, spread, ROUNDS, generator)
    return np.asarray(system.u_nominal + best[:, knot_of].swapaxes(0, 1))


def best_linear_feedback(
    system: ControlAffineSystem, beta: float, action_sizes: Array, generator: np.random.Generator
) -> Follower:
    """The best a = K (s - s0) + k in the noisy env."""
    idle, centre = system.u_nominal, system.x0_mean
    pushes = idle + action_sizes / 10 * generator.standard_normal((FEEDBACK_PATHS, len(idle)))
    pushed = simulate(system, beta, lambda _s, _step: pushes, FEEDBACK_PATHS).states
    distances = np.nanmedian(np.abs(pushed - centre), axis=(0, 1))
    units = np.append(np.where(distances > 0, distances, 1) * math.sqrt(system.state_dim), 1)
    seeds = itertools.count(2)

    def costs_of(samples: Array) -> Array:
        laws = samples[:, 0].repeat(FEEDBACK_PATHS, axis=0)

        def policy(state: Array, step: int) -> Array:
            errors = system.wrap(state - centre)
            return np.asarray(idle + laws[..., -1] + np.matvec(laws[..., :-1], errors))

        episodes = simulate(
            system, beta, policy, FEEDBACK_PATHS, record=False, seed=next(seeds), repeats=POPULATION
        )
        means = episodes.returns.reshape(POPULATION, 1, -1).mean(axis=2)
        return np.asarray(np.nan_to_num(-means, nan=np.inf))

    spread = action_sizes[None, :, None] / 10 / units
    (law,) = _cross_entropy(costs_of, spread, FEEDBACK_ROUNDS, generator, FIRST_SCALES)
    return Follower.linear(system, idle + law[:, -1], law[:, :-1])


def best_constant(
    system: ControlAffineSystem, beta: float, action_sizes: Array, generator: np.random.Generator
) -> Array:
    """The best (m,) action to hold in the noisy env."""

    def costs_of(samples: Array) -> Array:
        actions = system.u_nominal + samples[:, 0].repeat(FEEDBACK_PATHS, axis=0)
        episodes = simulate(
            system, beta, lambda *_: actions, FEEDBACK_PATHS, record=False, repeats=POPULATION
        )
        means = episodes.returns.reshape(POPULATION, 1, -1).mean(axis=2)
        return np.asarray(np.nan_to_num(-means, nan=np.inf))

    spread = action_sizes[None] / 10
    (change,) = _cross_entropy(costs_of, spread, CONSTANT_ROUNDS, generator, FIRST_SCALES)
    return system.clipped(system.u_nominal + change)


def _cross_entropy(
    costs_of: Callable[[Array], Array],
    spread: Array,
    rounds: int,
    generator: np.random.Generator,
    scales: Array | float = 1.0,
) -> Array:
    """The best sample of each search, once the rounds or the time are up.

    `spread` has the searches as its first axis, and `scales` widens each sample of the first round.
    """
    best = mean = np.zeros_like(spread)
    with contextlib.suppress(OutOfTimeError):
        for _ in range(rounds):
            normals = generator.standard_normal((POPULATION, *spread.shape))
            samples = mean + spread * (scales * normals.T).T
            samples[0], samples[1] = best, mean
            elite = samples[costs_of(samples).argsort(axis=0)[:ELITE], np.arange(len(spread))]
            # Around the old mean, so that a search that is still moving keeps its stride.
            stride = np.sqrt(np.square(elite - mean).mean(axis=0))
            best, mean, spread, scales = elite[0], elite.mean(axis=0), (spread + stride) / 2, 1.0
    return best
