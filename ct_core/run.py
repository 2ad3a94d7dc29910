"""A batch of seeds with named networks: the frame around an agent's updates."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Self

import gymnasium as gym
import torch
from torch import Tensor

from ct_core.envs import EnvBatch
from ct_core.flags import ArgsT
from ct_core.nets import Builder
from ct_core.record import SeedLog, Supervisor, as_numbers, is_charted_in_full, is_filmed
from ct_core.result import Result
from ct_core.seed_batch import Initialiser, SeedBatch
from ct_core.storage import Blueprint
from ct_core.support import BadInputError, update_seed
from custom_envs import DivergenceError, Policy
from custom_envs.checks import Array

EnvCheck = Callable[[gym.Env[Any, Any]], None]
Observer = Callable[["Run[Any]"], object]

_observers = ContextVar[tuple[Observer, ...]]("observers", default=())


class Run(Generic[ArgsT]):
    """Trains a batch of seeds, new or resumed.

        with Run(args, "my_agent", networks={"actor": make_actor}) as run:
            optimizer = run.keep("optimizer", lambda nets: Adam(nets["actor"].parameters()))
            while run.training:
                with run.next_update():
                    ...  # play episodes in run.envs, and improve run.actor
                    run.log(loss=...)
            return run.finish()

    Every tensor has the seed as its first axis. The batch may change between updates: a seed that
    diverges leaves it, and one that resumes from a later checkpoint joins when the rest get there.

    Args:
        args: The flags.
        agent: The agent's name, which a run to be resumed must have too.
        networks: A function for each name that makes one seed's torch module. It gets as many of
            (args, sizes, seeds) as it requires. With one seed, the module itself will do. The one
            called "actor" is the policy that is scored, and "critic" is a value v(s, t).
        check_env: Tries a spare env, and may refuse it with a ValueError before any file exists.
        initialise: Gets (args, seed, networks), and may change a new seed's networks. No resume or
            load calls it.
    """

    def __init__(
        self,
        args: ArgsT,
        agent: str,
        *,
        networks: Mapping[str, Builder],
        check_env: EnvCheck | None = None,
        initialise: Initialiser | None = None,
    ) -> None:
        self.args = args
        self._agent = agent
        self._builders = dict(networks)
        self._check_env = check_env
        self._initialise = initialise
        self._metrics: dict[str, Array] | None = None  # None outside an update
        self._names: Collection[str] | None = None
        self._generators: list[torch.Generator] = []

    def __enter__(self) -> Self:
        make_batch = partial(SeedBatch, builders=self._builders, initialise=self._initialise)
        self._supervisor = Supervisor(self.args, self._agent, make_batch, self._check_env)
        self.args = self._supervisor.args
        self._batch = self._supervisor.trainee
        self._outer_rng = torch.get_rng_state()
        self._observers = _observers.get()
        self._is_announced = False
        return self

    def __exit__(self, *failure: Any) -> None:
        torch.set_rng_state(self._outer_rng)
        self._supervisor.close(*failure)

    @property
    def networks(self) -> Mapping[str, Any]:
        """The networks by name: a `Network` as it is, and any other module as a `PerSeed`."""
        return self._batch.networks

    @property
    def actor(self) -> Any:
        """The network called "actor"."""
        return self._batch.networks["actor"]

    @property
    def critic(self) -> Any:
        """The network called "critic"."""
        return self._batch.networks["critic"]

    @property
    def envs(self) -> EnvBatch:
        """The batch's envs, `args.episodes_per_update` for each seed. Ask again in each update."""
        return self._batch.envs

    @property
    def seeds(self) -> list[int]:
        """The seeds that are in the batch now, in the order of every tensor's first axis."""
        return [member.seed for member in self._batch.members]

    @property
    def episodes(self) -> int:
        """The episodes that each of them has played."""
        return self._batch.members[0].episodes

    @property
    def training(self) -> bool:
        """Whether a seed has updates and CPU time left, and nobody asked to stop."""
        return not self._supervisor.stop.is_set() and bool(self._batch.due())

    @property
    def generators(self) -> list[torch.Generator]:
        """This update's generator for each seed. It depends on that seed and the update alone."""
        self._generators = self._generators or [
            torch.Generator(self._batch.device).manual_seed(update_seed(member.seed, member.update))
            for member in self._batch.members
        ]
        return self._generators

    def normal(self, *shape: int) -> Tensor:
        """Standard normal draws of shape (seeds, *shape), from `generators`."""
        return torch.stack(
            [torch.randn(shape, generator=g, device=g.device) for g in self.generators]
        )

    def policy(self, index: int = 0) -> Policy | None:
        """The present actor of `seeds[index]` as policy(s, t), valid until training goes on."""
        return self._batch.policy_on_cpu(self._batch.members[index])

    def keep(self, name: str, make: Any) -> Any:
        """Make an optimizer, a scheduler or any other state for each seed, and checkpoint it.

        `make` gets a dict of one seed's networks and of what was kept before, and returns something
        that `Recorder.keep` would take. They come back as a `PerSeed`, restored if the run is
        resumed. With one seed, `make` may be the object itself. Call this before the first update.
        """
        if self._is_announced:
            raise RuntimeError("keep() must be called before the first update")
        return self._batch.keep(name, make)

    @contextlib.contextmanager
    def next_update(self) -> Iterator[None]:
        """Frame one update. At its end each seed gets a row of metrics, and perhaps a checkpoint.

        If a seed's episode overflows, that seed is dropped and the others begin the update again,
        with whatever it had changed by then. So play the episodes before changing a network.
        """
        due = self._begin_update()
        try:
            yield
            self._record_update()
        except DivergenceError as error:
            for index in {row // self.args.episodes_per_update for row in error.copies}:
                self._supervisor.diverge(due[index], str(error))
            if not error.copies:
                raise
        finally:
            self._metrics = None
        self._supervisor.between_updates()
        for observer in self._observers:
            observer(self)

    def log(self, **metrics: Any) -> None:
        """Add numbers to this update's row. The returns of its episodes are logged in any case.

        A tensor or an array has the seed first and is averaged for each seed, over the steps that
        were played if it has one entry for each step. A single number holds for all the seeds.
        """
        if self._metrics is None:
            raise RuntimeError("log() belongs inside `with run.next_update():`")
        seeds = len(self._batch.members)
        for name, metric in metrics.items():
            values = as_numbers(name, metric)
            if values.ndim and values.size % seeds:
                raise BadInputError(
                    f"cannot log {name}: its first axis must be the {seeds} seeds, "
                    f"and its shape is {values.shape}"
                )
            self._metrics[name] = (
                self.envs.mean_by_seed(values) if values.ndim else values.repeat(seeds)
            )

    def show(self, note: str) -> None:
        """Put `note` beside the progress bar, during an update that takes long."""
        self._supervisor.show(note)

    def share_out(self, loop: Callable[[Self], None]) -> None:
        """Call `loop(run)` in a process for each core, each with a share of the seeds as its batch.

        It is for an agent whose seeds learn one after the other. The loop has all the seeds where
        the process cannot be forked, with `--threads 1` or `--track`, and while it is observed.
        """
        if self._observers:
            return loop(self)
        self._supervisor.share_out(partial(loop, self))

    def finish(self, if_worse_than_zero: str = "") -> list[Result]:
        """Checkpoint, score and report each seed. Raises KeyboardInterrupt if one is unfinished.

        `if_worse_than_zero` is printed if a policy does worse than no action at all.
        """
        results = self._supervisor.finish(if_worse_than_zero)
        for result in results:
            result.agent = Blueprint(type(self.args), self._builders)
        return results

    def _begin_update(self) -> list[SeedLog]:
        batch = self._batch
        if not self._is_announced:
            self._supervisor.refuse_to_drop_state()
            self._is_announced = True
            for observer in self._observers:
                observer(self)
            self._supervisor.start_cpu_clock()
        if (due := batch.due()) != batch.members:
            batch.regroup(due)
        if due[0].update == 0:
            self._supervisor.take_snapshots()
        batch.envs.update = due[0].update
        self._metrics = {}
        self._generators = []
        if self.args.capture_video and is_filmed(due[0].update):
            for member in due:
                if (policy := batch.policy_on_cpu(member)) is not None:
                    self._supervisor.film(member, policy)
        # For what takes no generator, such as dropout.
        seed = zlib.crc32(f"{due[0].seed} {due[0].update}".encode())
        (torch.manual_seed if self.args.cuda else torch.default_generator.manual_seed)(seed)
        return due

    def _record_update(self) -> None:
        played = self.envs.this_update(self.args.beta)
        metrics = self._metrics or {}
        columns = metrics if played is None else played.means | metrics
        update = self.envs.update + 1
        names = metrics.keys()
        # A number that is logged now and then must not fall between the dashboards' updates.
        is_rare = self._names is not None and not names <= set(self._names)
        in_full = is_charted_in_full(update) or update == self.args.updates or is_rare
        self._names = names
        lists = [column.tolist() for column in columns.values()]
        for member, *values in zip(self._batch.members, *lists, strict=True):
            numbers = dict(zip(columns, values, strict=True))
            self._supervisor.record(member, played.episodes if played else 0, numbers, in_full)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call `observer(run)` before the first update of any `Run` in this block, and after each.

    It lets a notebook or a benchmark follow any agent's `train`, without a copy of its loop.
    """
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)
