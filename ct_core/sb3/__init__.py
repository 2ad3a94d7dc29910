"""Stable-Baselines3 on our envs, and its runs as our run folders. It needs the `peers` extra."""

from ct_core.sb3.callback import RecordRun
from ct_core.sb3.vec_env import NativeVecEnv

__all__ = ["NativeVecEnv", "RecordRun"]
