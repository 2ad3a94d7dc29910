"""Cross-entropy searches: sample, keep the best few, and sample around those."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.episodes import StepPolicy, simulate
from custom_envs.oracles.planner.ilqr import roll_out
from custom_envs.sde import ControlAffineSystem

KNOTS, POPULATION, ROUNDS, ELITE = 16, 64, 6, 8
FEEDBACK_ROUNDS, FEEDBACK_PATHS = 25, 96


def open_loop_guesses(
    system: ControlAffineSystem, beta: float, starts: Array, generator: np.random.Generator
) -> Array:
    """(steps, starts, m) actions, each the best of a short search of its own.

    Iterative LQR alone would stay in the first local optimum, such as a pole that hangs.
    """
    count, knots = len(starts), min(KNOTS, system.steps)
    knot_of = np.arange(system.steps) * knots // system.steps
    size = _action_size(system) * np.geomspace(1, 0.1, count)[:, None, None]

    def costs_of(samples: Array) -> Array:
        flat = samples.reshape(-1, knots, system.action_dim)
        every = np.tile(starts, (POPULATION, 1))
        return roll_out(system, beta, every, lambda _, step: flat[:, knot_of[step]])[2].reshape(
            POPULATION, -1
        )

    best = _cross_entropy(costs_of, size * np.ones((count, knots, 1)), ROUNDS, generator)
    return best[:, knot_of].swapaxes(0, 1)


def best_linear_feedback(
    system: ControlAffineSystem, beta: float, generator: np.random.Generator
) -> StepPolicy:
    """The best a = K (s - s0) + k in the noisy env, where exits and risk show."""
    d, m, centre = system.state_dim, system.action_dim, system.x0_mean
    idle = simulate(system, beta, lambda s, _: np.zeros((len(s), m)), FEEDBACK_PATHS).states
    spread = np.nanstd(idle, axis=(0, 1))
    size = _action_size(system)[:, None] / np.append(
        np.where(spread > 0, spread, 1) * math.sqrt(d), 1
    )
    seeds = itertools.count(2)

    def costs_of(samples: Array) -> Array:
        policy = partial(_affine, samples[:, 0].repeat(FEEDBACK_PATHS, axis=0), centre)
        options = {"record": False, "seed": next(seeds), "repeats": POPULATION}
        returns = simulate(system, beta, policy, FEEDBACK_PATHS, **options).returns  # type: ignore[arg-type]
        return np.asarray(
            np.nan_to_num(-returns.reshape(POPULATION, 1, -1).mean(axis=2), nan=np.inf)
        )

    return partial(
        _affine, _cross_entropy(costs_of, size[None], FEEDBACK_ROUNDS, generator), centre
    )


def _affine(laws: Array, centre: Array, state: Array, step: int) -> Array:
    return np.asarray(np.matvec(laws[..., :-1], state - centre) + laws[..., -1])


def _cross_entropy(
    costs_of: Callable[[Array], Array], spread: Array, rounds: int, generator: np.random.Generator
) -> Array:
    """The best sample of each search. `spread` has the searches as its first axis."""
    mean, searches = np.zeros_like(spread), np.arange(len(spread))
    best = mean
    for _ in range(rounds):
        samples = mean + spread * generator.standard_normal((POPULATION, *spread.shape))
        samples[0], samples[1] = best, mean
        elite = samples[costs_of(samples).argsort(axis=0)[:ELITE], searches]
        best, mean, spread = elite[0], elite.mean(axis=0), 0.3 * spread + 0.7 * elite.std(axis=0)
    return best


def _action_size(system: ControlAffineSystem) -> Array:
    """Most of the way to the clip, or what would move the state by ten times its size within T."""
    reach = np.abs(system.x0_mean).max() + system.x0_std.max() or 1.0
    gain = np.abs(system.control_matrix(system.x0_mean[None])[0]).max(axis=0) * system.T
    moving = 10 * reach / np.where(gain > 0, gain, reach)
    return np.asarray(np.minimum(0.7 * np.maximum(system.u_max, -system.u_min), moving))
