"""One cell of a sweep: a batch of seeds in a folder of its own, which says how far it has got."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
import json
import re
import shutil
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

import custom_envs
from ct_core import BadInputError, CommonArgs, Result, StorageError, load_run
from ct_core.envs import (
    Problem,
    are_alike,
    check_limits,
    env_source,
    fingerprint,
    make_problem,
    note_as_named,
)
from ct_core.flags import ENV_FLAGS
from ct_core.scoring import oracle_source
from ct_core.storage import ADJUSTABLE, RunFolder, former_identity, import_agent
from ct_core.support import as_bad_input, flag, plain, printable, say, writing
from ct_studies.sweep.oracle_store import shared_oracle

# These say where and how a cell runs, and so may change when a sweep is run again.
CIRCUMSTANCES = {*ADJUSTABLE} - {"episodes", "eval_episodes", "score_episodes", "cpu_limit"}
CIRCUMSTANCES -= {"yardstick"}
CIRCUMSTANCES -= {"snapshots", "keep_best"}  # a finished cell could not go back for them


@dataclass(frozen=True)
class Cell:
    agent_file: Path
    flags: dict[str, Any]
    folder: Path
    oracles: Path | None = None  # where the cells of one command share their oracles

    @property
    def num_seeds(self) -> int:
        return int(self.flags.get("num_seeds", 1))

    def value(self, axis: str) -> Any:
        """None for a flag that its agent does not have."""
        return self.agent_file.stem if axis == "agent" else self.flags.get(axis)

    def runs(self) -> list[Result]:
        """The seeds that have begun, in order."""
        runs = [load_run(file.parent) for file in self.folder.glob("*/config.json")]
        return sorted(runs, key=lambda run: run.args.seed)

    def state(self) -> str:
        """One of new, begun, damaged, and done: every seed has finished or diverged."""
        try:
            runs = self.runs()
        except BadInputError:
            return "damaged"
        if sum(run.status != "interrupted" for run in runs) == self.num_seeds:
            return "done"
        return "begun" if runs else "new"

    def error(self) -> str | None:
        """Why the last attempt failed, if it got to say."""
        file = self.folder / "error.txt"
        return file.read_text(encoding="utf-8") if file.exists() else None

    def prepare(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            (self.folder / "error.txt").unlink(missing_ok=True)

    def __call__(self) -> None:
        """Train or resume, with all output in log.txt. A failure goes to error.txt."""
        with (
            FileLock(self.folder / ".lock"),  # a worker of a killed sweep may still be stopping
            (self.folder / "log.txt").open("a", 1, "utf-8", "backslashreplace") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            try:
                contextvars.copy_context().run(self._train)
            except KeyboardInterrupt:
                pass
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                foreseen = isinstance(error, BadInputError | StorageError)
                text = str(error) if foreseen else f"{type(error).__name__}: {error}"
                (self.folder / "error.txt").write_text(printable(" ".join(text.split())), "utf-8")

    def _train(self) -> None:
        oracle_source.set(functools.partial(shared_oracle, self.oracles))
        agent = load_agent(self.agent_file)
        args = agent.Args(**self.flags, runs_dir=self.folder)
        runs = self.runs()
        circumstances = {name: getattr(args, name) for name in CIRCUMSTANCES}
        resumed = agent.Args(resume=[run.folder for run in runs], **circumstances)
        note_as_named(args)  # on the sweep's command line
        if len(runs) == self.num_seeds:
            agent.train(resumed)
            return
        folders = [RunFolder(path) for path in self.folder.glob("*__*__*") if path.is_dir()]
        seeds = [run.args.seed - args.seed for run in runs]
        if seeds == list(range(len(folders))) and any(run.args.num_seeds == 1 for run in runs):
            agent.train(resumed)  # its loop takes one seed at a time, and has not begun the others
            if (begun := len(self.runs())) < self.num_seeds:
                agent.train(replace(args, seed=args.seed + begun, num_seeds=self.num_seeds - begun))
            return
        # A kill while the folders were being made leaves some of them, with nothing learned yet.
        if any(folder.metrics.exists() and folder.metrics.stat().st_size for folder in folders):
            raise BadInputError(
                f"{self.folder} has a config.json for {len(runs)} of its {self.num_seeds} seeds: "
                "restore the others, or remove the folder to train them all again"
            )
        for folder in folders:
            shutil.rmtree(folder.path)
        agent.train(args)

    def check_stored_flags(self, args: CommonArgs) -> None:
        """Refuse runs from before an edit to a default of the agent, which the name cannot show."""
        skipped = {"seed", "num_seeds", "runs_dir", "init_from", *ADJUSTABLE}
        skipped |= {"integrator", "substeps"}  # the cell was found by the step that they resolve to
        for run in self.runs()[:1] if self.state() != "damaged" else []:
            for name in {item.name for item in fields(args)} & run.config.keys() - skipped:
                value = json.loads(json.dumps(getattr(args, name), default=plain))
                if value not in (None, run.config[name]) and not run.config.get("init_from"):
                    raise BadInputError(
                        f"{self.folder} was trained with {flag(name)} {run.config[name]}, and the "
                        f"agent's default is now {value}: remove it, or choose another --out"
                    )


def make_cells(
    agent: ModuleType, combinations: list[dict[str, Any]], out: Path, axes: list[str]
) -> list[Cell]:
    """A folder's name shows the axes, and ends with a digest by which a changed grid finds it."""
    file, defaults, cells = Path(str(agent.__file__)).resolve(), agent.Args(), []
    existing = {path.name.rpartition("__")[2]: path for path in out.glob("*__*")}
    read_once = functools.cache(lambda file: custom_envs.read_env_file(file, keys))
    keys = replace(defaults, env_keys=combinations[0].get("env_keys")).keys_of_env_file  # no axis
    problems, taken = _PresentProblems(), set[str]()
    for flags in combinations:
        identity = {
            name: value
            for name, value in flags.items()
            if value != getattr(defaults, name) and (name in axes or name not in CIRCUMSTANCES)
        }
        if (env_file := flags.get("env_file")) is not None:  # another plant is another cell
            with as_bad_input(f"--env-file {env_file}"):
                identity["env_file"] = [env_file, read_once(env_file)]
        with as_bad_input(f"--env-id {(env_id := flags.get('env_id', defaults.env_id))}"):
            if (source := env_source(replace(defaults, env_id=env_id))) is not None:
                identity["env_source"] = source["sha256"]
        words = "_".join(f"{name}-{flags.get(name, file.stem)}" for name in axes) or "cell"
        slug = re.sub(r"[^\w.+-]+", "-", words, flags=re.ASCII)[:80]
        # The same flags may pose another problem than before: an imported file or a default has
        # changed. Each version then has a digest of its own.
        former = [_digest(file.stem, former_identity(identity))]
        later = (_digest(file.stem, identity, version) for version in itertools.count(2))
        args = replace(defaults, **flags)
        for digest in itertools.chain(
            existing.keys() & former, [_digest(file.stem, identity)], later
        ):
            cell = Cell(
                file, {"threads": 1} | flags, existing.get(digest, out / f"{slug}__{digest}")
            )
            if digest not in taken and problems.is_that_of(cell, args):
                break
        taken.add(digest)
        cells.append(cell)
    for folder in problems.outdated - {cell.folder for cell in cells}:
        say(f"{folder} was trained on another problem than its flags now pose, and is left out.")
    return cells


