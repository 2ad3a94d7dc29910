"""Plans that head for the peaks of the reward, which no slope shows if they are small or far."""

from dataclasses import replace

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.offer import NoOracleError
from custom_envs.oracles.search.ilqr import NARROWEST, Plans, optimise, roll_out, with_gains
from custom_envs.sde import ControlAffineSystem
from custom_envs.sde.simulation import at_the_end, resting_rate

PUSHES, SURVEY_POINTS = 64, 2**17
SHRINKAGES = np.geomspace(1, 0.01, 8)  # of the box that is surveyed, towards the start
TOP = 0.05  # of a hill's height
STRENGTHS = np.geomspace(1, 0.01, 16)  # of the feedback that gets there soonest
KEPT = 2
EFFORT = 1e-4  # the weight of the actions on the way, beside that of the distance


def plans_to_goals(
    meter: Meter, system: ControlAffineSystem, beta: float, action_sizes: Array
) -> Plans:
    """The quickest ways to the best states within reach, and those ways improved."""
    start = system.first_states(np.zeros((1, system.state_dim)))
    points, extent = _survey(system, beta, start, action_sizes)
    last = at_the_end(system)
    rewards = [resting_rate(system, points), last.terminal_reward(points)]
    rewards = [np.nan_to_num(reward, nan=-np.inf) for reward in rewards]
    if system.has_exits:
        rewards.append(np.where(last.exits(points), last.exit_reward(points), -np.inf))
    goals = [
        _peak(points, reward, extent) for reward in rewards if np.nanmax(reward) > np.min(reward)
    ]
    if not goals:
        raise NoOracleError("the reward has no peak")

    ways = []
    for goal in goals:
        with meter.limit(meter.seconds_left / (2 * len(goals))):
            ways += _ways_to(meter, system, beta, goal, extent, action_sizes)
    plans = _joined(ways)
    plans = plans.only(plans.costs.argsort()[:KEPT])
    starts = start.repeat(len(plans.costs), axis=0)
    return _joined([plans, optimise(meter, system, beta, starts, plans.actions, keep=1)])


def _ways_to(
    meter: Meter,
    system: ControlAffineSystem,
    beta: float,
    goal: Array,
    extent: Array,
    action_sizes: Array,
) -> list[Plans]:
    """A planned way, and feedbacks of several strengths that hold the state where that way leads.

    They are found for the squared distance to `goal`, and their costs are the system's own.
    """
    start, idle = system.first_states(np.zeros((1, system.state_dim))), system.u_nominal

    def nearness(state: Array) -> Array:
        return np.asarray(-np.square(system.wrap(state - goal) / extent).sum(axis=1))

    def heading(effort: float) -> ControlAffineSystem:
        def rate(state: Array, action: Array) -> Array:
            pushes = np.square((action - idle) / action_sizes).sum(axis=1)
            return np.asarray(nearness(state) - effort * pushes)

        timed = system.functions_of_time - {"reward_rate", "terminal_reward"}
        return replace(system, reward_rate=rate, terminal_reward=nearness, functions_of_time=timed)

    guess = np.tile(idle, (system.steps, 1, 1))
    way = optimise(meter, heading(EFFORT), beta, start, guess, blur=NARROWEST)
    with meter.unlimited():
        late = 3 * system.steps // 4
        hardest = with_gains(heading(0), beta, way, NARROWEST).gains[late, 0]
        gains = STRENGTHS[:, None, None] * hardest

        def holding(state: Array, step: int) -> Array:
            errors = system.wrap(state - way.states[late])
            return np.asarray(way.actions[late] + np.matvec(gains, errors))

        states, actions, costs = roll_out(system, beta, start.repeat(len(gains), axis=0), holding)
        own_cost = roll_out(system, beta, start, lambda _, step: way.actions[step])[2]
    held = Plans(states, actions, np.tile(gains, (system.steps, 1, 1, 1)), costs)
    return [way._replace(costs=own_cost), held]


def _joined(plans: list[Plans]) -> Plans:
    return Plans(
        np.concat([part.states for part in plans], axis=1),
        np.concat([part.actions for part in plans], axis=1),
        np.concat([part.gains for part in plans], axis=1),
        np.concat([part.costs for part in plans]),
    )


def _peak(points: Array, reward: Array, extent: Array) -> Array:
    """The middle of the highest hill's top. On a tilted plateau, the best point is at the edge."""
    best, usual = reward.argmax(), np.median(reward[np.isfinite(reward)])
    top = points[reward >= reward[best] - TOP * (reward[best] - usual)]
    middle = np.median(top, axis=0)
    return np.asarray(top[np.square((top - middle) / extent).sum(axis=1).argmin()])


def _survey(
    system: ControlAffineSystem, beta: float, start: Array, action_sizes: Array
) -> tuple[Array, Array]:
    """Random states in the box that steady pushes reach, and the (d,) size of that box."""
    generator, idle = np.random.default_rng(0), system.u_nominal
    is_clipped = np.isfinite(system.u_max - system.u_min)
    hardest = np.where(is_clipped, system.u_max - system.u_min, 10 * action_sizes)
    pushes = idle + hardest * generator.uniform(-1, 1, (PUSHES, len(idle)))
    paths = roll_out(system, beta, start.repeat(PUSHES, axis=0), lambda _s, _step: pushes)[0]
    reached = np.ma.masked_invalid(paths.reshape(-1, system.state_dim))
    low, high = reached.min(axis=0).data, reached.max(axis=0).data
    count = SURVEY_POINTS // len(SHRINKAGES)
    offsets = generator.uniform(low, high, (len(SHRINKAGES), count, len(low))) - start
    points = start + (SHRINKAGES[:, None, None] * offsets).reshape(-1, len(low))
    return system.wrap(points), np.where(high > low, high - low, 1)
