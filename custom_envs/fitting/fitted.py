"""A fitted system: its functions, and how well it does."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting import fit_file
from custom_envs.fitting.form import Form
from custom_envs.fitting.kalman import Models, follow
from custom_envs.fitting.log import Log
from custom_envs.fitting.windows import Windows
from custom_envs.rendering import require
from custom_envs.sde import constant

MOST_DRAWN = 8  # states
LEAST_DOUBT = 0.1  # of an action's effect, from which the env is uncertain in it
LOUD = 0.05  # of a reading's spread: a noise from which an env with nothing else hidden has sensors
NEAR_THE_USUAL = 1e-4  # the pull that chooses among several states of rest
LITTLE_BETTER = 0.7  # of a constant's error


@dataclass(frozen=True, eq=False)
class Logged:
    """What an env needs to know of the log that it was fitted to.

    Attributes:
        axes: (d, 2 d): the named states' coordinates, and the principal axes of their readings.
        extent: (2, 2 d): the least and the most that the log reaches along each.
        defaults: A `dt`, a `T` and an `exp_noise` that suit the plant's units.
        complete: From a keyword and its value for the named states, that for the whole state.
    """

    axes: Array
    extent: Array
    defaults: dict[str, Any]
    complete: Callable[[str, list[Any]], list[Any]] | None = None

    @classmethod
    def of(cls, readings: Array, defaults: dict[str, Any]) -> Self:
        states = np.where(np.isnan(readings), np.nanmean(readings, axis=0), readings)
        principal = np.linalg.eigh(np.atleast_2d(np.corrcoef(states.T)))[1]
        axes = np.hstack([np.eye(states.shape[1]), principal / states.std(axis=0)[:, None]])
        places = states @ axes
        return cls(axes, np.array([places.min(axis=0), places.max(axis=0)]), defaults)

    def contains(self, states: Array) -> NDArray[np.bool_]:
        """Which of the N rows, which begin with the named states, lie among the logged ones."""
        places = states[:, : len(self.axes)] @ self.axes
        return np.asarray(((places >= self.extent[0]) & (places <= self.extent[1])).all(axis=1))

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """An env's `settings` with defaults. A start or a limit may be for the named states."""
        settings = self.defaults | settings
        d = len(self.axes)
        for name in ("x0_mean", "x0_std", "state_min", "state_max"):
            given = np.array(settings.get(name), object)
            if self.complete and settings.get(name) is not None and given.shape in ((), (d,)):
                settings[name] = self.complete(name, [*np.resize(given, d)])
        return settings


class _WithGains:
    """A function of the state that also names each action's gain, as an env's `uncertain` needs."""

    def __init__(self, function: Callable[[Array, Array], Array], names: list[str]) -> None:
        self._function = function
        self._names = names
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in ("s", *names)])

    def __call__(self, s: Array, **gains: Array) -> Array:
        columns = [gains.get(name, np.ones(len(s))) for name in self._names]
        return self._function(s, np.column_stack(columns))


