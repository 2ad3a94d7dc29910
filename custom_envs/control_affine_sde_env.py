"""`ControlAffineSDE-v0`: a system given as functions, with no subclass to write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting import Logged
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import (
    FIXED_SETTINGS,
    FUNCTIONS,
    OPERATING_POINT,
    Time,
    check_shapes,
    constant,
    evaluate,
    takes_time,
)

Function = Callable[..., ArrayLike]

_SETTINGS = {"x0_mean", "x0_std", "exp_noise", *FIXED_SETTINGS} - {"observe_time", *OPERATING_POINT}


class ControlAffineSDEEnv(ControlAffineEnv):
    """ds = (drift(s) + control_matrix(s) a) dt + diffusion(s) dw.

    ## Spaces
    The observation is the state, (d,); the action is (m,), clipped to [u_min, u_max].

    ## Reward
    reward_rate(s, a) dt. The last step adds terminal_reward(s).

    ## Start and end
    s0 ~ N(x0_mean, x0_std^2), coordinate by coordinate. An episode terminates after T / dt steps,
    or at an exit.

    ## Arguments
    Each function takes a batch of states (N, d), and must treat each row on its own:

        drift(s)            -> (N, d)
        control_matrix(s)   -> (N, d, m)
        diffusion(s)        -> (N, d, k), or (N, d) for a diagonal; it is not a covariance
        reward_rate(s, a)   -> (N,), for actions (N, m)
        terminal_reward(s)  -> (N,); optional

    These are optional too:

        controlled_diffusion(s, a)  -> (N, d, k), in place of diffusion; a is clipped, without noise
        exits(s)                    -> (N,) booleans: a step that reaches such a state terminates
        exit_reward(s)              -> (N,), which that step earns in addition
        optimal_policy(s, t)        -> (N, m), your own yardstick

    Any of them may depend on the time. It then has a last parameter `t`, which gets (N,) times.

    `optimal_return` is a yardstick too. It holds for `optimal_beta`, and for these very keywords.

    `logged` comes with the keywords of `fit_system`. It knows which states the log showed.

    `control_matrix` and `diffusion` may be constants instead: a matrix, a number for that multiple
    of the identity, or a vector, which is the one column of h or the diagonal of sigma.

    d is `state_dim`, by default the length of `x0_mean`, and m is `action_dim`, by default the
    number of columns of `control_matrix`.
    `rewards_are_costs=True` says that no reward is positive, so that runs report a cost ratio. The
    others are those of `ControlAffineEnv`, with the class's `defaults`.
    """

    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=20.0, exp_noise=0.05)
    checks_its_functions = True

    def __init__(
        self,
        drift: Function,
        control_matrix: Function | ArrayLike,
        diffusion: Function | ArrayLike | None = None,
        reward_rate: Function | None = None,
        terminal_reward: Function | None = None,
        *,
        state_dim: int | None = None,
        action_dim: int | None = None,
        rewards_are_costs: bool = False,
        controlled_diffusion: Function | None = None,
        exits: Function | None = None,
        exit_reward: Function | None = None,
        optimal_policy: Callable[[Array, float], ArrayLike] | None = None,
        optimal_return: float | None = None,
        optimal_beta: float | None = None,
        logged: Logged | None = None,
        **settings: Any,
    ) -> None:
        self.logged = logged
        if logged is not None:
            if not isinstance(logged, Logged):
                raise ValueError("logged must be the one among a fit's keywords")
            settings = logged.defaults | settings
        if (diffusion is None) == (controlled_diffusion is None):
            raise ValueError("give either diffusion or controlled_diffusion")
        if exits is None and exit_reward is not None:
            raise ValueError("exit_reward needs exits, which says where it is earned")
        if (optimal_return is None) != (optimal_beta is None):
            raise ValueError(
                "optimal_return holds for one discount rate: give it with optimal_beta"
            )
        optional = dict(
            diffusion=diffusion,
            controlled_diffusion=controlled_diffusion,
            terminal_reward=terminal_reward,
            exits=exits,
            exit_reward=exit_reward,
            optimal_policy=optimal_policy,
        )
        self._functions: dict[str, Any] = dict(
            drift=drift, control_matrix=control_matrix, reward_rate=reward_rate
        ) | {name: function for name, function in optional.items() if function is not None}
        self._constants = {
            name: checks.real_array(name, self._functions.pop(name))
            for name in ("control_matrix", "diffusion")
            if not (callable(given := self._functions.get(name, "")) or isinstance(given, str))
        }
        for name, function in self._functions.items():
            if not callable(function):
                raise ValueError(
                    f"{name} must be a function, got {checks.brief(function)}. A command line, "
                    "a file or a stored run can only name a system that register_system gave an id"
                )
        self.rewards_are_costs = checks.boolean("rewards_are_costs", rewards_are_costs)
        if settings.get("x0_mean") is None:
            settings["x0_mean"] = self.defaults["x0_mean"]
        start = checks.real_array("x0_mean", settings["x0_mean"])
        arrays = {"x0_mean": start} | self._constants
        d = checks.common_size(
            "state_dim", state_dim, {k: len(x) for k, x in arrays.items() if x.ndim}
        )
        columns = {}
        if (gain := arrays.get("control_matrix")) is not None and gain.ndim:
            arrays["control_matrix"] = gain = gain[:, None] if gain.ndim == 1 else gain
            columns["control_matrix"] = gain.shape[1]
        elif gain is None and action_dim is None:
            action_dim = _columns_of(self._functions["control_matrix"], np.broadcast_to(start, d))
        m = checks.common_size("action_dim", action_dim, columns, default=d)
        if gain is not None:
            self._constants["control_matrix"] = checks.matrix("control_matrix", gain, d, m)
        if (sigma := arrays.get("diffusion")) is not None:
            matrix = checks.noise_matrix("diffusion", sigma, d)
            self._constants["diffusion"] = np.diag(matrix).copy() if sigma.ndim < 2 else matrix
        super().__init__(state_dim=d, action_dim=m, **settings)
        self._note_functions_of_time()
        check_shapes(self)
        self._stated: tuple[float, float] | None = None
        self._registered = getattr(optimal_return, "keywords", None)
        if optimal_return is not None:
            number = checks.scalar("optimal_return", optimal_return)
            self._stated = number, checks.number("optimal_beta", optimal_beta)

    def _complete(self) -> None:
        super()._complete()
        meant = self if self._registered is None else ControlAffineSDEEnv(**self._registered)
        self._stated_for = meant._identity()

    def _depends_on_time(self, name: str) -> bool:
        if name in FUNCTIONS and self.inherits(ControlAffineSDEEnv, name):
            return name in self._functions and takes_time(name, self._functions[name])
        return super()._depends_on_time(name)

    @property
    def has_exits(self) -> bool:
        return "exits" in self._functions or type(self).exits is not ControlAffineSDEEnv.exits

    @property
    def has_controlled_diffusion(self) -> bool:
        return "controlled_diffusion" in self._functions

    def stated_optimum(
        self, beta: float
    ) -> tuple[Callable[[Array, float], Array] | None, float | None]:
        """The user's `optimal_policy`, and their `optimal_return` if it holds for this problem."""
        policy = self._optimal_actions if "optimal_policy" in self._functions else None
        if self._stated is None or self._stated[1] != beta or self._stated_for != self._identity():
            return policy, None
        return policy, self._stated[0]

    def drift(self, state: Array, t: Time = None) -> Array:
        return self._call("drift", state, t=t)

    def control_matrix(self, state: Array, t: Time = None) -> Array:
        return self._call("control_matrix", state, t=t)

    def diffusion(self, state: Array, t: Time = None) -> Array:
        return self._call("diffusion", state, t=t)

    def reward_rate(self, state: Array, action: Array, t: Time = None) -> Array:
        return self._call("reward_rate", state, action, t=t)

    def controlled_diffusion(self, state: Array, action: Array, t: Time = None) -> Array:
        if not self.has_controlled_diffusion:
            return super().controlled_diffusion(state, action)
        return self._call("controlled_diffusion", state, action, t=t)

    def terminal_reward(self, state: Array, t: Time = None) -> Array:
        return self._call("terminal_reward", state, t=t)

    def exits(self, state: Array, t: Time = None) -> NDArray[np.bool_]:
        return self._call("exits", state, t=t).astype(bool, copy=False)

    def exit_reward(self, state: Array, t: Time = None) -> Array:
        return self._call("exit_reward", state, t=t)

    def _optimal_actions(self, state: Array, time: float) -> Array:
        policy = self._functions["optimal_policy"]
        return np.asarray(evaluate(self, "optimal_policy", lambda s: policy(s, time), state))

    def _call(self, name: str, *arguments: Array, t: Time) -> Array:
        if name in self._constants:
            return constant(self._constants[name], arguments[0])
        if name not in self._functions or not len(arguments[0]):  # an optional one, or no states
            return np.zeros(len(arguments[0]))
        time = {} if t is None else {"t": np.full(len(arguments[0]), t)}
        return np.asarray(evaluate(self, name, self._functions[name], *arguments, **time))

    def _identity(self) -> list[object]:
        """Equal for two envs that pose the same problem."""
        settings = [np.asarray(getattr(self, name)).tolist() for name in sorted(_SETTINGS)]
        functions = [self._functions.get(name) for name in FUNCTIONS]
        return [*settings, *functions, *(x.tolist() for x in self._constants.values())]


