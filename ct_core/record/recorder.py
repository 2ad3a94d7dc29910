"""One seed's run folder, for a training loop in any library."""

import contextlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from ct_core.envs import EnvBatch, Problem
from ct_core.flags import ArgsT, CommonArgs
from ct_core.record.seed_log import as_numbers
from ct_core.record.supervisor import Supervisor
from ct_core.record.trainee import Trainee
from ct_core.result import Result
from ct_core.storage import FIRST_COLUMNS
from ct_core.support import BadInputError, update_seed
from custom_envs import Policy, checks

T = TypeVar("T")


class Recorder(Generic[ArgsT]):
    """Gives any loop a run folder like those of our agents, which `ticks plot` draws beside theirs.

        with Recorder(args, "my_loop") as recorder:
            env = recorder.make_env()
            weights = recorder.keep("weights", np.zeros(4))
            while recorder.training:
                rewards = ...  # play an episode in env, and improve the weights in place
                recorder.log(rewards, loss=0.3)
            result = recorder.finish(policy)

    `args` is a `CommonArgs`, or a subclass with further flags. It names the env and the seed, and
    with `resume` it continues a stored run. For several seeds, loop over `args.each_seed()`.

    Attributes:
        args: The flags in effect. For a resumed run they are the stored ones.
    """

    def __init__(self, args: ArgsT, name: str) -> None:
        self.args = args
        self._name = name
        self._result: Result | None = None
        self._is_finished = False  # also if that ended in an interrupt
        self._rng: np.random.Generator | None = None

    def __enter__(self) -> Self:
        self._supervisor = Supervisor(self.args, self._name, _one_loop)
        self.args = self._supervisor.args
        self._loop = self._supervisor.trainee
        (self._log,) = self._supervisor.logs
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is not None:
            return self._supervisor.close(*failure)
        with contextlib.ExitStack() as closing:
            closing.push(self._supervisor.close)
            if not self._is_finished:
                self.finish()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in ("_supervisor", "_loop", "_log"):
                raise RuntimeError("a Recorder must be opened: `with Recorder(...) as recorder:`")
            raise AttributeError(f"'Recorder' object has no attribute {name!r}")

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self._log.folder.path

    @property
    def update(self) -> int:
        """The number of calls of `log` so far, those before a resume included."""
        return self._log.update

    @property
    def episodes(self) -> int:
        """The number of episodes logged so far, those before a resume included."""
        return self._log.episodes

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of training until now, which `--cpu-limit` limits."""
        return self._log.cpu_seconds + self._supervisor.uncounted_cpu_seconds

    @property
    def training(self) -> bool:
        """False once its episodes or CPU time are used, it has diverged, or a signal says stop."""
        is_open = self._log.summary is None and not self._supervisor.stop.is_set()
        is_open &= not self._log.has_used(self.args.cpu_limit)
        return is_open and self.episodes < (self.args.episodes or math.inf)

    @property
    def rng(self) -> np.random.Generator:
        """This update's generator. It depends on the seed and `update` alone."""
        self._rng = self._rng or np.random.default_rng(update_seed(self.args.seed, self.update))
        return self._rng

    def make_env(self, **changes: Any) -> gym.Env[Any, Any]:
        """A new copy of the env that the flags name, with any of its keywords changed."""
        return self._supervisor.problem.make_training_env(**changes)

    def make_batch(self, copies: int) -> EnvBatch:
        """So many new copies of the env that step together, as `ct_core.probe` takes them."""
        return EnvBatch(self._supervisor.problem, [self.args.seed], copies, torch.device("cpu"))

    def keep(self, name: str, thing: T) -> T:
        """Put `thing` in every checkpoint, and return it. In a resumed run it is restored at once.

        It has `state_dict` and `load_state_dict`, or is an array, a tensor, a random generator, a
        dict or a list. Change it in place. Call this before the first `log`.
        """
        self._log.keep(name, thing)
        return thing

    def follow(self, policy: Policy, make_actor: Callable[[], nn.Module] | None = None) -> None:
        """Score `policy(s, t)` now and then while the loop improves it, and again at the end.

        Call this just before the loop: the seed's CPU time counts from here. `--keep-best` loads
        an earlier policy into a copy of the kept "actor", or else into what `make_actor` builds.
        """
        self._loop.make_spare = make_actor or self._loop.make_spare  # a callback follows again
        self._loop.policy = policy
        self._supervisor.take_snapshots()
        self._supervisor.start_cpu_clock()

    def log(
        self, rewards: Iterable[Any] | None = None, *, episodes: int | None = None, **numbers: Any
    ) -> None:
        """End an update with a row of metrics.csv. A checkpoint may follow, so call this last.

        After Ctrl-C or SIGTERM it writes a checkpoint and raises KeyboardInterrupt.

        Args:
            rewards: The reward of each step of this update's episode, or a list of such lists.
                They give the row its `discounted_return`, `episodic_return` and `episodic_length`.
            episodes: The episodes that this update played. By default these are the ones in
                `rewards`, or 1 if a return is given by name, or else 0.
            numbers: Any numbers. An array is averaged.
        """
        if self._is_finished:
            raise RuntimeError("log() was called after finish()")
        self._supervisor.refuse_to_drop_state()
        row = {name: float(as_numbers(name, value).mean()) for name, value in numbers.items()}
        played = int(not row.keys().isdisjoint(FIRST_COLUMNS))
        if rewards is not None:
            played, returns = self._returns(rewards)
            row = returns | row
        played = played if episodes is None else checks.integer("episodes", episodes, 0)
        if self._log.summary is None:
            self._supervisor.record(self._log, played, row, in_full=True)
        self._rng = None
        self._supervisor.between_updates()
        if self._supervisor.stop.is_set():
            self.finish()

    def diverge(self, reason: str) -> None:
        """Mark the seed as diverged, as when its env has raised `DivergenceError`."""
        self._supervisor.diverge(self._log, reason)

    def finish(self, policy: Policy | None = None) -> Result:
        """Write the last checkpoint, score `policy(s, t)`, and print the closing table.

        The policy maps (N, d) states at the time t to (N, m) actions. By default it is the one
        given to `follow`. If this is never called, the end of the `with` block does so.
        """
        if self._result is None:
            policy = self._loop.policy if policy is None else policy
            self._loop.policy = policy
            self._is_finished = True
            (self._result,) = self._supervisor.finish()
            if self._loop.policy is not None:
                vars(self._result)["policy"] = self._loop.policy
        return self._result

    def _returns(self, rewards: Iterable[Any]) -> tuple[int, dict[str, float]]:
        parts = [as_numbers("rewards", part) for part in rewards] if np.iterable(rewards) else []
        episodes = parts if any(part.ndim for part in parts) else [np.array(parts)]
        steps = self._supervisor.problem.steps
        dt = self._supervisor.problem.dt
        if any(episode.ndim != 1 or not 0 < len(episode) <= steps for episode in episodes):
            raise BadInputError(
                f"rewards must be an episode's 1 to {steps} rewards, or a list of such episodes"
            )
        with np.errstate(all="ignore"):
            discounts = np.exp(-self.args.beta * dt * np.arange(steps))
            each = [(r @ discounts[: len(r)], r.sum(), len(r)) for r in episodes]
            means = np.mean(each, axis=0).tolist()
        names = "discounted_return", "episodic_return", "episodic_length"
        return len(episodes), dict(zip(names, means, strict=True))


def _one_loop(args: CommonArgs, problem: Problem) -> Trainee:
    if args.num_seeds > 1:
        raise BadInputError(
            f"a Recorder holds one seed, not {args.num_seeds}: make one for each of "
            "args.each_seed()"
        )
    return Trainee()
