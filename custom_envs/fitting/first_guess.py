"""Where the estimator begins: a linear model from a long autoregression of the readings.

Its forecasts of the next readings, from the past alone, sum up that past. So the first forecast
serves as the named states, and the main directions of the later ones as the hidden states. That
holds under feedback too. It treats the rows as evenly spaced, which the estimator then mends.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.fitting.form import Form
from custom_envs.fitting.kalman import FASTEST, Models, exact_steps, follow
from custom_envs.fitting.log import Flags
from custom_envs.fitting.windows import Windows

MOST_LAGS = 12
ROWS_PER_WEIGHT = 8
LONGEST_DELAY = 60  # steps
LAG_PRICE = 4  # in twice the log-likelihood, for each weight
USUAL_LAG = 5  # steps


def guessed_delay(form: Form, windows: Windows, actions: int) -> float:
    """The time for which the latest actions tell nothing of the next reading."""
    m = len(form.action_centre)
    lags = _lags(form, windows, 0)
    past, y, _, _ = _histories(form, windows, np.zeros(m), lags)
    is_action = np.repeat([False, True, False], [y.shape[1], actions, m - actions])
    of_the_others = past[:, ~np.tile(is_action, lags)]
    count = int(np.clip(len(y) // (2 * ROWS_PER_WEIGHT * actions), 1, LONGEST_DELAY))
    earlier = []
    for lag in reversed(range(count)):
        arrived = windows.actions(np.full(m, lag * windows.usual_interval))[lags - 1 :, :, 0]
        u = (arrived - form.action_centre) / form.action_size
        earlier.append(u.swapaxes(0, 1)[windows.is_real[lags:].T, :actions])
    table = np.hstack([np.ones((len(y), 1)), of_the_others, *earlier, y])
    gram = table.T @ table
    factor = np.linalg.cholesky(gram + 1e-9 * len(y) * np.eye(len(gram)))
    # What is left of each reading, as the actions join the regression from the oldest on.
    d = y.shape[1]
    sums = np.square(factor[-d:, ::-1]).cumsum(axis=1)
    left = sums[:, d - 1 :: actions][:, :count]
    costs = len(y) * np.log(left).sum(axis=0) - LAG_PRICE * actions * d * np.arange(count)
    return float(costs.argmin() * windows.usual_interval)


def first_guess(form: Form, windows: Windows, actions: int, hidden: int, delay: float) -> Models:
    """`form` is that of the named states alone."""
    d = len(form.centre)
    n = d + hidden
    lags = _lags(form, windows, hidden)
    delays = np.where(np.arange(len(form.action_centre)) < actions, delay, 0.0)
    past, y, u, has_next = _histories(form, windows, delays, lags)
    weights, trust = _robust_fit(np.column_stack([past, np.ones(len(past))]), y)
    width = past.shape[1] // lags
    skipped = range(0, past.shape[1], width)  # the lags that lie in the future of each forecast
    forecasts = [past[:, : past.shape[1] - k] @ weights[k:-1] for k in skipped]
    x = forecasts[0] + weights[-1]
    surprises = y - x
    if hidden:
        later = np.hstack(forecasts[1:])
        known = np.column_stack([x, np.ones(len(x))])
        later -= known @ np.linalg.lstsq(trust * known, trust * later)[0]
        directions = np.linalg.svd(trust * later, full_matrices=False).Vh[:hidden]
        own = later @ directions.T
        x = np.hstack([x, own / (own.std(axis=0) + 1e-300)])

    now = np.flatnonzero(has_next)
    inputs = np.column_stack([x, np.ones(len(x)), u, surprises])[now]
    step = np.linalg.lstsq(trust[now] * inputs, trust[now] * x[now + 1])[0]
    interval = windows.usual_interval
    values, vectors = np.linalg.eig(step[:n].T)
    turning = np.where(values.imag != 0, np.angle(values), 0)
    rates = np.log(np.maximum(np.abs(values), np.exp(-FASTEST))) + 1j * turning
    A = (vectors * rates @ np.linalg.pinv(vectors)).real / interval
    integral = exact_steps(A[None], np.zeros((1, n, n)), np.array([interval]))[1][0, 0]
    offset, B = np.vsplit(np.linalg.lstsq(integral, step[n:-d].T)[0].T, [1])

    wider = _widened(form, hidden)
    A[:, wider.periods < np.inf] = 0
    weights = np.vstack([offset, A.T, np.zeros((len(form.angles), n)), B])
    surprises *= trust
    jolts = surprises @ step[-d:]
    noise = np.log(surprises.std(axis=0) / 2 + 1e-6)
    covariance = jolts.T @ jolts / len(jolts)
    covariance += np.diag(covariance.diagonal() + 1e-12)
    return Models.single(wider, actions, weights, delay, noise, covariance / (3 * interval))


def with_a_lag(model: Models, interval: float) -> Models:
    """The same model with a further hidden state, which follows the actions and moves nothing."""
    n = len(model.form.centre)
    rate = 1 / max(model.delay[0], USUAL_LAG * interval)
    weights = np.pad(np.insert(model.weights[0], 1 + n, 0, axis=0), ((0, 0), (0, 1)))
    weights[1 + n, n] = -rate
    weights[2 + model.form.width :, n] = rate
    shocks = np.pad(model.shocks, ((0, 0), (0, 1), (0, 1)))
    shocks[0, n, n] = np.log(0.01 * rate) / 2
    return replace(model, form=_widened(model.form, 1), weights=weights[None], shocks=shocks)


def with_hidden_states_at_rest(model: Models, windows: Windows) -> Models:
    """The same linear model, with hidden states that are 0 at rest and have a spread of 1.

    A filter begins each window from that, and the polynomials are taken around it.
    """
    form = model.form
    n = len(form.centre)
    d = n - model.hidden
    weights = model.weights[0]
    # For given named states, the hidden ones and the actions that leave the least velocity.
    free = np.vstack([weights[1 + d : 1 + n], weights[1 + form.width :][: model.actions]])
    given = np.vstack([weights[0], model.slopes[0].T[:d]])
    rest = -scipy.linalg.lstsq(free.T, given.T, cond=1e-4)[0][: model.hidden]
    settled = slice(model.hidden, None)
    x = follow(model, windows, record=True).corrected[settled, 0][windows.is_real[settled]]
    hidden = x[:, d:] - rest[:, 0] - x[:, :d] @ rest[:, 1:].T
    moments = hidden.T @ hidden / len(hidden)
    root = np.linalg.cholesky(moments + (1e-6 * moments.trace() + 1e-100) * np.eye(model.hidden))
    # x = shift + T x_new
    shift = np.append(np.zeros(d), rest[:, 0])
    T = np.block([[np.eye(d, n)], [rest[:, 1:], root]])
    changed = weights.copy()
    changed[0] += shift @ weights[1 : 1 + n]
    changed[1 : 1 + n] = T.T @ weights[1 : 1 + n]
    inverse = np.linalg.inv(T)
    low, high = np.quantile(np.linalg.solve(root, hidden.T), [0.002, 0.998], axis=1)
    form = replace(form, low=np.append(form.low[:d], low), high=np.append(form.high[:d], high))
    sigma = inverse @ model.sigma[0]
    model = replace(model, form=form, weights=(changed @ inverse.T)[None])
    return model.with_covariance(sigma @ sigma.T)


def _widened(form: Form, hidden: int) -> Form:
    zeros: Any = {
        name: np.pad(getattr(form, name), (0, hidden)) for name in ("centre", "low", "high")
    }
    return replace(form, **zeros, size=np.pad(form.size, (0, hidden), constant_values=1))


def _lags(form: Form, windows: Windows, hidden: int) -> int:
    width = len(form.centre) + len(form.action_centre)
    by_rows = windows.is_real.sum() // (ROWS_PER_WEIGHT * width)
    room = min(by_rows, windows.usual_length // 3, MOST_LAGS)
    return int(max(room, 1 + np.ceil(hidden / len(form.centre))))


def _histories(
    form: Form, windows: Windows, delays: Array, lags: int
) -> tuple[Array, Array, Array, Flags]:
    """For each row with a whole past: that past with the latest first, its reading and its action.

    Also whether the next such row follows it.
    """
    y = np.apply_along_axis(_filled, 0, windows.readings)
    for index, period in form.angles:
        y[..., index] = np.unwrap(y[..., index], axis=0, period=period)
    y = np.nan_to_num((y - form.centre) / form.size)
    u = (windows.actions(delays)[:, :, 0] - form.action_centre) / form.action_size
    u = np.concat([u, u[-1:]])
    both = np.concat([y, u], axis=-1)
    past = np.concat([both[lags - lag : -lag] for lag in range(1, lags + 1)], axis=-1)
    is_row = windows.is_real[lags:].T
    has_next = np.pad(is_row[:, 1:], ((0, 0), (0, 1)))
    past, y, u = (own.swapaxes(0, 1)[is_row] for own in (past, y[lags:], u[lags:]))
    return past, y, u, has_next[is_row]


def _filled(values: Array) -> Array:
    (known,) = np.nonzero(~np.isnan(values))
    return np.interp(np.arange(len(values)), known, values[known]) if len(known) else values


def _robust_fit(inputs: Array, targets: Array) -> tuple[Array, Array]:
    """Least squares in which a wild row counts for less. Also gives each row's (N, 1) weight."""
    trust = np.ones((len(inputs), 1))
    for _ in range(4):
        weights = np.linalg.lstsq(trust * inputs, trust * targets, rcond=1e-7)[0]
        misses = np.abs(targets - inputs @ weights)
        sizes = (misses / (np.quantile(misses, 0.8, axis=0) + 1e-12)).max(axis=1, keepdims=True)
        trust = 1 / np.maximum(sizes / 3, 1)
    return np.asarray(weights, np.float64), trust