@np.errstate(all="ignore")
def _columns_of(control_matrix: Function, start: Array) -> int | None:
    """None if the function fails or gives no matrices, which the check of its shape reports."""
    time = {"t": np.zeros(2)} if takes_time("control_matrix", control_matrix) else {}
    try:
        _, _, columns = np.shape(control_matrix(np.tile(start, (2, 1)), **time))
    except Exception:
        return None
    return int(columns)


class _RegisteredReturn(float):
    """An `optimal_return`, with the keywords of the problem for which it was registered."""

    keywords: dict[str, Any]


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, ControlAffineSDEEnv)


def register_system(env_id: str, **keywords: Any) -> None:
    """Register `ControlAffineSDE-v0` with these `keywords` as `env_id`, native vector env included.

    An id is what a command line, or a run to be resumed, can name.
    """
    if keywords.get("optimal_return") is not None:  # so that gym.make's changes to them will show
        stated = _RegisteredReturn(checks.scalar("optimal_return", keywords["optimal_return"]))
        stated.keywords = {k: x for k, x in keywords.items() if not k.startswith("optimal_")}
        keywords["optimal_return"] = stated
    entry_point = f"{__name__}:{ControlAffineSDEEnv.__name__}"
    gym.register(env_id, entry_point, vector_entry_point=make_vector_env, kwargs=keywords)
