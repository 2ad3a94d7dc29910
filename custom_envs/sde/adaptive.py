"""A step that tests its own error, and so is good to about 1% from any state.

A row keeps Euler's step if the velocity at its end is about that at its start. Otherwise those two
velocities are the first stages of a Runge-Kutta rule of order 4, with the nodes 0, 1, 1/2 and 1.
A row for which that is too coarse takes two halves, and a Brownian bridge shares its noise out.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from custom_envs.checks import Array
from custom_envs.sde.rows import jolts
from custom_envs.sde.runge_kutta import INSET, MOST_HALVINGS, STABLE, UNSEEN
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later, of_rows

# Each is just above what Euler's step misses in the paper's problem, whose optimum it has to 1%.
ONE_STEP_TOLERANCE = 0.00501  # of a step's own movement
EPISODE_TOLERANCE = 0.008  # with what builds up over T

# With x time constants in a piece, the rule's last stage is off by x^2 / 12 of the movement, and so
# is the variance of noise that is held. Its result is off by x^3 / 72 at most.
STAGE_TOLERANCE = 0.02
RESULT_TOLERANCE = 1e-3
SIGMA_CHANGE = 0.1  # the share by which a piece's own noise may change sigma
MOST_FINE_HALVINGS = 6  # beyond these, a piece need only be stable
MOST_FIRST_HALVINGS = 40  # of a step's first piece, in which a far state falls back


class _Piece(NamedTuple):
    """A part of a step, for N rows. Its noise sigma dw acts as a constant force."""

    control: Array
    sigma: Array
    dw: Array
    slack: Array  # (N, d): an error that is allowed however little the state moves
    length: float
    time: Time
    halvings: int = 0
    is_first: bool = True

    def halves(self, rows: Any) -> tuple[Self, Self]:
        early, late = _bridged(self.dw[rows], self.length)
        first = self._replace(
            control=self.control[rows],
            sigma=self.sigma[rows],
            dw=early,
            slack=self.slack[rows] / 2,
            length=self.length / 2,
            time=of_rows(self.time, rows),
            halvings=self.halvings + 1,
        )
        return first, first._replace(dw=late, time=later(first.time, first.length), is_first=False)


def adaptive_step(
    system: ControlAffineSystem,
    state: Array,
    control: Array,
    action: Array,
    dw: Array,
    length: float,
    time: Time,
    halvings: int = 0,
) -> Array:
    """The states after `length`, with (N, k) increments `dw`."""
    now = system.at(time)
    velocity = now.velocity(state, control)
    sigma = now.sigma(state, action)
    is_rough = None
    if not system.has_constant_diffusion:
        end = system.at(later(time, (1 - INSET) * length))
        calm = state + velocity * length
        sigma, is_rough = _sigma_over_the_step(end, sigma, calm, action, length)
    # A coordinate that is turning hardly moves, so it may also use up a share of its whole way.
    slack = ONE_STEP_TOLERANCE / system.span * np.abs(state - system.x0_mean)
    piece = _Piece(control, sigma, dw, slack, length, time, halvings)
    after = system.wrap(_follow(system, state, piece, velocity))

    if is_rough is not None and is_rough.any() and halvings < MOST_FINE_HALVINGS:
        rows = np.flatnonzero(is_rough.any(axis=1))
        part, time = state[rows], of_rows(time, rows)
        inputs = control[rows], action[rows]
        for increment in _bridged(dw[rows], length):
            part = adaptive_step(system, part, *inputs, increment, length / 2, time, halvings + 1)
            time = later(time, length / 2)
        after[rows] = np.where(np.isnan(part), after[rows], part)  # it may have left by an exit
    return after


def _follow(
    system: ControlAffineSystem, state: Array, piece: _Piece, first: Array | None = None
) -> Array:
    """The states after the piece, unwrapped. `first` is their velocity, if it is known."""

    def velocity(share: float, point: Array) -> Array:
        then = system.at(later(piece.time, share * length)) if is_timed else system
        return then.velocity(system.wrap(point.copy()) if system.wraps else point, piece.control)

    length = piece.length
    is_timed = system.dynamics_depend_on_time
    first = velocity(INSET, state) if first is None else first
    drifted = first * length
    jolt = jolts(piece.sigma, piece.dw)
    euler = state + drifted + jolt
    move = drifted + jolt
    turn = length * (velocity(1 - INSET, euler) - first)  # twice what Euler's step misses
    spread = math.sqrt(length) * _sizes(piece.sigma)
    movement = np.abs(move) + spread
    is_straight = np.abs(turn) <= 2 * euler_tolerance(system.span) * movement + piece.slack
    if not piece.halvings and is_straight.all():
        return euler

    midway = length * (velocity(0.5, state + move / 2 + turn / 8) - first)
    last_stage = euler + 2 * midway - turn / 2
    last = velocity(1 - INSET, last_stage)
    after = euler + 2 / 3 * midway + length / 6 * (last - first)
    is_euler = is_straight.all(axis=1, keepdims=True) & (not piece.halvings)
    # The shorter the pieces, the more of their errors add up.
    movement = (movement + np.abs(turn)) / 2 ** (min(piece.halvings, MOST_FINE_HALVINGS) / 4)
    bend = np.maximum(np.abs(after - last_stage), np.abs(2 * midway - turn) / 3)
    is_fine = bend <= STAGE_TOLERANCE * movement + piece.slack
    if is_euler.any():
        after = np.where(is_euler, euler, after)
        is_fine |= is_euler
    if is_fine.all():
        return after

    # A path may leave the states in which the functions exist, as through an exit. It then stops
    # just outside, where the episode ends or the next step names the function.
    has_left = np.isnan(first).any(axis=1, keepdims=True)
    if piece.halvings >= (MOST_FIRST_HALVINGS if piece.is_first else MOST_HALVINGS):
        after = np.where(np.isnan(after).any(axis=1, keepdims=True), euler, after)
        return np.where(has_left, state, after)
    after = np.where(has_left, state, after) if piece.halvings else after

    # With the velocity at its own end in place of the last stage's, the rule has one order less.
    error = length / 6 * np.abs(velocity(1 - INSET, after) - last) - UNSEEN * np.abs(state)
    if piece.halvings >= MOST_FINE_HALVINGS and not piece.is_first:
        is_fine |= error <= STABLE * np.maximum(np.abs(move), np.abs(move + turn))
    else:
        is_fine |= (error <= RESULT_TOLERANCE * movement + piece.slack) & (spread == 0)
    rows = np.flatnonzero(~is_fine.all(axis=1) & np.isfinite(first).all(axis=1))
    if len(rows):
        early, late = piece.halves(rows)
        after[rows] = _follow(system, _follow(system, state[rows], early, first[rows]), late)
    return after


def euler_tolerance(steps: int) -> float:
    """The e = lambda dt / 2 at which e + 2 e^2 steps is the episode's tolerance."""
    root = (math.sqrt(1 + 8 * steps * EPISODE_TOLERANCE) - 1) / (4 * steps)
    return min(root, ONE_STEP_TOLERANCE)


