"""Fits to published logs, beside an ARX model and SIPPY's subspace model, on data that none saw.

The folder has the cascaded tanks of Schoukens and others, a building from darkgreybox, and two logs
of APMonitor's Temperature Control Lab. Each free run is shown its first few readings.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import custom_envs
from ct_studies.output import Rows
from custom_envs.checks import Array

SHOWN = 10
ORDERS = range(1, 5)
BUILDING_HOURS = 672


class Split(NamedTuple):
    fitted: Any  # this and the next are DataFrames with the time in "t"
    tested: Any
    states: list[str]
    actions: list[str]
    disturbances: list[str]


def real_logs(folder: Path) -> Rows:
    """The RMS error of each reading. A peer has the order that does best on the test itself."""
    yield "log", "ours", "ARX", "SIPPY", "ours over ARX", "ours over SIPPY"
    for name, (fitted, tested, states, actions, disturbances) in _splits(folder).items():
        fit = custom_envs.fit_system(
            fitted, time="t", states=states, actions=actions, disturbances=disturbances
        )
        y, u = tested[states].to_numpy(), tested[actions + disturbances].to_numpy()
        # The peers need even rows, with the test's period.
        times = np.arange(0, fitted.t.max(), np.diff(tested.t).mean())
        known_y = np.column_stack([np.interp(times, fitted.t, fitted[own]) for own in states])
        rows = fitted.t.searchsorted(times + np.diff(fitted.t).mean() / 2) - 1
        known_u = fitted[actions + disturbances].to_numpy()[rows]
        runs = [[fit.simulate(tested.t, u, y[:SHOWN])]]
        runs += [
            [peer(known_y, known_u, y, u, order) for order in ORDERS] for peer in (_arx, _sippy)
        ]
        errors = [np.sqrt(np.square(np.array(own) - y)[:, SHOWN:].mean(axis=1)) for own in runs]
        sizes = [np.linalg.norm(own / known_y.std(axis=0), axis=1) for own in errors]
        best = [
            own[size.argmin()].round(3).tolist() for own, size in zip(errors, sizes, strict=True)
        ]
        yield name, *best, *(sizes[0].min() / size.min() for size in sizes[1:])


def _splits(folder: Path) -> dict[str, Split]:
    import pandas as pd  # which the other suites do without

    tanks = pd.read_csv(folder / "cascaded_tanks.csv").assign(t=lambda log: 4.0 * log.index)
    first, second = (tanks.assign(u=tanks[f"u{x}"], y=tanks[f"y{x}"]) for x in ("Est", "Val"))
    building = pd.read_csv(folder / "building.csv").assign(t=lambda log: 3600.0 * log.index)
    weeks, days = building[:BUILDING_HOURS], building[BUILDING_HOURS:]
    steps, varied = (
        pd.read_csv(folder / f"heaters_{name}.txt").iloc[:, :5].set_axis([*"tabxy"], axis=1)
        for name in ("steps", "varied")
    )
    return {
        "cascaded tanks": Split(first, second, ["y"], ["u"], []),
        "building": Split(weeks, days, ["Ti", "Th"], ["Ph"], ["Ta"]),
        "heaters, fitted to steps": Split(steps, varied, ["x", "y"], ["a", "b"], []),
        "heaters, fitted to the varied log": Split(varied, steps, ["x", "y"], ["a", "b"], []),
    }


def _arx(known_y: Array, known_u: Array, y: Array, u: Array, order: int) -> Array:
    table = np.hstack([known_y, known_u])
    pasts = np.array([np.append(table[k - order : k], 1) for k in range(order, len(table))])
    weights = np.linalg.lstsq(pasts, known_y[order:])[0]
    run = np.hstack([y, u])
    for k in range(SHOWN, len(run)):
        run[k, : y.shape[1]] = np.append(run[k - order : k], 1) @ weights
    return run[:, : y.shape[1]]


def _sippy(known_y: Array, known_u: Array, y: Array, u: Array, order: int) -> Array:
    """N4SID around the means, with `order` - 1 hidden states. Its own filter finds the start."""
    from sippy_unipi import system_identification

    y_mean, u_mean = known_y.mean(axis=0), known_u.mean(axis=0)
    states = y.shape[1] + order - 1
    model = system_identification(
        (known_y - y_mean).T, (known_u - u_mean).T, "N4SID", SS_fixed_order=states, SS_f=10
    )
    x = np.linalg.lstsq(model.C, y[0] - y_mean)[0]
    run = np.empty_like(y)
    for k in range(len(y)):
        run[k] = y_mean + model.C @ x
        x = model.A @ x + model.B @ (u[k] - u_mean) + (k < SHOWN) * model.K @ (y[k] - run[k])
    return run
