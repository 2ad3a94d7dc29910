"""The offer for any system of one or two states: dynamic programming on a grid.

Coarse grids first find the region that the optimal paths visit. Finer and wider grids over that
region follow until the optimal return settles, or the time is up. Every
threshold is relative to how the reward varies, so neither a constant nor the units matter.
"""

import contextlib
import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.grid.bellman import Bellman
from custom_envs.oracles.grid.landscape import Goal, goals
from custom_envs.oracles.grid.region import REFINEMENT, Region
from custom_envs.oracles.grid.step_law import is_affine
from custom_envs.oracles.meter import Meter, OutOfTimeError
from custom_envs.oracles.offer import MAX_TABLE_ENTRIES, NoOracleError, Offer
from custom_envs.oracles.quadrature import normal_quadrature
from custom_envs.sde import (
    CoefficientError,
    ControlAffineSystem,
    Simulator,
    in_own_units,
    with_a_fixed_step,
)
from custom_envs.sde.simulation import Episodes, StepPolicy, at_the_end, played_for, simulate

MAX_STATES, MAX_ACTIONS, MAX_STEPS = 2, 4, 10_000
PATHS = 96  # that show where the optimal episodes go
MAX_MOVES = 12  # of the region
LEVELS = {1: range(3, 12), 2: range(6)}
# The error to refine to, as a share of the return's magnitude, by the number of states. An exit's
# jump makes it as hard as two.
TOLERANCE = {1: 1e-4, 2: 1e-3}
SEARCH_SHARE = 0.5  # of the time, to look beyond the first region
# A grid gets more time if it has no error yet, or one between these shares of the magnitude: then
# the next level is likely to make it exact.
OVERTIME, PROMISING = 1.7, (3e-3, 5e-2)
FIRST_ORDER = 2  # at first order, so many times the last change is still to come


def fits_a_grid(system: ControlAffineSystem) -> bool:
    sizes = system.state_dim, system.action_dim, system.steps
    return all(np.less_equal(sizes, (MAX_STATES, MAX_ACTIONS, MAX_STEPS)))


def grid_offer(meter: Meter, beta: float, seconds: float, rival: StepPolicy) -> Offer:
    """The grid also looks where the `rival` policy goes, if that does better than its own.

    Beyond its `state_range`, the policy acts as in the nearest state within it.
    """
    rescaled, units = in_own_units(meter.system)

    def own_rival(state: Array, step: int) -> Array:
        return units.own_actions(rival(units.states(state), step))

    try:
        with meter.limit(OVERTIME * seconds):
            offer = _Solver(meter, rescaled, beta, meter.seconds + seconds).offer(own_rival)
    except CoefficientError as error:
        raise NoOracleError(f"on the grid, which is wider than the paths, {error}") from error
    offer = offer.in_units_of(meter.system, units)
    return replace(offer, value=partial(_value_within_range, meter.system, offer))


def _value_within_range(
    system: ControlAffineSystem, offer: Offer, state: Array, step: int
) -> Array:
    assert offer.value is not None
    assert offer.state_range is not None
    low, high = offer.state_range
    state = system.wrap(state.copy())
    if step == system.steps and not system.continuing:
        return at_the_end(system).terminal_reward(state)
    if ((state < low) | (state > high)).any():
        raise ValueError(
            f"s must lie in the oracle's state_range, from {low} to {high}; "
            "a larger x0_std widens it"
        )
    return offer.value(state, step)


