"""An actor as it was at one moment of training."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from numpy.typing import ArrayLike

from ct_core.nets import StateFunction
from ct_core.storage import AgentSource, load_function, own_tangent_kernel
from custom_envs.checks import Array


@dataclass
class Snapshot:
    """One of `Result.snapshots`. Its weights are read when they are first used.

    Attributes:
        update: The number of updates that had been made.
        gradient_time: That number times the learning rate, or None if the run has no such flag.
    """

    folder: Path
    update: int
    gradient_time: float | None
    agent: AgentSource = field(default=None, compare=False, repr=False)

    @cached_property
    def policy(self) -> StateFunction:
        """The actor as policy(s, t): (N, d) states -> (N, m) actions, before the env's clip."""
        return load_function("actor", self.folder, self.agent, self.update)

    def tangent_kernel(
        self, x: ArrayLike, y: ArrayLike, t: float = 0.0, *, by_action: bool = False
    ) -> Array:
        """The actor's own kernel at this moment. See `Result.tangent_kernel`."""
        return own_tangent_kernel(self.folder, self.agent, self.update, x, y, t, by_action)
