"""A control-affine SDE and its one Euler-Maruyama step, on a batch of states.

    s' = s + [g(s) + h(s) (clip(a) + b)] dt + sigma(s) sqrt(dt) z,      z ~ N(0, I)

The exploration noise b is added after the clip, which would erase it as dt falls.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array

Exploration = Literal["white", "merged", "wiener"]

MAX_STEPS = 1_000_000
LARGEST_START = 1e30  # observations are float32


class DivergenceError(FloatingPointError):
    """A state or a reward is no longer finite. `copies` lists those rows of the batch."""

    def __init__(self, message: str, copies: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.copies = [int(copy) for copy in copies]


class Transition(NamedTuple):
    """One step of N copies."""

    state: Array  # (N, d), after the step
    reward: Array  # (N,): r(s, clip(a)) dt, without the terminal reward
    wiener: Array  # (N, m): the exploration's Wiener path after the step
    info: dict[str, Array]


def episode_steps(T: float, dt: float) -> int:
    """T / dt: the nearest integer if it is within rounding error (float32's), else the floor."""
    ratio = checks.number("T", T, positive=True) / checks.number("dt", dt, positive=True)
    if ratio >= MAX_STEPS + 0.5:
        raise ValueError(f"T / dt = {ratio:.3g} steps, above the limit of {MAX_STEPS:,}")
    steps = round(ratio) if math.isclose(ratio, round(ratio), rel_tol=2e-7) else math.floor(ratio)
    if steps == 0:
        raise ValueError(f"T = {T} is shorter than one step of dt = {dt}")
    return steps


class ControlAffineSystem(ABC):
    """The coefficients of ds = (g(s) + h(s) a) dt + sigma(s) dw, and how it is simulated.

    Every coefficient takes a batch: `state` is (N, d) and `action` (N, m).
    """

    rewards_are_costs = False  # True where no reward is positive, so a ratio of returns has meaning

    def __init__(
        self,
        *,
        state_dim: int,
        action_dim: int,
        dt: float,
        T: float,
        x0_mean: ArrayLike,
        x0_std: ArrayLike,
        u_max: float,
        exp_noise: float,
        exploration: Exploration = "white",
        periods: Sequence[float | None] | Array | float | None = None,
    ) -> None:
        self.state_dim = checks.integer("state_dim", state_dim, 1, checks.MAX_DIMENSION)
        self.action_dim = checks.integer("action_dim", action_dim, 1, checks.MAX_DIMENSION)
        self.steps = episode_steps(T, dt)
        self.dt, self.T = float(dt), float(T)
        self.x0_mean = checks.vector("x0_mean", x0_mean, self.state_dim)
        self.x0_std = checks.vector("x0_std", x0_std, self.state_dim)
        if self.x0_std.min() < 0:
            raise ValueError(f"x0_std must be >= 0, got {self.x0_std.min()}")
        if max(np.abs(self.x0_mean).max(), self.x0_std.max()) > LARGEST_START:
            raise ValueError(f"x0_mean and x0_std must be at most {LARGEST_START:g} in size")
        self.u_max = checks.number("u_max", u_max, positive=True, finite=False)
        self.exp_noise = checks.number("exp_noise", exp_noise)
        schemes = get_args(Exploration)
        if not isinstance(exploration, str) or exploration not in schemes:
            raise ValueError(f"exploration must be one of {schemes}, got {exploration!r}")
        self.exploration = exploration
        self.periods = checks.periods(periods, self.state_dim)
        self._periodic = np.flatnonzero(np.isfinite(self.periods)).tolist()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent's closed-form dr/da is wrong for a subclass with a reward of its own.
        if "reward_rate" in vars(cls) and "reward_action_gradient" not in vars(cls):
            cls.reward_action_gradient = ControlAffineSystem.reward_action_gradient  # type: ignore[method-assign]

    @abstractmethod
    def drift(self, state: Array) -> Array:
        """g(s), of shape (N, d)."""

    @abstractmethod
    def control_matrix(self, state: Array) -> Array:
        """h(s), of shape (N, d, m)."""

    @abstractmethod
    def diffusion(self, state: Array) -> Array:
        """sigma(s), of shape (N, d, d)."""

    @abstractmethod
    def reward_rate(self, state: Array, action: Array) -> Array:
        """r(s, a), of shape (N,)."""

    def terminal_reward(self, state: Array) -> Array:
        """The reward for ending in s, of shape (N,)."""
        return np.zeros(len(state))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        """dr/da, of shape (N, m), by central differences. Beyond the clip, r need not exist."""
        gradient = np.empty_like(action)
        for component, unit in enumerate(np.eye(self.action_dim)):
            offset = 1e-6 * (min(1, self.u_max) + np.abs(action)) * unit
            above = np.minimum(action + offset, self.u_max)
            below = np.maximum(action - offset, -self.u_max)
            change = self.reward_rate(state, above) - self.reward_rate(state, below)
            gradient[:, component] = change / (above - below)[:, component]
        return gradient

    def wrap(self, state: Array) -> Array:
        """Bring each periodic coordinate of (N, d) states into (-period/2, period/2], in place."""
        for axis in self._periodic:
            state[:, axis] -= self.periods[axis] * np.ceil(
                state[:, axis] / self.periods[axis] - 0.5
            )
        return state


def constant(matrix: Array, state: Array) -> Array:
    """`matrix` for each row of `state`, as a read-only view: `np.broadcast_to`, only quicker."""
    matrix = np.ascontiguousarray(matrix, np.float64)
    view: Array = np.ndarray(
        (len(state), *matrix.shape), np.float64, matrix, 0, (0, *matrix.strides)
    )
    view.setflags(write=False)
    return view


def euler_maruyama_step(
    system: ControlAffineSystem, state: Array, action: Array, normals: Array, wiener: Array
) -> Transition:
    """Advance N copies by dt, given (N, m + d) standard `normals`: exploration's, then sigma's.

    Products go row by row (`matvec`), so a copy's path does not depend on the size of the batch.
    """
    action = clipped(system, action)
    xi, z = normals[:, : system.action_dim], normals[:, system.action_dim :]
    info = {"reward_action_gradient": system.reward_action_gradient(state, action)}
    if (noise := exploration_noise(system, xi, wiener)) is not None:
        info["exploration_noise"] = noise
    if system.exploration == "wiener":
        wiener = wiener + math.sqrt(system.dt) * xi
    control = action if noise is None else action + noise
    next_state = next_states(system, state, control, math.sqrt(system.dt) * z)
    return Transition(next_state, system.reward_rate(state, action) * system.dt, wiener, info)


def clipped(system: ControlAffineSystem, action: Array) -> Array:
    return np.minimum(np.maximum(action, -system.u_max), system.u_max)  # quicker than np.clip


def exploration_noise(system: ControlAffineSystem, xi: Array, wiener: Array) -> Array | None:
    """b, from standard normals `xi` or from the Wiener path before the step. "merged" has none."""
    if system.exploration == "white":
        return system.exp_noise / math.sqrt(system.dt) * xi  # N(0, exp_noise^2 / dt), section 3
    return system.exp_noise * wiener if system.exploration == "wiener" else None  # section 7.1


def next_states(system: ControlAffineSystem, state: Array, control: Array, dw: Array) -> Array:
    """s + [g(s) + h(s) control] dt + sigma(s) dw, where `control` is clip(a) + b."""
    gain, diffusion = system.control_matrix(state), system.diffusion(state)
    if system.exploration == "merged":
        diffusion = merged_diffusion(gain, diffusion, system.exp_noise)
    velocity = system.drift(state) + np.matvec(gain, control)
    return system.wrap(state + velocity * system.dt + np.matvec(diffusion, dw))


def merged_diffusion(gain: Array, diffusion: Array, exp_noise: float) -> Array:
    """The symmetric root of exp_noise^2 h h' + sigma sigma' (equation 4), which may be singular."""
    if gain.strides[0] == diffusion.strides[0] == 0:  # one matrix, broadcast: factor it once
        gain, diffusion = gain[:1], diffusion[:1]
    factors = np.concat([exp_noise * gain, diffusion], axis=2)
    # From the SVD of the factors: squaring them first would lose half the digits.
    finite = np.isfinite(factors).all(axis=(1, 2))  # the SVD would raise for the whole batch
    axes, scales, _ = np.linalg.svd(np.where(finite[:, None, None], factors, 0), False)
    scales[~finite] = np.nan
    root: Array = (axes * scales[:, None, :]) @ axes.mT
    return root
