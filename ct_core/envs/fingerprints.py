"""A few numbers that change when an env behaves otherwise, whichever file the change was in.

They are compared to within rounding, and not hashed, so that a run can move to another machine.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from ct_core.envs.problem import Problem, finite_bounds
from custom_envs import BUILT_IN_SYSTEMS, CoefficientError, ControlAffineEnv, DivergenceError
from custom_envs.interfaces import is_plain
from custom_envs.sde import ControlAffineSystem, features, guarded

Fingerprint = list[float]

STEPS = 8  # so few that a chaotic env does not amplify rounding errors
MOST_STATES, MAX_ENTRIES = 2048, 2**20
REACHES = (0.01, 0.1, 1.0, 10.0)  # of the states that are probed, in units of the start's size
TOLERANCE = 1e-5  # an env may compute in float32


def fingerprint(problem: Problem) -> Fingerprint | None:
    """None for a built-in env, which its keywords settle, and for one that a seed does not."""
    system = problem.env.unwrapped
    is_built_in = type(system) in BUILT_IN_SYSTEMS.values()
    if (
        is_built_in
        and problem.spec.id in BUILT_IN_SYSTEMS
        and "system" not in problem.given_keywords
    ):
        return None
    first, second = _measured(problem), _measured(problem)
    return first if are_alike(first, second) else None


def are_alike(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Whether nothing shows that they are of two problems."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=TOLERANCE)


def short_name(numbers: Fingerprint) -> str:
    return hashlib.sha256(str(np.round(numbers, 4) + 0.0).encode()).hexdigest()[:8]


@np.errstate(all="ignore")
def _measured(problem: Problem) -> Fingerprint:
    parts: list[ArrayLike] = [problem.dt, problem.steps]
    if isinstance(system := problem.env.unwrapped, ControlAffineEnv):
        parts += _coefficients(system.system, _action_range(system))
    if not is_plain(problem.env) or problem.traits.features & features.OF_REAL_PLANTS:
        parts += _first_steps(problem)
    return _condensed(parts)


def _coefficients(env: ControlAffineSystem, action_range: Any) -> Iterator[ArrayLike]:
    """The settings, and each function at many states: a few steps would miss a terminal reward."""
    checked = guarded(env)
    generator = np.random.default_rng(0)
    d, m = env.state_dim, env.action_dim
    yield from (env.x0_mean, env.x0_std, env.u_min, env.u_max, env.periods, env.exp_noise)
    yield [env.continuing, env.exploration == "wiener"]
    if env.u_nominal.any():  # it moves the zero policy
        yield env.u_nominal
    count = int(np.clip(MAX_ENTRIES // (d * (d + m)), 2, MOST_STATES))
    size = np.abs(env.x0_mean) + env.x0_std
    low, high = action_range
    for reach in REACHES:
        offsets = reach * np.where(size > 0, size, 1) * generator.standard_normal((count, d))
        state = env.wrap(env.x0_mean + offsets)
        action = generator.uniform(low, high, (count, m))
        system = checked.at(env.time_of(np.linspace(0, env.steps - 1, count).round()))
        of_state = (system.drift, system.control_matrix, system.terminal_reward, system.exits)
        # A function need not exist so far out.
        with contextlib.suppress(CoefficientError):
            yield from (function(state) for function in (*of_state, system.exit_reward))
            yield system.diffusion_matrix(state, action)
            yield system.reward_rate(state, action)


def _first_steps(problem: Problem) -> Iterator[ArrayLike]:
    generator = np.random.default_rng(0)
    with problem.make_env() as env, contextlib.suppress(DivergenceError):
        yield env.reset(seed=0)[0]
        yield (bounds := _action_range(env))
        for _ in range(STEPS):
            observation, reward, *ends, _ = env.step(generator.uniform(*bounds).astype(np.float32))
            yield from (observation, float(reward))
            if any(ends):
                break


def _action_range(env: gym.Env[Any, Any]) -> Any:
    assert isinstance(env.action_space, gym.spaces.Box)
    return finite_bounds(env.action_space.low, env.action_space.high, 1.0)


def _condensed(parts: list[ArrayLike]) -> Fingerprint:
    """For each part the logarithm of its size, and a fixed random mix of its entries."""
    numbers = []
    for part in parts:
        values = np.nan_to_num(np.ravel(part).astype(np.float64), nan=0, posinf=0, neginf=0)
        size = float(np.median(np.abs(values[values != 0]))) if values.any() else 1.0
        weights = np.random.default_rng(0).standard_normal(len(values))
        mix = weights @ np.arcsinh(values / size) / np.sqrt(len(values))
        numbers += [round(float(np.log(size)), 8), round(float(mix), 8)]
    return numbers
