"""What a recording needs from whatever it records."""

import weakref
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ct_core.record.progress import Policies
from ct_core.record.seed_log import SeedLog
from ct_core.storage import Checkpoint
from ct_core.support import BadInputError, warn
from custom_envs import Policy


class Learner(Protocol):
    """The state of a command's seeds: a `Run`'s networks, or what a `Recorder` keeps.

    Attributes:
        updates: The number of updates that completes a seed, or None if the loop decides.
        members: The seeds that are training now.
    """

    updates: int | None
    members: list[SeedLog]

    def check(self, stored: Checkpoint, folder: Path) -> None:
        """Raise `BadInputError` unless training can go on from `stored`."""

    def initial_checkpoint(self, seed: int) -> Checkpoint: ...

    def begin(self, logs: Sequence[SeedLog]) -> None:
        """Get ready for the first update. Every seed has a checkpoint by now."""

    def checkpoint(self, member: SeedLog) -> Checkpoint | None:
        """None if a weight is not finite."""

    def present_policies(self) -> Policies | None:
        """The members' policies as they are now. Calling them changes nothing."""

    def final_policy(self, log: SeedLog) -> Policy | None: ...

    def close(self) -> None: ...


def refuse_to_drop(unclaimed: Collection[str], folder: Path) -> None:
    """The next checkpoint would lose what a stored one holds and the agent no longer keeps."""
    if unclaimed:
        raise BadInputError(
            f"{folder}: the checkpoint holds {', '.join(sorted(unclaimed))}, which this agent does "
            "not keep: call keep() before the first update, as the agent that trained it did"
        )


class OptimizerWatch:
    """Finds an optimizer that has a state, and whose state no checkpoint has asked for."""

    def __init__(self) -> None:
        self._seen, self._unsaved = weakref.WeakSet[Optimizer](), weakref.WeakSet[Optimizer]()
        self.close = register_optimizer_step_post_hook(self._stepped).remove

    def after_checkpoint(self) -> None:
        for name in sorted({type(optimizer).__name__ for optimizer in self._unsaved}):
            warn(
                f"the state of an {name} optimizer is in no checkpoint, so --resume would start it "
                "afresh: pass it to keep()"
            )
        self._unsaved.clear()

    def forget(self) -> None:
        """A seed has left the batch without a checkpoint, and its optimizers with it."""
        self._unsaved.clear()

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._seen and optimizer.state:
            self._seen.add(optimizer)
            self._unsaved.add(optimizer)
            optimizer.register_state_dict_pre_hook(self._unsaved.discard)
