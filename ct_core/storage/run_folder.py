"""The files in one seed's folder. A write either completes or leaves the file as it was."""

import contextlib
import copy
import io
import itertools
import json
import math
import os
import re
import time
import zipfile
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from ct_core.storage import migrations
from ct_core.storage.checkpoint import Checkpoint, checked
from ct_core.storage.migrations import FORMAT_VERSION
from ct_core.storage.tables import read_table
from ct_core.support import BadInputError, as_bad_input, plain, writing

RUN_FILES = ("config.json", "metrics.csv", "checkpoint.pt", "summary.json")
FIRST_COLUMNS = ("update", "episode", "gradient_time", "discounted_return", "episodic_return")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.metrics = path / "metrics.csv"
        self.scores = path / "scores.csv"
        self.checkpoint = path / "checkpoint.pt"
        self.summary = path / "summary.json"

    @classmethod
    def create(cls, runs_dir: Path, env_id: str, exp_name: str, seed: int) -> Self:
        """A new folder, named as CleanRL names its runs. mkdir settles any race for the name."""
        env, name = (re.sub(r"[^\w-]+", "-", text).strip("-")[:40] for text in (env_id, exp_name))
        env, name = (text.encode()[:100].decode(errors="ignore") for text in (env, name))
        stem = f"{env}__{name}__{seed}__{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            runs_dir.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                path = runs_dir / (stem if attempt == 1 else f"{stem}_{attempt}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        except OSError as error:
            raise BadInputError(f"--runs-dir {runs_dir}: {error.strerror}") from error
        return cls(path)

    def write_json(self, file: Path, content: Mapping[str, Any]) -> None:
        text = _one_key_a_line({"format_version": FORMAT_VERSION, **content})
        # JSON has no Infinity, but every reader takes 1e999 for it. Strings are passed over.
        text = re.sub(r'("(?:\\.|[^"\\])*")|Infinity', lambda match: match[1] or "1e999", text)
        replace_file(file, (text + "\n").encode())

    def read_json(self, file: Path) -> dict[str, Any]:
        """The file's content, in the present format."""
        with reading(file):
            content, version = _of_known_format(json.loads(file.read_bytes()))
        if file == self.config:
            return migrations.config(content, version, self._action_dim)
        return migrations.summary(content, version) if file == self.summary else content

    def _action_dim(self) -> int:
        return self.read_checkpoint(of_kept=())["action_dim"] if self.checkpoint.exists() else 1

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        _save(self.checkpoint, checkpoint)

    def write_snapshot(self, checkpoint: Checkpoint) -> None:
        """A snapshot is a checkpoint that holds the actor alone."""
        file = self._snapshot(checkpoint["update"])
        with writing(file):
            file.parent.mkdir(exist_ok=True)
        _save(file, checkpoint)

    def snapshot_updates(self) -> list[int]:
        names = (file.name for file in self.path.glob("snapshots/*"))
        matches = (re.fullmatch(r"update-(0|[1-9][0-9]*)\.pt", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def remove_snapshots_after(self, update: int) -> None:
        for file in (self._snapshot(later) for later in self.snapshot_updates() if later > update):
            with writing(file):
                file.unlink()

    def _snapshot(self, update: int) -> Path:
        return self.path / "snapshots" / f"update-{update}.pt"

    def read_checkpoint(
        self, snapshot: int | None = None, *, of_kept: Container[str] | None = None
    ) -> Checkpoint:
        """The last checkpoint, or the `snapshot` of that update.

        If `of_kept` has names, any other kept thing is None, and takes no memory.
        """
        file = self.checkpoint if snapshot is None else self._snapshot(snapshot)
        with reading(file), file.open("rb") as stream:
            try:
                if zipfile.ZipFile(stream).testzip() is not None:  # torch checks no CRC
                    raise zipfile.BadZipFile
                can_map = str(file).isprintable()  # torch maps no file whose name is not UTF-8
                mapped = torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
            except Exception as error:  # torch raises many kinds on a damaged file
                if "Cannot allocate memory" in str(error):
                    raise ValueError("it is larger than the memory that is left") from None
                raise ValueError("it is damaged, or not a checkpoint") from None
            content = _present_checkpoint(*_of_known_format(mapped))
        if of_kept is not None:
            kept = content["kept"].items()
            content["kept"] = {name: state if name in of_kept else None for name, state in kept}
        return copy.deepcopy(content)  # the file may change

    def read_metrics(self, updates: int | None, last_may_be_torn: bool = False) -> list[str]:
        """The header of metrics.csv and the lines of its first `updates`, or of all if None."""
        if updates == 0:
            return []
        with reading(self.metrics):
            if last_may_be_torn and self.metrics.read_bytes().count(b"\n") < 1:
                return []
            lines = read_table(self.metrics, FIRST_COLUMNS)
            if not lines and updates is None:
                return []
            header, *rows = lines or [[]]
            rows.sort(key=lambda row: _update_of(row, len(header)))
            kept = rows[:-1] if last_may_be_torn else rows[:updates]
            if updates and len(kept) < updates:
                raise ValueError(f"it has {len(kept)} rows, but the checkpoint has {updates}")
            for update, row in enumerate(kept, start=1):
                if row[0] != str(update) or len(row) != len(header) or not _are_numbers(row):
                    raise ValueError(
                        f"row {update} must begin with {update} and hold {len(header)} numbers"
                    )
        return [",".join(row) for row in (header, *kept)]

    def write_video(self, episodes: int, mp4: bytes) -> Path:
        file = self.path / "videos" / f"episode-{episodes}.mp4"
        with writing(file):
            file.parent.mkdir(exist_ok=True)
        replace_file(file, mp4)
        return file

    def replace_metrics(self, lines: Sequence[str]) -> None:
        replace_file(self.metrics, "".join(line + "\n" for line in lines).encode())


def _save(file: Path, checkpoint: Checkpoint) -> None:
    buffer = io.BytesIO()  # on a file, torch.save would hide the cause of a failed write
    torch.save({"format_version": FORMAT_VERSION, **checkpoint}, buffer)
    replace_file(file, buffer.getbuffer())


def _one_key_a_line(value: Any, margin: str = "\n") -> str:
    """JSON. With `indent`, each entry of a matrix would take a line and a trip through Python."""
    if not (isinstance(value, dict) and value and all(isinstance(key, str) for key in value)):
        return json.dumps(value, default=plain)
    inner = margin + "  "
    items = (f"{inner}{json.dumps(key)}: {_one_key_a_line(x, inner)}" for key, x in value.items())
    return "{" + ",".join(items) + margin + "}"


def append(file: Path, data: bytes, *, sync: bool = False) -> None:
    """Add all of `data` to `file`, or none of it."""
    with writing(file), file.open("ab", buffering=0) as stream:
        size, remaining = stream.tell(), memoryview(data)
        try:
            while remaining:
                remaining = remaining[stream.write(remaining) :]
            if sync:
                os.fsync(stream.fileno())
        except OSError:
            stream.truncate(size)
            raise


def replace_file(file: Path, data: bytes | memoryview, *, sync: bool = True) -> None:
    partial = file.with_name(file.name + ".partial")
    with writing(file):
        try:
            with partial.open("wb") as stream:
                stream.write(data)
                if sync:
                    stream.flush()
                    os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        with as_bad_input(f"cannot read {file}"):
            yield
    except OSError as error:
        raise BadInputError(f"cannot read {file}: {error.strerror}") from error


def _of_known_format(content: object) -> tuple[dict[str, Any], int]:
    """The content and its version."""
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    if (version := content.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format_version {version!r}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade ticks-to-flows"
        )
    return content, version


def _present_checkpoint(stored: Checkpoint, version: int) -> Checkpoint:
    """Migrated and checked, as are the checkpoints of the nominee and of the chosen actor in it."""
    content = checked(migrations.checkpoint(stored, version))
    if "checkpoint" in content.get("best", {}):
        content["best"]["checkpoint"] = _present_checkpoint(content["best"]["checkpoint"], version)
    if "chosen" in content and "action" not in content["chosen"]:
        content["chosen"] = _present_checkpoint(content["chosen"], version)
    return content


def _update_of(row: Sequence[str], columns: int) -> float:
    """A torn row has none, and goes last."""
    return int(row[0]) if len(row) == columns and row[0].isdecimal() else math.inf


def _are_numbers(cells: Sequence[str]) -> bool:
    """A cell is empty where an update logged no such number. The counters never are."""
    try:
        list(map(float, [*cells[:2], *filter(None, cells[2:])]))
    except ValueError:
        return False
    return True
