"""One seed's progress, and its way into its CSV files, TensorBoard and wandb."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ct_core.record.dashboards import EventFile
from ct_core.record.tracking import Tracker
from ct_core.storage import (
    FIRST_COLUMNS,
    Checkpoint,
    Config,
    Point,
    RunFolder,
    Summary,
    append,
    read_scores,
    read_summary,
    restore,
    state_of,
    states_in,
    write_scores,
)
from ct_core.support import BadInputError
from custom_envs import checks
from custom_envs.checks import Array

# After the first updates, most give the dashboards only their return, to keep a long run quick.
FIRST_FULL_LOGS, FULL_LOG_EVERY = 100, 10


class SeedLog:
    """Holds a seed's folder, locked against other runs until `close`.

    Attributes:
        update, episodes, env_steps: The updates made, and the episodes and steps that they played.
        summary: Set once the seed has finished or diverged.
        earlier_seconds: The training time of the commands before this one.
        cpu_seconds: This seed's share of the CPU time that its batches have trained for.
        scored_at: The episodes at the last score in scores.csv.
        best: What `Keeper` knows of the best policy so far. Its checkpoints hold that too.
        has_chosen: Whether its checkpoint names another policy than the last.
        kept: All that its checkpoints hold besides the networks, by name.
        stored_names: What the checkpoint from which it was resumed holds.
    """

    def __init__(self, folder: RunFolder, config: Config, episode_steps: int) -> None:
        self.folder = folder
        self.config = config
        self._episode_steps = episode_steps
        self.seed: int = config["seed"]
        self.update = self.episodes = self.env_steps = self.scored_at = 0
        self.earlier_seconds = self.cpu_seconds = 0.0
        self.best: dict[str, Any] = {}
        self.has_chosen = False
        self.kept: dict[str, Any] = {}
        self.stored_names: set[str] = set()
        self._resumed_at = 0
        self.summary: Summary | None = None
        self._points: list[Point] = []
        self._has_new_points = False
        self._columns: dict[str, None] = {}  # an ordered set
        self._lines: list[str] = []
        self._events: EventFile | None = None
        self._tracker: Tracker | None = None
        self._lock = FileLock(folder.path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise BadInputError(f"--resume {folder.path}: another run is using it") from None
        except OSError as error:
            raise BadInputError(f"cannot write in {folder.path}: {error.strerror}") from error

    def recover(self, checkpoint: Checkpoint, may_be_done: bool) -> None:
        """Take up a stored run at its `checkpoint`. Writes nothing.

        Unless it `may_be_done`, a finished seed is opened again, to train on or be scored afresh.
        """
        self._resumed_at = update = checkpoint["update"]
        self.stored_names = set(states_in(checkpoint))
        self.best = checkpoint.get("best", {})
        self.has_chosen = "chosen" in checkpoint
        self._lines = self.folder.read_metrics(update)
        self._columns = dict.fromkeys(self._lines[0].split(",") if self._lines else ())
        stored = read_summary(self.folder)
        for _ in self._replay():
            pass
        points = read_scores(self.folder, min(self.episodes, 1))
        self._points = [point for point in points if point.update <= update]
        for point in self._points:
            self.cpu_seconds = point.cpu_seconds
            self.scored_at = self.scored_at if point.discounted_return is None else point.episode
        if stored is not None:
            self.earlier_seconds = stored["train_seconds"]
            is_done = stored["status"] == "finished" and stored["episodes"] == self.episodes
            if (is_done and may_be_done) or stored["status"] == "diverged":
                self.summary = stored

    def keep(self, name: str, thing: Any) -> None:
        """Put `thing` in every checkpoint. If the seed was just resumed, restore it first."""
        if self.kept.setdefault(name, thing) is not thing:
            raise BadInputError(f"something is already kept as {name!r}")
        state_of(name, thing)  # so that it is refused now, and not at the first checkpoint
        if self.update == self._resumed_at > 0:
            # All of them: a scheduler's constructor changes the optimizer before it.
            restore(self.folder.read_checkpoint(of_kept=self.kept), self.kept, self.folder.path)

    def start(self, tracker: Tracker | None) -> None:
        """Write the config, and cut the logs back to the checkpoint."""
        self._tracker = tracker
        if tracker is not None:
            scored = {
                x.update: _eval_charts(x.discounted_return, x.score, x.cost_ratio)
                for x in self._points
            }
            history = []
            for row in self._replay():
                charts = charts_of(row, is_charted_in_full(self.update))
                history.append((self.env_steps, charts | scored.get(self.update, {})))
            tracker.start(self.folder.path, self.config, self.env_steps, history)
        self.folder.write_json(self.folder.config, self.config)
        self.folder.replace_metrics(self._lines)
        self.folder.remove_snapshots_after(self.update)
        self._lines = []
        self._has_new_points = self.folder.scores.exists()
        self._events = EventFile(
            self.folder.path, self.env_steps and self.env_steps + 1, self.config
        )

    def record(
        self, episodes: int, numbers: Mapping[str, float], scalars: Mapping[str, float]
    ) -> None:
        """Note an update: its `episodes`, its row of `numbers`, and the dashboards' `scalars`."""
        row = {"update": self.update + 1, "episode": self.episodes + episodes, **numbers}
        if not row.keys() <= self._columns.keys():
            self._add_columns(row)
        self._lines.append(",".join([str(row.get(name, "")) for name in self._columns]))
        self._count(row)
        self.chart(self.env_steps, scalars)

    def has_used(self, cpu_limit: float | None) -> bool:
        return cpu_limit is not None and self.cpu_seconds >= cpu_limit

    def record_point(self, discounted_return: float | None = None, *figures: float | None) -> None:
        """Give this update a row of scores.csv. Without a return, it only notes the effort.

        `figures` are the score and the cost ratio.
        """
        if self._points and self._points[-1].update == self.update:
            if discounted_return is None:
                return
            self._points.pop()
        effort = self.update, self.episodes, self.env_steps, round(self.cpu_seconds, 4)
        self._points.append(Point(*effort, discounted_return, *figures))
        self._has_new_points = True
        self.scored_at = self.scored_at if discounted_return is None else self.episodes

    def score_point(self, update: int, *figures: float | None) -> None:
        """Complete the row of `update` with its return, score and cost ratio, and chart them."""
        for index, point in enumerate(self._points):
            if point.update == update:
                self._points[index] = Point(*point[:4], *figures)
                self._has_new_points = True
                self.chart(point.step, _eval_charts(*figures))

    def chart(self, step: int, scalars: Mapping[str, float]) -> None:
        assert self._events is not None
        self._events.log(step, scalars)
        if self._tracker is not None:
            self._tracker.log(self.folder.path, step, scalars)

    def record_video(self, mp4: bytes) -> None:
        file = self.folder.write_video(self.episodes, mp4)
        if self._tracker is not None:
            self._tracker.log_video(self.folder.path, file, self.env_steps)

    def flush(self, *, sync: bool = False) -> None:
        """Write what was recorded. With `sync`, metrics.csv will outlast a power cut."""
        if self._events is not None:
            data = "".join(line + "\n" for line in self._lines).encode()
            append(self.folder.metrics, data, sync=sync)
            self._lines.clear()
            self._events.flush()
            if self._has_new_points:
                write_scores(self.folder, self._points)
                self._has_new_points = False

    def save(self, checkpoint: Checkpoint) -> None:
        self.record_point()
        self.flush(sync=True)  # first, so that metrics.csv is never behind the checkpoint
        self.folder.write_checkpoint(checkpoint | ({"best": self.best} if self.best else {}))
        self.has_chosen = False

    def hand_back(self, chosen: dict[str, Any] | None) -> None:
        """Name in the checkpoint the policy that is to be loaded, or None for the last."""
        if chosen is not None or self.has_chosen:
            checkpoint = self.folder.read_checkpoint()
            checkpoint.pop("chosen", None)
            self.folder.write_checkpoint(checkpoint | ({"chosen": chosen} if chosen else {}))
        self.has_chosen = chosen is not None

    def conclude(self, summary: Summary) -> None:
        if self.update:
            self.record_point(summary["return"], summary["score"], summary["cost_ratio"])
        self.flush()
        self.folder.write_json(self.folder.summary, summary)
        self.summary = summary
        if self._tracker is not None:
            self._tracker.conclude(self.folder.path, summary)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """In this block another process trains and concludes the seed. This log writes no more."""
        self._events = None
        yield
        self.summary = read_summary(self.folder)

    def close(self) -> None:
        if self._tracker is not None:
            finished = self.summary is not None and self.summary["status"] == "finished"
            self._tracker.finish(self.folder.path, finished)
        self._lock.release()

    def _count(self, row: Mapping[str, float]) -> None:
        steps = (row["episode"] - self.episodes) * row.get("episodic_length", self._episode_steps)
        self.update = int(row["update"])
        self.episodes = int(row["episode"])
        self.env_steps += max(1, round(steps))  # wandb keeps one row for each step

    def _replay(self) -> Iterator[dict[str, float]]:
        """Count the recovered rows again from the first, and give each one as it is counted."""
        self.update = self.episodes = self.env_steps = 0
        for line in self._lines[1:]:
            cells = zip(self._columns, line.split(","), strict=True)
            self._count(row := {name: float(cell) for name, cell in cells if cell})
            yield row

    def _add_columns(self, names: Iterable[str]) -> None:
        """A number may first appear in any update. The earlier rows get an empty cell for it."""
        columns = self._columns | dict.fromkeys((*FIRST_COLUMNS, *names))
        for name in columns.keys() - self._columns.keys():
            if not name.isprintable() or not re.fullmatch(r'[^-=+@\s,"]([^,"]*[^\s,"])?', name):
                raise BadInputError(f"cannot log {name!r}: it would not stay a name in a CSV file")
        if self.update:
            self.flush()
            padding = "," * (len(columns) - len(self._columns))
            rows = [line + padding for line in self.folder.read_metrics(self.update)[1:]]
            self.folder.replace_metrics([",".join(columns), *rows])
        else:
            self._lines = [",".join(columns)]
        self._columns = columns


def is_charted_in_full(update: int) -> bool:
    return update <= FIRST_FULL_LOGS or update % FULL_LOG_EVERY == 0


def _eval_charts(*figures: float | None) -> dict[str, float]:
    scalars = zip(("eval/return", "eval/score", "eval/cost_ratio"), figures, strict=True)
    return {tag: value for tag, value in scalars if value is not None}


def charts_of(row: Mapping[str, float], in_full: bool) -> dict[str, float]:
    """The dashboards' scalars that a row of metrics.csv holds. A name with a / is its own tag."""
    if in_full:
        return {_tag(name): value for name, value in row.items() if name not in FIRST_COLUMNS[:2]}
    return {"charts/episodic_return": row["episodic_return"]} if "episodic_return" in row else {}


def _tag(name: str) -> str:
    if name in (*FIRST_COLUMNS, "episodic_length"):
        return f"charts/{name}"
    return name if "/" in name else f"losses/{name}"


def as_numbers(name: str, value: Any) -> Array:
    """A number, an array or a tensor that is to be logged, in float64."""
    if isinstance(value, Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has no such type
        value = value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise BadInputError(f"cannot log {name}: expected numbers, got {checks.brief(value)}")
    return array.astype(np.float64, order="C")
