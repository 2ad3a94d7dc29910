"""A fitted system: its functions, how well it does, and its file."""

import json
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting.model import Form
from custom_envs.rendering import require
from custom_envs.sde import constant

FORMAT_VERSION = 1
MAX_BYTES = 2**28
SETTINGS = "u_min", "u_max", "u_nominal", "x0_mean", "x0_std", "state_names", "action_names"
MOST_DRAWN = 8  # states


@dataclass(frozen=True, eq=False)
class Logged:
    """What an env needs to know of the log that it was fitted to.

    Attributes:
        axes: (d, 2 d): the state's coordinates, and the principal axes of the logged states.
        extent: (2, 2 d): the least and the most that the log reaches along each.
        defaults: A `dt`, a `T` and an `exp_noise` that suit the plant's units.
    """

    axes: Array
    extent: Array
    defaults: dict[str, Any]

    @classmethod
    def of(cls, states: Array, defaults: dict[str, Any]) -> Self:
        principal = np.linalg.eigh(np.atleast_2d(np.corrcoef(states.T)))[1]
        axes = np.hstack([np.eye(states.shape[1]), principal / states.std(axis=0)[:, None]])
        places = states @ axes
        return cls(axes, np.array([places.min(axis=0), places.max(axis=0)]), defaults)

    def contains(self, states: Array) -> NDArray[np.bool_]:
        """Which of the (N, d) states lie among the logged ones."""
        places = states @ self.axes
        return np.asarray(((places >= self.extent[0]) & (places <= self.extent[1])).all(axis=1))


@dataclass(frozen=True, eq=False, repr=False)
class FittedSystem:
    """ds = (drift(s) + control_matrix(s) a) dt + diffusion(s) dw, in the log's own units.

    Attributes:
        errors: (d,): each state's RMS error when the model runs freely on parts of the log that it
            was not fitted to.
        horizon: How long those runs usually last.
    """

    form: Form
    weights: Array
    sigma: Array
    settings: dict[str, Any]  # the env's keywords that the log shows
    logged: Logged
    errors: Array
    horizon: float
    sample: Array  # (rows, 1 + 2 d): a time, the readings and the free run; NaN between two runs

    @property
    def is_linear(self) -> bool:
        """Whether the log proved nothing more."""
        return self.form.count == self.form.linear_count

    @property
    def keywords(self) -> dict[str, Any]:
        """For `register_system`, which also needs a `reward_rate`."""
        return {
            "drift": self.drift,
            "control_matrix": self.control_matrix,
            "diffusion": self.sigma,
            "state_dim": len(self.form.centre),
            "action_dim": len(self.form.action_centre),
            **self.settings,
            "logged": self.logged,
        }

    def drift(self, s: ArrayLike) -> Array:
        """(N, d) states -> (N, d): ds/dt where all the actions are 0."""
        states = self._states(s)
        actions = np.zeros((len(states), len(self.form.action_centre)))
        terms = self.form.terms(states, actions)
        return np.asarray(np.vecmat(terms, self.weights) * self.form.size)

    def control_matrix(self, s: ArrayLike) -> Array:
        """(N, d) states -> (N, d, m)."""
        return self.form.gains(self.weights, self._states(s))

    def diffusion(self, s: ArrayLike) -> Array:
        """(N, d) states -> (N, d, d). It is constant, and leaves out the sensors' noise."""
        return constant(self.sigma, self._states(s))

    def simulate(self, times: ArrayLike, actions: ArrayLike, start: ArrayLike) -> Array:
        """The (N, d) states at (N,) `times`, without noise, from the (d,) `start` at the first.

        Each of the (N, m) `actions` is held until the next time.
        """
        times = checks.real_array("times", times)
        if times.ndim != 1 or not len(times) or (np.diff(times) < 0).any():
            raise ValueError("times must be a list of numbers that never falls")
        actions = checks.real_array("actions", actions)
        shape = len(times), len(self.form.action_centre)
        if actions.shape != shape and (actions.shape, shape[1]) != (shape[:1], 1):
            raise ValueError(f"actions must have shape {shape}, got {actions.shape}")
        first = checks.vector("start", start, len(self.form.centre))
        held = actions.reshape(len(times), 1, -1)[:-1]
        return self.form.run(self.weights, first[None], held, np.diff(times)[:, None])[:, 0]

    def plot(self) -> Any:
        """A Matplotlib figure of the runs behind `errors`, beside the readings."""
        require("plot()", "matplotlib")
        from matplotlib import pyplot

        names = self.settings["state_names"][:MOST_DRAWN]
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
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        content["sample"] = np.where(np.isnan(self.sample), None, self.sample)  # type: ignore[call-overload]
        file = Path(path).expanduser()
        partial = file.with_name(f"{file.name}.partial")
        try:
            partial.write_text(json.dumps(content, default=np.ndarray.tolist) + "\n")
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def __repr__(self) -> str:
        form = self.form
        kind = "linear"
        if not self.is_linear:
            kind = f"drift of degree {form.drift_degree}, gain of degree {form.gain_degree}"
        pairs = zip(self.settings["state_names"], self.errors, strict=True)
        errors = ", ".join(f"{name!r} {error:.3g}" for name, error in pairs)
        return f"FittedSystem({kind}; RMS errors in free runs of {self.horizon:.3g}: {errors})"

    def _states(self, s: ArrayLike) -> Array:
        states = np.asarray(s, float)
        if states.ndim != 2 or states.shape[1] != len(self.form.centre):
            raise ValueError(f"s must have shape (N, {len(self.form.centre)}), got {states.shape}")
        return states


def load_fit(path: str | PathLike[str]) -> FittedSystem:
    """The fit that `FittedSystem.save` wrote. It needs neither the log nor pandas."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is above the limit of {MAX_BYTES:,} bytes")
        return _from_content(json.loads(file.read_bytes()))
    except KeyError as error:
        raise ValueError(f"cannot read the fit {file}: it has no {error}") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot read the fit {file}: {error}") from error


def _from_content(content: dict[str, Any]) -> FittedSystem:
    if content["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is not {FORMAT_VERSION}: upgrade ticks-to-flows")

    def array(part: dict[str, Any], key: str, *shape: int) -> Array:
        if (values := checks.real_array(key, part[key])).shape != shape:
            raise ValueError(f"its {key} must have shape {shape}, got {values.shape}")
        return values

    stored = content["form"]
    logged = content["logged"]
    d = len(stored["centre"])
    m = len(stored["action_centre"])
    parts: dict[str, Any] = {
        key: array(stored, key, d) for key in ("centre", "size", "low", "high")
    }
    parts |= {key: array(stored, key, m) for key in ("action_centre", "action_size")}
    parts["drift_degree"] = checks.integer("drift_degree", stored["drift_degree"], 1, 9)
    parts["gain_degree"] = checks.integer("gain_degree", stored["gain_degree"], 0, 9)
    form = Form(**parts)
    return FittedSystem(
        form=form,
        weights=array(content, "weights", form.count, d),
        sigma=array(content, "sigma", d, d),
        settings={key: content["settings"][key] for key in SETTINGS},
        logged=Logged(
            array(logged, "axes", d, 2 * d),
            array(logged, "extent", 2, 2 * d),
            {key: logged["defaults"][key] for key in ("dt", "T", "exp_noise")},
        ),
        errors=array(content, "errors", d),
        horizon=checks.number("horizon", content["horizon"]),
        sample=np.array(content["sample"], float).reshape(-1, 1 + 2 * d),
    )
