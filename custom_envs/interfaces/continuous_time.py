"""Any Gymnasium env with Box spaces, as a problem in continuous time."""

import contextlib
import math
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces.wrapping import OF_GYM_MAKE, maker_of, repeats_of, wrappers_of
from custom_envs.sde import as_action, default_discount_rate, episode_steps

USUAL_NOISE = 0.4  # the default spread of one step's noise, as a share of the action's half range
NO_BOUND = 1e9  # many envs write "no bound" as a huge number, such as the largest of the type


class ContinuousTime(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Gives an env a time step, a horizon and white exploration noise, which it reports.

        env = ContinuousTime(gym.make("Pendulum-v1"))

    A step sends clip(a + b) to the env, with b ~ N(0, exp_noise^2 / dt), and puts b and the time
    in its info as `exploration_noise` and `time`. So the reward includes the cost of b, which in
    our own envs it does not. Rewards and endings stay as they are, and both spaces are flattened.

    Args:
        env: An env whose observation space and action space are Boxes.
        dt: The time that a step takes. By default it is the env's attribute `dt`.
        T: The time at which an episode is truncated. By default it is the env's time limit, or
            failing that its attribute `T`.
        exp_noise: The strength of the noise. By default, one step's noise has a standard deviation
            of a fifth of the narrowest action range, or of 0.4 if no action is bounded.
        beta: The discount rate. By default it is 0.1, or 1 / T if that is less.
    """

    exploration = "white"
    noise_precedes_clip = True

    def __init__(
        self,
        env: gym.Env[Any, Any],
        dt: float | None = None,
        T: float | None = None,
        exp_noise: float | None = None,
        beta: float | None = None,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, dt=dt, T=T, exp_noise=exp_noise, beta=beta)
        gym.Wrapper.__init__(self, env)
        if env.has_wrapper_attr("exp_noise"):
            raise ValueError("the env already has exploration noise: set its own exp_noise")
        self.observation_space = _flattened(env, "observation")
        actions = _flattened(env, "action")
        if actions.dtype is None or actions.dtype.kind != "f":
            raise ValueError(f"the actions must be real numbers, got {env.action_space}")
        self._low, self._high = actions.low, actions.high
        self._sent_shape = env.action_space.shape or ()
        low = np.where(actions.low.astype(float) <= -NO_BOUND, -np.inf, actions.low)
        high = np.where(actions.high.astype(float) >= NO_BOUND, np.inf, actions.high)
        self.action_space = gym.spaces.Box(low, high, dtype=actions.dtype.type)
        self.dt = _time_step(env, dt)
        self.steps = _steps(env, self.dt, T)
        self.T = self.steps * self.dt
        self.cut = math.inf if T is None else self.steps  # the step at which it truncates by itself
        if exp_noise is None:
            ranges = high.astype(float) - low
            half = min(ranges[(ranges > 0) & (ranges < math.inf)] / 2, default=1.0)
            exp_noise = USUAL_NOISE * half * math.sqrt(self.dt)
        self.exp_noise = checks.number("exp_noise", exp_noise)
        usual = default_discount_rate(self.T)
        self.beta = usual if beta is None else checks.number("beta", beta)
        self._rng, self._step = np.random.default_rng(), 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[Any], dict[str, Any]]:
        """The noise has a stream of its own, so a seed gives the env the start that it had."""
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
        self._step = 0
        return np.ravel(observation), info | {"time": 0.0}

    def step(
        self, action: ArrayLike
    ) -> tuple[NDArray[Any], SupportsFloat, bool, bool, dict[str, Any]]:
        (noise,) = self.draw_noise(1)
        sent = self.as_sent(as_action(action, noise.shape) + noise)
        observation, reward, terminated, truncated, info = self.env.step(sent)
        self._step += 1
        info = info | {"exploration_noise": noise, "time": self._step * self.dt}
        truncated = truncated or self._step >= self.cut
        return np.ravel(observation), as_reward(reward), bool(terminated), bool(truncated), info

    def draw_noise(self, steps: int) -> Array:
        """b for the next steps, of shape (steps, m)."""
        return self._rng.normal(0, self.exp_noise / math.sqrt(self.dt), (steps, len(self._low)))

    def as_sent(self, actions: Array) -> NDArray[Any]:
        """(..., m) noisy actions as the env gets them: clipped, and in its type and shape."""
        clipped = np.minimum(np.maximum(actions, self._low), self._high)
        return clipped.astype(self._low.dtype).reshape(actions.shape[:-1] + self._sent_shape)


def adapter_in(env: gym.Env[Any, Any]) -> ContinuousTime | None:
    """The `ContinuousTime` among the wrappers of `env`, if there is one."""
    return next((x for x in wrappers_of(env) if isinstance(x, ContinuousTime)), None)


def as_reward(reward: SupportsFloat) -> float:
    """A float, from a number or from an array that holds one."""
    if isinstance(reward, float):
        return float(reward)
    if np.size(reward) != 1:  # type: ignore[arg-type]
        raise ValueError(f"the reward must be one number, got {checks.brief(reward)}")
    return float(np.asarray(reward).item())


def _flattened(env: gym.Env[Any, Any], kind: str) -> gym.spaces.Box:
    space = getattr(env, f"{kind}_space")
    maker = maker_of(env, kind)
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"the {kind} space must be a Box, got {checks.brief(space)}{maker}")
    checks.integer(f"the size of an {kind}{maker}", space.low.size, 1, checks.MAX_DIMENSION)
    return gym.spaces.Box(space.low.ravel(), space.high.ravel(), dtype=space.low.dtype.type)


def _time_step(env: gym.Env[Any, Any], dt: float | None) -> float:
    """`dt`, or the env's own times the repeats of an action that Gymnasium's wrappers make."""
    own, repeats = getattr(env.unwrapped, "dt", None), 1
    for wrapper in wrappers_of(env):
        if hasattr(wrapper, "dt"):
            own = wrapper.dt
            break
        repeats *= repeats_of(wrapper)
    if dt is None:
        if own is None:
            raise ValueError(
                "the env has no attribute dt: give the time that a step takes as dt (--dt)"
            )
        return repeats * checks.number("dt", own, positive=True)
    step = checks.number("dt", dt, positive=True)
    # Any other wrapper may make a step longer, which only its user knows.
    is_bare = all(isinstance(wrapper, OF_GYM_MAKE) for wrapper in wrappers_of(env))
    if is_bare and isinstance(own, Real) and not math.isclose(step, own, rel_tol=1e-6):
        raise ValueError(f"the env steps by its own dt = {own:g}, which a wrapper cannot change")
    return step


def _time_limit(env: gym.Env[Any, Any]) -> int | None:
    """The most steps that the env's time limits allow."""
    limits, repeats = [], 1
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gym.wrappers.TimeLimit):
            limits.append(math.ceil(wrapper._max_episode_steps / repeats))  # it has no public name
        repeats *= repeats_of(wrapper)
    return min(limits, default=env.spec.max_episode_steps if env.spec else None)


def _steps(env: gym.Env[Any, Any], dt: float, T: float | None) -> int:
    """From `T`, else from the time limit. An attribute T comes last, as it may be anything."""
    limit = _time_limit(env)
    if T is None and limit:
        return limit
    if T is None:
        with contextlib.suppress(AttributeError, ValueError):
            return episode_steps(env.get_wrapper_attr("T"), dt)
        raise ValueError("the env has no time limit: give an episode's length as T (--horizon)")
    steps = episode_steps(checks.number("T", T, positive=True), dt)
    if limit and steps > limit:
        raise ValueError(
            f"T = {T:g} takes {steps} steps, and the env stops after {limit}: raise its "
            "max_episode_steps"
        )
    return steps
