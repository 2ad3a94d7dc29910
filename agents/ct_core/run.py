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

from ct_core import process, report, startup
from ct_core.config import ArgsT
from ct_core.dashboards import log_in_to_wandb
from ct_core.env_batch import EnvBatch
from ct_core.errors import StorageError, as_bad_input
from ct_core.network import Network, Sizes
from ct_core.problem import make_problem
from ct_core.scoring import Result, Scorer, Status, Summary
from ct_core.seed_batch import Initialiser, SeedBatch
from ct_core.seed_log import FIRST_COLUMNS, SeedLog
from ct_core.seeding import evaluation_seed
from ct_core.video import Camera, is_filmed
from custom_envs import DivergenceError

ActorT = TypeVar("ActorT", bound=Network)
CriticT = TypeVar("CriticT", bound=Network)

FULL_LOG_EVERY = 10  # updates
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

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self._start()
            self._progress = self._cleanup.enter_context(report.progress_bar())
            total = self.args.updates * self.args.episodes_per_update
            self._bar = self._progress.add_task("episodes", total=total, note="")
            self._flushed_at = self._saved_at = self._drawn_at = self._clock = time.perf_counter()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            for log in self._logs:
                with contextlib.suppress(StorageError):  # rows are left only if an error is pending
                    log.flush()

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
        header = ",".join([*FIRST_COLUMNS, *metrics])
        in_full = update % FULL_LOG_EVERY == 0 or update == self.args.updates

        for member, values in zip(members, np.transpose(columns).tolist(), strict=True):
            if not all(map(math.isfinite, values)):
                self._diverge(member, f"its return or {' or '.join(metrics)} is not finite")
                continue
            discounted, undiscounted, *others = values
            scalars = {"charts/episodic_return": undiscounted}
            if in_full:
                scalars |= self._charts(discounted, gradient_time)
                scalars |= {f"losses/{name}": x for name, x in zip(metrics, others, strict=True)}
            row = ",".join(map(str, [update, episode, gradient_time, *values]))
            member.record(header, row, episode * steps, scalars)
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
        for log in self._logs:
            if log.summary is None and (self._stop.is_set() or log.update < self.args.updates):
                log.conclude(self._unscored(log, "interrupted"))
            elif log.summary is None:
                self._film([log])
                policy = self._batch.stored_policy(log)
                try:
                    with report.waiting(f"Scoring seed {log.seed}"):
                        log.conclude(self._scorer.scored(log.seed, *self._effort(log), policy))
                except DivergenceError as error:
                    self._diverge(log, f"in the evaluation, {error}")
        results = [Result(log.folder.path, log.summary) for log in self._logs if log.summary]
        report.print_results(results, if_worse_than_zero)
        if any(result.summary["status"] == "interrupted" for result in results):
            raise KeyboardInterrupt
        return results

    def _start(self) -> None:
        """Everything that can refuse the input comes before the first file is written."""
        args, folders = startup.checked_args(self.args, self._agent)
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
        with report.waiting("Preparing (the first run compiles the kernels)"):
            self._batch = SeedBatch(self._agent, args, problem, self._classes, self._initialise)
            self._cleanup.callback(self._batch.close)
            if self._batch.backend == "fused":
                torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
            self._scorer = Scorer(problem, args.beta, args.eval_episodes)
        if reason := self._scorer.why_no_oracle:
            report.say(f"Training without a score, for want of an oracle: {reason}.")
        elif (error := self._scorer.grid_error_to_mention) is not None:
            report.say(f"The optimum comes from a grid, and may be off by {error:.2g}.")
        if args.track:
            log_in_to_wandb()

        self._stop = self._cleanup.enter_context(process.stop_requests())
        self._logs = startup.open_logs(
            args, self._agent, problem, self._batch, folders, self._cleanup
        )
        for log in self._logs:
            if log.summary is None and log.folder.summary.exists():
                # Should this run be killed, an earlier score must not pass for its own.
                log.folder.write_json(log.folder.summary, self._unscored(log, "interrupted"))
        if due := self._due():
            self._batch.regroup(due)

    def _due(self) -> list[SeedLog]:
        """The unfinished seeds that are furthest behind."""
        total = self.args.updates
        unfinished = [log for log in self._logs if log.summary is None and log.update < total]
        least = min((log.update for log in unfinished), default=0)
        return [log for log in unfinished if log.update == least]

    def _charts(self, discounted_return: float, gradient_time: float) -> dict[str, float]:
        oracle = self._scorer.oracle
        charts = {
            "episodic_length": self._problem.steps,
            "SPS": self._steps_taken / (time.perf_counter() - self._clock),
            "gradient_time": gradient_time,
            "discounted_return": discounted_return,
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
                report.say(f"No video of seed {log.seed}: {' '.join(str(error).split())}")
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
        self._progress.update(self._bar, completed=episodes, note=note, refresh=True)

    def _diverge(self, log: SeedLog, reason: str) -> None:
        log.conclude(self._unscored(log, "diverged"))
        advice = " A smaller --learning-rate may help." if log.update else ""
        self._progress.console.out(
            f"Seed {log.seed} diverged after {log.update} updates: {reason}.{advice}",
            highlight=False,
        )

    def _unscored(self, log: SeedLog, status: Status) -> Summary:
        return self._scorer.unscored(log.seed, status, *self._effort(log))

    def _effort(self, log: SeedLog) -> tuple[int, float]:
        """The episodes that a seed has played, and the seconds that its batches took."""
        return log.update * self.args.episodes_per_update, log.earlier_seconds + self._seconds
