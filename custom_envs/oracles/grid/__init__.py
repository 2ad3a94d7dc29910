"""The oracle of any system of one or two states: dynamic programming on a grid.

Coarse grids first find the region that the optimal paths visit. Finer and wider grids over that
region follow until the optimal return settles, and a simulation of the policy checks it. Every
threshold is relative to how the reward varies, so neither a constant nor the units matter.
"""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.episodes import PATHS, Episodes, played_for, simulate
from custom_envs.oracles.grid.bellman import Bellman
from custom_envs.oracles.grid.landscape import Goal, goals
from custom_envs.oracles.grid.region import REFINEMENT, Region
from custom_envs.oracles.oracle import MAX_TABLE_ENTRIES, NoOracleError, Oracle
from custom_envs.oracles.quadrature import normal_quadrature
from custom_envs.sde import CoefficientError, ControlAffineSystem, guarded

MAX_STATES, MAX_ACTIONS, MAX_STEPS = 2, 4, 10_000
MAX_MOVES = 12  # of the region
MAX_WORK = 2**24  # for a grid beyond the first two: about half a minute
LEVELS = {1: range(3, 12), 2: range(6)}
# As shares of the return's magnitude: the error to refine to, by the number of states (an exit's
# jump makes it as hard as two), and the largest to report.
TOLERANCE, LARGEST_ERROR = {1: 1e-4, 2: 1e-3}, 0.02


