"""A learning rule as a function of the flow's present moment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

from custom_envs.checks import Array

# From (N, d) states, (N,) times, (N, m) actions and (N, m) slopes to (N, m).
Signal = Callable[[Array, Array, Array, Array], ArrayLike]


@dataclass(frozen=True)
class Now:
    """What a rule gets. It returns d pi / d tau at `states`, as (N, m).

    Attributes:
        states: (N, d), the points at which the flow keeps the policy.
        actions: (N, m), the present policy there, before the env's clip.
        first_actions: (N, m), the first policy there.
        gradient: (N, m), what the gradient rule would return, with alpha.
        through_kernel: The same integral for signal(states, times, actions, slopes) in place of
            the slopes dr/da + h' dv/ds. The signal gets the visited states.
        between: From (N, m) values at `states` to the function of any states through them.
        flags: The `flags` of `learning_flow`. In a run's prediction they are the run's.
    """

    states: Array
    actions: Array
    first_actions: Array
    gradient: Array
    through_kernel: Callable[[Signal], Array]
    between: Callable[[Array], Callable[[Array], Array]]
    flags: Mapping[str, Any]


def plain_gradient(now: Now) -> Array:
    """The rule called "gradient"."""
    return now.gradient


RuleName = Literal["printed", "gradient"]
Rule = RuleName | Callable[[Now], ArrayLike]
