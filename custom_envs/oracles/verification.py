"""Play an oracle's policy, and see whether it earns what the oracle says."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.episodes import PATHS, WHOLE_RETURN, StepPolicy, played_for, simulate
from custom_envs.sde import ControlAffineSystem, clipped

STANDARD_ERRORS = 4
RARE_ESCAPES = "rare escapes dominate the optimum"
SECOND_SAMPLE = 16  # times the first, which may fail by chance
MAX_PRODUCTS = 2**29  # of matrix entries in the first sample: a large system plays fewer episodes


class Verdict(NamedTuple):
    """The first three are the `Oracle` attributes of the same names."""

    doubt: str | None
    reward_swing: float
    resolution: float
    earned: float  # the mean return that was seen


def play_and_judge(
    system: ControlAffineSystem,
    beta: float,
    policy: StepPolicy,
    claim: float | None,
    error: float,
    paths: int = PATHS,
    tail: Callable[[Array], Array] | None = None,
) -> Verdict:
    """Whether `policy`, which sees float32 observations as an agent does, earns any `claim`.

    A continuing system is played to its end, unless `tail` gives the value of a state.
    """
    system = played_for(system, beta, *((3, 4) if tail else (WHOLE_RETURN,)))

    def on_observations(state: Array, step: int) -> Array:
        return policy(state.astype(np.float32).astype(np.float64), step)

    products = system.steps * system.substeps * (system.state_dim + system.action_dim) ** 2
    first = min(paths, max(16, MAX_PRODUCTS // products))
    for count in (first, first * SECOND_SAMPLE):
        episodes = simulate(
            system,
            beta,
            on_observations,
            count,
            record=False,
            tail=tail if system.continuing else None,
        )
        returns = episodes.returns
        if not np.isfinite(returns).all():
            overflow = "even the best paths overflow, or meet a coefficient that is NaN"
            return Verdict(None if claim is None else overflow, 0.0, 3 * error, -math.inf)
        slack = 3 * error + 1e-4 * episodes.swing + 1e-11 * episodes.size
        slack += 1e-4 * episodes.size * system.continuing + 1e-10 * _worth_of_one_step(system)
        rare = rests_on_rare_episodes(returns, slack)
        noise = STANDARD_ERRORS * returns.std() / math.sqrt(count)
        if claim is None or (not rare and abs(returns.mean() - claim) <= noise + slack):
            return Verdict(None, episodes.swing, slack, float(returns.mean()))

    found = f"the optimum is {claim:.4g}, but in {count:,} episodes its own policy"
    if rare:
        doubt = f"{RARE_ESCAPES}: {found} has a median of {np.median(returns):.4g}"
    elif claim is not None and returns.mean() - claim > episodes.swing:
        doubt = f"{RARE_ESCAPES}: {found} earns {returns.mean():.4g}"
    else:
        doubt = f"{found} earns {returns.mean():.4g}"
    return Verdict(doubt, episodes.swing, slack, float(returns.mean()))


def rests_on_rare_episodes(returns: Array, negligible: float) -> bool:
    """Whether the two most extreme episodes move the mean more than all the others together.

    Then the sample's own standard error says little, and would excuse any claim.
    """
    shares = np.sort(np.abs(returns - np.median(returns))) / len(returns)
    return bool(shares[-2:].sum() > shares[:-2].sum() + negligible)


@np.errstate(all="ignore")
def _worth_of_one_step(system: ControlAffineSystem) -> float:
    """What the start's state is worth. An optimum of 0 is met up to a rounding error of this."""
    start = system.wrap((system.x0_mean + system.x0_std)[None])
    rate = system.reward_rate(start, clipped(system, np.zeros((1, system.action_dim))))
    return float(np.nan_to_num(np.abs(rate * system.dt) + np.abs(system.terminal_reward(start)))[0])
