"""The running episodes behind both the single and the vector env: states, clocks and noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.coefficients import check_shapes
from custom_envs.sde.episode import settle
from custom_envs.sde.integrators import transition
from custom_envs.sde.system import LARGEST_START, ControlAffineSystem, DivergenceError

Rows = slice | NDArray[np.intp]
ALL: Rows = slice(None)

# A copy draws about this many normals at a time. The block must not depend on the number of
# copies, or a generator would stand elsewhere in a vector env than in a single one.
BLOCK_NORMALS = 4096
MAX_BATCH_NORMALS = 2**29  # 4 GiB


class Paths:
    """`count` independent paths of `system`, each with its own generator and clock."""

    def __init__(self, system: ControlAffineSystem, count: int, observe_time: bool) -> None:
        channels = system.normals_per_step
        self._block = min(system.steps, max(1, BLOCK_NORMALS // channels))
        checks.integer("num_envs", count, 1, MAX_BATCH_NORMALS // (self._block * channels + 128))
        self.system, self.observe_time = system, observe_time
        self.state = np.zeros((count, system.state_dim))
        self.step_index = np.zeros(count, dtype=np.intp)
        self._wiener = np.zeros((count, system.action_dim))
        self._normals = np.zeros((count, self._block, channels))
        self._copies = np.arange(count)
        self._shapes_checked = False  # a subclass may not be complete until its __init__ returns

    def observe(self) -> NDArray[np.float32]:
        """A fresh (count, d) array, or (count, d + 1) with the time."""
        if self.observe_time:
            return np.column_stack([self.state, self.time()]).astype(np.float32)
        return self.state.astype(np.float32)

    def time(self) -> Array:
        return self.step_index.astype(np.float64) * self.system.dt

    def truncated(self, limit: int | None = None) -> NDArray[np.bool_]:
        """Which paths have taken `limit` steps, or have reached T in a continuing system."""
        own = self.system.steps if self.system.continuing else math.inf
        return self.step_index >= min(limit or math.inf, own)

    def next_normals(self) -> Array:
        """The (count, m + substeps k) standard normal draws that the next step will use."""
        return self._normals[self._copies, self.step_index % self._block]

    def requested_start(self, options: dict[str, Any]) -> Array | None:
        """The (count, d) states that `reset` was asked to start from, if any."""
        if unknown := options.keys() - {"state"}:
            raise ValueError(f"unknown reset option {unknown.pop()!r}; did you mean 'state'?")
        if options.get("state") is None:
            return None
        start = checks.real_array("options['state']", options["state"])
        if start.shape not in ((), self.state.shape[1:], self.state.shape):
            raise ValueError(
                f"options['state'] must have shape {self.state.shape[1:]}, got {start.shape}"
            )
        if np.abs(start).max() > LARGEST_START:
            raise ValueError(f"options['state'] must be at most {LARGEST_START:g} in size")
        return np.broadcast_to(start, self.state.shape)

    def restart(
        self, rows: Rows, generators: Sequence[np.random.Generator], start: Array | None = None
    ) -> None:
        """Begin a new episode in `rows`. `generators` and `start` cover all the copies."""
        system, copies = self.system, self._copies[rows].tolist()
        if not self._shapes_checked:
            check_shapes(system)
            self._shapes_checked = True
        # Drawn even if `start` is given, so that the noise that follows is the same either way.
        draws = np.array([generators[copy].standard_normal(system.state_dim) for copy in copies])
        first = system.first_states(draws) if start is None else system.wrap(start[rows].copy())
        self.state[rows] = first
        self.step_index[rows] = 0
        self._wiener[rows] = 0
        self._draw_blocks(copies, generators)

    def advance(
        self, rows: Rows, generators: Sequence[np.random.Generator], action: Array
    ) -> tuple[Array, NDArray[np.bool_], dict[str, Array]]:
        """Step `rows`, and return their reward, termination and info. An error changes nothing."""
        system, copies, action = self.system, self._copies[rows], action[rows]
        if np.count_nonzero(np.isfinite(action)) < action.size:  # thrice as quick as .all()
            raise ValueError("the action must be finite, but holds NaN or inf")
        slot = self.step_index[rows] % self._block
        step_index = self.step_index[rows] + 1
        is_last = step_index == system.steps
        time = system.time_of(self.step_index[rows])

        with np.errstate(all="ignore"):
            before, normals = self.state[rows], self._normals[copies, slot]
            state, reward, wiener, info = transition(
                system, before, action, normals, self._wiener[rows], time
            )
            terminated, failed, reason = settle(
                system, before, action, state, is_last, reward, info, time
            )
        if len(failed):
            raise DivergenceError(reason, copies[failed])

        self.state[rows], self._wiener[rows], self.step_index[rows] = state, wiener, step_index
        if self._block < system.steps:
            self._draw_blocks(copies[(slot + 1 == self._block) & ~is_last].tolist(), generators)
        info["time"] = self.time()[rows]
        return reward, terminated, info

    def _draw_blocks(self, copies: list[int], generators: Sequence[np.random.Generator]) -> None:
        for copy in copies:
            # With a noise_dt, nothing is drawn beyond T: the next episode is then shared too.
            left = self.system.steps - self.step_index[copy] if self.system.noise_dt else None
            self.system.draw_normals(generators[copy], self._normals[copy, :left])


def as_action(action: ArrayLike, shape: tuple[int, ...]) -> Array:
    """`action` in float64. Nothing is broadcast: a wrong shape is nearly always a bug."""
    array = np.asarray(action)
    if array.shape != shape or array.dtype.kind not in "iuf":
        raise ValueError(
            f"the action must be real and of shape {shape}, got {array.dtype} {array.shape}"
        )
    return array.astype(np.float64, order="C")
