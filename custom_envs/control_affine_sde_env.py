"""`ControlAffineSDE-v0`: a system given as functions, with no subclass to write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting import Logged
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import (
    FUNCTIONS,
    OPERATING_POINT,
    SETTINGS,
    Checked,
    Transformer,
    constant,
    read_only,
    takes_time,
)
from custom_envs.sde.real_plant.parameters import AtTheMiddle, named_by, parameters_of
from custom_envs.sde.system import Parameter

Function = Callable[..., ArrayLike]

_OF_THE_PROBLEM = sorted(SETTINGS - {"problem_beta", "exploration", *OPERATING_POINT})
_MAY_BE_CONSTANT = "control_matrix", "diffusion"
_GIVEN = {*FUNCTIONS, "optimal_policy"} - {"wrap", "first_states"}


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
    Before that it may name any of the `uncertain` parameters and the `setpoints`, each (N,).

    `optimal_return` is a yardstick too. It holds for `optimal_beta`, and for these very keywords.

    `transforms` make another kind of problem of it: see `custom_envs.Transform`.

    `logged` comes with the keywords of `fit_system`. It knows which states the log showed.

    `control_matrix` and `diffusion` may be constants instead: a matrix, a number for that multiple
    of the identity, or a vector, which is the one column of h or the diagonal of sigma.

    d is `state_dim`, by default the length of `x0_mean`, and m is `action_dim`, by default the
    number of columns of `control_matrix`.
    `rewards_are_costs=True` says that no reward is positive, so that runs report a cost ratio. The
    others are those of `ControlAffineEnv`, with the class's `defaults`.
    """

    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=20.0, exp_noise=0.05)
    # The constructor assigns them.
    drift: Any = None
    control_matrix: Any = None
    reward_rate: Any = None
    optimal_policy: Any = None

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
        transforms: Sequence[Transformer] | None = None,
        **settings: Any,
    ) -> None:
        self.logged = logged
        if logged is not None:
            if not isinstance(logged, Logged):
                raise ValueError("logged must be the one among a fit's keywords")
            settings = logged.completed(settings)
        if (diffusion is None) == (controlled_diffusion is None):
            raise ValueError("give either diffusion or controlled_diffusion")
        if exits is None and exit_reward is not None:
            raise ValueError("exit_reward needs exits, which says where it is earned")
        if (optimal_return is None) != (optimal_beta is None):
            raise ValueError(
                "optimal_return holds for one discount rate: give it with optimal_beta"
            )
        self.rewards_are_costs = checks.boolean("rewards_are_costs", rewards_are_costs)
        self.transforms = transforms or ()
        if settings.get("x0_mean") is None:
            settings["x0_mean"] = self.defaults["x0_mean"]
        parameters = parameters_of(settings.get("uncertain"), settings.get("setpoints"))
        self.state_dim, self.action_dim = _sizes(
            settings["x0_mean"], control_matrix, diffusion, state_dim, action_dim, parameters
        )
        self.drift = drift
        self.control_matrix = control_matrix
        self.reward_rate = reward_rate
        optional = dict(
            diffusion=diffusion,
            controlled_diffusion=controlled_diffusion,
            terminal_reward=terminal_reward,
            exits=exits,
            exit_reward=exit_reward,
            optimal_policy=optimal_policy,
        )
        for name in (name for name in optional if optional[name] is not None):
            setattr(self, name, optional[name])
        super().__init__(state_dim=self.state_dim, action_dim=self.action_dim, **settings)
        self._stated: tuple[float, float] | None = None
        self._registered = getattr(optimal_return, "keywords", None)
        if optimal_return is not None:
            number = checks.scalar("optimal_return", optimal_return)
            self._stated = number, checks.number("optimal_beta", optimal_beta)

    def _shaped(self, name: str, value: Any) -> Any:
        if name not in _GIVEN or (name == "optimal_policy" and callable(value)):
            return value
        d, m = self.state_dim, self.action_dim
        if callable(value):
            return Checked(name, value, d, m)
        if name not in _MAY_BE_CONSTANT or isinstance(value, str):
            raise ValueError(
                f"{name} must be a function, got {checks.brief(value)}. A command line, "
                "a file or a stored run can only name a system that register_system gave an id"
            )
        array = _as_columns(name, value)
        if name == "control_matrix":
            return partial(constant, read_only(checks.matrix(name, array, d, m)))
        matrix = checks.noise_matrix(name, array, d)
        return partial(constant, read_only(np.diag(matrix).copy() if array.ndim < 2 else matrix))

    def _complete(self) -> None:
        super()._complete()
        meant = self if self._registered is None else ControlAffineSDEEnv(**self._registered)
        self._stated_for = meant._identity()

    def stated_optimum(
        self, beta: float
    ) -> tuple[Callable[[Array, float], Array] | None, float | None]:
        """The user's `optimal_policy`, and their `optimal_return` if it holds for this problem."""
        policy = None if self.optimal_policy is None else self._optimal_actions
        if self._stated is None or self._stated[1] != beta or self._stated_for != self._identity():
            return policy, None
        return policy, self._stated[0]

    def _optimal_actions(self, state: Array, time: float) -> Array:
        sizes = self.state_dim, self.action_dim
        now = Checked("optimal_policy", lambda s: self.optimal_policy(s, time), *sizes)
        return np.asarray(now(state))

    def _identity(self) -> list[object]:
        """Equal for two envs that pose the same problem."""
        numbers = [np.asarray(getattr(self, name)).tolist() for name in _OF_THE_PROBLEM]
        functions = [vars(self).get(name) for name in FUNCTIONS]
        return numbers + [x.args[0].tolist() if isinstance(x, partial) else x for x in functions]


def _as_columns(name: str, value: ArrayLike) -> Array:
    """A vector is the one column of a control matrix."""
    array = checks.real_array(name, value)
    return array[:, None] if name == "control_matrix" and array.ndim == 1 else array


def _sizes(
    start: ArrayLike,
    gain: Any,
    diffusion: Any,
    state_dim: int | None,
    action_dim: int | None,
    parameters: Sequence[Parameter],
) -> tuple[int, int]:
    given = {"x0_mean": start, "control_matrix": gain, "diffusion": diffusion}
    arrays = {
        name: _as_columns(name, value)
        for name, value in given.items()
        if name == "x0_mean" or not (value is None or callable(value) or isinstance(value, str))
    }
    d = checks.common_size("state_dim", state_dim, {k: len(x) for k, x in arrays.items() if x.ndim})
    columns = {}
    if "control_matrix" in arrays and arrays["control_matrix"].ndim:
        columns["control_matrix"] = arrays["control_matrix"].shape[1]
    elif callable(gain) and action_dim is None:
        action_dim = _columns_of(gain, np.broadcast_to(arrays["x0_mean"], d), parameters)
    return d, checks.common_size("action_dim", action_dim, columns, default=d)


@np.errstate(all="ignore")
def _columns_of(
    control_matrix: Function, start: Array, parameters: Sequence[Parameter]
) -> int | None:
    """None if the function fails or gives no matrices, which the check of its shape reports."""
    time = {"t": np.zeros(2)} if takes_time("control_matrix", control_matrix) else {}
    gain = AtTheMiddle(control_matrix, named_by(control_matrix, parameters, 1))
    try:
        _, _, columns = np.shape(gain(np.tile(start, (2, 1)), **time))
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
