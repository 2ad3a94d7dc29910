"""The run folders of one command, from their opening to the closing report."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np

from ct_core.envs import Problem, is_out_of_memory, too_large
from ct_core.flags import ArgsT
from ct_core.record import startup
from ct_core.record.judge import Judge
from ct_core.record.keeper import Choice, Keeper
from ct_core.record.progress import Progress
from ct_core.record.report import print_results
from ct_core.record.seed_log import SeedLog, charts_of
from ct_core.record.snapshots import Snapshots
from ct_core.record.trainee import OptimizerWatch, Trainee
from ct_core.record.video import Camera
from ct_core.result import Result
from ct_core.scoring import Scorer
from ct_core.storage import (
    FIRST_COLUMNS,
    Status,
    Summary,
    blank_summary,
    has_finite_weights,
    make_checkpoint,
)
from ct_core.support import (
    BadInputError,
    Heartbeat,
    StorageError,
    as_bad_input,
    available_cores,
    can_fork,
    cpu_time,
    evaluation_seed,
    forked,
    printable,
    progress_bar,
    say,
    stop_requests,
    thread_limit,
    waiting,
    wall_time,
)
from custom_envs import DivergenceError, Evaluation, Policy
from custom_envs.sde import refuse_unsupported

FLUSH_SECONDS = 1.0
REDRAW_SECONDS = 0.2

TraineeT = TypeVar("TraineeT", bound=Trainee)


class Supervisor(Generic[ArgsT, TraineeT]):
    """All that `Recorder` and `Run` share: flags, folders, signals, checkpoints and the score.

    Attributes:
        args: The flags, with their defaults filled in, or as a resumed run has stored them.
        logs: One for each seed.
        stop: Set once a signal has asked the run to stop.
    """

    def __init__(
        self,
        args: ArgsT,
        agent: str,
        make_trainee: Callable[[ArgsT, Problem], TraineeT],
        check_env: Callable[[gym.Env[Any, Any]], None] | None = None,
    ) -> None:
        """Everything that can refuse the input comes before the first file is written."""
        self.args = args
        self._agent = agent
        self.logs: list[SeedLog] = []
        self._seconds = 0.0
        self._steps_taken = 0
        self._latest: dict[int, float] = {}  # each seed's last return
        self._new_folders = startup.NewFolders()
        self._has_begun = False
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.push(self._explain_failure)
            self._open(make_trainee, check_env)
            self._progress = self._cleanup.enter_context(progress_bar())
            updates = self.trainee.updates
            total = updates * self.args.episodes_per_update if updates else self.args.episodes
            self._bar = self._progress.add_task("episodes", total=total, note="")
            self._heartbeat = self._cleanup.enter_context(Heartbeat("Training", first=30))
            self._flushed_at = self._saved_at = self._drawn_at = self._clock = wall_time()
            self._cleanup = self._cleanup.pop_all()
            self._has_begun = True
        self.start_cpu_clock()

    def start_cpu_clock(self) -> None:
        """What the process has done since the last update was not training."""
        self._cpu_clock = cpu_time()

    def take_snapshots(self) -> None:
        """Those that are due. The time is not counted as training."""
        if self.args.snapshots:
            with self._untimed():
                for member in self.trainee.members:
                    self._snapshots.take_if_due(member)

    @property
    def uncounted_cpu_seconds(self) -> float:
        """Those of the update that is under way."""
        return cpu_time() - self._cpu_clock

    def refuse_to_drop_state(self) -> None:
        """The next checkpoint would lose what a stored one holds and the agent no longer keeps."""
        for log in self.logs:
            if unclaimed := log.stored_names - self.trainee.names():
                raise BadInputError(
                    f"{log.folder.path}: the checkpoint holds {', '.join(sorted(unclaimed))}, "
                    "which this agent does not keep: call keep() before the first update, as the "
                    "agent that trained it did"
                )

    def close(self, *failure: Any) -> None:
        try:
            for log in self.logs:
                with contextlib.suppress(StorageError):  # rows are left only if an error is pending
                    log.flush()
        finally:
            self._cleanup.__exit__(*failure)

    def record(self, log: SeedLog, episodes: int, numbers: dict[str, float], in_full: bool) -> None:
        """Note one seed's update. The dashboards get all its `numbers` only if `in_full`."""
        if not all(map(math.isfinite, numbers.values())):
            faulty = [name for name, value in numbers.items() if not math.isfinite(value)]
            return self.diverge(log, f"its {' and '.join(faulty)} is not finite")
        if not numbers.keys().isdisjoint(FIRST_COLUMNS[:3]):
            raise BadInputError(f"cannot log {', '.join(FIRST_COLUMNS[:3])}: the run counts these")
        if self.args.learning_rate is not None:
            numbers["gradient_time"] = (log.update + 1) * self.args.learning_rate
        self._steps_taken += round(episodes * numbers.get("episodic_length", self.problem.steps))
        scalars = charts_of(numbers, in_full)
        if (discounted := numbers.get("discounted_return")) is not None:
            self._latest[log.seed] = discounted
        log.record(episodes, numbers, self._charts(discounted) | scalars if in_full else scalars)
        # A continuing problem's yardstick is for a longer return than a training episode's.
        if in_full and not self.problem.traits.continuing:
            self._judge.when_ready(partial(_chart_the_score, log, log.env_steps, discounted))

    def between_updates(self) -> None:
        members = self.trainee.members
        cpu_now = cpu_time()
        for member in members:
            member.cpu_seconds += (cpu_now - self._cpu_clock) / len(members)
        self._cpu_clock = cpu_now
        self.take_snapshots()
        # A resumed run must meet the policies that an unbroken one would.
        may_skip = self.stop.is_set() and not self.args.keep_best
        if any(map(self._scores.is_due, members)) and not may_skip:
            self._score_members()
        now = wall_time()
        if now >= self._saved_at + self.args.checkpoint_seconds:
            self._save_members()
            self._saved_at = wall_time()
        if now >= self._flushed_at + FLUSH_SECONDS:
            for member in self.trainee.members:
                member.flush()
            self._flushed_at = wall_time()
        if now >= self._drawn_at + REDRAW_SECONDS:
            self._draw_progress()
            self._drawn_at = now
            if self._judge.has_news:
                with self._untimed():
                    self._judge.wait(self.stop)
        self._seconds = wall_time() - self._clock

    def show(self, note: str) -> None:
        if (now := wall_time()) >= self._drawn_at + REDRAW_SECONDS:
            self._drawn_at = now
            self._heartbeat.detail = note
            self._progress.update(self._bar, note=note, refresh=True)

    def film(self, log: SeedLog, policy: Policy) -> None:
        """Every video of a seed has the same noise. The time is not counted as training."""
        if self._camera is None or self.stop.is_set():
            return
        with self._untimed():
            try:
                mp4 = self._camera.film(policy, evaluation_seed(log.seed))
            except OSError as error:  # ffmpeg failed, or it got the Ctrl-C too: training goes on
                say(f"No video of seed {log.seed}: {' '.join(str(error).split())}")
            else:
                log.record_video(mp4)

    def diverge(self, log: SeedLog, reason: str) -> None:
        with self._untimed():
            log.conclude(self._unscored(log, "diverged"))
            if self.args.keep_best and "checkpoint" in log.best:
                with contextlib.suppress(DivergenceError, InterruptedError):
                    self._score_the_choice(log, None, "diverged")
        self._optimizers.forget()
        advice = "A smaller --learning-rate may help." if log.update else ""
        text = f"Seed {log.seed} diverged after {log.update} updates: {reason}. {advice}"
        self._progress.console.out(printable(text.strip()), highlight=False)

    def share_out(self, train: Callable[[], None]) -> None:
        """Call `train` in a process for each core, on a share of the seeds, and conclude them."""
        everyone = self.logs
        due = [log for log in everyone if log.summary is None]
        count = min(len(due), self.args.threads or len(due), available_cores())
        # wandb's runs belong to one process.
        if count < 2 or self.args.track or not can_fork(self._try_the_env):
            return train()
        with self._untimed():
            self._judge.wait(self.stop)  # each process scores its own seeds
        own, *others = (due[first::count] for first in range(count))

        def train_share(logs: list[SeedLog]) -> None:
            self._progress.disable = logs is not own
            self.logs = logs
            self.trainee.begin(logs)
            with thread_limit(1):  # each process has one of the cores
                train()
                self._conclude()

        tasks = [partial(train_share, logs) for logs in others]
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "logs", everyone)
            loans = stack.enter_context(contextlib.ExitStack())
            stack.enter_context(forked(tasks, self.stop))
            for log in itertools.chain(*others):
                loans.enter_context(log.lent())
            train_share(own)

    def finish(self, if_worse_than_zero: str = "") -> list[Result]:
        """Checkpoint, score and report each seed. Raises KeyboardInterrupt if one is unfinished."""
        self._conclude()
        for log in self.logs:
            if log.summary and (revised := self._scorer.revised(log.summary)) != log.summary:
                log.conclude(revised)
        results = [Result(log.folder.path, log.summary) for log in self.logs if log.summary]
        print_results(results, str(self.problem), if_worse_than_zero)
        if any(result.status == "interrupted" for result in results):
            raise KeyboardInterrupt
        return results

    def _try_the_env(self) -> None:
        with self.problem.make_training_env() as env:
            env.reset(seed=0)
            env.step(self.problem.traits.u_nominal)

    def _conclude(self) -> None:
        for member in self.trainee.members:
            member.flush()
        self._seconds = wall_time() - self._clock
        self._save_members()
        self._draw_progress()
        self._progress.stop()
        self._heartbeat.stop()
        if self._judge.scorer is None:
            with waiting("Waiting for the yardstick"):
                self._judge.wait(self.stop)
        for log in self.logs:
            is_trained = self.trainee.updates in (None, log.update) or self._is_cut_short(log)
            if log.summary is None and is_trained and not self.stop.is_set():
                self._score(log)
            if log.summary is None:
                log.conclude(self._unscored(log, "interrupted"))

    def _open(
        self,
        make_trainee: Callable[[ArgsT, Problem], TraineeT],
        check_env: Callable[[gym.Env[Any, Any]], None] | None,
    ) -> None:
        cleanup = self._cleanup
        agent = self._agent
        args, problem, folders = startup.settle(self.args, agent)
        requested = self.args.requested() if folders else set()
        self.problem = problem
        cleanup.callback(problem.env.close)
        with as_bad_input(f"{agent} cannot learn {args.env_id}"):
            if args.supports is not None:
                refuse_unsupported(problem.traits.features, args.supports, "it")
            if check_env is not None:
                with problem.make_training_env() as env:
                    check_env(env)
        if self.args.resume is None:
            args = args.with_traits(problem.traits)
            if problem.is_foreign:
                args = args.for_foreign_env(self.args.requested())
        self.args = args = args.with_defaults(problem.sizes)
        self._camera = Camera(problem) if args.capture_video else None
        if self._camera is not None:
            cleanup.callback(self._camera.close)
        cleanup.enter_context(thread_limit(1 if args.has_a_thread_per_seed else args.threads))
        with waiting("Preparing the networks and the oracle"):
            self.trainee = make_trainee(args, problem)
            cleanup.callback(self.trainee.close)
            self._judge = Judge(problem, args, self._try_the_env)
            cleanup.callback(self._judge.close)
        self._snapshots = Snapshots(args, agent, problem.sizes, self.trainee)
        self._keeper = Keeper(agent, problem, self.trainee)
        self._scores = Progress(problem, args)
        cleanup.callback(self._scores.close)
        for caveat in problem.caveats:
            say(f"{caveat}.")
        self._judge.when_ready(_say_its_warnings)

        self.stop = cleanup.enter_context(stop_requests())
        self._optimizers = OptimizerWatch()
        cleanup.callback(self._optimizers.close)
        with waiting("Opening the run folders"):
            self.logs = startup.open_logs(
                args, agent, problem, self.trainee, folders, cleanup, self._new_folders, requested
            )
        for log in self.logs:
            self._snapshots.begin(log)
            if log.summary is None and log.folder.summary.exists():
                # Should this run be killed, an earlier score must not pass for its own.
                blank = blank_summary(log.seed, "interrupted", *self._effort(log))
                log.folder.write_json(log.folder.summary, blank)
        self.trainee.begin(self.logs)

    def _explain_failure(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Runs last. It removes new folders in which nothing was learned, and says what is left."""
        out_of_memory = is_out_of_memory(error) and hasattr(self, "problem")
        refused = out_of_memory or isinstance(error, BadInputError)
        untrained = not self._has_begun or (refused and not any(log.update for log in self.logs))
        if error is not None and untrained:
            self._new_folders.remove()
        if out_of_memory:
            raise too_large(self.args, self.problem) from error
        if isinstance(error, StorageError):
            advice = (
                "What was written before is intact, and --resume continues from the last checkpoint"
            )
            if untrained and self._new_folders.seeds:
                advice = "Nothing was trained or kept: make room, and give the same command again"
            raise StorageError(f"{error}. {advice}") from error

    def _save_members(self) -> None:
        members = [member for member in self.trainee.members if member.summary is None]
        if members:
            self.refuse_to_drop_state()
        for member in members:
            networks = self.trainee.networks_of(member)
            if not all(map(has_finite_weights, (networks | member.kept).values())):
                self.diverge(member, "its weights are not finite")
            else:
                sizes = self.problem.sizes
                member.save(
                    make_checkpoint(self._agent, sizes, member.update, networks, member.kept)
                )
        self._optimizers.after_checkpoint()

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        began = wall_time()
        cpu_began = cpu_time()
        yield
        self._clock += wall_time() - began
        self._cpu_clock += cpu_time() - cpu_began

    @property
    def _scorer(self) -> Scorer:
        return self._judge.wait(self.stop)

    def _score_members(self) -> None:
        members = list(self.trainee.members)
        seeds = [member.seed for member in members]
        update = max(member.update for member in members)
        has_scores = not self.problem.traits.continuing

        def score(played: list[Evaluation], scorer: Scorer) -> None:
            figures = self._scores.figures(seeds, played, scorer)
            for member, own in zip(members, figures, strict=True):
                if member.summary is None:
                    member.score_point(update, *own)

        with self._untimed():
            policies = self.trainee.present_policies()
            if policies is None or (played := self._scores.play(seeds, policies)) is None:
                return
            for member, own in zip(members, played, strict=True):
                if member.summary is None and self.args.keep_best:
                    self._keeper.meet(member, own.mean)
                if member.summary is None and has_scores:
                    member.record_point(own.mean)
            if has_scores:
                self._judge.when_ready(partial(score, played))

    def _is_cut_short(self, log: SeedLog) -> bool:
        return log.has_used(self.args.cpu_limit) and log.episodes < (self.args.episodes or math.inf)

    def _score(self, log: SeedLog) -> None:
        """Conclude a seed that has made all its updates, unless a request to stop comes first."""
        if (policy := self.trainee.final_policy(log)) is None:
            summary = self._unscored(log, "finished")
            summary["notes"].append("There is no return and no score, as there is no policy.")
            return log.conclude(summary)
        try:
            self._score_the_choice(log, policy, "finished")
        except DivergenceError as error:
            self.diverge(log, f"in the evaluation, {error}")
        except InterruptedError:
            pass

    def _score_the_choice(self, log: SeedLog, last: Policy | None, status: Status) -> None:
        with waiting(f"Scoring seed {log.seed}") as show:

            def watch(share: float) -> None:
                show(f"{share:.0%}")
                if self.stop.is_set():
                    raise InterruptedError

            choice = self._keeper.choose(log, last, watch) if self.args.keep_best else Choice(last)
            if choice.policy is None:
                return
            self.film(log, choice.policy)
            summary = self._scorer.scored(log.seed, *self._effort(log), choice.policy, watch)
        summary["status"] = status
        if self._is_cut_short(log):
            summary["notes"].append(f"Training ended at --cpu-limit {self.args.cpu_limit:g}.")
        if choice.name:
            summary["notes"].append(
                f"Seed {log.seed} hands back not its last policy, but {choice.name}."
            )
        log.hand_back(choice.stored)
        log.conclude(summary)
        self.trainee.policy = choice.policy

    def _charts(self, discounted: float | None) -> dict[str, float]:
        charts = {"charts/SPS": self._steps_taken / (wall_time() - self._clock)}
        if discounted is not None:
            charts["charts/episodic_length"] = self.problem.steps
        return charts

    def _draw_progress(self) -> None:
        members = self.trainee.members
        latest = [self._latest[log.seed] for log in members if log.seed in self._latest]
        note = f"return {np.median(latest):.5g}" if latest else ""
        episodes = max(log.episodes for log in members)
        self._heartbeat.detail = f"{episodes:,} episodes, {note}"
        if self.trainee.updates:  # an update may play more than its share of --episodes
            episodes = max(log.update for log in members) * self.args.episodes_per_update
        self._progress.update(self._bar, completed=episodes, note=note, refresh=True)

    def _unscored(self, log: SeedLog, status: Status) -> Summary:
        return self._scorer.unscored(log.seed, status, *self._effort(log))

    def _effort(self, log: SeedLog) -> tuple[int, float]:
        """The episodes that a seed has played, and the seconds that its batches took."""
        return log.episodes, log.earlier_seconds + self._seconds


def _say_its_warnings(scorer: Scorer) -> None:
    for note in scorer.warnings:
        say(note)


def _chart_the_score(log: SeedLog, step: int, discounted: float | None, scorer: Scorer) -> None:
    if scorer.oracle is not None:
        charts = {"charts/optimal_return": scorer.oracle.expected_return}
        if discounted is not None and (score := scorer.running_score(discounted)) is not None:
            charts["charts/score"] = score
        log.chart(step, charts)
