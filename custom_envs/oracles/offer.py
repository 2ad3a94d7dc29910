"""What a method puts before the referee: a policy, and perhaps a claim."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem, Scales
from custom_envs.sde.simulation import StepPolicy

MAX_TABLE_ENTRIES = 2**26  # 512 MiB for what a method keeps of all its steps

StepValue = Callable[[Array, int], Array]
"""value(states, step) -> (N,)."""


class NoOracleError(ValueError):
    """The optimum of this env cannot be computed. The message says why."""


class NoReturnError(NoOracleError):
    """No policy has a finite return, so no other method need try."""


@dataclass(frozen=True, eq=False)
class Offer:
    """A method's answer. Only the referee says how far it holds.

    Attributes:
        name: The method, for messages.
        policy: Its actions, within the clip.
        claim: The optimal return, according to the method.
        error: The method's own estimate of that number's error.
        is_bound: Whether a proof shows that no policy exceeds `claim`.
        is_attained: Whether the method says that `policy` earns `claim`.
        approximates_step: Whether `claim` is for a step that only resembles the env's.
        earned: What `policy` earns, if the method knows it better than playing would show.
        doubt: Why no agent could earn `claim`, if none could.
        value: The optimal return from a state, discounted to its step.
        forecast: A quick guess at all that follows a step, from the state in which the step ends.
            It takes the luck out of sampled returns, and a poor guess does no harm.
        linear_law: The gain and the cost matrix at a step.
        state_range: The lowest and the highest state for `value`.
        most_paths: For a slow policy, the episodes that it should be asked to play.
        whole_state_return: `claim`, if nothing were hidden.
    """

    name: str
    policy: StepPolicy
    claim: float | None = None
    error: float = 0.0
    is_bound: bool = False
    is_attained: bool = True
    approximates_step: bool = False
    earned: float | None = None
    doubt: str | None = None
    value: StepValue | None = None
    forecast: StepValue | None = None
    linear_law: Callable[[int], tuple[Array, Array]] | None = None
    state_range: tuple[Array, Array] | None = None
    most_paths: int | None = None
    whole_state_return: float | None = None

    def in_units_of(self, system: ControlAffineSystem, units: Scales) -> "Offer":
        """An offer that was made for `units.rescaled(system)`, as one for `system`."""
        low, high = self.state_range or (None, None)
        return replace(
            self,
            policy=partial(_action, system, units, self.policy),
            value=self.value and partial(_value, units, self.value),
            forecast=self.forecast and partial(_value, units, self.forecast),
            state_range=None
            if low is None or high is None
            else (units.states(low), units.states(high)),
        )


def _action(
    system: ControlAffineSystem, units: Scales, policy: StepPolicy, state: Array, step: int
) -> Array:
    return system.clipped(units.actions(policy(units.own_states(state), step)))


def _value(units: Scales, value: StepValue, state: Array, step: int) -> Array:
    return value(units.own_states(state), step)
