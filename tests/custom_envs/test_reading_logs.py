"""However a log was written, it gives the fit of the clean one, or a message with the cause."""

import tracemalloc
from io import StringIO

import numpy as np
import pandas as pd
import pytest

from custom_envs import ProblemWarning, fit_system

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = {"time": "time", "states": "level", "actions": "pump"}
ROWS = 120


def clean_log(period=2.0):
    """A tank whose time constant is ten periods."""
    rng = np.random.default_rng(0)
    pump = rng.uniform(0, 100, ROWS // 10).repeat(10).round(1)
    level = [20.0]
    for flow in pump[:-1]:
        level.append(level[-1] + 0.1 * (flow - level[-1]))
    readings = rng.normal(level, 0.05).round(4)
    return pd.DataFrame({"time": period * np.arange(ROWS), "level": readings, "pump": pump})


def numbers_of(fit):
    keywords = fit.keywords
    return [*fit.weights.ravel(), fit.horizon, *keywords["x0_mean"], *keywords["x0_std"]]


@pytest.fixture(scope="module")
def is_clean():
    known = {}

    def check(fit, period=2.0):
        if period not in known:
            known[period] = numbers_of(fit_system(clean_log(period), **COLUMNS))
        return numbers_of(fit) == pytest.approx(known[period], rel=1e-5, abs=1e-12)

    return check


@pytest.fixture
def fit_text(tmp_path):
    def fit(text, encoding="utf-8", **columns):
        (tmp_path / "log.txt").write_bytes(text.encode(encoding))
        return fit_system(tmp_path / "log.txt", **COLUMNS | columns)

    return fit


def stamps(seconds, start, form=None, zone=None):
    moments = pd.Timestamp(start, tz=zone) + pd.to_timedelta(seconds, "s")
    return moments.astype(object).map(str) if form is None else moments.dt.strftime(form)


def serial_days(seconds, digits):
    return (45296.4 + seconds / 86400).round(digits)


CLOCKS = {  # a period, and the column for the seconds
    "numbers": (2.0, lambda t: t),
    "seconds since midnight": (2.0, lambda t: 43200 + t),
    "quick seconds since midnight": (0.01, lambda t: (43200 + t).round(2)),
    "seconds past midnight": (2.0, lambda t: (86300 + t) % 86400),
    "tenths": (0.5, lambda t: stamps(t, "2024-01-05 00:05:00", "%M:%S.%f").str[:-5]),
    "tenths past the hour": (0.5, lambda t: stamps(t, "2024-01-05 00:59:30", "%M:%S.%f").str[:-5]),
    "minutes past the hour": (2.0, lambda t: stamps(t, "2024-01-05 00:58", "%M:%S")),
    "hours past midnight": (60.0, lambda t: stamps(t, "2024-01-05 23:00", "%H:%M")),
    "stopwatch": (
        2.0,
        lambda t: stamps(t, "2024-01-05 00:58", "%H:%M:%S").str.removeprefix("00:"),
    ),
    "serial": (2.0, lambda t: serial_days(t, 10)),
    "serial with five digits": (2.0, lambda t: serial_days(t, 5)),
    "hourly serial": (3600.0, lambda t: serial_days(t + 1440, 4)),
    "midnight": (2.0, lambda t: stamps(t, "2024-01-05 23:58", "%H:%M:%S")),
    "several midnights": (3600.0, lambda t: stamps(t, "2024-01-05", "%H:%M:%S")),
    "twelve hours": (2.0, lambda t: stamps(t, "2024-01-05 12:58", "%I:%M:%S")),
    "autumn": (60.0, lambda t: stamps(t, "2024-10-27 01:30", "%F %T", "Europe/Berlin")),
    "short autumn": (2.0, lambda t: stamps(t + 3600, "2024-10-27 00:58", "%F %T", "Europe/London")),
    "hourly autumn": (3600.0, lambda t: stamps(t, "2024-11-01", "%F %T", "America/New_York")),
    "autumn by name": (1800.0, lambda t: stamps(t, "2024-10-26", "%F %T %Z", "Europe/Berlin")),
    "spring with offsets": (60.0, lambda t: stamps(t, "2024-03-31 01:00", None, "Europe/Berlin")),
    "UTC": (2.0, lambda t: stamps(t, "2024-01-05 11:58", "%F %T UTC")),
    "noon": (2.0, lambda t: stamps(t, "2024-01-05 11:58", "%F %I:%M:%S %p")),
    "American": (60.0, lambda t: stamps(t, "2024-01-05 23:00", "%m/%d/%y %I:%M %p")),
    "German": (60.0, lambda t: stamps(t, "2024-01-05 23:00", "%d.%m.%Y %H:%M")),
    "month's name": (60.0, lambda t: stamps(t, "2024-01-31 23:00", "%d-%b-%Y %T")),
    "ctime": (2.0, lambda t: stamps(t, "2024-01-05 23:58", "%a %b %d %T %Y")),
    "compact": (2.0, lambda t: stamps(t, "2024-01-05 23:58", "%Y%m%d%H%M%S")),
    "some fractions": (0.5, lambda t: stamps(t, "2024-01-05 11:59:30")),
    "bare midnight": (3600.0, lambda t: stamps(t, "2024-01-05").str.removesuffix(" 00:00:00")),
    "days": (86400.0, lambda t: stamps(t, "2024-01-05", "%d/%m/%y")),
    "durations": (2.0, lambda t: pd.to_timedelta(86300 + t, "s").astype(str)),
    "with units": (0.5, lambda t: t.astype(str) + " s"),
}


def clocked(name):
    period, column = CLOCKS[name]
    log = clean_log(period)
    return log.assign(time=column(log.time)), period


@pytest.mark.slow
@pytest.mark.parametrize("name", CLOCKS)
def test_every_clock_gives_the_clean_fit(name, fit_text, is_clean):
    log, period = clocked(name)
    assert is_clean(fit_text(log.to_csv(index=False)), period)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("period", "column", "message", "remedy"),
    [
        (2.0, lambda t: stamps(t, "2024-01-05 00:05", "%M:%S"), "or minutes and", "(mm:ss)"),
        (60.0, lambda t: stamps(t, "2024-01-05 05:00", "%H:%M"), "or minutes and", "(hh:mm)"),
        (600.25, lambda t: serial_days(t, 12), "spreadsheet's date or a plain", "(date)"),
        (0.01234, lambda t: 45000 + t, "spreadsheet's date or a plain", "(s)"),
    ],
)
def test_a_clock_in_doubt_is_refused_with_a_remedy_that_works(
    period, column, message, remedy, fit_text, is_clean
):
    log = clean_log(period)
    text = log.assign(time=column(log.time)).to_csv(index=False)
    with pytest.raises(ValueError, match=f"column 'time', row 2, .*{message}") as refusal:
        fit_text(text)
    assert f'time="time {remedy}"' in str(refusal.value)
    assert is_clean(fit_text(text, time=f"time {remedy}"), period)


