"""The running episodes behind both the single and the vector env: states, clocks and noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.episode import settle
from custom_envs.sde.errors import DivergenceError
from custom_envs.sde.settings import LARGEST_START
from custom_envs.sde.simulator import Simulator
from custom_envs.sde.wiener import WienerExploration

Rows = slice | NDArray[np.intp]
ALL: Rows = slice(None)

# A copy draws about this many normals at a time. The block must not depend on the number of
# copies, or a generator would stand elsewhere in a vector env than in a single one.
BLOCK_NORMALS = 4096
MAX_BATCH_NORMALS = 2**29  # 4 GiB


class Paths:
    """`count` independent paths, each with its own generator and clock."""

    def __init__(self, simulator: Simulator, count: int, observe_time: bool) -> None:
        channels = simulator.normals_per_step
        self._block = min(simulator.system.steps, max(1, BLOCK_NORMALS // channels))
        checks.integer("num_envs", count, 1, MAX_BATCH_NORMALS // (self._block * channels + 128))
        self._simulator = simulator
        self.system = simulator.system
        self.observe_time = observe_time
        self._state = np.zeros((count, simulator.state_size))
        self.step_index = np.zeros(count, dtype=np.intp)
        self._normals = np.zeros((count, self._block, channels))
        self._copies = np.arange(count)

    def follow(self, simulator: Simulator, generators: Sequence[np.random.Generator]) -> None:
        """Go on in another problem, which an assignment to the env has made."""
        if simulator is self._simulator:
            return
        old, new = (own.part(WienerExploration) for own in (self._simulator, simulator))
        if old and not new:
            self._state = np.delete(self._state, slice(old.inner.state_size, old.state_size), 1)
        elif new and not old:
            places = [new.inner.state_size] * self.system.action_dim
            self._state = np.insert(self._state, places, 0, axis=1)
        if self._state.shape[1] != simulator.state_size:  # a user's own transform has changed
            no_draws = np.zeros((len(self._state), simulator.normals_per_start))
            self._state = simulator.start(no_draws, self.state)
        self._simulator = simulator
        self.system = simulator.system
        if self._normals.shape[2] != simulator.normals_per_step:
            self._normals = np.zeros((*self._normals.shape[:2], simulator.normals_per_step))
            for generator, block in zip(generators, self._normals, strict=True):
                simulator.draw_normals(generator, block)

    @property
    def state(self) -> Array:
        """The plant's own states, (count, d)."""
        return self._state[:, : self.system.state_dim]

    def observe(self) -> NDArray[np.float32]:
        """A fresh array, with the time as a last column if that is observed."""
        seen = self._simulator.observe(self._state)
        if self.observe_time:
            return np.column_stack([seen, self.time()]).astype(np.float32)
        return seen.astype(np.float32)

    def report(self, rows: Rows) -> dict[str, Array]:
        """The info of a reset, for these rows."""
        return self._simulator.report(self._state[rows]) | {"time": self.time()[rows]}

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
        copies = self._copies[rows].tolist()
        count = self._simulator.normals_per_start
        # Drawn even if `start` is given, so that the noise that follows is the same either way.
        draws = np.array([generators[copy].standard_normal(count) for copy in copies])
        self._state[rows] = self._simulator.start(draws, None if start is None else start[rows])
        self.step_index[rows] = 0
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

        before, normals = self._state[rows], self._normals[copies, slot]
        action = system.clipped(action)
        with np.errstate(all="ignore"):
            after = self._simulator.step(before, action, normals, time)
            reward, terminated, info, failed, reason = settle(
                self._simulator, before, action, normals, after, is_last, time
            )
        if len(failed):
            raise DivergenceError(reason, copies[failed])

        self._state[rows], self.step_index[rows] = after, step_index
        if self._block < system.steps:
            self._draw_blocks(copies[(slot + 1 == self._block) & ~is_last].tolist(), generators)
        info["time"] = self.time()[rows]
        return reward, terminated, info

    def _draw_blocks(self, copies: list[int], generators: Sequence[np.random.Generator]) -> None:
        for copy in copies:
            # With a noise_dt, nothing is drawn beyond T: the next episode is then shared too.
            left = self.system.steps - self.step_index[copy] if self.system.noise_dt else None
            self._simulator.draw_normals(generators[copy], self._normals[copy, :left])


def as_action(action: ArrayLike, shape: tuple[int, ...]) -> Array:
    """`action` in float64. Nothing is broadcast: a wrong shape is nearly always a bug."""
    array = np.asarray(action)
    if array.shape != shape or array.dtype.kind not in "iuf":
        raise ValueError(
            f"the action must be real and of shape {shape}, got {array.dtype} {array.shape}"
        )
    return array.astype(np.float64, order="C")
