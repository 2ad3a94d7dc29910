"""The part of the state space that some paths visit, and the grids that cover it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.oracles.grid.action_search import Scan
from custom_envs.oracles.grid.landscape import Goal
from custom_envs.oracles.grid.spline import Axis, Grid, PeriodicAxis
from custom_envs.oracles.grid.step_law import StepLaw
from custom_envs.oracles.offer import NoOracleError
from custom_envs.sde import ControlAffineSystem
from custom_envs.sde.simulation import at_the_end, largest_gains, moments, resting_rate

REFINEMENT = 1.5  # how much each level shrinks the cells
CELL, CELLS_AROUND = 0.2, 32  # at level 0: in units of `scale`, and around a circle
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
    goals: tuple[Goal, ...] = ()  # each gets fine cells of its own, and actions that aim at it

    @classmethod
    def around(cls, system: ControlAffineSystem, states: Array, actions: Array) -> Self:
        """The region of (..., d) `states`, some of which may be NaN, and of (..., m) `actions`."""
        states = states.reshape(-1, system.state_dim)
        states = states[np.isfinite(states).all(axis=1)]
        centre, low, high = np.median(states, axis=0), states.min(axis=0), states.max(axis=0)
        extent = np.maximum(high - centre, centre - low)
        scale = np.maximum(np.quantile(np.abs(states - centre), 0.75, axis=0), extent / 20)
        at_rest = extent <= 1e-9 * np.abs(centre)
        # A state that rests at 0 has no size of its own, but for how far the actions can take it.
        travel = (
            largest_gains(system, centre[None])[0].max(axis=1)
            * system.T
            * np.max(_largest_action(system))
        )
        unit = np.where((travel > 0) & (travel < 1e15), travel / 20, 1)
        scale[at_rest] = np.where(centre == 0, unit, np.abs(centre) / 10)[at_rest]
        action_scale = np.sqrt(np.mean(actions.reshape(-1, system.action_dim) ** 2, axis=0))
        return cls(system, centre, scale, low, high, action_scale)

    def with_goal(self, goal: Goal) -> Self:
        """This region, stretched to `goal`."""
        low = np.minimum(self.low, goal.centre - goal.radius)
        high = np.maximum(self.high, goal.centre + goal.radius)
        scale = np.maximum(self.scale, (high - low) / 20)
        return replace(self, low=low, high=high, scale=scale, goals=(*self.goals, goal))

    def sees(self, goal: Goal) -> bool:
        """Whether the paths come near `goal`, in cells that are fine enough for it."""
        near = np.abs(goal.centre - self.centre) - goal.radius <= self._extent
        return bool(near[self._walled].all()) and not self._too_coarse_for(goal).any()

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
        axes: list[Axis] = []
        for i, period in enumerate(self.system.periods):
            fine = [(g.centre[i], g.radius[i]) for g in self.goals if self._too_coarse_for(g)[i]]
            if self._walled[i]:
                foci = [(self.centre[i], self.scale[i]), *fine]
                axes.append(Axis(low[i], high[i], foci, CELL / fineness))
            else:
                cells = max([CELLS_AROUND, *(min(2 * period / size, 256) for _, size in fine)])
                axes.append(PeriodicAxis(period, round(cells * fineness)))
        return Grid(axes)

    def scan(self, grid: Grid, level: int) -> Scan:
        """The actions to try first: up to the clip, or to one that crosses the grid."""
        system, bounds = self.system, []
        nodes = system.wrap(grid.nodes.copy())
        laws = (StepLaw(now, nodes, now.time_of(0)) for now in moments(system, "control_matrix"))
        push = np.max([np.abs(law.push) for law in laws], axis=0)
        span = np.minimum(grid.high - grid.low, system.periods)
        for crossings, usual in zip(
            (push / span[:, None]).max(axis=1).T, self.action_scale, strict=True
        ):
            # Per unit of action. One that moves nothing may still earn a reward.
            weak = np.quantile(crossings[crossings > 0], 0.1) if (crossings > 0).any() else 1e-6
            bounds.append(max(4 / weak, 100 * usual))
        idle = system.u_nominal
        low, high = np.maximum(idle - bounds, system.u_min), np.minimum(idle + bounds, system.u_max)
        bound = np.maximum(high, -low)
        usual = np.where(self.action_scale > 0, self.action_scale, bound / 100)
        return Scan.up_to(low, high, np.clip(usual, bound / 1e9, bound), density=2 + level / 8)

    def pushes(self, extents: float) -> Array:
        """The (m,) actions, within the clip, that would move the state by so many extents in T."""
        gain = largest_gains(self.system, np.array([self.centre, self.low, self.high]))
        speed = (gain / self._extent[:, None]).max(axis=(0, 1)) * self.system.T
        return np.minimum(np.where(speed > 0, extents / speed, 0), _largest_action(self.system))

    @property
    def reward_range(self) -> float:
        """How much an episode without control could gain or lose by its place near the centre."""
        near = self._rewards_in(self.centre + self.scale * [[-1], [1]])
        return float(np.nan_to_num(np.ptp(near, axis=1).max()))

    @property
    def has_a_floor(self) -> bool:
        """Whether the reward levels off beyond the paths, as a bonus does and a cost does not."""
        inner, outer = (
            np.ptp(self._rewards_in(box), axis=1).sum()
            for box in (np.array([self.low, self.high]), self._walls(margin=3))
        )
        return bool(outer <= 1.5 * inner)

    def _too_coarse_for(self, goal: Goal) -> NDArray[np.bool_]:
        graded = CELL * np.hypot(self.scale, goal.centre - self.centre)
        cell = np.where(self._walled, graded, self.system.periods / CELLS_AROUND)
        return np.asarray(2 * cell > goal.radius)

    @property
    def _walled(self) -> NDArray[np.bool_]:
        return np.asarray(np.isinf(self.system.periods))

    @property
    def _extent(self) -> Array:
        return np.maximum(np.maximum(self.high - self.centre, self.centre - self.low), self.scale)

    def _walls(self, margin: float) -> Array:
        """The (2, d) corners of a box of `margin` extents, or as far as the system is tame."""
        box = np.array([self.low, self.high])
        best = self._rewards_in(box).max(axis=1, keepdims=True)  # costs count from here
        largest_cost = LARGEST_GROWTH * (best - self._rewards_in(box)).max()
        for axis in np.flatnonzero(self._walled):
            for side, sign in enumerate((-1, 1)):
                edge, extent = box[side, axis], self._extent[axis]
                widest = self.centre[axis] + sign * margin * extent - edge
                for distance in widest * np.r_[0.7 ** np.arange(30), 0]:
                    box[side, axis] = edge + distance
                    cost = (best - self._rewards_in(box)).max()
                    if cost <= largest_cost or (np.isfinite(cost) and abs(distance) < extent):
                        break
        if not np.isfinite(self._rewards_in(box)).all():
            raise NoOracleError("the coefficients are not finite all over a box around the paths")
        return box

    def _rewards_in(self, box: Array) -> Array:
        """T r(s, u_nominal) and the terminal reward over a box. NaN if a function is not finite."""
        system = self.system
        mesh = np.meshgrid(*np.linspace(box[0], box[1], 17).T)
        state = system.wrap(np.column_stack([coordinate.ravel() for coordinate in mesh]))
        rates = resting_rate(system, state)
        rewards = np.array([system.T * rates, at_the_end(system).terminal_reward(state)])
        first = system.at(system.time_of(0))
        others = (
            first.drift(state),
            first.control_matrix(state),
            first.diffusion_matrix(state, np.tile(system.u_nominal, (len(state), 1))),
        )
        defined = all(np.isfinite(values).all() for values in (rewards, *others))
        return rewards if defined else np.full_like(rewards, np.nan)


def _largest_action(system: ControlAffineSystem) -> Array:
    return np.asarray(np.maximum(system.u_max - system.u_nominal, system.u_nominal - system.u_min))
