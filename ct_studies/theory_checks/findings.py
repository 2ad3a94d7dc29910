"""What a check of the theory is given and returns, and the fitted rates that most report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from custom_envs.checks import Array

FULL_WIDTH = 2**16


@dataclass(frozen=True)
class Plan:
    """The sizes of a measurement. See `CheckTheory`."""

    max_width: int = FULL_WIDTH
    num_seeds: int = 32
    curve_seeds: int = 100
    step: float = 0.1

    @property
    def widths(self) -> list[int]:
        return [4**power for power in range(3, 13) if 4**power <= self.max_width]

    def bound(self, at_full_width: float) -> float:
        """An error bound for width 2^16, carried to the largest width at the rate n^(-1/2)."""
        return float(at_full_width * (FULL_WIDTH / self.widths[-1]) ** 0.5)


class Claim(NamedTuple):
    text: str
    measured: str
    met: bool


@dataclass
class Finding:
    """Tables and figures by name. The first row of a table is its header."""

    tables: dict[str, list[Sequence[object]]] = field(default_factory=dict)
    series: dict[str, list[Sequence[object]]] = field(default_factory=dict)  # too long to print
    figures: dict[str, Figure] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)

    def at_most(self, text: str, value: float, bound: float) -> None:
        self.claims.append(Claim(f"{text} <= {bound:g}", f"{value:.3g}", value <= bound))

    def at_least(self, text: str, value: float, bound: float) -> None:
        self.claims.append(Claim(f"{text} >= {bound:g}", f"{value:.4g}", value >= bound))

    def between(self, text: str, values: Sequence[float], low: float, high: float) -> None:
        measured = " to ".join(dict.fromkeys(f"{x:.2f}" for x in (min(values), max(values))))
        met = all(low <= value <= high for value in values)
        self.claims.append(Claim(f"{text} in [{low:g}, {high:g}]", measured, met))

    def panels(self, name: str, rows: int, columns: int, **options: Any) -> Any:
        """A new figure's (rows, columns) axes."""
        size = max(3.1 * columns, 4.4 * min(columns, 2), 6), 3.2 * rows + 0.4
        figure = self.figures[name] = Figure(size, dpi=100, layout="constrained")
        return figure.subplots(rows, columns, squeeze=False, **options)


class Rate:
    """The power law error ~ x^slope, from independent rows of (repeats, len(x)) `errors`.

    The slope is that of the geometric mean. The intervals are Student's, at 95%.
    """

    def __init__(self, x: ArrayLike, errors: ArrayLike) -> None:
        self._x, logs = np.asarray(x, np.float64), np.log(np.atleast_2d(errors))
        slopes = np.polyfit(np.log(self._x), logs.T, 1)[0]
        self.slope, self.margin = float(slopes.mean()), float(margin(slopes))
        self.typical: Array = np.exp(logs.mean(axis=0))
        self.worst: Array = np.exp(logs.max(axis=0))
        self._factors = np.exp(margin(logs))

    def __str__(self) -> str:
        return f"{self.slope:.2f}" + f" ± {self.margin:.2f}" * (self.margin > 0)

    def draw(self, axes: Axes, label: str, **style: Any) -> None:
        bars = self.typical * (1 - 1 / self._factors), self.typical * (self._factors - 1)
        style = {"fmt": "o", "markersize": 3.5, "label": f"{label}: {self}", **style}
        points = axes.errorbar(self._x, self.typical, bars, **style)
        line = self._x**self.slope
        line *= stats.gmean(self.typical / line)
        axes.plot(self._x, line, linewidth=1, color=points[0].get_color())
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")


def margin(samples: Array) -> Array:
    """Half of the 95% interval of the mean over the first axis; 0 for a single sample."""
    if len(samples) < 2:
        return np.zeros(samples.shape[1:])
    return np.asarray(stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples, axis=0))


def relative_error(predicted: ArrayLike, real: ArrayLike) -> Array:
    """|predicted - real| / |real|, in the Euclidean norm along the last axis."""
    error = np.linalg.norm(np.subtract(predicted, real), axis=-1)
    return np.asarray(error / np.linalg.norm(np.asarray(real), axis=-1))
