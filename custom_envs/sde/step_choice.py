"""What integrator="auto" resolves to: the cheapest step that simulates the SDE to about 1%."""

import contextlib
import functools
import hashlib
import math
import pickle
from typing import Any

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.integrators import clipped
from custom_envs.sde.simulation import (
    Episodes,
    StepPolicy,
    action_sizes,
    holding,
    moments,
    simulate,
    state_sizes,
)
from custom_envs.sde.system import EULER, ControlAffineSystem, Step
from custom_envs.sde.units import in_own_units

# Each is just above what Euler's step misses in the paper's problem, whose optimum it has to 1%.
RETURN_TOLERANCE = 0.012
STATE_TOLERANCE = 0.008
ONE_STEP_TOLERANCE = 0.00501  # of a linear plant's matrices
SEEN = 0.5  # of a Runge-Kutta step's error: the finer step may have the rest
SUBSTEPS, FINE_NOISE = (1, 2, 4, 8, 16, 32, 64), 16

# Each group of trial episodes has random actions that would move the state by so many times its
# size. The first is all but idle: its jitter parts the paths of a chaotic system, whose single
# paths no two steps agree on.
PUSHES = (1e-3, 1.0, 10.0)
KNOTS = 8  # an action is held for T / 8, T / 4, T / 2 or T
USUAL_PATHS, FEWEST_PATHS, SAMPLES = 64, 8, 6400  # of a group: a short episode gets more paths
MAX_PRODUCTS = 2**24  # of matrix entries in a group
MOST_STEPS = 400  # a longer episode is judged on a coarser clock
FIRST_ORDER_RANGE = 0.2  # up to this error, that of Euler's step is proportional to its length
STANDARD_ERRORS = 2.5
PROBES, MAX_PROBED_ENTRIES = 1024, 2**18

_chosen: dict[bytes, Step] = {}


def choose_step(system: ControlAffineSystem) -> Step:
    """Euler's step if it is enough, and else the exact one or as few Runge-Kutta steps as do."""
    if (dynamics := system.linear_dynamics()) is not None:
        in_one_step, built_up = _linear_errors(dynamics, system.dt, system.T)
        is_enough = in_one_step <= ONE_STEP_TOLERANCE and in_one_step + built_up <= STATE_TOLERANCE
        return EULER if is_enough else Step("exact", 1)
    # Each copy in a vector env, and each run of a sweep, would play the same trial episodes.
    if (key := _behaviour(system)) is None:
        return _chosen_by_episodes(system)
    if key not in _chosen:
        _chosen[key] = _chosen_by_episodes(system)
    return _chosen[key]


