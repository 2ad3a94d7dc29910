"""What a `Supervisor` needs from whatever trains."""

import copy
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ct_core.flags import Sizes
from ct_core.record.progress import Policies
from ct_core.record.seed_log import SeedLog
from ct_core.storage import Checkpoint, has_finite_weights, make_checkpoint
from ct_core.support import BadInputError, warn
from custom_envs import Policy


class Trainee:
    """What trains a command's seeds. This one is a `Recorder`'s loop: one seed, and no networks.

    Attributes:
        updates: The number of updates that completes a seed, or None if the loop decides.
        members: The seeds that are training now.
        policy: The loop's policy, once it has named one.
        make_spare: Builds another actor, for a loop whose own cannot be copied.
    """

    def __init__(self) -> None:
        self.updates: int | None = None
        self.members: list[SeedLog] = []
        self.policy: Policy | None = None
        self.make_spare: Callable[[], nn.Module] | None = None

    def names(self) -> set[str]:
        """Of the networks, and of all that is kept."""
        return set(self.members[0].kept)

    def check(self, stored: Checkpoint, folder: Path) -> None:
        """Raise `BadInputError` unless the networks can go on from `stored`."""

    def new_networks(self, seed: int) -> dict[str, Any]:
        return {}

    def begin(self, logs: Sequence[SeedLog]) -> None:
        """Get ready for the first update. Every seed has a checkpoint by now."""
        self.members = list(logs)

    def networks_of(self, member: SeedLog) -> dict[str, Any]:
        """On their own, as they are now."""
        return {}

    def actor_alone(
        self, member: SeedLog, agent: str, sizes: Sizes, flag: str
    ) -> Checkpoint | None:
        """A checkpoint of the present actor, for this `flag`. None if a weight is not finite."""
        actor = (self.networks_of(member) | member.kept).get("actor")
        if not isinstance(actor, nn.Module):
            raise BadInputError(f'{flag}: {agent} keeps no torch module as "actor"')
        if not has_finite_weights(actor):
            return None
        return make_checkpoint(agent, sizes, member.update, {"actor": actor}, {})

    def spare_actor(self, log: SeedLog) -> nn.Module:
        """One into which other weights may be loaded."""
        return self.make_spare() if self.make_spare else copy.deepcopy(log.kept["actor"])

    def present_policies(self) -> Policies | None:
        """The members' policies as they are now. Calling them changes nothing."""
        if (policy := self.policy) is None:
            return None
        return lambda states, t: np.asarray(policy(states[0], t))

    def final_policy(self, log: SeedLog) -> Policy | None:
        return self.policy

    def close(self) -> None:
        pass


class OptimizerWatch:
    """Finds an optimizer that has a state, and whose state no checkpoint has asked for."""

    def __init__(self) -> None:
        self._seen = weakref.WeakSet[Optimizer]()
        self._unsaved = weakref.WeakSet[Optimizer]()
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
