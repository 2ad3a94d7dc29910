"""`fit_system`: read the logs, and choose among models by how they run on held-out parts."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import scipy

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting import evidence, regression
from custom_envs.fitting.evidence import Names
from custom_envs.fitting.fitted import FittedSystem, Logged
from custom_envs.fitting.free_runs import (
    MOST_REFINED_WEIGHTS,
    SHORTEST,
    Windows,
    longest_run,
    refined,
)
from custom_envs.fitting.log import Log
from custom_envs.fitting.model import Form
from custom_envs.rendering import require
from custom_envs.sde import ProblemWarning

MAX_COLUMNS = 64  # states and actions together
DEGREES = (2, 0), (2, 1), (3, 0), (3, 2), (5, 0), (5, 2)  # of the drift, and of the gain
MOST_TERMS = 320
LEAST_REFINEMENT = 0.1  # the share of the held-out squared error that refining must remove
# A richer model must do better in short runs, by this share and by no accident. Long runs hold
# mostly the plant's noise, and only show whether it goes astray.
LEAST_GAIN = 0.02
SIGNIFICANCE = 0.005
MOST_LOSS_IN_LONG_RUNS = 0.2
FINEST_STEP = 0.03  # time constants of the fastest mode; a finer log is thinned for its free runs
FEWEST_THINNED = 200  # rows in all, and a tenth of that in a usual stretch
EPISODE_STEPS = 20, 200  # the least and the most of the default T / dt
EXPLORATION = 0.25  # the default noise in one step, as a share of the action's spread
DRAWN_STEPS = 2000


class _Candidate(NamedTuple):
    form: Form
    weights: Array  # (FOLDS + 1, terms, d)
    runs: Array  # held out
    misses: Array

    @classmethod
    def judged(cls, form: Form, weights: Array, windows: Windows) -> Self:
        runs = windows.held_out_runs(form, weights)
        return cls(form, weights, runs, windows.misses(form, runs))

    @property
    def loss(self) -> float:
        return float(np.square(self.misses).sum())


def _losses_by_fold(form: Form, weights: Array, windows: Windows) -> Array:
    misses = _Candidate.judged(form, weights, windows).misses
    losses = np.square(misses).sum(axis=(0, 2))
    return np.array([losses[windows.folds == fold].sum() for fold in np.unique(windows.folds)])


def _are_surely_less(losses: Array, others: Array) -> bool:
    if not losses.sum() < (1 - LEAST_GAIN) * others.sum() or not (losses * others).all():
        return False
    test = scipy.stats.ttest_1samp(np.log(losses / others), 0, alternative="less")
    return bool(test.pvalue < SIGNIFICANCE)


def fit_system(
    logs: Any,
    *,
    time: str | float,
    states: Sequence[str] | str,
    actions: Sequence[str] | str,
    decimal: Literal[".", ","] | None = None,
) -> FittedSystem:
    """Fit a control-affine SDE to a plant's logs.

    Args:
        logs: A text file with a header, a pandas DataFrame, or a list of these.
        time: The column of the time: numbers in any unit, or timestamps, which count in seconds.
            For a log without a clock it is a number, the time from one row to the next.
        states: The columns of the state.
        actions: The columns of the action. Each row's action is held until the next row.
        decimal: The files' decimal mark, if they leave it in doubt.

    Raises:
        UninformativeLogError: If the logs do not pin a model down.
        ValueError: If a log cannot be read. The message names the column and the row.
    """
    names = Names(_listed("states", states), _listed("actions", actions))
    if len(names.states) + len(names.actions) > MAX_COLUMNS:
        raise ValueError(f"states and actions may name {MAX_COLUMNS} columns in all")
    if decimal is not None:
        checks.choice("decimal", decimal, (".", ","))
    if not isinstance(time, str):
        checks.number("time, unless it is a column's name,", time, positive=True)
    log = _read(logs, time, names, decimal)
    evidence.check_length(log)
    evidence.check_no_wraps(log, names)
    starts = log.states[log.is_start]
    log, jumps = log.without_jumps()
    if jumps:
        text = f"the log is cut at {jumps:,} jumps of the state, which no action explains"
        warnings.warn(text, ProblemWarning, stacklevel=2)
    evidence.check_length(log)
    evidence.check_movement(log, names)
    held = log.actions[log.steps]
    linear = Form(
        centre=log.states.mean(axis=0),
        size=log.states.std(axis=0),
        low=log.states.min(axis=0),
        high=log.states.max(axis=0),
        action_centre=np.average(held, axis=0, weights=log.intervals[log.steps]),
        action_size=held.std(axis=0),
    )
    evidence.check_independence(log, linear, names)

    best, windows = _best_model(log, linear, names)
    settings = {
        "u_min": held.min(axis=0).tolist(),
        "u_max": held.max(axis=0).tolist(),
        "u_nominal": linear.action_centre.tolist(),
        "x0_mean": starts.mean(axis=0).tolist(),
        "x0_std": starts.std(axis=0).tolist(),
        "state_names": names.states,
        "action_names": names.actions,
    }
    return FittedSystem(
        form=best.form,
        weights=best.weights[-1],
        sigma=regression.diffusion(best.form, best.weights[-1], log),
        settings=settings,
        logged=Logged.of(log.states, _env_defaults(linear, windows)),
        errors=linear.size * np.sqrt(np.square(best.misses).sum(axis=(0, 1)) / windows.step_count),
        horizon=float(np.median(windows.intervals.sum(axis=0))),
        sample=_sample(windows, best.runs),
    )


def _listed(keyword: str, names: Sequence[str] | str) -> list[str]:
    if not len(listed := [names] if isinstance(names, str) else list(map(str, names))):
        raise ValueError(f"{keyword} must name at least one column")
    return listed


def _read(logs: Any, time: str | float, names: Names, decimal: str | None) -> Log:
    require("fit_system", "pandas", "charset_normalizer", extra="logs")
    from custom_envs.fitting import table

    columns = [*names.states, *names.actions]
    sources = list(logs) if isinstance(logs, list | tuple) else [logs]
    parts: list[Log] = []
    for source in sources:
        is_file = isinstance(source, str | PathLike)
        label = str(source) if is_file else f"log {len(parts) + 1}"
        try:
            if is_file:
                own = table.read_file(Path(source).expanduser(), time, columns, decimal)
            else:
                own = table.read_frame(source, time, columns, decimal)
            states, actions = np.hsplit(own.readings, [len(names.states)])
            parts.append(Log.of(own.times, states, actions, own.rows, label))
            table.check_length(sum(len(part.states) for part in parts))
        except ValueError as error:
            raise ValueError(f"cannot read {label}: {error}") from error
    if not parts:
        raise ValueError("logs must hold at least one log")
    return Log.joined(parts)


def _best_model(log: Log, linear: Form, names: Names) -> tuple[_Candidate, Windows]:
    """With the windows that judged it."""
    estimates = regression.Regression(log, linear)
    weights = estimates.weights(linear)
    rates = linear.rates(weights[-1])
    thinned = log.thinned(_thinning(log, np.abs(rates).max()))
    length = longest_run(thinned, rates.real.max())
    windows = Windows.of(thinned, length)
    best = _Candidate.judged(linear, weights, windows)

    # Under feedback the actions tell of the noise, and a free run would learn the controller.
    is_small = weights[0].size <= MOST_REFINED_WEIGHTS
    if is_small and not evidence.has_feedback(log, linear, weights[-1]):
        own = _Candidate.judged(linear, refined(linear, weights, thinned, length), windows)
        best = own if own.loss < (1 - LEAST_REFINEMENT) * best.loss else best
    best_linear = best

    room = min(MOST_TERMS, len(log.steps) // evidence.STEPS_PER_TERM)
    forms = [replace(linear, drift_degree=drift, gain_degree=gain) for drift, gain in DEGREES]
    short = Windows.of(thinned, SHORTEST)
    least_losses = _losses_by_fold(linear, weights, short)
    for form in (form for form in forms if form.count <= room):
        weights = estimates.weights(form)
        if _are_surely_less(losses := _losses_by_fold(form, weights, short), least_losses):
            own = _Candidate.judged(form, weights, windows)
            if own.loss < (1 + MOST_LOSS_IN_LONG_RUNS) * best.loss:
                best = own
                least_losses = losses

    longest = min(length, np.diff(thinned.stretches).max()) * thinned.usual_interval
    models = [best] if best is best_linear else [best_linear, best]
    evidence.check_agreement([(own.form, own.weights) for own in models], longest, names)
    return best, windows


def _thinning(log: Log, fastest_rate: float) -> int:
    usual_length = np.median(np.diff(log.stretches))
    most = min(len(log.states), 10 * usual_length) / FEWEST_THINNED
    return max(1, int(most / max(1, most * fastest_rate * log.usual_interval / FINEST_STEP)))


def _env_defaults(form: Form, windows: Windows) -> dict[str, Any]:
    """An episode is like a free run."""
    dt = float(f"{np.median(windows.intervals[windows.intervals > 0]):.2g}")
    steps = int(np.clip(np.median(np.count_nonzero(windows.intervals, axis=0)), *EPISODE_STEPS))
    exp_noise = EXPLORATION * form.action_size * dt**0.5
    return {"dt": dt, "T": steps * dt, "exp_noise": exp_noise.tolist()}


def _sample(windows: Windows, runs: Array) -> Array:
    """Some of the runs beside their readings, end to end."""
    count = len(windows.folds)
    pieces = []
    clock = 0.0
    for index in range(0, count, 1 + max(windows.step_count // DRAWN_STEPS, count // 12)):
        intervals = windows.intervals[:, index]
        times = clock + np.append(0, intervals[intervals > 0].cumsum())
        rows = slice(len(times))
        piece = np.column_stack([times, windows.states[rows, index], runs[rows, index]])
        pieces += [piece, np.full_like(piece[:1], np.nan)]
        clock = times[-1]
    sample = np.vstack(pieces)
    return np.where(np.isfinite(sample), sample, np.nan)