def _digest(*identity: object) -> str:
    text = json.dumps(identity, default=plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class _PresentProblems:
    """What the flags of cells pose now. Each env is made once."""

    def __init__(self) -> None:
        self._known: dict[str, CommonArgs | None] = {}
        self.outdated: set[Path] = set()

    def is_that_of(self, cell: Cell, args: CommonArgs) -> bool:
        """Whether the runs in the cell's folder, if there are any, are of the problem of `args`."""
        runs = [] if cell.state() == "damaged" else cell.runs()
        if not runs or (now := self._now(args)) is None:
            return True
        for run in runs:
            keywords, step = run.config["env_keywords"], now.env_step or {}
            if not (
                run.args.beta == now.beta
                and all(keywords.get(key) == step[key] for key in step.keys() - {"is_automatic"})
                and are_alike(run.args.env_fingerprint, now.env_fingerprint)
            ):
                self.outdated.add(cell.folder)
                return False
        return True

    def _now(self, args: CommonArgs) -> CommonArgs | None:
        """None if the env cannot be made, which its cell reports."""
        if (key := _env_key(args)) not in self._known:
            self._known[key] = None
            with contextlib.suppress(BadInputError):
                problem = make_problem(args)
                self._known[key] = replace(
                    problem.settled(args), env_fingerprint=fingerprint(problem)
                )
                problem.env.close()
        return self._known[key]


def _env_key(args: CommonArgs) -> str:
    names = "env_id", "env_kwargs", "env_file", "beta", *ENV_FLAGS
    return repr([getattr(args, name) for name in names])


def foreseen_refusals(cells: list[Cell]) -> dict[Path, str]:
    """Why a run would refuse its env or its size, for each cell of which that is so."""
    refusals, last = {}, dict[str, Problem]()
    agents = {file: load_agent(file) for file in {cell.agent_file for cell in cells}}
    for cell in cells:
        args = agents[cell.agent_file].Args(**cell.flags)
        key = _env_key(args)
        try:
            if key not in last:
                last = {key: make_problem(args)}
            check_limits(last[key].settled(args).with_defaults(last[key].sizes), last[key])
        except BadInputError as error:
            refusals[cell.folder] = str(error)
    return refusals


def load_agents(names: Sequence[str | Path]) -> list[ModuleType]:
    """Each file once. Two may not share a name, which is all that tells their runs apart."""
    agents: dict[str, ModuleType] = {}
    for agent in map(load_agent, names):
        file = Path(str(agent.__file__)).resolve()
        if Path(str(agents.setdefault(file.stem, agent).__file__)).resolve() != file:
            raise BadInputError(f"two agents are called {file.name}: rename one of the files")
    if not agents:
        raise BadInputError("name at least one agent")
    return list(agents.values())


def load_agent(name_or_file: str | Path) -> ModuleType:
    """An agent that can train. As when it is run itself, it may import the files beside it."""
    if (folder := str(Path(name_or_file).resolve().parent)) not in sys.path:
        sys.path.append(folder)
    agent = import_agent(name_or_file)
    if not hasattr(agent, "train"):
        raise BadInputError(f"{name_or_file} does not define train")
    return agent
