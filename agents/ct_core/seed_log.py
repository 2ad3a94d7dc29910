"""One seed's progress, and its way into metrics.csv, TensorBoard and wandb."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from filelock import FileLock, Timeout

from ct_core.config import Config
from ct_core.dashboards import EventFile
from ct_core.errors import BadInputError
from ct_core.run_folder import RunFolder, append
from ct_core.scoring import Summary
from ct_core.tracking import Point, Tracker

FIRST_COLUMNS = ("update", "episode", "gradient_time", "discounted_return", "episodic_return")
FULL_LOG_EVERY = 10  # updates; the others give the dashboards their return alone


class SeedLog:
    """Holds a seed's folder, locked against other runs until `close`.

    Attributes:
        update: The number of updates made.
        summary: Set once the seed has finished or diverged.
        earlier_seconds: The training time of the commands before this one.
    """

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.config = folder, config
        self.seed: int = config["seed"]
        self.update, self.earlier_seconds = 0, 0.0
        self.summary: Summary | None = None
        self._header: str | None = None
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

    def recover(self, update: int, total_episodes: int, reopen: bool = False) -> None:
        """Take up a stored run whose checkpoint is at `update`. Writes nothing.

        With `reopen`, a finished seed is concluded afresh, so that a changed flag takes effect.
        """
        self.update = update
        self._lines = self.folder.read_metrics(FIRST_COLUMNS, update)
        if (stored := read_summary(self.folder)) is not None:
            self.earlier_seconds = stored["train_seconds"]
            complete = stored["status"] == "finished" and stored["episodes"] == total_episodes
            if (complete and not reopen) or stored["status"] == "diverged":
                self.summary = stored

    def start(self, steps_per_update: int, tracker: Tracker | None) -> None:
        """Write the config, and cut the logs back to the checkpoint."""
        env_steps, self._tracker = self.update * steps_per_update, tracker
        if tracker is not None:
            history = _points(self._lines, steps_per_update)
            tracker.start(self.folder.path, self.config, env_steps + steps_per_update, history)
        self.folder.write_json(self.folder.config, self.config)
        self.folder.replace_metrics(self._lines)
        self._header, self._lines = self._lines[0] if self._lines else None, []
        self._events = EventFile(self.folder.path, env_steps and env_steps + 1, self.config)

    def record(self, header: str, row: str, env_steps: int, scalars: Mapping[str, float]) -> None:
        """Note one more update: a line of metrics.csv, and the dashboards' `scalars`."""
        assert self._events is not None
        if self._header is None:
            self._header = header
            self._lines.append(header)
        elif header != self._header:
            raise BadInputError(f"{self.folder.metrics} has other columns than {header}")
        self.update += 1
        self._lines.append(row)
        self._events.log(env_steps, scalars)
        if self._tracker is not None:
            self._tracker.log(self.folder.path, env_steps, scalars)

    def record_video(self, mp4: bytes, episodes: int, env_steps: int) -> None:
        file = self.folder.write_video(episodes, mp4)
        if self._tracker is not None:
            self._tracker.log_video(self.folder.path, file, env_steps)

    def flush(self, *, sync: bool = False) -> None:
        """Write what was recorded. With `sync`, metrics.csv will outlast a power cut."""
        if self._events is not None:
            data = "".join(line + "\n" for line in self._lines).encode()
            append(self.folder.metrics, data, sync=sync)
            self._lines.clear()
            self._events.flush()

    def conclude(self, summary: Summary) -> None:
        self.flush()
        self.folder.write_json(self.folder.summary, summary)
        self.summary = summary
        if self._tracker is not None:
            self._tracker.conclude(self.folder.path, summary)

    def close(self) -> None:
        if self._tracker is not None:
            finished = self.summary is not None and self.summary["status"] == "finished"
            self._tracker.finish(self.folder.path, finished)
        self._lock.release()


def charts_of(names: Sequence[str], row: Sequence[float], in_full: bool) -> dict[str, float]:
    """The dashboards' scalars that a row of metrics.csv holds, under its header's `names`."""
    _, _, gradient_time, discounted, undiscounted, *losses = row
    scalars = {"charts/episodic_return": undiscounted}
    if in_full:
        scalars |= {"charts/gradient_time": gradient_time, "charts/discounted_return": discounted}
        own = zip(names[len(FIRST_COLUMNS) :], losses, strict=True)
        scalars |= {f"losses/{name}": value for name, value in own}
    return scalars


def _points(lines: Sequence[str], steps_per_update: int) -> Iterator[Point]:
    for update, line in enumerate(lines[1:], start=1):
        names, row = lines[0].split(","), list(map(float, line.split(",")))
        yield update * steps_per_update, charts_of(names, row, update % FULL_LOG_EVERY == 0)


def read_summary(folder: RunFolder) -> Summary | None:
    """The folder's summary.json, if it has one yet."""
    if not folder.summary.exists():
        return None
    stored = folder.read_json(folder.summary)
    stored.setdefault("notes", [])  # the first release wrote none
    for key, kind in get_type_hints(Summary).items():
        if key not in stored or not _is_of_kind(stored[key], kind):
            raise BadInputError(f"cannot read {folder.summary}: bad or missing {key}")
    return cast(Summary, stored)


def _is_of_kind(value: object, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_of_kind(x, *get_args(kind)) for x in value)
    # Other programs write a whole float as an integer.
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
