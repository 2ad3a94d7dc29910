"""--snapshots: the actor at moments that are evenly spaced over a seed's budget."""

import math

from ct_core.flags import CommonArgs, Sizes
from ct_core.record.seed_log import SeedLog
from ct_core.record.trainee import Trainee
from ct_core.support import BadInputError


class Snapshots:
    """The first is taken before any update, and the last when the budget is used."""

    def __init__(self, args: CommonArgs, agent: str, sizes: Sizes, trainee: Trainee) -> None:
        if args.snapshots and args.episodes is None and args.cpu_limit is None:
            raise BadInputError("--snapshots needs --episodes or --cpu-limit, to space them out")
        self._args = args
        self._agent = agent
        self._sizes = sizes
        self._trainee = trainee
        self._taken: dict[SeedLog, int] = {}

    def begin(self, log: SeedLog) -> None:
        """A resumed seed has those that were due at its checkpoint."""
        self._taken[log] = self._due(log) if log.update else 0

    def take_if_due(self, log: SeedLog) -> None:
        if log.summary is not None or (due := self._due(log)) <= self._taken[log]:
            return
        if stored := self._trainee.actor_alone(log, self._agent, self._sizes, "--snapshots"):
            log.folder.write_snapshot(stored)
        self._taken[log] = due

    def _due(self, log: SeedLog) -> int:
        """How many of the moments have come."""
        if not (count := self._args.snapshots):
            return 0
        if self._trainee.updates:
            share = log.update / self._trainee.updates
        else:
            share = log.episodes / (self._args.episodes or math.inf)
        share = max(share, log.cpu_seconds / (self._args.cpu_limit or math.inf))
        if share >= 1:
            return count
        gaps = count - 1
        return min(1 + math.floor(round(share * gaps, 9)), gaps)