@np.errstate(all="ignore")
def _behaviour(system: ControlAffineSystem) -> bytes | None:
    """A digest of the settings, and of the functions near and far. None if one of them fails."""
    d, m, generator = system.state_dim, system.action_dim, np.random.default_rng(0)
    count = int(np.clip(MAX_PROBED_ENTRIES // (d * (d + m)), 2, PROBES))
    reach = np.geomspace(0.01, 100, count)[:, None]
    size = np.abs(system.x0_mean) + system.x0_std
    offsets = reach * np.where(size > 0, size, 1) * generator.standard_normal((count, d))
    action = clipped(system, system.u_nominal + reach * generator.standard_normal((count, m)))
    names = "dt", "steps", "noise_dt", "continuing", "exp_noise", "u_min", "u_max", "periods"
    parts = [getattr(system, name) for name in (*names, "x0_mean", "x0_std", "u_nominal")]
    try:
        system = system.at(system.time_of(generator.uniform(0, system.steps, count)))
        state = system.wrap(system.x0_mean + offsets)
        parts += [system.drift(state), system.control_matrix(state), system.exits(state)]
        parts += [system.controlled_diffusion(state, action), system.reward_rate(state, action)]
        parts += [system.terminal_reward(state), system.exit_reward(state)]
        return hashlib.sha256(pickle.dumps(parts)).digest()
    except Exception:
        return None


def _chosen_by_episodes(system: ControlAffineSystem) -> Step:
    rescaled = system
    with contextlib.suppress(Exception):
        rescaled, _ = in_own_units(system)
    # A user's function need not exist in the states to which only a hard push leads.
    for groups in range(len(PUSHES), 0, -1):
        with contextlib.suppress(Exception):
            return _judged_by_episodes(rescaled, PUSHES[:groups])
    return Step("runge-kutta", 1)  # the function's own error shows in the episode that meets it


@np.errstate(all="ignore")
def _linear_errors(dynamics: LinearDynamics, dt: float, T: float) -> tuple[float, float]:
    """The relative errors of Euler's step: what one step misses, and what builds up over T.

    A step misses A M dt / 2 of each of M = A, B and Sigma. Each entry counts by itself, since a
    controller may lean on any of them. The exact step costs no more, so it is cheap to be strict.
    """
    inputs = np.hstack(dynamics)
    missed = np.abs(dynamics.A @ inputs) * dt / 2
    in_one_step = np.max(missed / np.abs(inputs), where=missed != 0, initial=0)
    fastest = np.linalg.norm(dynamics.A, np.inf)
    return float(in_one_step), float(fastest**2 * dt * T / 2)


@np.errstate(all="ignore")
def _judged_by_episodes(system: ControlAffineSystem, pushes: tuple[float, ...]) -> Step:
    """Play each step beside a finer one, on the same Brownian paths."""
    trial = system.coarsened(MOST_STEPS).altered(exploration="white")
    stride = trial.dt / system.dt
    products = trial.steps * trial.state_dim * (trial.state_dim + trial.action_dim)
    wanted = max(USUAL_PATHS, SAMPLES // trial.steps)
    paths = int(np.clip(MAX_PRODUCTS // products, FEWEST_PATHS, wanted))
    policy = _random_pushes(trial, np.repeat(pushes, paths))

    @functools.cache
    def play(step: Step, noise_substeps: int) -> Episodes:
        stepped, count = trial.altered(**step._asdict()), len(pushes) * paths
        return simulate(stepped, 0, policy, count, refinement=noise_substeps // step.substeps)

    def excess(step: Step, finer: int) -> float:
        reference = play(Step("runge-kutta", finer), finer)
        return _excess(trial, play(step, finer), reference, len(pushes))

    if excess(EULER, 2) <= min(stride, FIRST_ORDER_RANGE / STATE_TOLERANCE):
        return EULER
    at_rest = trial.x0_mean[None], trial.u_nominal[None]
    name = "controlled_diffusion" if trial.has_controlled_diffusion else "diffusion"
    is_noisy = any(now.controlled_diffusion(*at_rest).any() for now in moments(trial, name))
    for substeps in SUBSTEPS:
        # Held noise makes errors of either sign, so two coarse steps may agree by chance.
        finer = max(2 * substeps, FINE_NOISE) if is_noisy and substeps > 1 else 2 * substeps
        if excess(Step("runge-kutta", substeps), finer) <= SEEN:
            break
    return Step("runge-kutta", system.substeps_on_noise_grid(math.ceil(substeps / stride)))


def _random_pushes(system: ControlAffineSystem, strengths: Array) -> StepPolicy:
    """Open-loop actions, with one of the `strengths` for each path."""
    idle = system.u_nominal
    calm = system.altered(integrator="runge-kutta", substeps=1)
    drifting = simulate(calm, 0, holding(idle), FEWEST_PATHS)
    sizes = action_sizes(system, state_sizes(system, drifting))
    widest = np.maximum(system.u_max - idle, idle - system.u_min)
    reach = np.minimum(strengths[:, None] * sizes, np.minimum(strengths[:, None], 1) * widest)
    knots = idle + reach * np.random.default_rng(0).uniform(-1, 1, (KNOTS, *reach.shape))
    paths = np.arange(len(strengths))
    holds = 2 ** (paths % 4)
    return lambda _, step: knots[step * KNOTS // system.steps // holds, paths]


def _excess(system: ControlAffineSystem, ours: Episodes, finer: Episodes, groups: int) -> float:
    """The largest error in any group's states or returns, as a multiple of its tolerance.

    Errors are those of means over the paths, as a step need only have the right law.
    """
    if not np.isfinite(finer.states[1]).any():
        return math.inf
    if (np.isnan(ours.returns) & np.isfinite(finer.returns)).mean() > RETURN_TOLERANCE:
        return math.inf  # the step overflows where the SDE does not
    errors: list[float | Array] = []
    for rows in np.split(np.arange(len(ours.returns)), groups):
        state_error = _state_error(system, ours.states[:, rows], finer.states[:, rows])
        size = _median(np.ma.masked_invalid(finer.sizes[rows])) or 1.0
        changes = np.arcsinh((ours.returns[rows] - finer.returns[rows]) / size)
        errors += [state_error / STATE_TOLERANCE, _beyond_chance(changes, 0) / RETURN_TOLERANCE]
    return float(np.max(np.array(errors)))


def _state_error(system: ControlAffineSystem, ours: Array, finer: Array) -> float:
    """How far the centre or the spread of (steps, paths, d) states is off, for their size."""
    ours, finer = (np.ma.masked_invalid(_unwound(system, x)) for x in (ours, finer))
    excursions = np.ma.sqrt(np.square(finer - _median(finer, axis=(0, 1))).mean(axis=0))
    size = _median(excursions, axis=0) + 1e-9 * _median(np.abs(finer), axis=(0, 1))
    centre = _median(finer, axis=1, keepdims=True)
    # Far out, this compares logarithms, so that a path that escapes does not outweigh the others.
    ours, finer = (np.arcsinh(((x - centre) / size).filled(np.nan)) for x in (ours, finer))
    differences = np.array([ours - finer, np.abs(ours) - np.abs(finer)])
    at_each_step = np.sqrt(np.square(_beyond_chance(differences, axis=2)).mean(axis=1))
    # A stiff plant forgets its noise at once, so that only all the steps together show its error.
    throughout = _beyond_chance(np.ma.masked_invalid(differences).mean(axis=1), axis=1)
    return float(max(at_each_step.max(), throughout.max()))


def _median(masked: Any, **options: Any) -> Any:
    return np.ma.median(masked, **options)  # type: ignore[no-untyped-call]


def _unwound(system: ControlAffineSystem, states: Array) -> Array:
    """(steps, paths, d) states in which an angle makes no jumps."""
    moves = np.diff(states, axis=0)
    moves = system.wrap(moves.reshape(-1, system.state_dim)).reshape(moves.shape)
    return np.concat([states[:1], states[:1] + moves.cumsum(axis=0)])


def _beyond_chance(differences: Array, axis: int) -> Array:
    """The part of the mean's size that sampling does not explain. NaNs are left out."""
    known = np.ma.masked_invalid(differences)
    chance = STANDARD_ERRORS * known.std(axis) / np.sqrt(known.count(axis))
    return np.asarray(np.ma.filled(np.ma.maximum(np.abs(known.mean(axis)) - chance, 0), 0.0))
