"""A policy's episodes for one state, exactly: the env's step as a matrix on a grid.

The law moves forwards through that matrix, and the value backwards.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import scipy

from ct_theory.flow.interpolation import Chart, Spline
from ct_theory.flow.law import Law, Slab
from custom_envs.checks import Array
from custom_envs.oracles.grid.step_law import StepLaw
from custom_envs.oracles.quadrature import trapezoid_rule
from custom_envs.sde import ControlAffineSystem, at_the_end

POINTS = 512
MARGIN = 0.5  # on either side, as a share of the way from the centre to the last visited state
REACH = 4.8  # standard deviations of a step's noise
# Nodes of the rule for that noise. A mean needs few, but a law would be lumpy with so few.
FOR_MEANS = 13
FOR_LAWS = 161
FOR_THE_START = 4001  # it may be wide, so that a narrow goal lies between fewer nodes
MAX_FINENESS = 8
MAX_ENTRIES = 2**23  # in the matrices of a refined grid

_Rules = tuple[Array, Array]  # the normals and the weights for a step's noise, at each point


def finenesses(system: ControlAffineSystem) -> list[int]:
    """Those that a `Grid` of this system can afford, from the coarsest."""
    matrices = system.steps if system.functions_of_time else 1
    entries = 4 * matrices * POINTS * FOR_MEANS
    refined = [2**power for power in range(1, MAX_FINENESS.bit_length())]
    return [1, *(own for own in refined if entries * own**2 <= MAX_ENTRIES)]


class _Step(NamedTuple):
    """The env's step from each point of the grid."""

    reward_rates: Array  # (N,)
    expected: "scipy.sparse.csr_array"  # v -> E v(s'), (N, N)
    onward: "scipy.sparse.csc_array"  # its transpose, which moves the masses
    expected_slope: "scipy.sparse.csr_array"  # v -> E v'(s')
    push: Array  # ds'/da, (N, m)
    reward_slopes: Array  # dr/da, (N, m)


