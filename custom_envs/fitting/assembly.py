"""From the chosen model to a `FittedSystem`: what the log shows of the env's keywords."""

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.fitting.choice import Candidate
from custom_envs.fitting.evidence import Names
from custom_envs.fitting.fitted import FittedSystem, Logged
from custom_envs.fitting.free_runs import Runs
from custom_envs.fitting.log import Log

EPISODE_STEPS = 20, 200  # the least and the most of the default T / dt
EXPLORATION = 0.25  # the default noise in one step, as a share of the action's spread
DRAWN_STEPS = 2000


def as_system(best: Candidate, doubts: Array, log: Log, names: Names) -> FittedSystem:
    model = best.final.model
    form = model.form
    d = len(names.states)
    m = model.actions
    windows = best.runs.windows
    horizon = best.runs.horizon
    held = log.actions[log.steps, :m]
    # An episode starts from its first good reading of each state.
    firsts = np.flatnonzero(log.is_start)
    starts = []
    for column in log.states.T:
        (good,) = np.nonzero(~np.isnan(column))
        starts.append(column[good[good.searchsorted(firsts).clip(max=len(good) - 1)]])
    settings = {
        "u_min": held.min(axis=0).tolist(),
        "u_max": held.max(axis=0).tolist(),
        "u_nominal": form.action_centre[:m].tolist(),
        "x0_mean": np.mean(starts, axis=1).tolist(),
        "x0_std": np.std(starts, axis=1).tolist(),
        "state_names": [
            *names.states,
            *names.actions[m:],
            *(f"hidden {x + 1}" for x in range(model.hidden)),
        ],
        "action_names": names.actions[:m],
    }
    # An episode of the env is like a free run.
    dt = float(f"{np.median(windows.intervals[windows.intervals > 0]):.2g}")
    exp_noise = EXPLORATION * form.action_size[:m] * dt**0.5
    defaults = {
        "dt": dt,
        "T": dt * int(np.clip(horizon / dt, *EPISODE_STEPS)),
        "exp_noise": exp_noise.tolist(),
    }
    return FittedSystem(
        form=form,
        weights=model.weights[0],
        sigma=form.size[:, None] * model.sigma[0],
        sensor_noise=form.size[:d] * model.noise[0],
        delay=float(model.delay[0]),
        doubts=doubts,
        persistence=np.array([_persistence(log, column) for column in log.actions.T[m:]]),
        settings=settings,
        logged=Logged.of(log.states, defaults),
        errors=form.size[:d] * np.sqrt(best.runs.squares),
        constant_errors=_constant_errors(best.runs, form.centre[:d]),
        horizon=horizon,
        sample=_sample(best.runs, form.size[:d]),
    )


def _persistence(log: Log, disturbance: Array) -> float:
    """The time in which its autocorrelation falls to 1 / e."""
    offsets = disturbance - disturbance.mean()
    products = scipy.signal.correlate(offsets, offsets)[len(offsets) - 1 :]
    lag = int(np.argmax(products < products[0] / np.e))
    return float(lag * log.usual_interval / -np.log(max(products[lag] / products[0], np.exp(-3))))


def _constant_errors(runs: Runs, mean: Array) -> Array:
    """Of the better of two constants: the mean, and the last reading that a run was shown."""
    is_free = ~np.isnan(runs.errors)
    readings = runs.windows.readings
    rows = np.arange(len(readings))[:, None, None]
    last_shown = np.where(np.isfinite(readings) & ~is_free, rows, 0).max(axis=0, keepdims=True)
    constants = mean, np.take_along_axis(readings, last_shown, axis=0)
    squares = [np.square(readings - own).mean(axis=(0, 1), where=is_free) for own in constants]
    return np.asarray(np.sqrt(np.min(squares, axis=0)))


def _sample(runs: Runs, sizes: Array) -> Array:
    """Some of the runs beside their readings, end to end."""
    windows = runs.windows
    count = windows.rows.shape[1]
    pieces = []
    clock = 0.0
    for index in range(0, count, 1 + max(windows.is_real.sum() // DRAWN_STEPS, count // 12)):
        rows = windows.is_real[:, index]
        times = clock + np.append(0, windows.intervals[:, index].cumsum())[rows]
        readings = windows.readings[rows, index]
        piece = np.column_stack([times, readings, readings - sizes * runs.errors[rows, index]])
        pieces += [piece, np.full_like(piece[:1], np.nan)]
        clock = times[-1]
    return np.vstack(pieces)
