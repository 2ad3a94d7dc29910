"""`measured`, `measurement` and `sensor_noise`: a policy sees readings, and not the state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.errors import CoefficientError
from custom_envs.sde.features import SENSORS
from custom_envs.sde.rows import matvec
from custom_envs.sde.simulator import Simulator, Transform, names_of
from custom_envs.sde.times import Time

Measurement = Array | Callable[[Array], Any]


def sensed(inner: Simulator, measured: Any, measurement: Any, sensor_noise: Any) -> Simulator:
    system = inner.system
    d = system.state_dim
    if measurement is None:
        names = inner.labels[:d]
        indices = list(range(d)) if measured is None else _indices(measured, names)
        measurement = np.eye(d)[indices]
        periods = system.periods[indices]
        labels = tuple(names[index] for index in indices)
    elif measured is not None:
        raise ValueError("give either measured or measurement")
    else:
        if not callable(measurement):
            measurement = np.atleast_2d(checks.real_array("measurement", measurement))
            if measurement.shape[1:] != (d,):
                raise ValueError(f"measurement must have shape (p, {d}), got {measurement.shape}")
        count = _read(measurement, np.tile(system.x0_mean, (d + 1, 1))).shape[1]
        periods = np.full(count, np.inf)
        labels = names_of("reading", None, count)
    checks.integer("the number of sensors", len(labels), 1, checks.MAX_DIMENSION)
    given = 0 if sensor_noise is None else sensor_noise
    noise = checks.each("sensor_noise", given, len(labels), least=0)
    if labels == inner.labels[:d] and not noise.any():
        return inner
    return Sensors(inner, measurement, noise, periods, labels)


class Sensors(Transform):
    """y = measurement(s) + noise v. If there is any noise, the state holds its draws v."""

    feature = SENSORS

    def __init__(
        self,
        inner: Simulator,
        measurement: Measurement,
        noise: Array,
        periods: Array,
        labels: tuple[str, ...],
    ) -> None:
        draws = len(noise) * bool(noise.any())
        super().__init__(inner, own_states=draws, own_normals=draws)
        self.normals_per_start += draws
        self.measurement = measurement
        self.noise = noise
        self.periods = np.concat([periods, inner.periods[self.system.state_dim :]])
        self._labels = labels

    @property
    def labels(self) -> tuple[str, ...]:
        return self._labels + self.inner.labels[self.system.state_dim :]

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        first = super().start(normals, plant_state)
        self.own_states(first)[:] = normals[:, self.inner.normals_per_start :]
        return first

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        after = super().step(state, action, normals, time)
        self.own_states(after)[:] = normals[:, self.inner.normals_per_step :]
        return after

    def observe(self, state: Array) -> Array:
        seen = super().observe(state)
        readings = _read(self.measurement, seen[:, : self.system.state_dim])
        if self.state_size > self.inner.state_size:
            readings += self.noise * self.own_states(state)
        for angle in np.flatnonzero(self.periods < np.inf):
            period = self.periods[angle]
            readings[:, angle] -= period * np.ceil(readings[:, angle] / period - 0.5)
        return np.concat([readings, seen[:, self.system.state_dim :]], axis=1)


def _read(measurement: Measurement, plant: Array) -> Array:
    """(N, p) readings without noise. One sensor's function may give (N,)."""
    if not callable(measurement):
        return matvec(measurement, plant)
    try:
        readings = np.array(measurement(plant.copy()), np.float64)
    except Exception as error:
        raise CoefficientError(f"measurement failed: {type(error).__name__}: {error}") from error
    if readings.shape[:1] != (len(plant),) or readings.ndim > 2:
        raise CoefficientError(
            f"measurement must return shape (N, p) for N = {len(plant)}, got {readings.shape}"
        )
    readings = readings[:, None] if readings.ndim == 1 else readings
    for row in np.flatnonzero(np.isfinite(plant).all(axis=1) & np.isnan(readings).any(axis=1)):
        raise CoefficientError(f"measurement is NaN at s = {checks.brief(plant[row].tolist())}")
    return readings


def _indices(measured: Any, names: tuple[str, ...]) -> list[int]:
    """A name may leave out its unit, as "level" for "level (cm)"."""
    short_names = [name.partition(" (")[0] for name in names]
    indices = []
    for entry in np.array(measured, dtype=object, ndmin=1):
        if not isinstance(entry, str):
            indices.append(checks.integer("an index in measured", entry, 0, len(names) - 1))
        elif entry in names:
            indices.append(names.index(entry))
        elif short_names.count(entry) == 1:
            indices.append(short_names.index(entry))
        else:
            raise ValueError(
                f"measured names {entry!r}, but the states are {checks.brief(names, 200)}"
            )
    if not indices:
        raise ValueError("measured must list at least one state")
    return indices