class GridOracle(Oracle):
    """Beyond `state_range`, `policy` acts as in the nearest state within it."""

    exact = True

    def __init__(self, system: ControlAffineSystem, beta: float) -> None:
        super().__init__(system, beta)
        for size, limit, name in (
            (system.state_dim, MAX_STATES, "state dimensions"),
            (system.action_dim, MAX_ACTIONS, "action dimensions"),
            (system.steps, MAX_STEPS, "steps"),
        ):
            if size > limit:
                raise NoOracleError(
                    f"it has no closed form, and the grid takes at most {limit:,} {name}, "
                    f"not {size:,}"
                )
        self._system, self._levels = (
            played_for(guarded(system), beta, 3, most=4),
            LEVELS[system.state_dim],
        )
        try:
            with np.errstate(all="ignore"):
                idle = self._push(np.zeros((PATHS, system.action_dim)))
                region, episodes = self._find_region(idle)
                self._refine(region, _magnitude(region, episodes, idle))
                self._confirm_by_playing(self._system)
        except CoefficientError as error:
            raise NoOracleError(f"on the grid, which is wider than the paths, {error}") from error
        if self.doubt is not None:  # walls and splines can both promise what the env does not give
            raise NoOracleError(self.doubt)

    def _action_at(self, state: Array, step: int) -> Array:
        with np.errstate(all="ignore"):
            inside = self._system.wrap(np.clip(state, *self.state_range))
            return self._solution.best(inside, step)[0]

    def _value_at(self, state: Array, step: int) -> Array:
        state, (low, high) = self._system.wrap(state), self.state_range
        if step == self._steps and not self._continuing:
            return self._system.terminal_reward(state)
        if ((state < low) | (state > high)).any():
            raise ValueError(
                f"s must lie in the oracle's state_range, from {low} to {high}; "
                "a larger x0_std widens it"
            )
        with np.errstate(all="ignore"):
            return self._solution.best(state, step)[1]

    def _tail(self, state: Array) -> Array:
        return self._value_at(np.clip(state, *self.state_range), 0)

    def _find_region(self, idle: Episodes) -> tuple[Region, Episodes]:
        """Search from near the start, then see whether a wide view or a goal finds a better way."""
        system = self._system
        early = idle.states[: system.steps // 4 + 2]  # before an unstable drift has run far
        region, episodes = self._settle(Region.around(system, early, idle.actions))

        directions = np.random.default_rng(0).uniform(-1, 1, (PATHS, system.action_dim))
        pushed = self._push(directions * region.pushes(extents=100))
        wide = Region.around(system, pushed.states, pushed.actions)
        views = [
            region.with_goal(goal) for goal in self._unseen_goals(region, episodes, directions)
        ]
        for view in views + [wide] * (not region.holds(wide)):
            with contextlib.suppress(NoOracleError):
                far = self._play(view)
                gain = far.returns - episodes.returns
                least = 1e-3 * episodes.swing + 1e-10 * episodes.size
                if gain.mean() > 4 * gain.std() / math.sqrt(PATHS) + least:
                    moved = Region.around(system, far.states, far.actions)
                    region, episodes = self._settle(replace(moved, goals=view.goals))
        return region, episodes

    def _unseen_goals(self, region: Region, episodes: Episodes, directions: Array) -> list[Goal]:
        for extents in (1e7, 100, 0):
            with contextlib.suppress(CoefficientError):  # a function need not exist so far out
                pushed = self._push(np.sign(directions) * region.pushes(extents))
                states = np.concat([pushed.states, episodes.states])
                reach = np.array([np.nanmin(states, axis=(0, 1)), np.nanmax(states, axis=(0, 1))])
                reach += region.scale * [[-1], [1]]
                scale = np.maximum(region.scale, np.ptp(reach, axis=0) / 1e9)
                found = goals(self._system, episodes, scale, reach)
                return [goal for goal in found if not region.sees(goal)]
        return []

    def _push(self, actions: Array) -> Episodes:
        """Episodes that each keep to one of `actions`."""
        return simulate(self._system, self.beta, lambda state, _: actions[: len(state)])

    def _settle(self, region: Region) -> tuple[Region, Episodes]:
        """Move the region to where its own optimal paths go, until it stays."""
        for _ in range(MAX_MOVES):
            episodes, previous = self._play(region), region
            region = Region.around(self._system, episodes.states, episodes.actions)
            region = replace(region, goals=previous.goals)
            if previous.holds(region) and previous.resolves(region):
                break
        if not (previous.holds(region) and np.isfinite(episodes.returns).all()):
            raise NoOracleError(
                "the best paths leave every grid: the return is unbounded, or the state runs away"
            )
        return region, episodes

    def _play(self, region: Region) -> Episodes:
        """The optimal episodes of the coarsest grid over `region`, within its walls."""
        coarse = self._bellman(region, self._levels[0])
        coarse.solve()
        walls = coarse.grid.low, coarse.grid.high
        return simulate(self._system, self.beta, lambda s, k: coarse.best(s, k)[0], walls=walls)

    def _bellman(self, region: Region, level: int) -> Bellman:
        grid, order = region.grid(level), 2 * round(2 * REFINEMENT ** (level / 2)) + 1
        if (len(grid.nodes) * self._steps) > MAX_TABLE_ENTRIES:
            raise NoOracleError(f"{self._steps:,} steps are too many for the grid that it needs")
        return Bellman(self._system, self.beta, grid, region.scan(grid, level), region.goals, order)

    def _refine(self, region: Region, magnitude: float) -> None:
        returns: list[float] = []
        for level in self._levels:
            finer = self._bellman(region, level)
            if finer.work > MAX_WORK and len(returns) >= 2:
                break
            self._solution = finer
            finer.solve()
            returns.append(self._mean_over_start(level))
            # At first order, twice the last change is still to come. The change before it guards
            # against two levels that agree by chance.
            changes = np.abs(np.diff(returns[-3:]))[::-1]
            self.grid_error = float(max(changes * [2, 0.2][: len(changes)], default=math.inf))
            if (
                self.grid_error
                <= TOLERANCE[2 if self._system.has_exits else self._state_dim] * magnitude
            ):
                break
        if not self.grid_error <= LARGEST_ERROR * magnitude:
            raise NoOracleError(
                f"the grid does not converge: its last two optima are {returns[-2]:.4g} and "
                f"{returns[-1]:.4g}"
            )
        self.expected_return, grid = returns[-1], self._solution.grid
        self.state_range = (grid.low + region.low) / 2, (grid.high + region.high) / 2

    def _mean_over_start(self, level: int) -> float:
        system, grid = self._system, self._solution.grid
        rule = normal_quadrature(round(2 * REFINEMENT**level))
        rules = [rule if spread else (np.zeros(1), np.ones(1)) for spread in system.x0_std]
        normals = np.array(list(itertools.product(*(nodes for nodes, _ in rules))))
        weights = np.prod(list(itertools.product(*(weights for _, weights in rules))), axis=1)
        starts = np.clip(system.x0_mean + system.x0_std * normals, grid.low, grid.high)
        return float(weights @ self._solution.best(system.wrap(starts), 0)[1])


def _magnitude(region: Region, optimal: Episodes, idle: Episodes) -> float:
    """What errors are measured against: how much of the return is at stake."""
    gain = np.nan_to_num(np.mean(optimal.returns - idle.returns)) if region.has_a_floor else 0.0
    # The last two terms serve a system at rest, whose return is a constant.
    return float(optimal.swing + max(gain, 0) + 1e-3 * region.reward_range + 1e-9 * optimal.size)
