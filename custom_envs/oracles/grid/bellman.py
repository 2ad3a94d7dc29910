"""The backward recursion on one grid, for the env's own step:

    V_k(s) = max over a of  r(s, a) dt + gamma E V_{k+1}(mean(s, a) + L z)

`StepLaw` has the mean and L, and Gauss-Hermite quadrature gives E.
"""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.oracles.grid.action_search import Scan, Start, maximise
from custom_envs.oracles.grid.landscape import Goal, exit_shares, softening
from custom_envs.oracles.grid.spline import Grid
from custom_envs.oracles.grid.step_law import Rows, StepLaw, is_affine
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.quadrature import normal_quadrature
from custom_envs.sde import ControlAffineSystem, Time
from custom_envs.sde.simulation import WHOLE_RETURN, at_the_end, resting_rate
from custom_envs.sde.times import AFTER_A_STEP

SETTLED = 1e-4  # what a continuing problem's better half of values may lack, over their range
CHUNK = 2**15  # states times quadrature nodes in one search, which bounds its memory
EVEN = 0.01  # a noise that varies less over the grid, as a share of its size, counts as constant
SECONDS_PER_POINT = {1: 1e-7, 2: 2e-7}  # at which a spline is evaluated, by the number of states
SECONDS_PER_MAPPED_POINT, SECONDS_PER_ENTRY = 5e-7, 2e-9  # to build a sparse map, and to apply it
SECONDS_PER_SEARCH = 2e-4  # for each round of trial actions


