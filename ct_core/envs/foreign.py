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
from custom_envs.interfaces.continuous_time import as_reward

_PASSED_ON = DivergenceError, CoefficientError, MemoryError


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
        try:
            with drawing_from(self._generator):
                return self.env.reset(seed=seed, options=options)
        except _PASSED_ON:
            raise
        except Exception as error:
            raise self._failure("reset", error) from error

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        users = get_bit_generator()  # as `drawing_from` does, in a third of the time
        set_bit_generator(self._generator)
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, as_reward(reward), terminated, truncated, info
        except _PASSED_ON:
            raise
        except Exception as error:
            raise self._failure("step", error) from error
        finally:
            set_bit_generator(users)

    def _failure(self, method: str, error: Exception) -> BadInputError:
        name = type(self.unwrapped).__name__
        return BadInputError(f"the {method}() of {name} failed: {type(error).__name__}: {error}")
