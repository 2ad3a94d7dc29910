"""What an offer's policy earns in the env, when it sees float32 observations as an agent does."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.offer import Offer, StepValue
from custom_envs.sde import ControlAffineSystem, Simulator
from custom_envs.sde.real_plant import Limits, exceeds_risk
from custom_envs.sde.simulation import WHOLE_RETURN, Episodes, played_for, simulate

Tail = Callable[[Array], Array]
"""The value of the states in which a continuing problem is cut off."""

BREAKS_LIMITS = "it breaks the limits in too many episodes"
LUCK_PAIRS = 8  # of opposite noises, over which a step's forecast is averaged
LARGEST_LATE_SHARE = 0.01  # steady rewards give 1e-4, so beyond this a return has not converged
MAX_RECORDED = 2**24  # numbers in the states of the episodes


class Trial(NamedTuple):
    """Episodes of one policy. Those of two policies with one count and seed have the same noise."""

    returns: Array
    mean: float  # with the luck taken out; -inf if an episode failed
    standard_error: float
    swing: float  # as in `Episodes`
    size: float
    rounding: float  # a difference up to this may come from float32, or from where episodes end
    seconds: float  # of work
    failure: str | None = None

    @property
    def plain_mean(self) -> float:
        """With the luck left in, as two policies share it. This is the mean to rank them by."""
        return -math.inf if self.failure else float(self.returns.mean())


@np.errstate(all="ignore")
def play(
    meter: Meter,
    beta: float,
    offer: Offer,
    count: int,
    seed: int,
    tail: Tail | None,
    most_steps: int | None = None,
) -> Trial:
    """A continuing system is played until its rewards no longer count, or else up to its `tail`.

    An episode of more than `most_steps` is played in so many longer ones.
    """
    whole = played_for(meter.system, beta, *((3, 4) if tail else (WHOLE_RETURN,)))
    system = whole
    if most_steps and meter.simulator.takes_any_clock:
        system = whole.coarsened(most_steps)
    simulator = meter.simulator.with_system(system)
    began = meter.seconds
    has_room = count * system.steps * system.state_dim <= MAX_RECORDED
    forecast = offer.forecast if has_room and system is whole else None

    def on_observations(state: Array, step: int) -> Array:
        return offer.policy(
            state.astype(np.float32).astype(np.float64), step * whole.steps // system.steps
        )

    failure = "the state runs away, or meets a coefficient that is NaN"
    try:
        episodes = simulate(
            simulator, beta, on_observations, count, record=bool(forecast), seed=seed, tail=tail
        )
        returns = sharp = episodes.returns
        if forecast and np.ptp(returns) > 0:
            without_luck = returns - _luck(system, beta, episodes, forecast)
            if offer.value and offer.claim is not None:  # the claim is the start's mean value
                starts = np.clip(episodes.states[0], *offer.state_range or (None, None))
                without_luck -= offer.value(starts, 0) - offer.claim
            sharp = without_luck if without_luck.std() < returns.std() else returns
        if system.continuing and tail is None and episodes.late_share > LARGEST_LATE_SHARE:
            raise ValueError("the rewards grow about as fast as the discount falls, or faster")
    except ValueError as fault:
        failure, returns = str(fault), np.full(count, np.nan)
    seconds = meter.seconds - began
    if not np.isfinite(returns.std()):
        return Trial(returns, -math.inf, 0.0, 0.0, 0.0, 0.0, seconds, failure)
    if (limits := simulator.part(Limits)) and exceeds_risk(episodes.has_broken, limits.risk):
        return Trial(returns, -math.inf, 0.0, 0.0, 0.0, 0.0, seconds, BREAKS_LIMITS)

    rounding = 1e-4 * episodes.swing + 1e-11 * episodes.size + 1e-10 * _worth_of_one_step(system)
    rounding += 1e-4 * episodes.size * system.continuing
    error = float(sharp.std(ddof=1)) / math.sqrt(count) if np.ptp(sharp) else 0.0
    return Trial(
        returns, float(sharp.mean()), error, episodes.swing, episodes.size, rounding, seconds
    )


def rests_on_rare_episodes(returns: Array, negligible: float) -> bool:
    """Whether the two most extreme episodes move the mean more than all the others together.

    Then the sample's own standard error says little, and would excuse any claim.
    """
    shares = np.sort(np.abs(returns - np.median(returns))) / len(returns)
    return bool(shares[-2:].sum() > shares[:-2].sum() + negligible)


def _luck(
    system: ControlAffineSystem, beta: float, episodes: Episodes, forecast: StepValue
) -> Array:
    """sum_k gamma^k (forecast(s_{k+1}) - E forecast(s_{k+1})), for each episode.

    E is a mean over fresh noise in the env's own step, so the sum's mean is 0 for any forecast.
    """
    generator, luck = np.random.default_rng(2), np.zeros(len(episodes.returns))
    for step in range(int(episodes.lengths.max())):
        rows = np.flatnonzero(episodes.lengths > step)
        half = generator.standard_normal((LUCK_PAIRS * len(rows), system.normals_per_step))
        state = np.tile(episodes.states[step, rows], (2 * LUCK_PAIRS, 1))
        action = np.tile(episodes.actions[step, rows], (2 * LUCK_PAIRS, 1))
        others = Simulator(system).step(
            state, action, np.concat([half, -half]), system.time_of(step)
        )
        expected = forecast(others, step).reshape(-1, len(rows)).mean(axis=0)
        surprise = forecast(episodes.states[step + 1, rows], step) - expected
        luck[rows] += math.exp(-beta * system.dt * step) * surprise
    return luck


def _worth_of_one_step(system: ControlAffineSystem) -> float:
    """What the start's state is worth. An optimum of 0 is met up to a rounding error of this."""
    system = system.at(system.time_of(0))
    start = system.wrap((system.x0_mean + system.x0_std)[None])
    rate = system.reward_rate(start, system.u_nominal[None])
    return float(np.nan_to_num(np.abs(rate * system.dt) + np.abs(system.terminal_reward(start)))[0])