class Grid:
    """It is even in the `Chart` of the `visited` states. A step beyond an end stays there.

    `fineness` multiplies its points, and the nodes for a mean over a step's noise.
    """

    def __init__(
        self, system: ControlAffineSystem, beta: float, visited: Array, fineness: int
    ) -> None:
        self._system = system
        self._beta = beta
        self._visited = visited
        self._fineness = fineness
        self._count = POINTS * fineness
        self._discount = math.exp(-beta * system.dt)
        self._chart = chart = Chart.around(visited)
        ends = np.array([[visited.min() - chart.scale], [visited.max() + chart.scale]])
        low, high = chart.compressed(ends + MARGIN * (ends - chart.centre)).ravel()
        self._z = np.linspace(low, high, self._count)
        self._states = chart.states(self._z[:, None])
        self._for_means = _staggered_rules(FOR_MEANS * fineness, self._count)
        normals, weights = trapezoid_rule(FOR_THE_START, REACH)
        self._start = Law(system.first_states(normals[:, None]), weights)
        columns, shares = self._stencils(self._start.states[:, 0])
        of_columns = weights[:, None] * shares
        self._first_masses = np.bincount(columns.ravel(), of_columns.ravel(), self._count)

    def finer(self) -> Self:
        return type(self)(self._system, self._beta, self._visited, 2 * self._fineness)

    def covers(self, visited: Array) -> bool:
        """With room for the tails that a sample of states lacks."""
        wider = visited + MARGIN / 2 * (visited - self._chart.centre)
        return bool(self._states[0, 0] < wider.min() and wider.max() < self._states[-1, 0])

    @np.errstate(all="ignore")
    def slabs(self, policy: Spline, with_slopes: bool) -> list[Slab]:
        system = self._system
        actions = policy(self._states)
        steps = self._steps(actions, self._for_means)
        masses = self._masses(steps)[:-1]
        terminal = _or_zero(at_the_end(system).terminal_reward(self._states))
        reward_rates = np.array([step.reward_rates for step in steps])
        reward_rates[-1] += steps[-1].expected @ terminal / system.dt
        slopes = None
        if with_slopes:
            slopes = self._slopes(steps, terminal) * (actions == system.clipped(actions))
        return [Slab(slice(None), self._states, masses, reward_rates, slopes)]

    @np.errstate(all="ignore")
    def laws(self, policy: Spline) -> list[Law]:
        """At the start, and after each step."""
        rules = _staggered_rules(FOR_LAWS, self._count)
        masses = self._masses(self._steps(policy(self._states), rules))[1:]
        masses = masses.clip(min=0)  # a cubic dips below 0 beside a narrow peak
        return [self._start, *(Law(self._states, own / own.sum()) for own in masses)]

    def _slopes(self, steps: list[_Step], terminal: Array) -> Array:
        """dr/da + h' dv/ds, of shape (steps, N, m)."""
        dt = self._system.dt
        ahead = terminal  # the next state's value, discounted to this step
        slopes = []
        for step in reversed(steps):
            value_slope = (step.expected_slope @ ahead)[:, None]
            slopes.append(step.reward_slopes + step.push * value_slope / dt)
            ahead = self._discount * (step.reward_rates * dt + step.expected @ ahead)
        return np.array(slopes[::-1])

    def _masses(self, steps: list[_Step]) -> Array:
        """(steps + 1, N)."""
        masses = [self._first_masses]
        for step in steps:
            masses.append(step.onward @ masses[-1])
        return np.array(masses)

    def _steps(self, actions: Array, rules: _Rules) -> list[_Step]:
        system = self._system
        actions = system.clipped(actions)
        if system.functions_of_time:
            return [self._step(actions, step, rules) for step in range(system.steps)]
        return [self._step(actions, 0, rules)] * system.steps

    def _step(self, actions: Array, step: int, rules: _Rules) -> _Step:
        """The grid's margin may leave the system's domain. Nothing happens at such a point."""
        time = self._system.time_of(step)
        now = self._system.at(time)
        law = StepLaw(self._system, self._states, time, actions)
        push = _or_zero(law.push[:, 0])
        mean = law.unforced + (push * actions).sum(axis=1, keepdims=True)
        spread = _or_zero(np.broadcast_to(law.noise[:, 0], mean.shape))
        normals, weights = rules
        landings = np.where(np.isfinite(mean), mean, self._states) + spread * normals
        columns, shares = self._stencils(landings)

        def matrix(of_nodes: Array) -> "scipy.sparse.csr_array":
            entries = (of_nodes[..., None] * shares).ravel()
            row_starts = np.arange(self._count + 1) * columns[0].size
            shape = self._count, self._count
            return scipy.sparse.csr_array((entries, columns.ravel(), row_starts), shape)

        # Stein's identity: E v'(mean + spread z) = E[z v] / spread.
        stein = weights * normals / np.where(spread > 0, spread, np.inf)
        expected = matrix(weights)
        return _Step(
            reward_rates=_or_zero(now.reward_rate(self._states, actions)),
            expected=expected,
            onward=expected.T,
            expected_slope=matrix(stein),
            push=push,
            reward_slopes=_or_zero(now.reward_action_gradient(self._states, actions)),
        )

    def _stencils(self, states: Array) -> tuple[Array, Array]:
        """For each of the (...) states, four points of the grid and their shares in a cubic."""
        z = self._chart.compressed(states)
        place = np.clip((z - self._z[0]) / (self._z[1] - self._z[0]), 0, self._count - 1)
        first = np.clip(place.astype(int) - 1, 0, self._count - 4)
        x = place - first
        shares = [
            -(x - 1) * (x - 2) * (x - 3) / 6,
            x * (x - 2) * (x - 3) / 2,
            -x * (x - 1) * (x - 3) / 2,
            x * (x - 1) * (x - 2) / 6,
        ]
        return first[..., None] + np.arange(4), np.stack(shares, axis=-1)


def _staggered_rules(nodes: int, count: int) -> _Rules:
    """(count, nodes) normals and weights: for each point a trapezoid rule with its own offset.

    With one rule for all, a law that starts at a point would stay on a lattice.
    """
    normals = trapezoid_rule(nodes, REACH)[0]
    offsets = np.arange(count) * scipy.constants.golden % 1 - 0.5
    normals = normals + offsets[:, None] * (normals[1] - normals[0])
    weights = np.exp(-(normals**2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    # With a mean that is not quite 0, Stein's identity would give a constant value a slope.
    return normals - np.vecdot(weights, normals)[:, None], weights


def _or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
