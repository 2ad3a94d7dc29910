"""Whether a log pins a model down, and what it shows of how its actions were chosen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting.log import Log
from custom_envs.fitting.model import Form
from custom_envs.fitting.regression import FOLDS, residuals

STEPS_PER_TERM = 10  # that a model needs
FULL_TURNS = 2 * np.pi, 360
SAMPLED_ROWS = 2**14
LEAST_OWN_SHARE = 0.05  # of an action's spread, that nothing else in its row explains
LEAST_OWN_SHARE_OF_A_STATE = 1e-4
MOST_POLICY_TERMS = 200
FEEDBACK_ERRORS = 4  # standard errors of the correlation that shows feedback
RESPONSE_STEPS = 50
RESPONSE_TIME_CONSTANTS = 2  # of the slowest mode
LARGEST_DOUBT = 0.5  # the standard error of a step response, as a share of the largest response


class UninformativeLogError(ValueError):
    """The log does not pin a model down. The message says what it lacks."""


class Names(NamedTuple):
    states: Sequence[str]
    actions: Sequence[str]


def check_length(log: Log) -> None:
    needed = STEPS_PER_TERM * (1 + log.states.shape[1] + log.actions.shape[1])
    if (usable := np.count_nonzero(np.diff(log.steps) == 1)) < needed:
        raise UninformativeLogError(
            f"the log is not enough: it has {usable} rows between two others of their episode, and "
            f"needs {needed}"
        )


def check_no_wraps(log: Log, names: Names) -> None:
    changes = np.abs(np.diff(log.states, axis=0)[log.steps]).max(axis=0)
    for name, span, change in zip(names.states, np.ptp(log.states, axis=0), changes, strict=True):
        if any(0.9 * turn < change <= span < 1.1 * turn for turn in FULL_TURNS):
            raise ValueError(
                f"{name!r} looks like an angle that wraps around, and the models have no angles: "
                "unwrap it, as numpy.unwrap does"
            )


def check_movement(log: Log, names: Names) -> None:
    for values, own_names in zip((log.states, log.actions[log.steps]), names, strict=True):
        for column, name in zip(values.T, own_names, strict=True):
            if np.ptp(column) <= 1e-12 * np.abs(column).max():
                raise UninformativeLogError(
                    f"the log is not enough: {name!r} never moves from {column[0]:g}. Log a run in "
                    "which it does, or leave it out"
                )


def check_independence(log: Log, linear: Form, names: Names) -> None:
    """The effects of two things that move together cannot be told apart."""
    steps = log.steps
    if len(steps) > SAMPLED_ROWS:
        steps = np.random.default_rng(0).choice(steps, SAMPLED_ROWS, replace=False)
    room = min(MOST_POLICY_TERMS, len(steps) // STEPS_PER_TERM)
    forms = [replace(linear, drift_degree=degree) for degree in (2, 3)]
    form = [linear, *(own for own in forms if own.count <= room)][-1]  # a controller may be curved
    terms = form.terms(log.states[steps], log.actions[steps])
    d = len(names.states)
    for column, name in enumerate(names.states, start=1):
        if _own_share(terms[:, : 1 + d], column) < LEAST_OWN_SHARE_OF_A_STATE:
            raise UninformativeLogError(
                f"the log is not enough: {name!r} only follows the other states. Leave it out"
            )
    for column, name in enumerate(names.actions, start=1 + d):
        if _own_share(terms, column) < LEAST_OWN_SHARE:
            of_actions = terms[:, [0, *range(1 + d, linear.linear_count)]]
            is_a_twin = _own_share(of_actions, column - d) < LEAST_OWN_SHARE
            raise UninformativeLogError(
                f"the log is not enough: {name!r} only follows the "
                f"{'other actions' if is_a_twin else 'state'}, so its own effect does not show. "
                "Log a run with steps or noise added to it"
            )


def _own_share(terms: Array, column: int) -> float:
    """The share of that column's spread which the other columns do not explain."""
    others = np.delete(terms, column, axis=1)
    rest = terms[:, column] - others @ np.linalg.lstsq(others, terms[:, column])[0]
    return float(rest.std() / (terms[:, column].std() or np.inf))


def has_feedback(log: Log, form: Form, weights: Array) -> bool:
    """Whether the actions answer what the model misses, in the next row."""
    steps = log.steps
    misses = residuals(form, weights, log)[steps]
    answers = np.diff(log.actions, axis=0)[steps]
    errors = np.sqrt(np.square(misses).T @ np.square(answers))
    return bool((np.abs(misses.T @ answers) > FEEDBACK_ERRORS * errors).any())


def doubts(form: Form, weights: Array, longest: float) -> Array:
    """(m,): how much each action's step response depends on which part of the log is left out.

    It is the jackknife's standard error, as a share of the largest response of any action. A
    response lasts no longer than the `longest` time.
    """
    d = len(form.centre)
    m = len(form.action_centre)
    slowest = np.abs(form.rates(weights[-1])).min()
    duration = longest / max(1, longest * slowest / RESPONSE_TIME_CONSTANTS)
    held = form.action_centre + form.action_size * np.vstack([np.eye(m), -np.eye(m)])
    runs = form.run(
        weights[::-1],
        np.broadcast_to(form.centre, (FOLDS + 1, 2 * m, d)),
        np.broadcast_to(held, (RESPONSE_STEPS, 2 * m, m)),
        np.full((RESPONSE_STEPS, 2 * m), duration / RESPONSE_STEPS),
    )
    with np.errstate(all="ignore"):
        responses = (runs[:, :, :m] - runs[:, :, m:]) / form.size
        variances = (FOLDS - 1) * responses[:, 1:].var(axis=1).mean(axis=(0, 2))
        largest = np.square(responses[:, 0]).mean(axis=(0, 2)).max()
        return np.asarray(np.nan_to_num(np.sqrt(variances / largest), nan=np.inf))


def check_agreement(models: Sequence[tuple[Form, Array]], longest: float, names: Names) -> None:
    """One model's agreement is enough: a polynomial's step response may leave the logged states."""
    shares = np.min([doubts(form, weights, longest) for form, weights in models], axis=0)
    if shares.max() > LARGEST_DOUBT:
        raise UninformativeLogError(
            f"the log is not enough: its parts disagree on the effect of "
            f"{names.actions[int(shares.argmax())]!r}, by {min(shares.max(), 9.99):.0%}. Log for "
            "longer, and hold each action at several levels until the plant has answered"
        )
