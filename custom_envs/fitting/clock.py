"""A log's clock in seconds, however it was written. NaN stands for a cell that is no time.

The seconds count from the midnight before the first time, so that a float keeps their fractions.
"""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.timeline import DAY, GAP, HOUR, MINUTE
from custom_envs.sde import ProblemWarning

SERIAL_DAYS = 36_526, 54_789  # the years 2000 to 2049, as a spreadsheet stores them
# As seconds, shorter steps would be those of over 1 kHz, and longer ones are very usual.
SURE_SERIAL_STEP, LONGEST_SERIAL_STEP = 1e-3, 0.1
UNITS = {"ms", "s", "sec", "secs", "seconds", "min", "minutes", "h", "hours", "d", "days"}
DATES = {"date", "dates", "datetime", "datum"}
COMPACT_STAMPS = {12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by their digits
DATE_ORDERS = "%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"
MOST_MIDNIGHTS = 0.25  # as a share of the rows, for dates that do not show their order

_CLOCK = re.compile(
    r"(?P<first>\d+):(?P<second>\d\d?)(?::(?P<third>\d\d?))?"
    r"(?:[.,](?P<fraction>\d+)|:(?P<milliseconds>\d{3}))?"
    r"(?:\s*(?P<half>[ap])\.?\s?m\b\.?)?"
    r"(?:\s*(?:[a-z]{1,5}\b)?\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?)?",
    re.IGNORECASE,
)


class AmbiguousTimeError(ValueError):
    """The cell at `place` has two readings. `remedy` may name the column as {0}."""

    def __init__(self, place: int, doubt: str, remedy: str) -> None:
        super().__init__(doubt)
        self.place = place
        self._remedy = remedy

    def advice(self, name: str) -> str:
        return f"{self}: {self._remedy.format(name)}"


def of_moments(column: "pd.Series[Any]") -> Array:
    """From pandas' own timestamps or durations."""
    if column.dtype.kind == "M":
        moments = pd.to_datetime(column, utc=True)
        column = moments - moments.dt.normalize().min()
    return np.asarray(column.dt.total_seconds(), float)


def of_numbers(numbers: Array, title: str) -> Array:
    """They stay in their own unit, unless they are dates."""
    known = numbers[np.isfinite(numbers)]
    words = set(re.findall(r"[^\W\d_]+", title.casefold()))
    if len(np.unique(known)) < 2 or words & UNITS:
        return numbers
    for digits, form in COMPACT_STAMPS.items():
        if (known // 10 ** (digits - 2) == 20).all() and (known % 1 == 0).all():
            text = pd.Series(numbers).map("{:.0f}".format)
            moments = pd.to_datetime(text, format=form, errors="coerce")
            return of_moments(moments) if moments.count() == len(known) else numbers
    if not SERIAL_DAYS[0] <= known.min() <= known.max() <= SERIAL_DAYS[1]:
        return numbers
    return _of_serial_days(numbers, known, bool(words & DATES))


def _of_serial_days(numbers: Array, known: Array, is_called_a_date: bool) -> Array:
    """Numbers that may be a spreadsheet's dates, or else the likes of seconds since midnight."""
    steps = np.abs(np.diff(known))
    step = float(np.median(steps[steps > 0]))
    is_round = np.isclose(steps[steps < GAP * step], float(f"{step:.2g}"), rtol=1e-6, atol=0)
    if not is_called_a_date and (step >= LONGEST_SERIAL_STEP or is_round.mean() > 0.97):
        return numbers

    # A file has few digits of a day. If those agree with whole seconds, they stand for them.
    seconds = (numbers - known.min() // 1) * DAY
    digits = next((own for own in range(10) if np.allclose(known.round(own), known, 0, 1e-11)), 10)
    rounding = 0.51 * DAY / 10**digits
    for unit in (own for own in (HOUR, MINUTE, 1) if own > 2 * rounding):
        whole = (seconds / unit).round() * unit
        if np.nanmax(np.abs(seconds - whole)) <= rounding:
            return np.asarray(whole)
    if is_called_a_date or step < SURE_SERIAL_STEP:
        return np.asarray(seconds)
    remedy = 'pass time="{0} (date)", or its unit as in time="{0} (s)"'
    raise AmbiguousTimeError(0, "may be a spreadsheet's date or a plain number", remedy)


def of_text(cells: "pd.Series[str]", title: str) -> Array:
    """A cell has a time of day, a date or a duration, or a time beside either of the two."""
    labels: dict[str, int] = {}  # what a cell has besides its time, with a code for each
    codes = np.empty(len(cells), np.intp)
    by_hours = np.zeros(len(cells))
    by_minutes = np.full(len(cells), np.nan)  # for a time such as 05:12, which may begin with them
    for place, cell in enumerate(cells):
        label = cell.strip() or "empty"
        if (match := _CLOCK.search(cell)) is not None:
            before = re.sub(r"(?<=\d)[T_]$", "", cell[: match.start()])
            label = f"{before} {cell[match.end() :]}".strip(" ,")
            by_hours[place], by_minutes[place] = _readings_of(match)
        codes[place] = labels.setdefault(label, len(labels))

    is_known = np.isfinite(np.fmin(by_hours, by_minutes)) & (codes == labels.get(""))
    has_days = any(re.search(r"\d", label) for label in labels)
    if has_days or not is_known.any():
        return _with_days(list(labels), codes, by_hours)
    seconds = np.full(len(cells), np.nan)
    by_hours, by_minutes = by_hours[is_known], by_minutes[is_known]
    if _begins_with_minutes(by_hours, by_minutes, title, int(is_known.argmax())):
        seconds[is_known] = _unwrapped(np.fmin(by_hours, by_minutes), HOUR)
    else:
        seconds[is_known] = _unwrapped(by_hours, DAY)
    return seconds


def _readings_of(match: re.Match[str]) -> tuple[float, float]:
    """In seconds: if it begins with the hours, and if with the minutes. NaN if it cannot."""
    first = int(match["first"])
    second = int(match["second"])
    third = int(match["third"] or 0)
    fraction = float(f"0.{match['fraction'] or match['milliseconds'] or 0}")
    if second > 59 or third > 60:  # a leap second has 60
        return np.nan, np.nan
    if match["half"]:
        first = first % 12 + 12 * (match["half"] in "pP")
    by_hours = HOUR * first + MINUTE * second + third + fraction
    if match["sign"]:
        zone = HOUR * int(match["hours"]) + MINUTE * int(match["minutes"] or 0)
        by_hours -= zone if match["sign"] == "+" else -zone
    if match["third"] or match["half"] or match["sign"]:
        return by_hours, np.nan
    return np.nan if match["fraction"] else by_hours, MINUTE * first + second + fraction


def _begins_with_minutes(by_hours: Array, by_minutes: Array, title: str, place: int) -> bool:
    """Whether times such as 05:12 do, as far as the title or the other rows show."""
    is_short = np.isfinite(by_minutes)
    if not is_short.any() or re.search(r"\bhh?:mm?\b", title, re.IGNORECASE):
        return False
    if re.search(r"\bmm?:ss?\b", title, re.IGNORECASE) or np.isnan(by_hours).any():
        return True
    if not is_short.all():  # as when a stopwatch goes from 59:59 to 1:00:00
        mixed = np.where(is_short, by_minutes, by_hours)
        return bool(np.abs(np.diff(mixed)).sum() < np.abs(np.diff(by_hours)).sum())
    if _wraps(by_minutes, HOUR).any() or _wraps(by_hours, DAY).any():
        return bool(by_hours.max() > DAY)
    if by_hours.max() > DAY:
        text = 'times such as 25:12 are read as minutes and seconds: for hours, add "(hh:mm)"'
        warnings.warn(f"{text} to the name in time=", ProblemWarning, stacklevel=8)
        return True
    remedy = 'pass time="{0} (hh:mm)" or time="{0} (mm:ss)"'
    raise AmbiguousTimeError(place, "may be hours and minutes, or minutes and seconds", remedy)


def _wraps(times: Array, period: float) -> Array:
    """For each step: 1 where the clock runs past its end, -1 where it runs back so, and else 0."""
    steps = np.diff(times)
    if not steps.any():
        return steps
    longest = min(GAP * np.quantile(np.abs(steps[steps != 0]), 0.75), period / 2)
    return np.asarray(-np.sign(steps) * (np.abs(period - np.abs(steps)) <= longest))


def _unwrapped(times: Array, period: float) -> Array:
    """It also runs past its end in a gap, unless it is a stopwatch that has begun anew."""
    wraps = _wraps(times, period)
    is_far_back = np.diff(times) < -period / 2
    wraps[is_far_back & (times[1:] > period / 100)] = 1
    return np.asarray(times + period * np.append(0, wraps.cumsum()))


def _with_days(labels: list[str], codes: NDArray[np.intp], times: Array) -> Array:
    """`times` plus the seconds of each row's label, in the one reading that fits them all."""
    texts = pd.Series(labels, dtype=object)
    is_worded = texts.str.contains(r"[^\W\d_]")
    numeric = texts.str.replace(r"[./]\s*", "-", regex=True).str.rstrip("-")
    durations = texts.where(is_worded).mask(texts == "", "0 s")
    moments: list[pd.Series[Any]] = [
        pd.to_datetime(numeric, format=order, errors="coerce") for order in DATE_ORDERS
    ]
    moments += [pd.to_timedelta(durations, errors="coerce")]
    if not any(own[texts != "empty"].notna().all() for own in moments):
        moments += [pd.to_datetime(texts.where(is_worded), format="mixed", errors="coerce")]
    most = max(own.count() for own in moments)
    readings = [of_moments(own)[codes] + times for own in moments if own.count() == most]

    # The wrong order of a date's parts makes a month or a year out of midnight.
    shortest, *others = sorted(readings, key=lambda own: np.nan_to_num(own).max())
    for other in others:
        differs = np.abs(np.diff(other - shortest, prepend=other[0] - shortest[0])) > 1
        is_absurd = np.median(np.abs(np.diff(other, prepend=other[0]))) > 360 * DAY
        if differs.mean() > MOST_MIDNIGHTS and not is_absurd:
            doubt = "may have the day or the month first"
            remedy = "write the dates as year-month-day"
            raise AmbiguousTimeError(int(differs.argmax()), doubt, remedy)
    return np.asarray(shortest)