class Bellman:
    """Call `solve` once; `best` then gives the optimal action and value anywhere on the grid."""

    def __init__(
        self,
        meter: Meter,
        system: ControlAffineSystem,
        beta: float,
        grid: Grid,
        scan: Scan,
        goals: Sequence[Goal],
        quadrature_order: int,
    ) -> None:
        self.grid, self._meter, self._system = grid, meter, system
        self._gamma = math.exp(-beta * system.dt)
        self._nodes = system.wrap(grid.nodes.copy())
        self._looking = functools.partial(_Lookahead, meter, system, grid, scan, goals)
        self._quadrature_order = quadrature_order
        self._quadratures: dict[int, _Quadrature] = {}  # by step, where the noise depends on it

    def solve(self) -> None:
        system, grid = self._system, self.grid
        # V's highest value is carried apart, so that a constant in the reward costs no digits.
        steps = 1 if system.continuing else system.steps
        self._ahead = np.empty((steps, *(size + 2 for size in grid.shape)))
        self._level = np.empty(steps)

        def look_ahead(value: Array, level: float, step: int) -> None:
            """Store E of the discounted value that follows `step`, which is `value` + `level`."""
            if stage.exits is not None:
                share, reward = stage.exits
                value = (1 - share) * value + reward - share * level
            ahead = grid.fit(value - value.max())
            for smoothing in stage.smoothings:
                self._meter.spend(SECONDS_PER_ENTRY * smoothing.nnz)
                ahead = grid.fit(smoothing @ ahead.ravel())
            self._ahead[step], self._level[step] = ahead, level + value.max()

        def step_back(step: int) -> tuple[Array, float]:
            self._meter.spend(SECONDS_PER_ENTRY * sum(average.nnz for average in stage.averages))
            ahead = self._ahead[step]
            scanned = None
            if stage.averages:
                scanned = stage.rewards + [average @ ahead.ravel() for average in stage.averages]
            best = stage.lookahead.best(ahead, self._quadrature_at(step), scanned)[1]
            return self._gamma * (best + stage.ramps * system.dt), self._gamma * self._level[step]

        # The terminal reward is within the last step, and so has no gamma.
        last_ramps = softening(system, at_the_end(system).terminal_reward, grid)
        value = at_the_end(system).terminal_reward(self._nodes) + last_ramps
        level = 0.0
        stage = self._stage(steps - 1, None, bool(np.any(last_ramps)))
        look_ahead(value, level, steps - 1)
        for step in reversed(range(1, steps)):
            earlier = step_back(step)
            if system.functions_of_time:
                stage = self._stage(step - 1, stage, bool(np.any(last_ramps)))
            look_ahead(*earlier, step - 1)
        # A continuing problem repeats its one step. Once all values change alike, the rest of that
        # change is a geometric series.
        rest = self._gamma / (1 - self._gamma) if system.continuing else 0
        for _ in range(math.ceil(WHOLE_RETURN * rest)):
            before, (value, level) = value + level, step_back(0)
            good = value >= np.median(value)
            change = (value + level - before)[good]
            usual = 0 if stage.exits else float(np.median(change))
            look_ahead(value, level + rest * usual, 0)
            level += rest * usual
            if rest * np.quantile(np.abs(change - usual), 0.9) <= SETTLED * np.ptp(value[good]):
                break

    def _stage(self, step: int, following: "_Stage | None", ends_in_a_jump: bool) -> "_Stage":
        """What does not depend on the time is taken from the `following` step's."""
        system = self._system
        time = system.time_of(step)
        timed = system.functions_of_time
        if following is None or "reward_rate" in timed:
            ramps = softening(system, functools.partial(resting_rate, system.at(time)), self.grid)
        else:
            ramps = following.ramps
        exits = following.exits if following else None
        if system.has_exits and (following is None or not timed.isdisjoint(AFTER_A_STEP)):
            exits = exit_shares(system.at(system.time_of(step + 1)), self.grid)

        if following is None or system.dynamics_depend_on_time:
            lookahead = self._looking(self._nodes, time)
            self._quadratures[step], even_sources = self._split(lookahead.rough_law.noise)
        else:
            lookahead = following.lookahead
            lookahead.move_to(time)
            even_sources = following.even_sources
        has_jumps = ends_in_a_jump or bool(np.any(ramps)) or exits is not None
        if (
            following
            and np.array_equal(even_sources, following.even_sources)
            and has_jumps <= following.has_jumps
        ):
            has_jumps = following.has_jumps
            smoothings = following.smoothings
        else:
            smoothings = self._smoothings(even_sources, has_jumps)

        # A sparse map pays only if it serves many steps.
        averages = following.averages if following else []
        if following is None and not system.dynamics_depend_on_time:
            averages = lookahead.scan_as_maps(self._quadratures[step])
        rewards = lookahead.scanned_rewards() if averages else np.empty(0)
        return _Stage(
            lookahead, rewards, averages, even_sources, smoothings, has_jumps, ramps, exits
        )

    def _split(self, noise: Array) -> tuple["_Quadrature", Array]:
        """The rule for each action that is tried, and the (k, d) sources that smooth V instead.

        Noise that is the same everywhere smooths V once per step, one source after the other. Other
        noise is integrated by a product rule.
        """
        system = self._system
        noise = np.nan_to_num(noise)
        sources = np.flatnonzero(noise.any(axis=(0, 1)) | system.has_controlled_diffusion)
        order = self._quadrature_order
        even_sources = np.empty((0, system.state_dim))
        usual = np.median(noise, axis=0)
        is_even = np.abs(noise - usual) <= EVEN * np.linalg.norm(usual, axis=1, keepdims=True)
        if is_even.all() and not system.has_controlled_diffusion:
            even_sources = usual.T[sources]
            sources = sources[:0]
        elif len(sources) > 1:
            order = order // 2 + 1
        nodes, weights = _gauss_rule(order)
        picks = np.array(list(itertools.product(range(order), repeat=len(sources))), np.intp)
        normals = np.zeros((len(picks), system.state_dim))
        normals[:, sources] = nodes[picks]
        return _Quadrature(normals, weights[picks].prod(axis=1)), even_sources

    def _smoothings(self, even_sources: Array, has_jumps: bool) -> list[sparse.csr_array]:
        grid = self.grid
        normals, weights = _gauss_rule(self._quadrature_order)
        if has_jumps:  # one would hide between Gauss's nodes
            normals, weights = normal_quadrature(2 * len(normals) // self._system.state_dim**3)
        points = even_sources.size * len(normals) * len(grid.nodes)
        self._meter.spend(SECONDS_PER_MAPPED_POINT * points)
        return [
            grid.averaging_matrix(weights, grid.locate(grid.nodes.T[:, None] + shifts[..., None]))
            for shifts in even_sources[..., None] * normals
        ]

    def _quadrature_at(self, step: int) -> "_Quadrature":
        return self._quadratures.get(step) or next(iter(self._quadratures.values()))

    def best(self, state: Array, step: int) -> tuple[Array, Array]:
        """The (N, m) actions and (N,) values of states (N, d), by one step of the recursion."""
        parts, step = [], 0 if self._system.continuing else step
        quadrature = self._quadrature_at(step)
        chunks = math.ceil(len(state) * len(quadrature.weights) / CHUNK)
        for chunk in np.array_split(state, chunks):
            lookahead = self._looking(chunk, self._system.time_of(step))
            parts.append(lookahead.best(self._ahead[step], quadrature))
        actions, values = zip(*parts, strict=True)
        return np.concat(actions), np.concat(values) + self._level[step]

    def forecast(self, state: Array, step: int) -> Array:
        """About what follows a `step` that ends in `state`, less a constant."""
        ahead = self._ahead[0 if self._system.continuing else step]
        return self.grid.evaluate(ahead, self.grid.locate(state.T))


class _Quadrature(NamedTuple):
    normals: Array  # (q, d)
    weights: Array  # (q,)


class _Stage(NamedTuple):
    """What one step of the recursion needs, apart from V."""

    lookahead: "_Lookahead"  # from the nodes
    rewards: Array  # of the scanned actions
    averages: list[sparse.csr_array]  # for each of those, from V's coefficients to its E V
    even_sources: Array
    smoothings: list[sparse.csr_array]
    has_jumps: bool
    ramps: Array | float  # added to the reward rate
    exits: tuple[Array, Array] | None  # after the step, as `exit_shares` gives them


@functools.cache
def _gauss_rule(order: int) -> tuple[Array, Array]:
    nodes, weights = roots_hermitenorm(order)
    return nodes, weights / weights.sum()


class _Lookahead:
    """One step from some states: a scan of the actions, and a search around the best of them.

    The methods take (n,) `rows` of the states, and (k, n, m) `actions`. The scan only has to find
    the right hill, so it uses the step's law around the idle action. Unless that is exact, the
    search uses the law around the scan's best action.
    """

    def __init__(
        self,
        meter: Meter,
        system: ControlAffineSystem,
        grid: Grid,
        scan: Scan,
        goals: Sequence[Goal],
        state: Array,
        time: Time,
    ) -> None:
        self._meter, self._system, self._grid, self._state = meter, system, grid, state
        self._rows = np.arange(len(state))
        self.move_to(time)
        self.rough_law = StepLaw(system, state, time)
        self._scan = scan.for_states(len(state), *(self._aim(scan, goal) for goal in goals))
        self._law = self.rough_law if is_affine(system) else copy.deepcopy(self.rough_law)
        self._anchors = np.tile(system.u_nominal, (len(state), 1))

    def move_to(self, time: Time) -> None:
        """Take the rewards of another time, at which the dynamics are the same."""
        self._time = time
        self._now = self._system.at(time)

    def scanned_rewards(self) -> Array:
        return self._rewards(self._rows, self._scan.actions)

    def scan_as_maps(self, quadrature: _Quadrature) -> list[sparse.csr_array]:
        """For each scanned action, the map from V's coefficients to its E V."""
        averages = []
        for trial in self._scan.actions:
            landings = self._landings(self.rough_law, quadrature, self._rows, trial[None])[:, 0]
            self._meter.spend(SECONDS_PER_MAPPED_POINT * landings.size)
            averages.append(self._grid.averaging_matrix(quadrature.weights, landings))
        return averages

    def best(
        self, ahead: Array, quadrature: _Quadrature, scanned: Array | None = None
    ) -> tuple[Array, Array]:
        """The best actions and their values, given those of the scan if they are known."""

        def values(law: StepLaw, rows: Rows, actions: Array) -> Array:
            landings = self._landings(law, quadrature, rows, actions)
            points = landings[0].size
            self._meter.spend(SECONDS_PER_SEARCH + SECONDS_PER_POINT[len(landings)] * points)
            future = quadrature.weights @ self._grid.evaluate(ahead, landings)
            return np.asarray(self._rewards(rows, actions) + future)

        rows, objective = self._rows, functools.partial(values, self._law)
        if scanned is None:
            scanned = values(self.rough_law, rows, self._scan.actions)
        picks = scanned.argmax(axis=0), rows  # of equals the first, which is the smallest action
        action, value = self._scan.actions[picks], scanned[picks]
        if self._law is not self.rough_law and not self._system.has_controlled_diffusion:
            self._anchor_at(action)
            (value,) = objective(rows, action[None])
        start = Start(action, value, self._scan.spacings[picks], idle_value=scanned[0])
        return maximise(objective, self._scan.low, self._scan.high, start)

    def _anchor_at(self, actions: Array) -> None:
        """From one step of the recursion to the next, few of the best scanned actions change."""
        if len(rows := np.flatnonzero((actions != self._anchors).any(axis=1))):
            self._anchors[rows] = actions[rows]
            self._law.adopt(
                rows, StepLaw(self._system, self._state[rows], self._time, actions[rows])
            )

    def _aim(self, scan: Scan, goal: Goal) -> Scan:
        """The actions that land nearest to `goal`, which a scan could step over."""
        law, bound = self.rough_law, np.maximum(scan.high, -scan.low)
        way = self._system.wrap(goal.centre - law.unforced) / goal.radius
        push = np.nan_to_num(law.push * bound / goal.radius[:, None], posinf=0, neginf=0)
        # Least squares, with a trifle that settles an action that moves nothing.
        gram = push.mT @ push
        trifle = 1e-12 * np.trace(gram, axis1=1, axis2=2) + np.finfo(float).tiny
        inverse = np.linalg.solve(gram + trifle[:, None, None] * np.eye(len(bound)), push.mT)
        action = np.matvec(inverse, np.nan_to_num(way)) * bound
        spacing = np.clip(np.linalg.norm(inverse, axis=2), 1e-9, 1) * bound
        return Scan(action[None], spacing[None], scan.low, scan.high)

    def _rewards(self, rows: Rows, actions: Array) -> Array:
        state = np.tile(self._state.take(rows, axis=0), (len(actions), 1))
        rate = self._now.reward_rate(state, actions.reshape(len(state), -1))
        rate = np.where(np.isnan(rate), -np.inf, rate)  # r need not exist for every action
        return rate.reshape(len(actions), -1) * self._system.dt

    def _landings(self, law: StepLaw, quadrature: _Quadrature, rows: Rows, actions: Array) -> Array:
        """(d, k, q, n): where each action leads, at each node of the quadrature."""
        if not self._system.has_controlled_diffusion:
            return self._grid.locate(law.landings(rows, actions, quadrature.normals))
        # The noise follows the action at first order, so no anchor's law will do.
        laws = (StepLaw(self._system, self._state[rows], self._time, trial) for trial in actions)
        every = np.arange(len(rows))
        parts = [
            law.landings(every, trial[None], quadrature.normals)
            for law, trial in zip(laws, actions, strict=True)
        ]
        return self._grid.locate(np.concat(parts, axis=1))
