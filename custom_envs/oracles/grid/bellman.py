"""The backward recursion on one grid, for the env's own step:

    V_k(s) = max over a of  r(s, a) dt + gamma E V_{k+1}(mean(s, a) + L z)

`StepLaw` has the mean and L, and Gauss-Hermite quadrature gives E.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.oracles.grid.action_search import Scan, maximise
from custom_envs.oracles.grid.landscape import Goal, idle_rate, softening
from custom_envs.oracles.grid.spline import Grid
from custom_envs.oracles.grid.step_law import Rows, StepLaw
from custom_envs.oracles.quadrature import normal_quadrature
from custom_envs.sde import ControlAffineSystem

CHUNK = 2**15  # states times quadrature nodes in one search, which bounds its memory


class Bellman:
    """Call `solve` once; `best` then gives the optimal action and value anywhere on the grid.

    Attributes:
        work: A measure of what `solve` costs.
    """

    def __init__(
        self,
        system: ControlAffineSystem,
        beta: float,
        grid: Grid,
        scan: Scan,
        goals: Sequence[Goal],
        quadrature_order: int,
    ) -> None:
        self.grid, self._system, self._scan, self._goals = grid, system, scan, goals
        self._gamma = math.exp(-beta * system.dt)
        self._nodes = system.wrap(grid.nodes.copy())
        law = StepLaw(system, self._nodes)
        noise = law.noise()
        sources = np.flatnonzero(noise.any(axis=(0, 1)))

        # Noise that is the same everywhere smooths V once per step, one source after the other.
        # Other noise is integrated for each action that is tried, by a product rule.
        self._even_sources = np.empty((0, system.state_dim))
        if law.is_affine and (noise == noise[0]).all():
            self._even_sources, sources = noise[0].T[sources], sources[:0]
        elif len(sources) > 1:
            quadrature_order = quadrature_order // 2 + 1
        nodes, weights = roots_hermitenorm(quadrature_order)
        self._rule = nodes, weights / weights.sum()
        picks = np.array(list(itertools.product(range(len(nodes)), repeat=len(sources))), np.intp)
        self._normals = np.zeros((len(picks), system.state_dim))
        self._normals[:, sources] = nodes[picks]
        self._weights = self._rule[1][picks].prod(axis=1)
        flow = 0 if law.is_affine else system.substeps
        trials = 1 if system.action_dim == 1 else 2 * system.action_dim**2
        self.work = len(grid.nodes) * system.steps * (1 + (len(picks) + flow) / 3) * trials

    def solve(self) -> None:
        system, grid, (normals, weights) = self._system, self.grid, self._rule
        ramps = softening(system, functools.partial(idle_rate, system), grid)
        last_ramps = softening(system, system.terminal_reward, grid)
        if np.any(ramps) or np.any(last_ramps):  # a jump would hide between Gauss's few nodes
            normals, weights = normal_quadrature(2 * len(normals) // system.state_dim**3)
        # No coefficient depends on the time, so each linear map is built once.
        smoothings = [
            grid.averaging_matrix(weights, grid.locate(grid.nodes.T[:, None] + shifts[..., None]))
            for shifts in self._even_sources[..., None] * normals
        ]
        lookahead = _Lookahead(system, grid, self._nodes, self._normals, self._weights)
        rows = np.arange(len(grid.nodes))
        scan = lookahead.with_aims(self._scan, self._goals)
        rewards = lookahead.rewards(rows, scan.actions)
        averages = [
            grid.averaging_matrix(self._weights, lookahead.landings(rows, trial[None])[:, 0])
            for trial in scan.actions
        ]

        # V's highest value is carried apart, so that a constant in the reward costs no digits.
        self._ahead = np.empty((system.steps, *(size + 2 for size in grid.shape)))
        self._level, level = np.empty(system.steps), 0.0
        value = system.terminal_reward(self._nodes) + last_ramps  # within the last step: no gamma
        for step in reversed(range(system.steps)):
            ahead = grid.fit(value - value.max())
            for smoothing in smoothings:
                ahead = grid.fit(smoothing @ ahead.ravel())
            self._ahead[step], self._level[step] = ahead, level + value.max()
            if step:
                scanned = rewards + [average @ ahead.ravel() for average in averages]
                objective = functools.partial(lookahead.values, ahead)
                value = self._gamma * (maximise(objective, scan, scanned)[1] + ramps * system.dt)
                level = self._gamma * self._level[step]

    def best(self, state: Array, step: int) -> tuple[Array, Array]:
        """The (N, m) actions and (N,) values of states (N, d), by one step of the recursion."""
        parts = []
        for chunk in np.array_split(state, math.ceil(len(state) * len(self._weights) / CHUNK)):
            lookahead = _Lookahead(self._system, self.grid, chunk, self._normals, self._weights)
            objective = functools.partial(lookahead.values, self._ahead[step])
            scan = lookahead.with_aims(self._scan, self._goals)
            parts.append(maximise(objective, scan, objective(np.arange(len(chunk)), scan.actions)))
        actions, values = zip(*parts, strict=True)
        return np.concat(actions), np.concat(values) + self._level[step]


class _Lookahead:
    """One step from some states. The methods take (n,) `rows` of them, and (k, n, m) `actions`."""

    def __init__(
        self, system: ControlAffineSystem, grid: Grid, state: Array, normals: Array, weights: Array
    ) -> None:
        self._system, self._grid, self._state, self._weights = system, grid, state, weights
        self._law, self._normals = StepLaw(system, state), normals

    def with_aims(self, scan: Scan, goals: Sequence[Goal]) -> Scan:
        """`scan`, and the actions that land nearest to each goal, which a scan could step over."""
        count, aims = len(self._state), []
        for centre, radius in goals:
            way = self._system.wrap(centre - self._law.unforced) / radius
            inverse = np.linalg.pinv(np.nan_to_num(self._law.push * scan.bound / radius[:, None]))
            action = np.matvec(inverse, np.nan_to_num(way)) * scan.bound
            spacing = np.clip(np.linalg.norm(inverse, axis=2), 1e-9, 1) * scan.bound
            aims.append(Scan(action[None], spacing[None], scan.bound))
        return scan.for_states(count, *aims)

    def rewards(self, rows: Rows, actions: Array) -> Array:
        state = np.tile(self._state.take(rows, axis=0), (len(actions), 1))
        rate = self._system.reward_rate(state, actions.reshape(len(state), -1))
        rate = np.where(np.isnan(rate), -np.inf, rate)  # r need not exist for every action
        return rate.reshape(len(actions), -1) * self._system.dt

    def landings(self, rows: Rows, actions: Array) -> Array:
        """(d, k, q, n): where each action leads, at each node of the quadrature."""
        return self._grid.locate(self._law.landings(rows, actions, self._normals))

    def values(self, ahead: Array, rows: Rows, actions: Array) -> Array:
        future = self._weights @ self._grid.evaluate(ahead, self.landings(rows, actions))
        return np.asarray(self.rewards(rows, actions) + future)
