"""Iterative LQR without noise, for many plans at once, with derivatives by differences.

Arrays have the step first, then the plan. z is the state followed by the action.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter, OutOfTimeError
from custom_envs.oracles.offer import NoOracleError
from custom_envs.sde import ControlAffineSystem, mean_step
from custom_envs.sde.simulation import StepPolicy, at_the_end

MAX_ITERATIONS, THINNING = 120, (12, 30)  # after those iterations the worse half is dropped
STEP_SHARES = np.array([1, 0.5, 0.25, 0.1, 0.03])
NUDGE, SETTLED = 1e-4, 1e-6  # of a coordinate's size; of the cost
# The reward's derivatives are first taken over wide differences, which round off its kinks.
WIDEST = 0.3  # of a coordinate's size
NARROWEST = 1e-3
NARROWING = 0.7  # from one iteration to the next
LEAST_DAMPING = 1e-16  # beside a steep terminal cost, more would outweigh the cost of the actions
SECONDS_PER_BACKWARD_STEP = 3e-4


class Plans(NamedTuple):
    states: Array  # (steps + 1, plans, d)
    actions: Array  # (steps, plans, m)
    gains: Array  # (steps, plans, m, d): the action's change with the state's
    costs: Array  # (plans,)

    def only(self, plans: Any) -> "Plans":
        return Plans(
            self.states[:, plans], self.actions[:, plans], self.gains[:, plans], self.costs[plans]
        )


class Follower:
    """The feedback of whichever plan is nearest. A continuing one holds its course after 3/4."""

    def __init__(self, system: ControlAffineSystem, plans: Plans) -> None:
        self._system, self._plans = system, plans
        self._last = 3 * system.steps // 4 if system.continuing else system.steps - 1
        self._scale = _sizes(plans.states)

    @classmethod
    def linear(cls, system: ControlAffineSystem, action: Array, gain: Array | None) -> Self:
        """The feedback a = action + gain (s - x0_mean), at all times."""
        gain = np.zeros((system.action_dim, system.state_dim)) if gain is None else gain
        parts = (np.broadcast_to(x, (system.steps + 1, 1, *x.shape)) for x in (action, gain))
        states = np.broadcast_to(system.x0_mean, (system.steps + 1, 1, system.state_dim))
        return cls(system, Plans(states, next(parts), next(parts), np.zeros(1)))

    def __call__(self, state: Array, step: int) -> Array:
        return self._system.clipped(self.unclipped(state, step))

    def unclipped(self, state: Array, step: int) -> Array:
        actions, gains, errors = self._nearest(state, step)
        return np.asarray(actions + np.matvec(gains, errors))

    def gains(self, state: Array, step: int) -> Array:
        return self._nearest(state, step)[1]

    def _nearest(self, state: Array, step: int) -> tuple[Array, Array, Array]:
        """The action and the gain of each state's plan, and how far the state is from that plan."""
        states, actions, gains = (array[min(step, self._last)] for array in self._plans[:3])
        errors = _difference(self._system, state[:, None], states)
        if len(states) == 1:
            return actions, gains, errors[:, 0]
        nearest = np.square(errors / self._scale).sum(axis=2).argmin(axis=1)
        return actions[nearest], gains[nearest], errors[np.arange(len(state)), nearest]


def roll_out(
    system: ControlAffineSystem, beta: float, start: Array, policy: StepPolicy
) -> tuple[Array, Array, Array]:
    """The states, actions and costs of paths without noise. One that overflows costs inf."""
    states, actions = [start], []
    for step in range(system.steps):
        actions.append(system.clipped(policy(states[-1], step)))
        states.append(mean_step(system, states[-1], actions[-1], system.time_of(step)))
    path, taken, weights = np.array(states), np.array(actions), _weights(system, beta)
    steps = np.arange(system.steps).repeat(len(start))
    rates = system.at(system.time_of(steps)).reward_rate(np.concat(states[:-1]), np.concat(actions))
    rates = rates.reshape(system.steps, -1)
    last = at_the_end(system).terminal_reward(path[-1])
    ends = np.full(len(start), system.steps - 1)
    if system.has_exits:
        exits = system.at(system.time_of(steps + 1)).exits(np.concat(states[1:]))
        exits = exits.reshape(system.steps, -1)
        exited = np.flatnonzero(exits.any(axis=0))
        ends[exited] = exits.argmax(axis=0)[exited]
        last = last.copy()
        then = system.at(system.time_of(ends[exited] + 1))
        last[exited] = then.exit_reward(path[ends[exited] + 1, exited])
        rates = np.where(np.arange(system.steps)[:, None] <= ends, rates, 0)
    costs = -weights @ rates - weights[ends] / system.dt * last
    return path, taken, np.where(np.isfinite(costs), costs, np.inf)


