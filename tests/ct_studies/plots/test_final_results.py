import csv
import itertools

import numpy as np
import pytest

from ct_studies.intervals import log_slope
from ct_studies.plots import style


def test_the_slope_of_a_power_law_and_its_interval():
    x, rng = [1, 4, 16, 64], np.random.default_rng(0)
    slope, low, high = log_slope(x, [-3 * value**-0.5 * rng.lognormal(0, 0.1, 20) for value in x])
    assert low < -0.5 < high < low + 0.1
    assert low < slope < high
    assert np.isnan(log_slope(x[:2], [[1], [2]]).low)


@pytest.mark.slow
def test_final_results_against_a_flag_keep_what_follows_from_it_on_one_curve(
    train, ticks, tmp_path
):
    runs = {
        (dt, width): train(dt=dt, width=width, num_seeds=2, episodes=None)
        for dt in (0.25, 0.5)
        for width in (1, 4)
    }
    words = "plot", "runs", "--x", "width", "--metric", "regret", "--fit", "--out", "figure"
    assert ticks(*words)[0] == 0
    with (tmp_path / "figure.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    regrets = [
        np.mean([run.summary["optimal_return"] - run.summary["return"] for run in seeds])
        for seeds in runs.values()
    ]
    assert [row["group"] for row in rows] == ["dt = 0.25"] * 2 + ["dt = 0.5"] * 2
    assert [float(row["regret"]) for row in rows] == pytest.approx(regrets)
    assert float(rows[0]["slope"]) == pytest.approx(np.log(regrets[1] / regrets[0]) / np.log(4))

    for flags, message in (
        (("--x", "env-id"), "no finite number"),
        (("--x", "episodez"), "cpu-seconds"),
        (("--x", "dt", "--metric", "td_error"), "one of return, score"),
        (("--fit",), "needs a flag"),
    ):
        status, _, error = ticks("plot", "runs", *flags)
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize("seed", range(12))
def test_the_labels_of_a_logarithmic_x_axis_stand_apart(seed):
    rng = np.random.default_rng(seed)
    figure, (axes,) = style.panels(1)
    axes.plot(10 ** (rng.uniform(-4, 4) + np.array([0, rng.uniform(0.1, 3)])), [0, 1])
    style.log_x_scale(axes)
    figure.draw_without_rendering()
    low, high = axes.get_xlim()
    labels = [label for label in axes.get_xticklabels(which="both") if label.get_text()]
    boxes = [own.get_window_extent() for own in labels if low <= own.get_position()[0] <= high]
    assert len(boxes) >= 2
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
