"""`fit_system`: read the logs, choose a model, and leave out what that model refutes."""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from custom_envs import checks
from custom_envs.fitting import evidence
from custom_envs.fitting.assembly import as_system
from custom_envs.fitting.choice import Chooser
from custom_envs.fitting.evidence import Names
from custom_envs.fitting.faults import Faults, judged
from custom_envs.fitting.fitted import FittedSystem
from custom_envs.fitting.form import Form
from custom_envs.fitting.log import Log
from custom_envs.rendering import require
from custom_envs.sde import ProblemWarning

MAX_COLUMNS = 64  # states, actions and disturbances together
MAX_HIDDEN = 10
ROUNDS = 2  # of fitting, and of judging the log by the fit
NAMED_RUNS = 8  # of bad rows, in a warning


def fit_system(
    logs: Any,
    *,
    time: str | float,
    states: Sequence[str] | str,
    actions: Sequence[str] | str,
    disturbances: Sequence[str] | str = (),
    hidden: int | None = None,
    delay: float | None = None,
    decimal: Literal[".", ","] | None = None,
) -> FittedSystem:
    """Fit a control-affine SDE to a plant's logs.

    Args:
        logs: A text file with a header, a pandas DataFrame, or a list of these.
        time: The column of the time: numbers in any unit, or timestamps, which count in seconds.
            For a log without a clock it is a number, the time from one row to the next.
        states: The columns of the readings. They become the first states.
        actions: The columns of the action. Each row's action is held until the next row.
        disturbances: Columns that drive the plant and are measured, but cannot be chosen.
        hidden: The number of states that the log does not show. By default the fit chooses it.
        delay: The actions' dead time. By default the fit chooses it.
        decimal: The files' decimal mark, if they leave it in doubt.

    Raises:
        UninformativeLogError: If the logs do not pin a model down.
        ValueError: If a log cannot be read. The message names the column and the row.
    """
    chosen = _listed("actions", actions)
    imposed = _listed("disturbances", disturbances) if len(disturbances) else []
    names = Names(_listed("states", states), chosen + imposed)
    if len(names.states) + len(names.actions) > MAX_COLUMNS:
        raise ValueError(f"states, actions and disturbances may name {MAX_COLUMNS} columns in all")
    if decimal is not None:
        checks.choice("decimal", decimal, (".", ","))
    if not isinstance(time, str):
        checks.number("time, unless it is a column's name,", time, positive=True)
    hidden = None if hidden is None else checks.integer("hidden", hidden, 0, MAX_HIDDEN)
    delay = None if delay is None else checks.number("delay", delay)
    whole, labels = _read(logs, time, names, decimal)

    def chooser_for(log: Log) -> Chooser:
        return Chooser(log, _linear_form(log, names, hidden, delay), len(chosen), hidden, delay)

    faults = suspects = Faults.suspected(whole)
    with np.errstate(all="ignore"):
        if any(map(np.any, suspects)):  # a quick model clears most of the innocent
            log = suspects.left_out_of(whole)
            faults = judged(chooser_for(log).plainest().estimate.model, whole, suspects, log)
        for _ in range(ROUNDS):
            log = faults.left_out_of(whole)
            linear, best = chooser_for(log).best()
            used, faults = faults, judged(best.estimate.model, whole, suspects, log)
            if all(map(np.array_equal, used, faults)):
                break
        doubts = evidence.doubts([linear.final, best.final], best.runs.horizon, names)
        fit = as_system(best, doubts, faults.left_out_of(whole), names)
    _warn_of(faults, whole, names, labels)
    return fit


def _listed(keyword: str, names: Sequence[str] | str) -> list[str]:
    if not len(listed := [names] if isinstance(names, str) else list(map(str, names))):
        raise ValueError(f"{keyword} must name at least one column")
    return listed


def _read(logs: Any, time: str | float, names: Names, decimal: str | None) -> tuple[Log, list[str]]:
    """With what each log is called."""
    require("fit_system", "pandas", "charset_normalizer", extra="logs")
    from custom_envs.fitting import table

    columns = [*names.states, *names.actions]
    sources = list(logs) if isinstance(logs, list | tuple) else [logs]
    parts: list[Log] = []
    labels = []
    for source in sources:
        is_file = isinstance(source, str | PathLike)
        label = str(source) if is_file else f"log {len(parts) + 1}"
        try:
            if is_file:
                own = table.read_file(Path(source).expanduser(), time, columns, decimal)
            else:
                own = table.read_frame(source, time, columns, decimal)
            states, actions = np.hsplit(own.readings, [len(names.states)])
            parts.append(Log.of(own.times, states, actions, own.rows, label, len(parts)))
            labels.append(label)
            table.check_length(sum(len(part.states) for part in parts))
        except ValueError as error:
            raise ValueError(f"cannot read {label}: {error}") from error
    if not parts:
        raise ValueError("logs must hold at least one log")
    return Log.joined(parts), labels


def _linear_form(log: Log, names: Names, hidden: int | None, delay: float | None) -> Form:
    """In the named states. Raises a ValueError unless the log can show such a model."""
    evidence.check_length(log, hidden or 0, names)
    evidence.check_movement(log, names)
    longest = np.ptp(log.clock[log.stretches - np.arange(2)], axis=1).max()
    if delay is not None and delay >= longest:
        raise ValueError(f"delay = {delay:g} outlasts the log's longest stretch, of {longest:g}")
    held = log.actions[log.steps]
    form = Form(
        centre=np.nanmean(log.states, axis=0),
        size=np.nanstd(log.states, axis=0),
        low=np.nanmin(log.states, axis=0),
        high=np.nanmax(log.states, axis=0),
        action_centre=np.average(held, axis=0, weights=log.intervals[log.steps]),
        action_size=held.std(axis=0),
        angles=evidence.angles_in(log),
    )
    evidence.check_independence(log, form, names)
    return form


def _warn_of(faults: Faults, log: Log, names: Names, labels: list[str]) -> None:
    cells = np.hstack([faults.readings, faults.actions])
    findings = {
        f"left out {name!r}, which the model cannot explain, in": flags
        for name, flags in zip([*names.states, *names.actions], cells.T, strict=True)
    }
    findings["cut where the state jumps, at"] = faults.jumps
    for finding, flags in findings.items():
        for place, label in enumerate(labels):
            if len(rows := np.sort(log.numbers[flags & (log.numbers[:, 0] == place), 1])):
                warnings.warn(f"{label}: {finding} {_in_words(rows)}", ProblemWarning, stacklevel=3)


def _in_words(rows: NDArray[np.intp]) -> str:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    spans = [f"{own[0]} to {own[-1]}" if len(own) > 1 else f"{own[0]}" for own in runs]
    if len(spans) > NAMED_RUNS:
        spans[NAMED_RUNS:] = [f"... ({len(rows):,} in all)"]
    return f"row{'s' * (len(rows) > 1)} {', '.join(spans)}"