def _sigma_over_the_step(
    end: ControlAffineSystem, sigma: Array, calm: Array, action: Array, length: float
) -> tuple[Array, Any]:
    """Its mean, and where it changes too much, or None. `calm` is the noiseless next state.

    Neither depends on the step's own noise, or the step would not be Ito's.
    """
    size = _sizes(sigma)
    change = end.sigma(end.wrap(calm + math.sqrt(length) * size), action) - sigma
    if not change.any():
        return sigma, None
    # The drift's part of it, which may hide that of the noise.
    shift = (end.sigma(end.wrap(calm), action) - sigma) * (change != 0)
    shifted = _sizes(shift)
    is_shifted = shifted > ONE_STEP_TOLERANCE * size
    mean = sigma + np.where(is_shifted if sigma.ndim == 2 else is_shifted[..., None], shift / 2, 0)
    return mean, np.maximum(_sizes(change - shift), shifted) > SIGMA_CHANGE * size


def _sizes(sigma: Array) -> Array:
    """The spread that it gives each coordinate in a unit of time: (N, d), or (1, d) if constant."""
    own = sigma[:1] if sigma.strides[0] == 0 else sigma
    if own.ndim == 2 or own.shape[2] == 1:
        return np.abs(own.reshape(own.shape[:2]))
    return np.asarray(np.sqrt(np.vecdot(own, own)))


def _bridged(dw: Array, length: float) -> tuple[Array, Array]:
    """The increments of the two halves of a Brownian path, given that of the whole."""
    swing = math.sqrt(length) / 2 * np.sign(dw) * _normals_from(np.abs(dw))
    return dw / 2 + swing, dw / 2 - swing


def _normals_from(numbers: Array) -> Array:
    """A standard normal draw for each, which its last bits settle: they are as good as random."""
    bits = numbers.view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(ndtri(((bits >> np.uint64(12)) + 0.5) / 2.0**52))
