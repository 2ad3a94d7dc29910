"""The flow of ds/dt = g(s) + h(s) u + f over one substep, for inputs u and f that are held.

Each row takes the classical Runge-Kutta step, and halves it for as long as its own error is too
large. So a state where the plant is stiff is integrated stably whenever an episode gets there, and
a row's result does not depend on the other rows.
"""

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.system import ControlAffineSystem, matvec

MOST_HALVINGS = 10
# A piece's error is measured against the distance that its first velocities would cover. This share
# keeps a whole substep under 0.8 time constants of the fastest mode.
ACCURATE = 0.01
# Shorter pieces are allowed more, up to the share that keeps them stable. That lets a jump in the
# drift pass too, such as dry friction's, whose error no halving reduces below a third.
STABLE = 0.4
UNSEEN = 1e-7  # of the state: an observation, in float32, does not show it


def flow(
    system: ControlAffineSystem,
    state: Array,
    control: Array,
    forcing: Array,
    length: float,
    halvings: int = 0,
) -> Array:
    """The (N, d) states after `length`, which is a substep that has been halved so many times."""

    def velocity(point: Array) -> Array:
        point = system.wrap(point.copy())
        return system.drift(point) + matvec(system.control_matrix(point), control) + forcing

    k1 = velocity(state)
    k2 = velocity(state + length / 2 * k1)
    k3 = velocity(state + length / 2 * k2)
    k4 = velocity(state + length * k3)
    after = state + length / 6 * (k1 + 2 * (k2 + k3) + k4)
    # A path may leave the states in which the functions exist, as through an exit. It then stops
    # just outside, where the episode ends or the next step names the function.
    if halvings and np.isnan(after).any():
        after = np.where(np.isnan(k1).any(axis=1, keepdims=True), state, after)
    if halvings == MOST_HALVINGS:
        return np.where(np.isnan(after).any(axis=1, keepdims=True), state + length * k1, after)

    # With the velocity at the end in place of k4, the rule has one order less.
    error = length / 6 * np.abs(velocity(after) - k4)
    distance = length * np.maximum(np.abs(k1), np.abs(k2))
    allowed = min(ACCURATE * 4**halvings, STABLE) * distance + UNSEEN * np.abs(state)
    if (is_fine := error < allowed + np.finfo(float).tiny).all():
        return after
    rows = np.flatnonzero(~is_fine.all(axis=1) & np.isfinite(k1).all(axis=1))
    if len(rows):
        half = (control[rows], forcing[rows], length / 2, halvings + 1)
        midway = flow(system, state[rows], *half)
        after[rows] = flow(system, midway, *half)
    return after
