"""The backward recursion on one grid, for the env's own Euler step:

    V_k(s) = max over a of  r(s, a) dt + gamma E V_{k+1}(s + (g(s) + h(s) a) dt + L(s) z)

where L L' = (exp_noise^2 h h' + sigma sigma') dt, and Gauss-Hermite quadrature gives E.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.control_affine import ControlAffineSystem, merged_diffusion
from custom_envs.oracles.grid.action_search import Rows, first_trials, maximise
from custom_envs.oracles.grid.spline import Grid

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
        candidates: Sequence[Array],
        quadrature_order: int,
    ) -> None:
        self.grid, self._system, self._candidates = grid, system, candidates
        self._gamma = math.exp(-beta * system.dt)
        self._nodes = system.wrap(grid.nodes.copy())
        noise = _noise(system, self._nodes)
        sources = np.flatnonzero(noise.any(axis=(0, 1)))

        # Noise that is the same everywhere smooths V once per step, one source after the other.
        # Other noise is integrated for each action that is tried, by a product rule.
        self._even_sources = np.empty((0, system.state_dim))
        if (noise == noise[0]).all():
            self._even_sources, sources = noise[0].T[sources], sources[:0]
        elif len(sources) > 1:
            quadrature_order = quadrature_order // 2 + 1
        nodes, weights = roots_hermitenorm(quadrature_order)
        self._rule = nodes, weights / weights.sum()
        picks = np.array(list(itertools.product(range(len(nodes)), repeat=len(sources))), np.intp)
        self._normals = np.zeros((len(picks), system.state_dim))
        self._normals[:, sources] = nodes[picks]
        self._weights = self._rule[1][picks].prod(axis=1)
        self.work = len(grid.nodes) * system.steps * (1 + len(picks) / 3) * system.action_dim**2

    def solve(self) -> None:
        system, grid, (normals, weights) = self._system, self.grid, self._rule
        # No coefficient depends on the time, so each linear map is built once.
        smoothings = [
            grid.averaging_matrix(weights, grid.locate(grid.nodes.T[:, None] + shifts[..., None]))
            for shifts in self._even_sources[..., None] * normals
        ]
        lookahead = _Lookahead(system, grid, self._nodes, self._normals, self._weights)
        rows = np.arange(len(grid.nodes))
        trials = first_trials(self._candidates, len(rows))
        rewards = lookahead.rewards(rows, trials)
        scans = [
            grid.averaging_matrix(self._weights, lookahead.landings(rows, trial[None])[:, 0])
            for trial in trials
        ]

        self._ahead = np.empty((system.steps, *(size + 2 for size in grid.shape)))
        value = system.terminal_reward(self._nodes)  # paid within the last step: no gamma
        for step in reversed(range(system.steps)):
            ahead = grid.fit(value)
            for smoothing in smoothings:
                ahead = grid.fit(smoothing @ ahead.ravel())
            self._ahead[step] = ahead
            if step:
                scanned = rewards + [scan @ ahead.ravel() for scan in scans]
                objective = functools.partial(lookahead.values, ahead)
                value = self._gamma * maximise(objective, self._candidates, scanned)[1]

    def best(self, state: Array, step: int) -> tuple[Array, Array]:
        """The (N, m) actions and (N,) values of states (N, d), by one step of the recursion."""
        parts = []
        for chunk in np.array_split(state, math.ceil(len(state) * len(self._weights) / CHUNK)):
            lookahead = _Lookahead(self._system, self.grid, chunk, self._normals, self._weights)
            objective = functools.partial(lookahead.values, self._ahead[step])
            scanned = objective(np.arange(len(chunk)), first_trials(self._candidates, len(chunk)))
            parts.append(maximise(objective, self._candidates, scanned))
        actions, values = zip(*parts, strict=True)
        return np.concat(actions), np.concat(values)


class _Lookahead:
    """One step from some states. The methods take (n,) `rows` of them, and (k, n, m) `actions`."""

    def __init__(
        self, system: ControlAffineSystem, grid: Grid, state: Array, normals: Array, weights: Array
    ) -> None:
        self._system, self._grid, self._state, self._weights = system, grid, state, weights
        # The states are the last axis, along which NumPy's loops are quick.
        unforced = (state + system.drift(state) * system.dt).T[:, None]
        if normals.any():
            unforced = unforced + (_noise(system, state) @ normals.T).transpose(1, 2, 0)
        self._unforced = np.ascontiguousarray(unforced)  # (d, q, N)
        self._push = np.ascontiguousarray(system.control_matrix(state).T * system.dt)  # (m, d, N)

    def rewards(self, rows: Rows, actions: Array) -> Array:
        state = np.tile(self._state.take(rows, axis=0), (len(actions), 1))
        rate = self._system.reward_rate(state, actions.reshape(len(state), -1))
        rate = np.where(np.isnan(rate), -np.inf, rate)  # r need not exist for every action
        return rate.reshape(len(actions), -1) * self._system.dt

    def landings(self, rows: Rows, actions: Array) -> Array:
        """(d, k, q, n): where each action leads, at each node of the quadrature."""
        pushed = np.einsum("knm,mdn->dkn", actions, self._push.take(rows, axis=2))
        return self._grid.locate(self._unforced.take(rows, axis=2)[:, None] + pushed[:, :, None])

    def values(self, ahead: Array, rows: Rows, actions: Array) -> Array:
        future = self._weights @ self._grid.evaluate(ahead, self.landings(rows, actions))
        return np.asarray(self.rewards(rows, actions) + future)


def _noise(system: ControlAffineSystem, state: Array) -> Array:
    """L, of shape (N, d, d), or (1, d, d) if it is a constant."""
    root = merged_diffusion(system.control_matrix(state), system.diffusion(state), system.exp_noise)
    return root * math.sqrt(system.dt)
