"""The part of the state space that some paths visit, and the grids that cover it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.control_affine import ControlAffineSystem
from custom_envs.oracles.grid.action_search import scan_values
from custom_envs.oracles.grid.spline import Axis, Grid, PeriodicAxis
from custom_envs.oracles.oracle import NoOracleError

REFINEMENT = 1.5  # how much each level shrinks the cells
# A spline rings beside costs far larger than those that matter, so the margin ends before them.
LARGEST_GROWTH = 1e5


@dataclass(frozen=True, eq=False)
class Region:
    """Where states lie, coordinate by coordinate, and how large the actions are."""

    system: ControlAffineSystem
    centre: Array
    scale: Array  # most states lie within this distance of the centre
    low: Array
    high: Array
    action_scale: Array

    @classmethod
    def around(cls, system: ControlAffineSystem, states: Array, actions: Array) -> Self:
        """The region of (..., d) `states`, some of which may be NaN, and of (..., m) `actions`."""
        states = states.reshape(-1, system.state_dim)
        states = states[np.isfinite(states).all(axis=1)]
        centre, low, high = np.median(states, axis=0), states.min(axis=0), states.max(axis=0)
        extent = np.maximum(high - centre, centre - low)
        scale = np.maximum(np.quantile(np.abs(states - centre), 0.75, axis=0), extent / 20)
        at_rest = extent <= 1e-9 * np.abs(centre)
        scale[at_rest] = np.where(centre == 0, 1, np.abs(centre) / 10)[at_rest]
        action_scale = np.sqrt(np.mean(actions.reshape(-1, system.action_dim) ** 2, axis=0))
        return cls(system, centre, scale, low, high, action_scale)

    def holds(self, other: Self) -> bool:
        """Whether `other` keeps well away from the walls of this region's grids."""
        reach = np.maximum(other.high - self.centre, self.centre - other.low)
        return bool((reach <= 1.4 * self._extent)[self._walled].all())

    def resolves(self, other: Self) -> bool:
        """Whether this region's cells are about as fine, where `other` lies, as its own."""
        cell = np.hypot(self.scale, other.centre - self.centre)
        return bool((cell <= 3 * other.scale)[self._walled].all())

    def grid(self, level: int) -> Grid:
        """Each level has finer cells and a wider margin, so that both errors show in a change."""
        fineness = REFINEMENT**level
        low, high = self._walls(margin=6 / self.system.state_dim * 1.1**level)
        return Grid(
            [
                Axis(low[i], high[i], self.centre[i], self.scale[i], spacing=0.2 / fineness)
                if self._walled[i]
                else PeriodicAxis(period, round(32 * fineness))
                for i, period in enumerate(self.system.periods)
            ]
        )

    def candidates(self, grid: Grid, level: int) -> list[Array]:
        """For each component, actions to scan: up to the clip, or to one that crosses the grid."""
        system, result = self.system, []
        push = np.abs(system.control_matrix(system.wrap(grid.nodes.copy()))) * system.dt
        span = np.minimum(grid.high - grid.low, system.periods)
        for crossings, usual in zip(
            (push / span[:, None]).max(axis=1).T, self.action_scale, strict=True
        ):
            # Per unit of action. One that moves nothing may still earn a reward.
            weak = np.quantile(crossings[crossings > 0], 0.1) if crossings.any() else 1e-6
            bound = min(system.u_max, max(4 / weak, 100 * usual, 1))
            usual = np.clip(usual or bound / 100, bound / 1e9, bound)
            result.append(scan_values(bound, usual, density=2 + level / 8))
        return result

    @property
    def reward_size(self) -> float:
        """The most that an episode without control could gain or lose near the centre."""
        near = self.centre + self.scale * [[-1], [1]]
        return float(np.nan_to_num(np.abs(self._rewards_in(near)).max()))

    @property
    def _walled(self) -> NDArray[np.bool_]:
        return np.asarray(np.isinf(self.system.periods))

    @property
    def _extent(self) -> Array:
        return np.maximum(np.maximum(self.high - self.centre, self.centre - self.low), self.scale)

    def _walls(self, margin: float) -> Array:
        """The (2, d) corners of a box of `margin` extents, or as far as the system is tame."""
        box = np.array([self.low, self.high])
        largest_cost = LARGEST_GROWTH * np.abs(self._rewards_in(box)).max()
        for axis in np.flatnonzero(self._walled):
            for side, sign in enumerate((-1, 1)):
                edge, extent = box[side, axis], self._extent[axis]
                widest = self.centre[axis] + sign * margin * extent - edge
                for distance in widest * np.r_[0.7 ** np.arange(30), 0]:
                    box[side, axis] = edge + distance
                    cost = -self._rewards_in(box).min()
                    if cost <= largest_cost or (np.isfinite(cost) and abs(distance) < extent):
                        break
        if not np.isfinite(self._rewards_in(box)).all():
            raise NoOracleError("the coefficients are not finite all over a box around the paths")
        return box

    def _rewards_in(self, box: Array) -> Array:
        """T r(s, 0) and the terminal reward over a box. NaN where a coefficient is not finite."""
        system = self.system
        mesh = np.meshgrid(*np.linspace(box[0], box[1], 17).T)
        state = system.wrap(np.column_stack([coordinate.ravel() for coordinate in mesh]))
        rate = system.reward_rate(state, np.zeros((len(state), system.action_dim)))
        rewards = np.array([system.T * rate, system.terminal_reward(state)])
        others = system.drift(state), system.control_matrix(state), system.diffusion(state)
        defined = all(np.isfinite(values).all() for values in (rewards, *others))
        return rewards if defined else np.full_like(rewards, np.nan)