def optimise(
    meter: Meter,
    system: ControlAffineSystem,
    beta: float,
    starts: Array,
    actions: Array,
    keep: int | None = None,
    blur: float = WIDEST,
) -> Plans:
    """Improve each plan to a local optimum, or until the time is up.

    With `keep`, only so many of the best are returned.
    """
    with meter.unlimited():
        states, actions, costs = roll_out(system, beta, starts, lambda _, step: actions[step])
    plans = Plans(states, actions, np.zeros((*actions.shape, system.state_dim)), costs)
    if not np.isfinite(costs).any():
        raise NoOracleError("every path that the planner tried overflows")
    plans = plans.only(np.isfinite(costs))
    damping = np.full(len(plans.costs), 1e-2)
    with contextlib.suppress(OutOfTimeError):
        for iteration in range(MAX_ITERATIONS):
            if keep and iteration in THINNING:
                better = plans.costs.argsort()[: max(keep, len(damping) // 2)]
                plans, damping = plans.only(better), damping[better]
            if not len(active := np.flatnonzero(damping < 1e4)):
                break
            meter.spend(SECONDS_PER_BACKWARD_STEP * system.steps)
            damping[active] = _improve(system, beta, plans, active, damping[active], blur)
            if blur > NARROWEST:  # a failure may be the blur's, and so ends no plan
                damping = np.minimum(damping, 1.0)
            blur = max(NARROWING * blur, NARROWEST)
    with meter.unlimited():
        return with_gains(system, beta, plans.only(plans.costs.argsort()[:keep]), NARROWEST)


def with_gains(system: ControlAffineSystem, beta: float, plans: Plans, blur: float) -> Plans:
    """`plans` with the feedback for paths that stray by about `blur` times a coordinate's size."""
    damping = np.full(len(plans.costs), 1e-12)
    return plans._replace(gains=_backward_pass(system, beta, plans, damping, blur)[1])


def _improve(
    system: ControlAffineSystem, beta: float, plans: Plans, active: Any, damping: Array, blur: float
) -> Array:
    """One iteration on the `active` plans, in place. Returns their damping: inf once settled."""
    old = plans.only(active)
    new = _line_search(system, beta, old, *_backward_pass(system, beta, old, damping, blur))
    gained = new.costs < old.costs
    for array, values in zip(plans[:3], new[:3], strict=True):
        array[:, active[gained]] = values[:, gained]
    plans.costs[active[gained]] = new.costs[gained]
    # A small gain under heavy damping only says that the step was short.
    is_small = old.costs - new.costs < SETTLED * np.abs(old.costs)
    less = np.where(
        is_small & (damping <= LEAST_DAMPING), np.inf, damping / 10 ** (1 + 3 * is_small)
    )
    return np.where(gained, np.maximum(less, LEAST_DAMPING), np.maximum(10 * damping, damping**0.7))


def _line_search(
    system: ControlAffineSystem, beta: float, old: Plans, shifts: Array, gains: Array
) -> Plans:
    count, trials = len(old.costs), len(STEP_SHARES)

    def policy(state: Array, step: int) -> Array:
        errors = _difference(system, state.reshape(trials, count, -1), old.states[step])
        changes = STEP_SHARES[:, None, None] * shifts[step] + np.matvec(gains[step], errors)
        return np.asarray((old.actions[step] + changes).reshape(len(state), -1))

    states, actions, costs = roll_out(system, beta, np.tile(old.states[0], (trials, 1)), policy)
    best = costs.reshape(trials, count).argmin(axis=0) * count + np.arange(count)
    return Plans(states[:, best], actions[:, best], gains, costs[best])


def _backward_pass(
    system: ControlAffineSystem, beta: float, plans: Plans, damping: Array, blur: float
) -> tuple[Array, Array]:
    """Each action's shift and gain. They are found in units of the coordinates' own sizes."""
    d, weights = system.state_dim, _weights(system, beta)
    z = np.concat([plans.states[:-1], plans.actions], axis=2)
    size = np.concat([_sizes(plans.states), _sizes(plans.actions)])
    jacobians = _jacobians(system, z, size)

    def cost_rate(step: int, z: Array) -> Array:
        return -system.at(system.time_of(step)).reward_rate(z[:, :d], z[:, d:])

    def terminal_cost(_plan: int, state: Array) -> Array:
        return -at_the_end(system).terminal_reward(state)

    slopes, bends = _quadratic(cost_rate, z, size, blur)
    last = _quadratic(terminal_cost, plans.states[-1], size[:d], blur)
    slope, bend = (weights[-1] / system.dt * part for part in last)
    low, high = ((end - plans.actions) / size[d:] for end in (system.u_min, system.u_max))
    shifts, gains = np.zeros_like(plans.actions), np.zeros_like(plans.gains)
    units = np.eye(system.action_dim)
    stiffness = np.einsum("k,kpii->p", weights, bends) / len(weights) + np.einsum(
        "pii->p", bend
    ) / len(weights)
    for step in reversed(range(system.steps)):
        J = jacobians[step]
        q, H = (
            weights[step] * slopes[step] + np.vecmat(slope, J),
            weights[step] * bends[step] + J.mT @ bend @ J,
        )
        curvature = (
            H[:, d:, d:] * (1 + 1e-9 * units)
            + (damping * stiffness + 1e-100)[:, None, None] * units
        )
        sides, held = (
            -np.concat([H[:, d:, :d], q[:, d:, None]], axis=2),
            np.zeros(q[:, d:].shape, bool),
        )
        for _ in range(min(len(units), 3) + 1):  # an action that meets the clip stays there
            law = np.linalg.solve(np.where(held[..., None], units, curvature), sides)
            shift = np.clip(law[..., -1], low[step], high[step])
            if not (newly := (shift != law[..., -1]) & ~held).any():
                break
            held |= newly
            sides[newly], sides[..., -1] = 0, np.where(newly, shift, sides[..., -1])
        gain = law[..., :-1] * ~held[..., None]
        closed = np.concat([np.broadcast_to(np.eye(d), (len(q), d, d)), gain], axis=1)
        slope = np.nan_to_num(
            np.vecmat(q + np.matvec(H[..., d:], shift), closed), posinf=0, neginf=0
        )
        bend = np.nan_to_num(closed.mT @ H @ closed).clip(-1e100, 1e100)
        shifts[step], gains[step] = shift, gain
    return shifts * size[d:], gains * size[d:, None] / size[:d]


def _jacobians(system: ControlAffineSystem, z: Array, size: Array) -> Array:
    """(steps, plans, d, d + m): the step's derivative in z."""
    d, nudges = system.state_dim, NUDGE * np.diag(size)
    points = (z[..., None, :] + np.concat([nudges, -nudges])).reshape(-1, len(size))
    time = system.time_of(np.arange(len(z)).repeat(len(points) // len(z)))
    after = mean_step(system, system.wrap(points[:, :d].copy()), points[:, d:], time)
    after = after.reshape(*z.shape[:2], 2, -1, d)
    change = _difference(system, after[:, :, 0], after[:, :, 1]) / (2 * NUDGE * size[:d])
    return np.asarray(np.nan_to_num(change.mT, posinf=0, neginf=0))


def _quadratic(
    function: Callable[[int, Array], Array], z: Array, size: Array, nudge: float
) -> tuple[Array, Array]:
    """A function's gradient at (..., n) points, and its Hessian without any negative curvature.

    The function gets each index along the first axis, with the points there.
    """
    n = len(size)
    rows, columns = np.triu_indices(n)
    pairs = (np.eye(n)[rows] + np.eye(n)[columns]) * np.where(rows == columns, 0.5, 1)[:, None]
    offsets = nudge * size * np.concat([np.zeros((1, n)), pairs, -pairs])
    values = np.array(
        [function(i, (points[..., None, :] + offsets).reshape(-1, n)) for i, points in enumerate(z)]
    )
    values = values.reshape(*z.shape[:-1], -1)
    above, below = np.split(
        np.nan_to_num(values[..., 1:] - values[..., :1], posinf=0, neginf=0), 2, axis=-1
    )
    bends = (above + below) / nudge**2
    own, hessian = bends[..., rows == columns], np.zeros((*z.shape, n))
    hessian[..., columns, rows] = np.where(
        rows == columns, bends, (bends - own[..., rows] - own[..., columns]) / 2
    )
    curvatures, axes = np.linalg.eigh(hessian)
    slopes = (above - below)[..., rows == columns] / (2 * nudge)
    return slopes, axes * np.maximum(curvatures, 0)[..., None, :] @ axes.mT


def _difference(system: ControlAffineSystem, first: Array, second: Array) -> Array:
    """The shorter way round, for an angle."""
    difference = first - second
    return system.wrap(difference.reshape(-1, system.state_dim)).reshape(difference.shape)


def _sizes(values: Array) -> Array:
    """The RMS of each coordinate. One that stays near 0 borrows from the others."""
    sizes = np.sqrt(np.median(np.square(values).mean(axis=0), axis=0))
    return np.asarray(np.where(sizes > 1e-9 * sizes.max(), sizes, sizes.max() or 1.0))


def _weights(system: ControlAffineSystem, beta: float) -> Array:
    return np.exp(-beta * system.dt * np.arange(system.steps, dtype=np.float64)) * system.dt
