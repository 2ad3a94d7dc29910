"""Two places where Gymnasium gives an env no hook, so that it has to see who is calling."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec


class SpecWithLength(EnvSpec):
    """A spec that tells Gymnasium's wrappers how long an episode is, and `gym.make` of no limit.

    `TimeAwareObservation` reads the length from `max_episode_steps`. But `gym.make(env.spec, T=2)`
    would make a `TimeLimit` of the same number, and cut the longer episode short.
    """

    def __init__(self, spec: EnvSpec, steps: int) -> None:
        vars(self).update(vars(spec), _steps=steps)

    @property
    def max_episode_steps(self) -> int | None:
        limit: int | None = vars(self)["max_episode_steps"]
        frame = inspect.currentframe()
        reader = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
        return limit or (vars(self)["_steps"] if reader.startswith("gymnasium.wrappers") else None)

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int | None) -> None:
        vars(self)["max_episode_steps"] = limit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpec) and all(
            getattr(self, name) == getattr(other, name) for name in EnvSpec.__dataclass_fields__
        )


def is_one_of_identical_copies() -> bool:
    """Whether a sync or async vector env is calling one and the same function for its copies."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("gymnasium.vector") and function in ("__init__", "_async_worker"):
            makers = getattr(frame.f_locals.get("self"), "env_fns", [])
            if isinstance(makers, Sequence):
                return len(makers) > 1 and _recipe(makers[0]) == _recipe(makers[1])
            caller = frame.f_back  # Gymnasium 1.1's make_vec passes a generator
            if caller is not None and caller.f_code.co_name == "make_vec":
                return bool(caller.f_locals.get("num_envs", 1) > 1)
    return False


def _recipe(function: Callable[..., Any]) -> list[int]:
    """Equal for two functions with the same code and the same captured objects."""
    if not hasattr(function, "__code__") or inspect.ismethod(function):
        return [id(function)]
    captured = inspect.getclosurevars(function).nonlocals.values()
    defaults = [parameter.default for parameter in inspect.signature(function).parameters.values()]
    return [id(function.__code__), *map(id, defaults), *map(id, captured)]
