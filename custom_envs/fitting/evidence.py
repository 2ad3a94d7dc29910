"""Whether a log pins a model down."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting.estimator import Estimate
from custom_envs.fitting.form import Form
from custom_envs.fitting.log import Log
from custom_envs.fitting.windows import FOLDS

STEPS_PER_TERM = 10  # that a model needs
FULL_TURNS = 2 * np.pi, 360.0
SAMPLED_ROWS = 2**14
LEAST_OWN_SHARE = 0.05  # of an action's spread, that nothing else in its row explains
LEAST_OWN_SHARE_OF_A_STATE = 1e-4
MOST_POLICY_TERMS = 200
STEP = 0.3  # of an action's spread, so that its response stays among the logged states
RESPONSE_STEPS = 50
RESPONSE_TIME_CONSTANTS = 2  # of the slowest mode
LARGEST_DOUBT = 0.5  # the standard error of a step response, as a share of that response


class UninformativeLogError(ValueError):
    """The log does not pin a model down. The message says what it lacks."""


class Names(NamedTuple):
    states: Sequence[str]
    actions: Sequence[str]  # with any disturbances last


def check_length(log: Log, hidden: int, names: Names) -> None:
    needed = STEPS_PER_TERM * (1 + 2 * hidden + log.states.shape[1] + log.actions.shape[1])
    between = log.steps[1:][np.diff(log.steps) == 1]
    usable = np.isfinite(log.states[between]).sum(axis=0)
    if usable.min() < needed:
        raise UninformativeLogError(
            f"the log is not enough: it has {usable.min()} rows with "
            f"{names.states[usable.argmin()]!r} between two others of their episode, and "
            f"needs {needed}"
        )


def angles_in(log: Log) -> tuple[tuple[int, float], ...]:
    """The index and the period of each reading that wraps around."""
    changes = np.nanmax(np.abs(np.diff(log.states, axis=0)[log.steps]), axis=0, initial=0)
    spans = np.nanmax(log.states, axis=0) - np.nanmin(log.states, axis=0)
    return tuple(
        (index, turn)
        for index, (change, span) in enumerate(zip(changes, spans, strict=True))
        for turn in FULL_TURNS
        if 0.9 * turn < change <= span < 1.02 * turn
    )


def check_movement(log: Log, names: Names) -> None:
    for values, own_names in zip((log.states, log.actions[log.steps]), names, strict=True):
        for column, name in zip(values.T, own_names, strict=True):
            column = column[~np.isnan(column)]
            if np.ptp(column) <= 1e-12 * np.abs(column).max():
                raise UninformativeLogError(
                    f"the log is not enough: {name!r} never moves from {column[0]:g}. Log a run in "
                    "which it does, or leave it out"
                )


def check_independence(log: Log, linear: Form, names: Names) -> None:
    """The effects of two things that move together cannot be told apart."""
    steps = log.steps[np.isfinite(log.states[log.steps]).all(axis=1)]
    if len(steps) < STEPS_PER_TERM * linear.count:  # the sensors are seldom read together
        return
    if len(steps) > SAMPLED_ROWS:
        steps = np.random.default_rng(0).choice(steps, SAMPLED_ROWS, replace=False)
    room = min(MOST_POLICY_TERMS, len(steps) // STEPS_PER_TERM)
    forms = [replace(linear, drift_degree=degree) for degree in (2, 3)]
    form = [linear, *(own for own in forms if own.count <= room)][-1]  # a controller may be curved
    terms = form.terms(log.states[steps], log.actions[steps])
    d = linear.width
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


def doubts(estimates: Sequence[Estimate], longest: float, names: Names) -> Array:
    """(m,): how unsure each action's effect is. Raises `UninformativeLogError` if none shows.

    One model's agreement is enough: a polynomial's step response may leave the logged states.
    """
    shares = np.min([_doubts(own, longest) for own in estimates], axis=0)
    if shares.min() > LARGEST_DOUBT:
        raise UninformativeLogError(
            f"the log is not enough: its parts disagree on the effect of "
            f"{names.actions[int(shares.argmin())]!r}, by {min(shares.min(), 9.99):.0%}. Log for "
            "longer, and hold each action at several levels until the plant has answered"
        )
    return np.asarray(np.minimum(shares, 1))


def _doubts(estimate: Estimate, longest: float) -> Array:
    """The jackknife's standard error of each step response, as a share of that response.

    A response lasts no longer than the `longest` time.
    """
    model = estimate.model
    form = model.form
    d = len(form.centre) - model.hidden
    m = model.actions
    slowest = np.abs(form.rates(model.weights[0])).min()
    duration = longest / max(1, longest * slowest / RESPONSE_TIME_CONSTANTS)
    pushes = STEP * np.eye(m, len(form.action_centre)) * form.action_size
    runs = form.run(
        np.concat([model.weights, estimate.without_folds.weights]),
        np.broadcast_to(form.centre, (FOLDS + 1, 2 * m, len(form.centre))),
        np.tile(form.action_centre + np.vstack([pushes, -pushes]), (RESPONSE_STEPS, 1, 1)),
        np.full((RESPONSE_STEPS, 2 * m), duration / RESPONSE_STEPS),
    )
    responses = ((runs[:, :, :m] - runs[:, :, m:]) / form.size)[..., :d]
    variances = (FOLDS - 1) * responses[:, 1:].var(axis=1).mean(axis=(0, 2))
    sizes = np.square(responses[:, 0]).mean(axis=(0, 2))
    return np.asarray(np.nan_to_num(np.sqrt(variances / sizes), nan=np.inf))
