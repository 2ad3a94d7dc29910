"""Videos of a policy's episodes, for --capture-video."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from ct_core.envs import Problem
from ct_core.support import BadInputError
from custom_envs import DivergenceError, Policy
from custom_envs.interfaces import replay_of
from custom_envs.rendering import require

MAX_FRAMES = 200  # a longer episode skips steps


def is_filmed(update: int) -> bool:
    """Updates 0, 10, 100, ...: learning is quickest at first, and a video costs many updates."""
    return update == 0 or (update > 1 and str(update).rstrip("0") == "1")


class Camera:
    """Plays episodes in an env of its own, so that filming changes nothing in training."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        try:
            require("recording", "matplotlib", "moviepy")
            if "rgb_array" not in problem.env.metadata.get("render_modes", ()):
                raise ValueError(f"{problem.spec.id} has no render_mode 'rgb_array'")
            self._env = problem.make_env(render_mode="rgb_array")
        except (ValueError, TypeError, gym.error.Error) as error:
            raise BadInputError(f"--capture-video: {error}") from error

    def film(self, policy: Policy, seed: int) -> bytes:
        """The MP4 of one episode. If its state overflows, the video ends there."""
        from moviepy import ImageSequenceClip

        frames = list(self._frames(policy, seed))
        clip = ImageSequenceClip(frames, fps=self._env.metadata.get("render_fps") or 25)
        with tempfile.TemporaryDirectory() as folder:  # so that ffmpeg never sees a user's path
            file = Path(folder) / "episode.mp4"
            clip.write_videofile(file, logger=None)
            return file.read_bytes()

    def close(self) -> None:
        self._env.close()

    def _frames(self, policy: Policy, seed: int) -> Iterator[Any]:
        steps = self._problem.steps
        stride = math.ceil(steps / MAX_FRAMES)
        self._env.reset(seed=seed)
        yield self._env.render()
        with contextlib.suppress(DivergenceError):
            for move in replay_of([self._env], [seed]).play(policy):
                if is_due := (steps - 1 - move.step) % stride == 0:
                    yield self._env.render()
            if not is_due:  # the episode has ended early
                yield self._env.render()
