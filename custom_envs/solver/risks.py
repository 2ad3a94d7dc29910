"""Keeping limits: a squared penalty that begins a little inside each one.

Its weight is sought as the least at which few enough fresh episodes break a limit.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import Simulator
from custom_envs.sde.real_plant import Limits
from custom_envs.sde.runaways import usual_size
from custom_envs.sde.simulator import Mask
from custom_envs.solver.moves import TRIAL_SHARE, best_controller
from custom_envs.solver.policy import Controller
from custom_envs.solver.testbed import Testbed
from custom_envs.solver.trials import race

MARGIN = 0.1  # of a coordinate's range under the policy that ignores the limits
ROUNDS = 7
ROUND_SHARE = 0.3  # of the budget
GROWTH = 4  # of the weight, until it has been both too low and high enough
BREACHES = 40  # that a policy at the risk shows in a trial, which then knows its share to 16%
MOST_PATHS = 2**15
AIM = 0.9  # of the risk, as the round that is taken is the luckiest
CLOSE = 0.6  # of the risk: less caution would gain little


def safest_controller(testbed: Testbed, zero: Controller) -> Controller:
    """`best_controller`, among those that keep any limits. If none does, the nearest to that."""
    found = best_controller(testbed, zero)
    if (limits := testbed.simulator.part(Limits)) is None:
        return found
    aim = AIM * limits.risk
    if (least := breaches(testbed, limits, found).mean()) <= aim:
        return found

    # Newton's steps from the last round's policy are weaker than a fresh start, but cheaper.
    goes_on = testbed.budget.spent > 2 * ROUND_SHARE * testbed.budget.total
    paths = testbed.compare([found], 64).chosen(0)
    low, high = np.quantile(paths.states[..., : len(limits.low)], [0.05, 0.95], axis=(0, 1))
    margins = np.minimum(MARGIN * (high - low), (limits.high - limits.low) / 4) + 1e-100
    weight = usual_size(paths.returns) / (testbed.discounts.sum() * testbed.dt) or 1.0
    too_low, enough = 0.0, math.inf
    safest = found
    for _ in range(ROUNDS):
        penalised = testbed.transformed(partial(_penalised, limits, margins, weight), ROUND_SHARE)
        found = best_controller(penalised, zero, [found] if goes_on else [])
        share = breaches(testbed, limits, found).mean()
        if share <= max(least, aim):
            safest, least = found, share
        if CLOSE * limits.risk < share <= aim:
            break
        too_low, enough = (weight, enough) if share > aim else (too_low, weight)
        weight = np.clip(math.sqrt(too_low * enough), weight / GROWTH, weight * GROWTH)

    if breaches(testbed, limits, zero).mean() > max(least, aim):
        return safest
    if least > aim:
        return zero
    return race(testbed, [zero, safest], TRIAL_SHARE * testbed.budget.total)


def breaches(testbed: Testbed, limits: Limits, controller: Controller) -> Mask:
    """Which of some fresh episodes break a limit. A continuing problem's end at T."""
    has_broken = np.zeros(min(round(BREACHES / limits.risk), MOST_PATHS) // 2 * 2, bool)

    def watch(states: Array) -> None:
        has_broken[:] |= limits.are_broken(states)

    episodes = testbed.on_clock(testbed.steps, testbed.simulator.system.T)
    episodes.compare([controller], len(has_broken), record=False, watch=watch)
    return has_broken


def _penalised(limits: Limits, margins: Array, weight: float, simulator: Simulator) -> Simulator:
    def less_penalty(
        reward: Callable[..., Array], duration: float, state: Array, *action: Array, **named: Array
    ) -> Array:
        depths = 1 + np.maximum(state - limits.high, limits.low - state) / margins
        penalties = weight * duration * np.square(np.maximum(depths, 0)).sum(axis=1)
        return np.asarray(reward(state, *action, **named) - penalties)

    system = simulator.system
    return simulator.with_system(
        replace(
            system,
            reward_rate=partial(less_penalty, system.reward_rate, 1),
            terminal_reward=partial(less_penalty, system.terminal_reward, system.dt),
        )
    )
