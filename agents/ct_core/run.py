"""A training run: everything around an agent's loop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ct_core import memory, process, report, startup, terminal
from ct_core.config import ArgsT
from ct_core.env_batch import EnvBatch
from ct_core.errors import StorageError, as_bad_input
from ct_core.network import Network, Sizes
from ct_core.problem import make_problem
from ct_core.scoring import Result, Scorer, Status, Summary
from ct_core.seed_batch import Initialiser, SeedBatch
from ct_core.seed_log import FIRST_COLUMNS, FULL_LOG_EVERY, SeedLog, charts_of
from ct_core.seeding import evaluation_seed
from ct_core.text import printable
from ct_core.video import Camera, is_filmed
from custom_envs import DivergenceError

ActorT = TypeVar("ActorT", bound=Network)
CriticT = TypeVar("CriticT", bound=Network)

FLUSH_SECONDS = 1.0
REDRAW_SECONDS = 0.2


class Run(Generic[ArgsT, ActorT, CriticT]):
    """Trains a batch of seeds, new or resumed:

        with Run(args, AGENT, Actor, Critic) as run:
            while run.training:
                with run.next_update():
                    ...  # play an episode in run.envs; change run.actor and run.critic
                    run.log(td_error=...)
            return run.finish()

    `run.args` has the defaults filled in. The batch may change between updates: a seed that
    diverges leaves it, and one resumed from a later checkpoint joins when the others get there.
    `check_env` may try a spare env, and refuse it with a ValueError before any file is written.
    `initialise(args, seed, networks)` may change a new seed's networks; no resume or load calls it.
    """

    def __init__(
        self,
        args: ArgsT,
        agent: str,
        actor_class: Callable[[ArgsT, Sizes, Sequence[int]], ActorT],
        critic_class: Callable[[ArgsT, Sizes, Sequence[int]], CriticT],
        check_env: Callable[[gym.Env[Any, Any]], None] | None = None,
        initialise: Initialiser | None = None,
    ) -> None:
        self.args, self._agent, self._check_env = args, agent, check_env
        self._classes = {"actor": actor_class, "critic": critic_class}
        self._initialise = initialise
        self._logs: list[SeedLog] = []
        self._seconds, self._steps_taken = 0.0, 0
        self._new_folders, self._has_begun = startup.NewFolders(), False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.push(self._explain_failure)
            self._start()
            self._progress = self._cleanup.enter_context(terminal.progress_bar())
            total = self.args.updates * self.args.episodes_per_update
            self._bar = self._progress.add_task("episodes", total=total, note="")
            self._heartbeat = self._cleanup.enter_context(terminal.Heartbeat("Training", first=30))
            self._flushed_at = self._saved_at = self._drawn_at = self._clock = time.perf_counter()
            self._cleanup, self._has_begun = self._cleanup.pop_all(), True
        return self

    def __exit__(self, *failure: Any) -> None:
        try:
            for log in self._logs:
                with contextlib.suppress(StorageError):  # rows are left only if an error is pending
                    log.flush()
        finally:
            self._cleanup.__exit__(*failure)

    @property
    def actor(self) -> ActorT:
        return cast(ActorT, self._batch.networks["actor"])

    @property
    def critic(self) -> CriticT:
        return cast(CriticT, self._batch.networks["critic"])

    @property
    def envs(self) -> EnvBatch:
        return self._batch.envs

    @property
    def training(self) -> bool:
        """Whether a seed has updates left, and nobody asked to stop."""
        return not self._stop.is_set() and bool(self._due())

    @contextlib.contextmanager
    def next_update(self) -> Iterator[None]:
        """Frame one update, which must end with `log`.

        If a seed's episode overflows, that seed is dropped and the others replay the update.
        """
        if (due := self._due()) != self._batch.members:
            self._batch.regroup(due)
        self.envs.update, self._logged = due[0].update, False
        if self._camera is not None and is_filmed(self.envs.update):
            self._film(due)
        try:
            yield
        except DivergenceError as error:
            for index in {row // self.args.episodes_per_update for row in error.copies}:
                self._diverge(due[index], str(error))
            if not error.copies:
                raise
        else:
            if not self._logged:
                raise RuntimeError("each next_update() must end with a call to log()")
        self._between_updates()

    def log(self, **metrics: Tensor) -> None:
        """Record the update just made. Each metric is (seeds, ...), and is averaged per seed."""
        members, steps, self._logged = self._batch.members, self._problem.steps, True
        update = self.envs.update + 1
        episode = update * self.args.episodes_per_update
        gradient_time = update * cast(float, self.args.learning_rate)
        self._steps_taken += len(members) * self.args.episodes_per_update * steps
        with np.errstate(all="ignore"):
            columns = [self.envs.returns(self.args.beta), self.envs.returns(0.0)]
            for metric in metrics.values():
                by_seed = metric.numpy(force=True).reshape(len(members), -1)
                columns.append(np.ascontiguousarray(by_seed, np.float64).mean(axis=1))
        header = ",".join(names := [*FIRST_COLUMNS, *metrics])
        in_full = update % FULL_LOG_EVERY == 0 or update == self.args.updates

        for member, values in zip(members, np.transpose(columns).tolist(), strict=True):
            if not all(map(math.isfinite, values)):
                self._diverge(member, f"its return or {' or '.join(metrics)} is not finite")
                continue
            row = [update, episode, gradient_time, *values]
            scalars = charts_of(names, row, in_full) | (self._charts(values[0]) if in_full else {})
            member.record(header, ",".join(map(str, row)), episode * steps, scalars)
        self._latest_returns = columns[0]

    def finish(self, if_worse_than_zero: str = "") -> list[Result]:
        """Checkpoint, score and report each seed. Raises KeyboardInterrupt if one is unfinished.

        `if_worse_than_zero` is printed if a policy does worse than no action at all.
        """
        for member in self._batch.members:
            member.flush()
        self._seconds = time.perf_counter() - self._clock
        self._save_members()
        self._draw_progress()
        self._progress.stop()
        self._heartbeat.stop()
        for log in self._logs:
            if log.summary is None and log.update == self.args.updates and not self._stop.is_set():
                self._score(log)
            if log.summary is None:
                log.conclude(self._unscored(log, "interrupted"))
        for log in self._logs:
            if log.summary and (revised := self._scorer.revised(log.summary)) != log.summary:
                log.conclude(revised)
        results = [Result(log.folder.path, log.summary) for log in self._logs if log.summary]
        report.print_results(results, self._advice(if_worse_than_zero))
        if any(result.summary["status"] == "interrupted" for result in results):
            raise KeyboardInterrupt
        return results

    def _start(self) -> None:
        """Everything that can refuse the input comes before the first file is written."""
        args, folders = startup.checked_args(self.args, self._agent)
        requested = self.args.requested() if folders else set()
        self._problem = problem = make_problem(args)
        self._cleanup.callback(problem.env.close)
        if self._check_env is not None:
            with (
                problem.make_env() as env,
                as_bad_input(f"{self._agent} cannot learn {args.env_id}"),
            ):
                self._check_env(env)
        self.args = args = args.with_defaults(problem.sizes)
        self._camera = Camera(problem) if args.capture_video else None
        if self._camera is not None:
            self._cleanup.callback(self._camera.close)
        self._cleanup.enter_context(process.thread_limit(args.threads))
        with terminal.waiting("Preparing the networks and the oracle"):
            self._batch = SeedBatch(self._agent, args, problem, self._classes, self._initialise)
            self._cleanup.callback(self._batch.close)
            if self._batch.backend == "fused":
                torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
            self._scorer = Scorer(problem, args.beta, args.eval_episodes)
        for note in self._scorer.warnings:
            terminal.say(note)

        self._stop = self._cleanup.enter_context(process.stop_requests())
        with terminal.waiting("Opening the run folders"):
            self._logs = startup.open_logs(
                args,
                self._agent,
                problem,
                self._batch,
                folders,
                self._cleanup,
                self._new_folders,
                requested,
            )
        for log in self._logs:
            if log.summary is None and log.folder.summary.exists():
                # Should this run be killed, an earlier score must not pass for its own.
                log.folder.write_json(log.folder.summary, self._unscored(log, "interrupted"))
        if due := self._due():
            with terminal.waiting("Loading the kernels (the first run compiles them)"):
                self._batch.compile_kernels()
                self._batch.regroup(due)

    def _explain_failure(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Runs last. It removes new folders in which nothing was learned, and says what is left."""
        out_of_memory = memory.is_out_of_memory(error) and hasattr(self, "_problem")
        untrained = not self._has_begun or (out_of_memory and not self._steps_taken)
        if error is not None and untrained:
            self._new_folders.remove()
        if out_of_memory:
            raise memory.too_large(self.args, self._problem) from error
        if isinstance(error, StorageError):
            advice = (
                "What was written before is intact, and --resume continues from the last checkpoint"
            )
            if untrained and self._new_folders.seeds:
                advice = "Nothing was trained or kept: make room, and give the same command again"
            raise StorageError(f"{error}. {advice}") from error

    def _score(self, log: SeedLog) -> None:
        """Conclude a seed that has made all its updates, unless a request to stop comes first."""
        self._film([log])
        policy = self._batch.stored_policy(log)
        try:
            with terminal.waiting(f"Scoring seed {log.seed}") as show:

                def watch(share: float) -> None:
                    show(f"{share:.0%}")
                    if self._stop.is_set():
                        raise InterruptedError

                summary = self._scorer.scored(log.seed, *self._effort(log), policy, watch)
        except DivergenceError as error:
            self._diverge(log, f"in the evaluation, {error}")
        except InterruptedError:
            pass
        else:
            log.conclude(summary)

    def _advice(self, usual: str) -> str:
        """What to try after a bad result. No setting of the agent mends an unstable integrator."""
        if self._problem.step_is_unstable:
            return 'Mend the unstable Euler step first, with integrator="exact" or substeps.'
        return usual

    def _due(self) -> list[SeedLog]:
        """The unfinished seeds that are furthest behind."""
        total = self.args.updates
        unfinished = [log for log in self._logs if log.summary is None and log.update < total]
        least = min((log.update for log in unfinished), default=0)
        return [log for log in unfinished if log.update == least]

    def _charts(self, discounted_return: float) -> dict[str, float]:
        oracle = self._scorer.oracle
        charts = {
            "episodic_length": self._problem.steps,
            "SPS": self._steps_taken / (time.perf_counter() - self._clock),
            "optimal_return": oracle.expected_return if oracle else None,
            "score": self._scorer.running_score(discounted_return),
        }
        return {f"charts/{name}": value for name, value in charts.items() if value is not None}

    def _between_updates(self) -> None:
        now = time.perf_counter()
        if now >= self._saved_at + self.args.checkpoint_seconds:
            self._save_members()
            self._saved_at = time.perf_counter()
        if now >= self._flushed_at + FLUSH_SECONDS:
            for member in self._batch.members:
                member.flush()
            self._flushed_at = time.perf_counter()
        if now >= self._drawn_at + REDRAW_SECONDS:
            self._draw_progress()
            self._drawn_at = now
        self._seconds = time.perf_counter() - self._clock

    def _film(self, logs: Sequence[SeedLog]) -> None:
        """Every video of a seed has the same noise. The time is not counted as training."""
        began = time.perf_counter()
        for log in logs:
            if self._camera is None or self._stop.is_set():
                break
            try:
                mp4 = self._camera.film(self._batch.policy_on_cpu(log), evaluation_seed(log.seed))
            except OSError as error:  # ffmpeg failed, or it got the Ctrl-C too: training goes on
                terminal.say(f"No video of seed {log.seed}: {' '.join(str(error).split())}")
            else:
                episodes = log.update * self.args.episodes_per_update
                log.record_video(mp4, episodes, episodes * self._problem.steps)
        self._clock += time.perf_counter() - began

    def _save_members(self) -> None:
        for member in self._batch.members:
            if member.summary is None and not self._batch.save(member):
                self._diverge(member, "its weights are not finite")

    def _draw_progress(self) -> None:
        done = max((log.update for log in self._batch.members or self._logs), default=0)
        note = f"return {np.median(self._latest_returns):.5g}" if self._steps_taken else ""
        episodes = done * self.args.episodes_per_update
        self._heartbeat.detail = f"{episodes:,} episodes, {note}"
        self._progress.update(self._bar, completed=episodes, note=note, refresh=True)

    def _diverge(self, log: SeedLog, reason: str) -> None:
        log.conclude(self._unscored(log, "diverged"))
        advice = self._advice("A smaller --learning-rate may help." if log.update else "")
        text = f"Seed {log.seed} diverged after {log.update} updates: {reason}. {advice}"
        self._progress.console.out(printable(text.strip()), highlight=False)

    def _unscored(self, log: SeedLog, status: Status) -> Summary:
        return self._scorer.unscored(log.seed, status, *self._effort(log))

    def _effort(self, log: SeedLog) -> tuple[int, float]:
        """The episodes that a seed has played, and the seconds that its batches took."""
        return log.update * self.args.episodes_per_update, log.earlier_seconds + self._seconds
