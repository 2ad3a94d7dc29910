"""What a filter's surprises show: that the actions answer them, or that they are not mere noise."""

from typing import NamedTuple

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.fitting.form import Form
from custom_envs.fitting.kalman import Models, follow
from custom_envs.fitting.log import Log
from custom_envs.fitting.windows import MOST_ROWS, Windows

EXACT = 1e-4  # of a reading's spread: a smaller error is none
LARGEST_SURPRISE = 4  # standard deviations, so that no single row makes a correlation
NEWS_LAGS = 3
LAGS = range(1, 20)
BY_CHANCE = 1e-3  # a correlation that is rarer is real


class Signs(NamedTuple):
    is_complete: bool = False  # nothing earlier foretells a surprise
    has_feedback: bool = False


def signs_of(model: Models, windows: Windows, news: Array) -> Signs:
    """`news` is that of the actions, from their own past."""
    filtered = follow(model, windows)
    surprises = np.where(np.abs(filtered.errors) > EXACT, filtered.surprises, 0)[:, 0]
    surprises = surprises.clip(-LARGEST_SURPRISE, LARGEST_SURPRISE)
    surprises[: 1 + model.hidden] = 0
    actions = windows.log.actions[windows.rows]
    changes = np.diff(actions, axis=0, prepend=actions[:1])
    return Signs(
        is_complete=not _are_related(surprises, np.dstack([surprises, changes]), LAGS),
        has_feedback=_are_related(surprises, news[windows.rows], range(1)),
    )


def news_of(log: Log, form: Form, actions: int, from_readings: bool) -> Array:
    """(rows, actions): what the last few actions, and perhaps the readings, do not foretell."""
    u = ((log.actions - form.action_centre) / form.action_size)[:, :actions]
    y = (log.states - form.centre) / form.size
    lags = range(1, NEWS_LAGS + 1)
    columns = [np.roll(u, lag, axis=0) for lag in lags]
    columns += [np.roll(y, lag, axis=0) for lag in (0, *lags) if from_readings]
    known = np.column_stack([np.ones(len(u)), *columns])
    has_a_past = np.all([np.roll(log.intervals, lag) > 0 for lag in lags], axis=0)
    (rows,) = np.nonzero(has_a_past & np.isfinite(known).all(axis=1))
    some = rows[:: 1 + len(rows) // MOST_ROWS]
    news = np.zeros_like(u)
    news[rows] = u[rows] - known[rows] @ np.linalg.lstsq(known[some], u[some])[0]
    return news


def _are_related(later: Array, earlier: Array, lags: range) -> bool:
    """Whether any columns of two (rows, windows, columns) arrays correlate, over these lags."""
    squares = []
    for lag in (lag for lag in lags if lag < len(later)):
        first = later[lag:].reshape(-1, later.shape[2])
        second = earlier[: len(earlier) - lag].reshape(len(first), -1)
        variances = np.square(first).T @ np.square(second) + 1e-300
        squares.append(np.square(first.T @ second) / variances)
    return bool((scipy.stats.chi2.sf(np.sum(squares, axis=0), len(squares)) < BY_CHANCE).any())
