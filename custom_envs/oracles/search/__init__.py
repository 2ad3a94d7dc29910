"""Controllers that searches with the true model find, for a system of any dimension.

Plans come from trajectory optimisation without noise, and linear feedbacks from a search with it.
The best of these is then polished under the real noise. All are local searches, and claim nothing.
"""

from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.offer import NoOracleError, Offer, UnboundedError
from custom_envs.oracles.search.cross_entropy import (
    best_constant,
    best_linear_feedback,
    open_loop_guesses,
)
from custom_envs.oracles.search.goals import plans_to_goals
from custom_envs.oracles.search.ilqr import Follower, Plans, optimise, roll_out, with_gains
from custom_envs.oracles.search.polishing import polish
from custom_envs.sde.simulation import (
    StepPolicy,
    action_sizes,
    played_for,
    simulate,
    state_sizes,
)

MOST_STEPS = 500  # a longer episode is searched on a coarser clock
MAX_PLAN_WORK = 2**24  # steps x (d + m)^3
MOST_STARTS, FINALISTS = 24, 4
MAX_GAINS = 256  # in a linear feedback: among more, a blind search finds nothing
IDLE_PATHS = 64
FARTHEST = 10  # times the state's size: how far the largest trial actions would move it
BLURS = (0.3, 2.0)  # under noise, the cost's curvature right on a plan misleads
EXAGGERATION = 1e3


class Search:
    """Each method takes the seconds of work that it may do, and returns one offer."""

    def __init__(self, meter: Meter, beta: float) -> None:
        self._meter, self._beta = meter, beta
        rescaled, self._units = meter.in_own_units
        whole = played_for(rescaled, beta, 3, most=4)
        self._system = system = whole.coarsened(MOST_STEPS)
        self._pace = system.steps / whole.steps
        self._generator = np.random.default_rng(0)
        self._idle = Follower.linear(system, system.u_nominal, None)
        self._followers: dict[Offer, Follower] = {}
        self._sizes: Array | None = None

    def constant_action(self, seconds: float) -> Array:
        """The best action to hold."""
        with self._meter.limit(seconds):
            generator = np.random.default_rng(0)
            best = best_constant(self._system, self._beta, self._action_sizes(), generator)
        return self._meter.system.clipped(self._units.actions(best))

    def linear_feedback(self, seconds: float) -> Offer:
        """The best a = K (s - s0) + k in the noisy env, where exits and risk show."""
        system = self._system
        if system.action_dim * (system.state_dim + 1) > MAX_GAINS:
            raise NoOracleError(f"a linear feedback has more than {MAX_GAINS} gains")
        with self._meter.limit(seconds):
            best = best_linear_feedback(system, self._beta, self._action_sizes(), self._generator)
        return self._offer("a tuned linear feedback", best)

    def plan(self, seconds: float, starts: int = MOST_STARTS) -> Offer:
        """The best plan from the mean start, with the feedback that keeps a path near it."""
        first = self._system.first_states(np.zeros((self._affordable(starts), self._d)))
        with self._meter.limit(seconds):
            guesses = self._guesses(first)
            plans = optimise(self._meter, self._system, self._beta, first, guesses, FINALISTS)
        self._check_bounded(plans.only([0]))
        return self._best_of("the planner", plans)

    def plan_to_goal(self, seconds: float) -> Offer:
        """Likewise, for a peak of the reward to which no slope leads."""
        self._affordable(1)
        with self._meter.limit(seconds):
            plans = plans_to_goals(self._meter, self._system, self._beta, self._action_sizes())
        return self._best_of("the way to a goal", plans)

    def plan_library(self, seconds: float) -> Offer:
        """A plan for each of several random starts, of which a path follows the nearest."""
        normals = self._generator.standard_normal((2 * self._affordable(MOST_STARTS), self._d))
        first = self._system.first_states(normals)
        with self._meter.limit(seconds):
            plans = optimise(self._meter, self._system, self._beta, first, self._guesses(first))
        return self._offer("the planner's library", Follower(self._system, plans))

    def polished(self, seconds: float, ranking: list[Offer]) -> Offer:
        """The best of this search's controllers in `ranking`, improved under the real noise."""
        base = next((self._followers[x] for x in ranking if x in self._followers), self._idle)
        with self._meter.limit(seconds):
            policy = polish(self._meter, self._system, self._beta, base, self._action_sizes())
        return self._in_the_envs_terms("the polished controller", policy)

    @property
    def _d(self) -> int:
        return self._system.state_dim

    def _affordable(self, starts: int) -> int:
        work = self._system.steps * (self._d + self._system.action_dim) ** 3
        if work > MAX_PLAN_WORK:
            raise NoOracleError(f"the planner takes steps x (d + m)^3 up to {MAX_PLAN_WORK:,}")
        return min(starts, max(2**21 // (work * self._system.substeps), 2))

    def _action_sizes(self) -> Array:
        """How far from the idle action to look: most of the way to the clip, if that is near."""
        if self._sizes is None:
            system, idle = self._system, self._system.u_nominal
            drifting = simulate(system, self._beta, self._idle, IDLE_PATHS)
            moving = action_sizes(system, FARTHEST * state_sizes(system, drifting))
            widest = np.maximum(system.u_max - idle, idle - system.u_min)
            self._sizes = np.minimum(moving, 0.7 * widest)
        return self._sizes

    def _guesses(self, starts: Array) -> Array:
        sizes = self._action_sizes()
        return open_loop_guesses(
            self._meter, self._system, self._beta, starts, sizes, self._generator
        )

    def _check_bounded(self, plan: Plans) -> None:
        """Raise if the plan's actions earn ever more as they are made ever larger."""
        system, idle = self._system, self._system.u_nominal
        factors = EXAGGERATION ** np.arange(3)[:, None]
        larger = idle + factors * (plan.actions - idle)
        starts = plan.states[0].repeat(len(factors), axis=0)
        gains = -np.diff(roll_out(system, self._beta, starts, lambda _, step: larger[step])[2])
        if gains[1] > gains[0] / 2 > 1e-6 * abs(plan.costs[0]):
            raise UnboundedError("the return is unbounded: larger actions earn ever more")

    def _best_of(self, name: str, plans: Plans) -> Offer:
        """The plan that does best under the noise, with the best of several feedbacks."""
        blurred = [with_gains(self._system, self._beta, plans, blur) for blur in BLURS]
        followers = [
            Follower(self._system, variant.only([index]))
            for variant in (plans, *blurred)
            for index in range(len(plans.costs))
        ]
        means = [
            simulate(self._system, self._beta, follower, IDLE_PATHS, record=False, seed=2).mean
            for follower in followers
        ]
        return self._offer(name, followers[int(np.argmax(means))])

    def _offer(self, name: str, follower: Follower) -> Offer:
        offer = self._in_the_envs_terms(name, follower)
        self._followers[offer] = follower
        return offer

    def _in_the_envs_terms(self, name: str, policy: StepPolicy) -> Offer:
        offer = Offer(name, partial(_at_pace, policy, self._pace))
        return offer.in_units_of(self._meter.system, self._units)


def _at_pace(policy: StepPolicy, pace: float, state: Array, step: int) -> Array:
    return policy(state, int(step * pace))