@dataclass(frozen=True, eq=False, repr=False)
class FittedSystem:
    """ds = (drift(s) + control_matrix(s) a) dt + diffusion(s) dw, in the log's own units.

    Its state has the named states, then any disturbances, and then the hidden states.

    Attributes:
        sensor_noise: (d,): the standard deviation of a reading of each named state.
        delay: The dead time of the actions.
        doubts: (m,): the standard error of each action's effect, as a share of that effect.
        errors: (d,): each reading's RMS error when the model runs freely on parts of the log that
            it was not fitted to.
        constant_errors: (d,): those of a constant.
        horizon: How long those runs usually last.
    """

    form: Form  # whose states are the named and the hidden ones, and whose actions all the inputs
    weights: Array
    sigma: Array
    sensor_noise: Array
    delay: float
    doubts: Array
    persistence: Array  # the correlation time of each disturbance
    settings: dict[str, Any]  # the env's keywords that the log shows
    logged: Logged
    errors: Array
    constant_errors: Array
    horizon: float
    sample: Array  # (rows, 1 + 2 d): a time, the readings and the free run; NaN between two runs

    @property
    def is_linear(self) -> bool:
        """Whether the log proved nothing more."""
        return self.form.is_linear

    @property
    def hidden(self) -> int:
        """The number of states that the log does not show."""
        return len(self.form.centre) - len(self.errors)

    @property
    def keywords(self) -> dict[str, Any]:
        """For `register_system`, which also needs a `reward_rate`."""
        d = len(self.errors)
        keywords = {
            "drift": self.drift,
            "control_matrix": self.control_matrix,
            "diffusion": self._sigma,
            "state_dim": len(self._sigma),
            "action_dim": len(self.doubts),
            **self.settings,
            "logged": replace(self.logged, complete=self._for_the_whole_state),
        }
        if self.form.angles:
            keywords["periods"] = np.insert(self.form.periods, d, self.persistence * np.inf)
        if self.hidden or self.delay or (self.sensor_noise > LOUD * self.form.size[:d]).any():
            noise = np.pad(self.sensor_noise, (0, len(self.persistence))).tolist()
            keywords |= {
                "measured": list(range(len(noise))),
                "sensor_noise": noise,
                "delay": self.delay,
            }
        if (self.doubts > LEAST_DOUBT).any():
            names = [f"gain_{index}" for index in range(len(self.doubts))]
            reaches = dict(zip(names, (2 * self.doubts).tolist(), strict=True))
            keywords["uncertain"] = {
                x: (1 - r, 1 + r) for x, r in reaches.items() if r > 2 * LEAST_DOUBT
            }
            keywords["drift"] = _WithGains(self._drift_with, names)
            keywords["control_matrix"] = _WithGains(self._control_matrix_with, names)
        return keywords

    def drift(self, s: ArrayLike) -> Array:
        """(N, n) states -> (N, n): ds/dt where all the actions are 0."""
        states, disturbances = self._split(s)
        m = len(self.doubts)
        terms = self.form.terms(states, np.pad(disturbances, ((0, 0), (m, 0))))
        returning = (self.form.action_centre[m:] - disturbances) / self.persistence
        return self._joined(np.vecmat(terms, self.weights) * self.form.size, returning)

    def control_matrix(self, s: ArrayLike) -> Array:
        """(N, n) states -> (N, n, m)."""
        states, disturbances = self._split(s)
        gains = self.form.gains(self.weights, states)[..., : len(self.doubts)]
        return self._joined(gains, np.zeros((*disturbances.shape, len(self.doubts))))

    def diffusion(self, s: ArrayLike) -> Array:
        """(N, n) states -> (N, n, n). It is constant, and leaves out the sensors' noise."""
        return constant(self._sigma, self._split(s)[0])

    def simulate(self, times: ArrayLike, actions: ArrayLike, start: ArrayLike) -> Array:
        """The (N, d) named states at (N,) `times`, without noise.

        Each row of the (N, m) `actions` is held until the next time, and the first has held before.
        Any disturbances are further columns. `start` is the first reading, with the hidden states
        at rest. Or it is the first few rows of readings, from which they are estimated.
        """
        times = checks.real_array("times", times)
        if times.ndim != 1 or not len(times) or (np.diff(times) < 0).any():
            raise ValueError("times must be a list of numbers that never falls")
        actions = checks.real_array("actions", actions)
        shape = len(times), len(self.form.action_centre)
        if actions.shape != shape and (actions.shape, shape[1]) != (shape[:1], 1):
            more = ", with the disturbances last," * bool(len(self.persistence))
            raise ValueError(f"actions{more} must have shape {shape}, got {actions.shape}")
        actions = actions.reshape(shape)
        d = len(self.errors)
        start = checks.real_array("start", start)
        start = start[:, None] if start.ndim == 1 and d == 1 else np.atleast_2d(start)
        if start.ndim != 2 or start.shape[1] not in (1, d) or not 0 < len(start) <= len(times):
            raise ValueError(f"start must have shape ({d},) or (rows, {d}), got {start.shape}")
        *earlier, first = self._estimated(times, actions, np.broadcast_to(start, (len(start), d)))

        wanted = times[len(earlier) :]
        arrivals = times + self.delay
        moments = np.union1d(wanted, arrivals[(arrivals > wanted[0]) & (arrivals < wanted[-1])])
        rows = [(own.searchsorted(moments[:-1], "right") - 1).clip(0) for own in (arrivals, times)]
        m = len(self.doubts)
        held = np.hstack([actions[rows[0], :m], actions[rows[1], m:]])
        run = self.form.run(self.weights, first[None], held[:, None], np.diff(moments)[:, None])
        return np.vstack([*earlier, run[moments.searchsorted(wanted), 0]])[:, :d]

    def plot(self) -> Any:
        """A Matplotlib figure of the runs behind `errors`, beside the readings."""
        require("plot()", "matplotlib")
        from matplotlib import pyplot

        names = self.settings["state_names"][: min(len(self.errors), MOST_DRAWN)]
        figure, panels = pyplot.subplots(
            len(names),
            sharex=True,
            squeeze=False,
            figsize=(8, 1 + 1.9 * len(names)),
            layout="constrained",
        )
        readings, runs = np.hsplit(self.sample[:, 1:], 2)
        for index, (name, axes) in enumerate(zip(names, panels[:, 0], strict=True)):
            axes.plot(self.sample[:, 0], readings[:, index], ".", color="0.6", markersize=3)
            axes.plot(self.sample[:, 0], runs[:, index], color="C0")
            axes.set_ylabel(name, parse_math=False)
            axes.set_title(f"RMS error {self.errors[index]:.3g}", fontsize=9, loc="right")
        axes.set_xlabel("logged time, with the runs end to end")
        labels = "readings", "the model, running freely on a part that it was not fitted to"
        figure.legend(axes.lines, labels, loc="outside lower center", ncols=2, frameon=False)
        return figure

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file for `load_fit`. If that fails, an earlier file stays."""
        fit_file.write(path, self)

    def __repr__(self) -> str:
        form = self.form
        parts = ["linear"]
        if not self.is_linear:
            parts = [f"drift of degree {form.drift_degree}, gain of degree {form.gain_degree}"]
        parts += [f"{self.hidden} hidden state{'s' * (self.hidden > 1)}"] * bool(self.hidden)
        parts += [f"a delay of {self.delay:.3g}"] * bool(self.delay)
        kind = ", ".join(parts)
        lines = [f"FittedSystem({kind}). RMS errors in free runs of {self.horizon:.3g}:"]
        names = self.settings["state_names"]
        for name, ours, theirs in zip(names, self.errors, self.constant_errors, strict=False):
            verdict = ". The model is little better than that" * bool(ours > LITTLE_BETTER * theirs)
            lines.append(f"  {name!r}: {ours:.3g}, and {theirs:.3g} for a constant{verdict}")
        for name, doubt in zip(self.settings["action_names"], self.doubts, strict=True):
            if doubt > LEAST_DOUBT:
                lines.append(f"The effect of {name!r} is in doubt, by {doubt:.0%}.")
        return "\n".join(lines)

    @property
    def _sigma(self) -> Array:
        """A disturbance wanders around its mean, with its logged spread and persistence."""
        spreads = self.form.action_size[len(self.doubts) :]
        both = scipy.linalg.block_diag(self.sigma, np.diag(spreads * np.sqrt(2 / self.persistence)))
        return self._joined(*np.hsplit(both.T, [len(self.sigma)])).T

    def _split(self, s: ArrayLike) -> tuple[Array, Array]:
        """The form's states, and the disturbances."""
        states = np.asarray(s, float)
        size = len(self.form.centre) + len(self.persistence)
        if states.ndim != 2 or states.shape[1] != size:
            raise ValueError(f"s must have shape (N, {size}), got {states.shape}")
        disturbances = slice(len(self.errors), len(self.errors) + len(self.persistence))
        return np.delete(states, disturbances, axis=1), states[:, disturbances]

    def _joined(self, states: Array, disturbances: Array) -> Array:
        d = len(self.errors)
        return np.concat([states[:, :d], disturbances, states[:, d:]], axis=1)

    def _drift_with(self, s: Array, gains: Array) -> Array:
        """A gain multiplies an action's departure from its usual value, which the log does show."""
        usual = self.form.action_centre[: len(self.doubts)]
        return np.asarray(self.drift(s) + np.matvec(self.control_matrix(s), (1 - gains) * usual))

    def _control_matrix_with(self, s: Array, gains: Array) -> Array:
        return self.control_matrix(s) * gains[:, None]

    def _for_the_whole_state(self, keyword: str, named: list[Any]) -> list[Any]:
        """The disturbances start as they varied in the log, and the hidden states at rest."""
        usual = self.form.action_centre[len(self.doubts) :]
        if keyword == "x0_mean":
            rest = self._at_rest(checks.real_array(keyword, named), usual)
            return [*named, *usual, *rest[len(named) :]]
        if keyword == "x0_std":
            return [*named, *self.form.action_size[len(self.doubts) :], *[0] * self.hidden]
        return named + [None] * (len(usual) + self.hidden)

    def _at_rest(self, named: Array, disturbances: Array) -> Array:
        """The form's state that moves least, with these named states and any actions."""
        if not self.hidden:
            return named
        form = self.form
        m = len(self.doubts)
        rate = np.abs(self.weights).max()

        def velocity(free: Array) -> Array:
            actions = form.action_centre[:m] + form.action_size[:m] * free[self.hidden :]
            state = np.append(named, free[: self.hidden])
            terms = form.terms(state, np.append(actions, disturbances))
            return np.append(terms @ self.weights / rate, NEAR_THE_USUAL * free)

        found = scipy.optimize.least_squares(velocity, np.zeros(self.hidden + m))
        return np.append(named, found.x[: self.hidden])

    def _estimated(self, times: Array, actions: Array, readings: Array) -> Array:
        """The form's states at the times of these first readings."""
        count = len(readings)
        m = len(self.doubts)
        if count == 1 or not self.sensor_noise.all():
            return np.array([self._at_rest(own, actions[0, m:]) for own in readings])
        form = self.form
        rows = np.arange(count)[:, None]
        intervals = np.append(np.diff(times[:count]), 0)
        log = Log(readings, actions[:count], intervals, rows[:, 0] == 0, rows * np.arange(2))
        noise = np.log(self.sensor_noise / form.size[: len(self.errors)])
        sigma = self.sigma / form.size[:, None]
        model = Models.single(form, m, self.weights, self.delay, noise, sigma @ sigma.T)
        x = follow(model, Windows(log, rows), record=True).corrected[:, 0, 0]
        return np.asarray(form.centre + form.size * x)


def load_fit(path: str | PathLike[str]) -> FittedSystem:
    """The fit that `FittedSystem.save` wrote. It needs neither the log nor pandas."""
    parts = fit_file.read(path)
    return FittedSystem(logged=Logged(**parts.pop("logged")), **parts)
