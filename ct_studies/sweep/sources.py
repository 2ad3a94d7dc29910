"""sources.json: the files that a sweep's runs came from, so that an edit does not go unnoticed."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from ct_core import BadInputError, CommonArgs
from ct_core.envs import env_source
from ct_core.storage import RunFolder
from ct_core.support import helpers_of, say
from ct_studies.sweep.cell import Cell


class Sources:
    """The digest of each agent's file and of its helpers by its name, and of env files by path."""

    def __init__(self, out: Path, cells: Sequence[Cell]) -> None:
        self._folder, self._file = RunFolder(out), out / "sources.json"
        files = {cell.agent_file for cell in cells}
        self._now = {"agents": {file.stem: _digest(file) for file in files}, "envs": {}}
        self._now["helpers"] = {file.stem: _digest(*helpers_of(file)) for file in files}
        for file in {cell.flags.get("env_file") for cell in cells} - {None}:
            self._now["envs"][str(file := Path(str(file)).expanduser().resolve())] = _digest(file)
        for env_id in {cell.flags["env_id"] for cell in cells if "env_id" in cell.flags}:
            if (source := env_source(CommonArgs(env_id=env_id))) is not None:
                self._now["envs"][source["path"]] = source["sha256"]
        stored = self._folder.read_json(self._file) if self._file.exists() else {}  # format 1
        self._before = {kind: stored.get(kind, {}) for kind in self._now}
        if not all(isinstance(digests, dict) for digests in self._before.values()):
            raise BadInputError(f"cannot read {self._file}: it is damaged, and may be removed")

    def check(self, allow_changes: bool) -> None:
        """Refuse to add to the runs of an agent that was edited since, unless that is allowed."""
        for path in self._changed("envs"):
            say(
                f"{path} has changed since the last sweep here. A cell whose problem now differs "
                "is trained anew, and figures keep its old runs apart."
            )
        for name in filter(
            self._has_trained, {*self._changed("agents"), *self._changed("helpers")}
        ):
            if not allow_changes:
                raise BadInputError(
                    f"{name}.py has changed since it trained the runs in {self._folder.path}, "
                    "or a file beside it that it imports has: "
                    "choose another --out, or add --allow-changes if the edit changes no result"
                )
            say(f"{name}.py has changed, and its old runs count as they are.")

    def save(self) -> None:
        digests = {kind: self._before[kind] | now for kind, now in self._now.items()}
        self._folder.write_json(self._file, digests)

    def _changed(self, kind: str) -> list[str]:
        before = self._before[kind]
        return [name for name, now in self._now[kind].items() if before.get(name, now) != now]

    def _has_trained(self, agent: str) -> bool:
        """An agent that never got to its first update, as with a bug, may be mended freely."""
        for metrics in self._folder.path.glob("*/*/metrics.csv"):
            try:
                trained_by = json.loads(metrics.with_name("config.json").read_bytes())["agent"]
            except (OSError, ValueError, KeyError, TypeError):
                continue  # its cell is reported as damaged
            if trained_by == agent and metrics.stat().st_size:
                return True
        return False


def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