def test_a_first_field_beyond_24_is_minutes(fit_text, is_clean):
    log = clean_log()
    text = log.assign(time=stamps(log.time, "2024-01-05 00:23", "%M:%S")).to_csv()
    with pytest.warns(ProblemWarning, match="read as minutes and seconds"):
        assert is_clean(fit_text(text))


def swapped(log, *pairs):
    order = np.arange(len(log))
    for pair in pairs:
        order[list(pair)] = order[list(pair)[::-1]]
    return log.iloc[order]


DISORDERS = {
    "neighbours": lambda log: swapped(log, (50, 51)),
    "the first two, and the last": lambda log: swapped(log, (0, 1), (118, 119)),
    "far apart": lambda log: swapped(log, (10, 90)),
    "a late block": lambda log: pd.concat([log[:30], log[35:42], log[30:35], log[42:]]),
    "the halves": lambda log: pd.concat([log[60:], log[:60]]),
    "overlapping exports": lambda log: pd.concat([log[:70], log[50:]]),
    "shuffled": lambda log: log.sample(frac=1, random_state=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISORDERS)
def test_rows_out_of_place_begin_no_episode(name, is_clean):
    assert is_clean(fit_system(DISORDERS[name](clean_log()), **COLUMNS))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "setback"), [(slice(80, None), 21), (slice(80, 80), 160)])
def test_a_time_that_goes_back_for_no_known_reason_is_a_cut(rows, setback):
    log = clean_log()
    log.loc[rows, "time"] -= setback
    with pytest.warns(ProblemWarning, match="time goes back.*row 80"):
        fit = fit_system(log, **COLUMNS)
    assert fit.keywords["x0_mean"] == [log.level[0]]


@pytest.mark.parametrize("form", [None, "%T", "%M:%S.%f"])
def test_a_stopwatch_that_begins_anew_begins_an_episode(form):
    log = clean_log(50.0)
    log["time"] %= 3000
    if form is not None:
        log["time"] = stamps(log.time, "2024-01-05", form)
    starts = log.level[::60]
    assert fit_system(log, **COLUMNS).keywords["x0_mean"] == pytest.approx([starts.mean()])


def saved_by_numpy(log, header, **options):
    np.savetxt(stream := StringIO(), log.assign(spare=7.0), header=header, **options)
    return stream.getvalue()


def in_two_exports(log, **second):
    later = log[60:][["pump", "level", "time"]].assign(note="ok").to_csv(index=False, **second)
    return f"{log[:60].to_csv(index=False)}\n\N{BYTE ORDER MARK}Second export, level\n{later}"


