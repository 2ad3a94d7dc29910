"""Another library's env, kept from disturbing a run with its errors or its global randomness."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from ct_core.support import BadInputError
from custom_envs import CoefficientError, DivergenceError


@contextlib.contextmanager
def drawing_from(generator: np.random.BitGenerator) -> Iterator[None]:
    """In this block, NumPy's global functions such as `np.random.uniform` use `generator`."""
    users = get_bit_generator()
    set_bit_generator(generator)
    try:
        yield
    finally:
        set_bit_generator(users)


class Contained(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """A seed settles this copy's episodes, and an error in it is bad input with its own message."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._generator = np.random.MT19937()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator = np.random.MT19937(seed)
            random.seed(seed)  # Python's own cannot be swapped quickly, so the copies share it
        with self._running("reset"):
            observation, info = self.env.reset(seed=seed, options=options)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with self._running("step"):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, float(np.asarray(reward).item()), terminated, truncated, info

    @contextlib.contextmanager
    def _running(self, method: str) -> Iterator[None]:
        try:
            with drawing_from(self._generator):
                yield
        except (DivergenceError, CoefficientError, MemoryError):
            raise
        except Exception as error:
            name = type(self.unwrapped).__name__
            raise BadInputError(
                f"the {method}() of {name} failed: {type(error).__name__}: {error}"
            ) from error