class _Solver:
    def __init__(
        self, meter: Meter, system: ControlAffineSystem, beta: float, deadline: float
    ) -> None:
        self._meter, self.beta, self._deadline = meter, beta, deadline
        self._system = played_for(system, beta, 3, most=4)
        self._last_coarse: tuple[Region, Bellman] | None = None
        self._levels = LEVELS[meter.system.state_dim]

    def offer(self, rival: StepPolicy) -> Offer:
        idle = self._push(np.zeros((PATHS, self._system.action_dim)))
        claim, error = None, 0.0
        try:
            rivals = simulate(Simulator(self._system), self.beta, rival, PATHS)
            self._system = with_a_fixed_step(self._system, rivals.states)
            region, episodes = self._find_region(idle, rivals)
            claim, error = self._refine(region, _magnitude(region, episodes, idle))
        except OutOfTimeError:
            if self._last_coarse is None:
                raise
            region, self._solution = self._last_coarse  # it claims nothing, but may well be good
        grid = self._solution.grid
        self._last_coarse = None
        self._range = (grid.low + region.low) / 2, (grid.high + region.high) / 2
        return Offer(
            "the grid",
            self._action,
            claim,
            error,
            approximates_step=not is_affine(self._system),
            value=self._value,
            forecast=self._solution.forecast,
            state_range=self._range,
        )

    def _action(self, state: Array, step: int) -> Array:
        return self._solution.best(self._system.wrap(np.clip(state, *self._range)), step)[0]

    def _value(self, state: Array, step: int) -> Array:
        return self._solution.best(state, step)[1]

    def _find_region(self, idle: Episodes, rival: Episodes) -> tuple[Region, Episodes]:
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
        spare = SEARCH_SHARE * (self._deadline - self._meter.seconds)
        if _is_better(rival, episodes):
            views.insert(0, Region.around(system, rival.states, rival.actions))
        if not region.holds(wide):
            views.append(wide)
        for view in views:
            with contextlib.suppress(NoOracleError), self._meter.limit(spare / len(views)):
                if _is_better(far := self._play(view), episodes):
                    moved = Region.around(system, far.states, far.actions)
                    region, episodes = self._settle(replace(moved, goals=view.goals))
        return region, episodes

    def _unseen_goals(self, region: Region, episodes: Episodes, directions: Array) -> list[Goal]:
        is_clipped = np.isfinite(self._system.u_max - self._system.u_min).all()
        for extents in (math.inf if is_clipped else 1e7, 100, 0):
            with contextlib.suppress(CoefficientError):  # a function need not exist so far out
                pushed = self._push(np.sign(directions) * region.pushes(extents))
                states = np.concat([pushed.states, episodes.states])
                reach = np.array([np.nanmin(states, axis=(0, 1)), np.nanmax(states, axis=(0, 1))])
                reach += region.scale * [[-1], [1]]
                scale = np.maximum(region.scale, np.ptp(reach, axis=0) / 1e9)
                found = goals(self._system, episodes, scale, reach)
                return [goal for goal in found if not region.sees(goal)]
        return []

    def _push(self, pushes: Array) -> Episodes:
        """Episodes that each keep to the nominal action plus one of `pushes`."""
        actions = self._system.u_nominal + pushes
        return simulate(Simulator(self._system), self.beta, lambda _s, _step: actions, len(actions))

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
        self._last_coarse = region, coarse
        walls = coarse.grid.low, coarse.grid.high
        return simulate(
            Simulator(self._system),
            self.beta,
            lambda s, k: coarse.best(s, k)[0],
            PATHS,
            walls=walls,
        )

    def _bellman(self, region: Region, level: int) -> Bellman:
        grid, order = region.grid(level), 2 * round(2 * REFINEMENT ** (level / 2)) + 1
        if len(grid.nodes) * self._system.steps > MAX_TABLE_ENTRIES:
            raise OutOfTimeError("the grid that it needs is too large to keep for every step")
        scan = region.scan(grid, level)
        # Where the optimal paths dwell is a goal too, which one step may reach from afar.
        aims = *region.goals, Goal(region.centre, region.scale)
        return Bellman(self._meter, self._system, self.beta, grid, scan, aims, order)

    def _refine(self, region: Region, magnitude: float) -> tuple[float, float]:
        """The optimal return on the finest grid that is needed and affordable, and its error."""
        system, meter = self._system, self._meter
        tolerance = TOLERANCE[2 if system.has_exits else system.state_dim] * magnitude
        low, high = magnitude * np.array(PROMISING)
        returns: list[float] = []
        error = math.inf
        with contextlib.suppress(OutOfTimeError):
            for level in self._levels:
                began, finer = meter.seconds, self._bellman(region, level)
                finer.solve()
                returns.append(self._mean_over_start(finer, level))
                self._solution = finer
                # The change before the last guards against two levels that agree by chance.
                changes = np.abs(np.diff(returns[-3:]))[::-1]
                error = max(changes * [FIRST_ORDER, 0.2][: len(changes)], default=math.inf)
                next_seconds = REFINEMENT**system.state_dim * (meter.seconds - began)
                is_promising = len(returns) == 1 or low < error < high
                left = meter.seconds_left if is_promising else self._deadline - meter.seconds
                if error <= tolerance or next_seconds > left:
                    break
        if not returns or not math.isfinite(returns[-1]):
            raise OutOfTimeError("even the coarsest grid takes too long, or overflows")
        return returns[-1], float(error)

    def _mean_over_start(self, solution: Bellman, level: int) -> float:
        system, grid = self._system, solution.grid
        rule = normal_quadrature(round(2 * REFINEMENT**level))
        rules = [rule if spread else (np.zeros(1), np.ones(1)) for spread in system.x0_std]
        normals = np.array(list(itertools.product(*(nodes for nodes, _ in rules))))
        weights = np.prod(list(itertools.product(*(weights for _, weights in rules))), axis=1)
        starts = np.clip(system.x0_mean + system.x0_std * normals, grid.low, grid.high)
        return float(weights @ solution.best(system.wrap(starts), 0)[1])


def _is_better(first: Episodes, second: Episodes) -> bool:
    gains = first.returns - second.returns
    least = 1e-3 * second.swing + 1e-10 * second.size
    return bool(gains.mean() > 4 * gains.std() / math.sqrt(len(gains)) + least)


def _magnitude(region: Region, optimal: Episodes, idle: Episodes) -> float:
    """What errors are measured against: how much of the return is at stake."""
    gain = np.nan_to_num(np.mean(optimal.returns - idle.returns)) if region.has_a_floor else 0.0
    # The last two terms serve a system at rest, whose return is a constant.
    return float(optimal.swing + max(gain, 0) + 1e-3 * region.reward_range + 1e-9 * optimal.size)
