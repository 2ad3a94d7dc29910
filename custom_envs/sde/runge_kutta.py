"""The flow of ds/dt = g(s) + h(s) u + f over one substep, for inputs u and f that are held.

Each row takes the classical Runge-Kutta step, and halves it for as long as its own error is too
large. So a state where the plant is stiff is integrated stably whenever an episode gets there, and
a row's result does not depend on the other rows.
"""

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later, of_rows

MOST_HALVINGS = 10
# A piece's error is measured against the distance that its first velocities would cover. This share
# keeps a whole substep under 0.8 time constants of the fastest mode.
ACCURATE = 0.01
# Shorter pieces are allowed more, up to the share that keeps them stable. That lets a jump in the
# drift pass too, such as dry friction's, whose error no halving reduces below a third.
STABLE = 0.4
INSET = 1e-9  # of a piece: a jump in time at one of its ends belongs to the neighbouring piece
UNSEEN = 1e-7  # of the state: an observation, in float32, does not show it


def flow(
    system: ControlAffineSystem,
    state: Array,
    control: Array,
    forcing: Array,
    length: float,
    time: Time,
    halvings: int = 0,
) -> Array:
    """The (N, d) states after `length`, which is a substep that has been halved so many times."""

    def velocity(then: ControlAffineSystem, point: Array) -> Array:
        point = system.wrap(point.copy()) if system.wraps else point
        return then.velocity(point, control) + forcing

    start = middle = end = system
    if system.dynamics_depend_on_time:
        start, middle, end = (system.at(later(time, x * length)) for x in (INSET, 0.5, 1 - INSET))
    k1 = velocity(start, state)
    k2 = velocity(middle, state + length / 2 * k1)
    k3 = velocity(middle, state + length / 2 * k2)
    k4 = velocity(end, state + length * k3)
    after = state + length / 6 * (k1 + 2 * (k2 + k3) + k4)
    # A path may leave the states in which the functions exist, as through an exit. It then stops
    # just outside, where the episode ends or the next step names the function.
    if halvings and np.isnan(after).any():
        after = np.where(np.isnan(k1).any(axis=1, keepdims=True), state, after)
    if halvings == MOST_HALVINGS:
        return np.where(np.isnan(after).any(axis=1, keepdims=True), state + length * k1, after)

    # With the velocity at the end in place of k4, the rule has one order less.
    error = length / 6 * np.abs(velocity(end, after) - k4)
    distance = length * np.maximum(np.abs(k1), np.abs(k2))
    allowed = min(ACCURATE * 4**halvings, STABLE) * distance + UNSEEN * np.abs(state)
    if (is_fine := error < allowed + np.finfo(float).tiny).all():
        return after
    rows = np.flatnonzero(~is_fine.all(axis=1) & np.isfinite(k1).all(axis=1))
    if len(rows):
        half = control[rows], forcing[rows], length / 2
        time = of_rows(time, rows)
        midway = flow(system, state[rows], *half, time, halvings + 1)
        after[rows] = flow(system, midway, *half, later(time, length / 2), halvings + 1)
    return after
