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
from custom_envs.oracles.episodes import WHOLE_RETURN
from custom_envs.oracles.grid.action_search import Scan, maximise
from custom_envs.oracles.grid.landscape import Goal, exit_shares, idle_rate, softening
from custom_envs.oracles.grid.spline import Grid
from custom_envs.oracles.grid.step_law import Rows, StepLaw
from custom_envs.oracles.quadrature import normal_quadrature
from custom_envs.sde import ControlAffineSystem

SETTLED = 1e-4  # what a continuing problem's better half of values may lack, over their range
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
        sources = np.flatnonzero(noise.any(axis=(0, 1)) | system.has_controlled_diffusion)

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
        exits = exit_shares(system, grid) if system.has_exits else None
        if np.any(ramps) or np.any(last_ramps) or exits:  # a jump would hide between Gauss's nodes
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
        steps = 1 if system.continuing else system.steps
        self._ahead = np.empty((steps, *(size + 2 for size in grid.shape)))
        self._level = np.empty(steps)

        def look_ahead(value: Array, level: float, step: int) -> None:
            """Store E of the discounted value that follows `step`, which is `value` + `level`."""
            if exits is not None:
                value = (1 - exits[0]) * value + exits[1] - exits[0] * level
            ahead = grid.fit(value - value.max())
            for smoothing in smoothings:
                ahead = grid.fit(smoothing @ ahead.ravel())
            self._ahead[step], self._level[step] = ahead, level + value.max()

        def step_back(step: int) -> tuple[Array, float]:
            scanned = rewards + [average @ self._ahead[step].ravel() for average in averages]
            best = maximise(functools.partial(lookahead.values, self._ahead[step]), scan, scanned)[
                1
            ]
            return self._gamma * (best + ramps * system.dt), self._gamma * self._level[step]

        # The terminal reward is within the last step, and so has no gamma.
        value, level = system.terminal_reward(self._nodes) + last_ramps, 0.0
        look_ahead(value, level, steps - 1)
        for step in reversed(range(1, steps)):
            look_ahead(*step_back(step), step - 1)
        # A continuing problem repeats its one step. Once all values change alike, the rest of that
        # change is a geometric series.
        rest = self._gamma / (1 - self._gamma) if system.continuing else 0
        for _ in range(math.ceil(WHOLE_RETURN * rest)):
            before, (value, level) = value + level, step_back(0)
            good = value >= np.median(value)
            change = (value + level - before)[good]
            usual = 0 if exits else float(np.median(change))
            look_ahead(value, level + rest * usual, 0)
            level += rest * usual
            if rest * np.quantile(np.abs(change - usual), 0.9) <= SETTLED * np.ptp(value[good]):
                break

    def best(self, state: Array, step: int) -> tuple[Array, Array]:
        """The (N, m) actions and (N,) values of states (N, d), by one step of the recursion."""
        parts, step = [], 0 if self._system.continuing else step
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
        count, aims, bound = len(self._state), [], np.maximum(scan.high, -scan.low)
        for centre, radius in goals:
            way = self._system.wrap(centre - self._law.unforced) / radius
            inverse = np.linalg.pinv(np.nan_to_num(self._law.push * bound / radius[:, None]))
            action = np.matvec(inverse, np.nan_to_num(way)) * bound
            spacing = np.clip(np.linalg.norm(inverse, axis=2), 1e-9, 1) * bound
            aims.append(Scan(action[None], spacing[None], scan.low, scan.high))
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