TEXTS = {
    "savetxt": lambda log: saved_by_numpy(log, "time level pump spare"),
    "savetxt with commas above": lambda log: saved_by_numpy(log, "time,level,pump,spare"),
    "savetxt with commas": lambda log: saved_by_numpy(log, "time level pump x", delimiter=","),
    "savetxt with units": lambda log: saved_by_numpy(log, "Run 7\ntime (s) level (m) pump [%] x"),
    "a mark in a cell": lambda log: saved_by_numpy(
        log, "time\tlevel\tpump\tx", delimiter="\t", comments="%\t"
    ),
    "a column called #": lambda log: log.to_csv(sep="\t", index_label="#"),
    "a comma in a unit": lambda log: (
        log.assign(x=1).to_csv(index=False).replace("level", "level (m, filtered)")
    ),
    "two exports": in_two_exports,
    "two separators": lambda log: in_two_exports(log, sep=";"),
    "a note of two lines": lambda log: log.assign(note="a\n1,2,3").to_csv(),
    "a footer": lambda log: log.to_csv(index=False) + "End,of,log\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXTS)
def test_every_header_gives_the_clean_fit(name, fit_text, is_clean):
    assert is_clean(fit_text(TEXTS[name](clean_log())))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,level,pump\n0,1,2\ntime,pump,flow\n1,2,3\n", "row 3 is another header.*'level'"),
        ("time,level,pump\n0,1,2\nZeit,Pumpe,Stand\n1,2,3\n", "row 3 is another header"),
        ("time my level pump x\n0 1 2 3\n1 2 3 4\n", "row 2 has fewer cells"),
        ("# time level pump\n0 1 2 3\n", "row 2 has more cells"),
        (",level,pump\n0,1,2\n", 'no name, goes by "index"'),
        ("time,level,pump\n10:00:00,1,2\nsoon,1,2\n", "row 3, 'soon' is not a time"),
        ("time,level,pump\n10:00:00,1,2\n10:00:71,1,2\n", "row 3, '10:00:71' is not a time"),
    ],
)
def test_a_header_or_a_time_that_does_not_fit_is_named(text, message, fit_text):
    with pytest.raises(ValueError, match=message):
        fit_text(text)


@pytest.mark.slow
def test_an_index_or_a_period_stands_for_the_time(fit_text, is_clean):
    log = clean_log()
    indexed = log.set_index(pd.date_range("2024-01-05", periods=ROWS, freq="2s"))
    indexed = indexed.drop(columns="time")
    for time in ("index", "", "Unnamed: 0", 2):
        assert is_clean(fit_system(indexed, **COLUMNS | {"time": time}))
        assert is_clean(fit_text(indexed.to_csv(), time=time))
    for time in (0, -1.0, np.nan, None, True):
        with pytest.raises(ValueError, match="time, unless it is a column's name"):
            fit_system(log, **COLUMNS | {"time": time})
    with pytest.raises(ValueError, match="may be a column or a period"):
        fit_system(log.rename(columns={"time": 2}), **COLUMNS | {"time": 2})


def test_with_a_period_an_empty_row_has_taken_its_time(fit_text):
    log = clean_log()
    log.loc[55, ["level", "pump"]] = np.nan
    with pytest.warns(ProblemWarning, match="empty cells of 1 rows.*row 57"):
        fit = fit_text(log.drop(columns="time").to_csv(index=False), time=2)
    assert fit.drift([[1.0]]) - fit.drift([[0.0]]) == pytest.approx(np.log(0.9) / 2, rel=0.01)


@pytest.mark.slow
def test_too_many_rows_are_refused_before_they_are_held(tmp_path):
    (file := tmp_path / "log.csv").write_bytes(b"time,level,pump\n" + b"1,2,3\n" * 10_100_000)
    fit_system(clean_log(), **COLUMNS)  # so that its imports do not count
    tracemalloc.start()
    with pytest.raises(ValueError, match="above the limit of 10,000,000 rows"):
        fit_system(file, **COLUMNS)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.stat().st_size / 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_a_log_written_at_random_gives_the_clean_fit_or_a_cause(seed, fit_text, is_clean):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    log, period = clocked(one_of(*CLOCKS))
    row = rng.integers(5, 20)
    log = one_of(log, log, log[::-1], swapped(log, (row, row + 1)))
    level = one_of("level", "Füllstand", "niveau d'eau", "h_1")
    unit = one_of("", " (m³)", " [°C]")
    log = log.rename(columns={"level": level + unit, "pump": one_of("pump", " PUMP")})
    log = one_of(log, log.assign(state="ok"), log.assign(other=1.5))
    options = {"sep": one_of(*",;\t| "), "decimal": one_of(*"..,"), "quoting": one_of(0, 0, 1)}
    options |= {"index": one_of(True, False), "lineterminator": one_of("\n", "\r\n", "\r")}
    if options["sep"] == " ":  # which cannot show a blank name
        options["index_label"] = "row"
    text = one_of("", "", "Rig 7\n\n", "sep=;\n", "Date: 2024-01-05, pump B\n")
    for part in one_of([log], [log[:60], log[60:]]):
        text += one_of("", "", "# ") + part[rng.permutation(log.columns)].to_csv(**options)
    encoding = one_of("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")

    try:
        fit = fit_text(text, encoding, states=level)
    except ValueError as error:
        refusal = str(error)
    else:
        assert is_clean(fit, period)
        return
    assert "may be a decimal mark or mark thousands" in refusal
