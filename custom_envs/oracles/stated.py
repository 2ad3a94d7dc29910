"""The user's own yardstick: an `optimal_policy`, an `optimal_return`, or both."""

from collections.abc import Callable
from functools import partial

from custom_envs.checks import Array
from custom_envs.oracles.offer import NoOracleError, Offer
from custom_envs.oracles.referee import STANDARD_ERRORS, Referee
from custom_envs.sde import ControlAffineSystem
from custom_envs.sde.simulation import holding

TimePolicy = Callable[[Array, float], Array]

AGREEMENT = 0.02  # a formula in continuous time may miss the env's return by this share of it


def stated_offer(
    system: ControlAffineSystem, policy: TimePolicy | None, claim: float | None
) -> Offer | None:
    """The user's word counts as a proof, until a policy contradicts it."""
    if policy is None and claim is None:
        return None
    return Offer(
        "optimal_policy",
        holding(system.u_nominal) if policy is None else partial(_action, system, policy),
        claim,
        is_bound=claim is not None,
        is_attained=policy is not None,
    )


def check_stated(stated: Offer, referee: Referee, dt: float) -> None:
    """Raise if the stated return is far from what is earned: the user has made a mistake."""
    if stated.claim is None:
        return
    for offer in [stated] * stated.is_attained + referee.ranking()[:1]:
        trial = referee.measure(offer)
        lead = trial.mean - stated.claim
        miss = abs(lead) if offer is stated and stated.is_attained else lead
        if miss > STANDARD_ERRORS * trial.standard_error + AGREEMENT * trial.size + trial.rounding:
            name = stated.name if offer is stated else "the best policy that we found"
            raise NoOracleError(
                f"optimal_return is {stated.claim:.5g}, but {name} earns {trial.mean:.5g} +- "
                f"{trial.standard_error:.2g} at dt = {dt:g}"
            )


def _action(system: ControlAffineSystem, policy: TimePolicy, state: Array, step: int) -> Array:
    return system.clipped(policy(state, step * system.dt))
