"""What integrator="auto" resolves to. Only a linear plant's error is the same in every state."""

import math
from dataclasses import replace

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.adaptive import EPISODE_TOLERANCE, ONE_STEP_TOLERANCE, euler_tolerance
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.stepping import EULER, Step
from custom_envs.sde.system import ControlAffineSystem

LONGEST_SUBSTEP = 0.35  # time constants of the fastest mode: held noise is then good to 1%
NOISE_CHANGE = 0.01  # of a diffusion that depends on the time, within a substep
MOST_SUBSTEPS = 64
MOST_TIMES = 400  # at which matrices that depend on the time are read


def choose_step(system: ControlAffineSystem) -> Step:
    """The cheapest step that simulates the SDE to about 1%."""
    if not system.is_linear:
        return Step("adaptive", 1)
    if system.linear_dynamics is None:
        return Step("runge-kutta", _substeps_in_time(system))
    in_one_step, built_up = _linear_errors(system.linear_dynamics, system.dt, system.T)
    is_enough = in_one_step <= ONE_STEP_TOLERANCE and in_one_step + built_up <= EPISODE_TOLERANCE
    return EULER if is_enough else Step("exact", 1)


@np.errstate(all="ignore")
def with_a_fixed_step(system: ControlAffineSystem, states: Array) -> ControlAffineSystem:
    """For a method that needs a step's law: one that resembles the adaptive step at `states`."""
    if system.integrator != "adaptive":
        return system
    visited = states[np.isfinite(states).all(axis=-1)]
    sample = visited[:: 1 + len(visited) // MOST_TIMES]
    time_constants = _fastest_rates(system.at(system.time_of(0)), sample) * system.dt
    is_slow = time_constants.max() / 2 <= euler_tolerance(system.span)
    if is_slow and not system.dynamics_depend_on_time:
        return replace(system, integrator="euler")
    substeps = _substeps(float(np.median(time_constants)))
    return replace(system, integrator="runge-kutta", substeps=substeps)


def _fastest_rates(system: ControlAffineSystem, states: Array) -> Array:
    """For each state, the largest size of an eigenvalue of the velocity's Jacobian."""
    count, d = states.shape
    nudges = 1e-4 * (1 + np.abs(states))[:, :, None] * np.eye(d)
    control = np.tile(system.u_nominal, (count * d, 1))
    above, below = (
        system.velocity((states[:, None] + side * nudges).reshape(-1, d), control)
        for side in (1, -1)
    )
    jacobians = (above - below).reshape(count, d, d) / (2 * nudges.sum(axis=2, keepdims=True))
    return np.asarray(np.abs(np.linalg.eigvals(np.nan_to_num(jacobians))).max(axis=1))


def _substeps(time_constants: float) -> int:
    return int(np.clip(np.ceil(time_constants / LONGEST_SUBSTEP), 1, MOST_SUBSTEPS))


def _substeps_in_time(system: ControlAffineSystem) -> int:
    """For linear dynamics whose matrices depend on the time."""
    origin = np.zeros((1, system.state_dim))
    rates, changes, sizes = [], [], []
    for step in np.unique(np.linspace(0, system.steps - 1, MOST_TIMES).round()):
        now, soon = (system.at(system.time_of(step + share)) for share in (0, 0.5))
        rates += [_fastest_rates(own, origin)[0] for own in (now, soon)]
        first, second = (own.diffusion_matrix(origin) for own in (now, soon))
        changes.append(2 * np.linalg.norm(second - first))
        sizes.append(np.linalg.norm(first))
    noise_change = np.mean(changes) / (np.mean(sizes) or math.inf)
    least = _substeps(max(max(rates) * system.dt, LONGEST_SUBSTEP * noise_change / NOISE_CHANGE))
    if system.noise_dt is None:
        return least
    draws = round(system.dt / system.noise_dt)  # which the substeps must divide
    return next((count for count in range(least, draws) if draws % count == 0), draws)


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
