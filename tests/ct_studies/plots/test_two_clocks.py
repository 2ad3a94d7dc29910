import csv

import numpy as np
import pytest


def table(tmp_path, quantity):
    with (tmp_path / "runs/two-clocks.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["quantity"] == quantity]
    return np.array([[row["update"], row["learned"], row["predicted"]] for row in rows], float).T


@pytest.mark.slow
def test_the_flow_lies_over_a_wide_networks_episodes(train, ticks, tmp_path):
    (run,) = train(width=4096, episodes=64, snapshots=9, dt=0.1, integrator="euler")
    assert ticks("plot", run.folder, "--figure", "two-clocks")[0] == 0
    for quantity in ("5% quantile", "50% quantile", "action"):
        updates, learned, predicted = table(tmp_path, quantity)
        assert set(updates) == {0, 8, 24, 64}
        assert np.abs(learned - predicted).max() < 0.04 * np.ptp(learned)
    _, learned, predicted = table(tmp_path, "return")
    assert learned.mean() == pytest.approx(predicted.mean(), rel=0.05)


@pytest.mark.slow
def test_a_run_that_no_flow_describes_is_drawn_alone(train, ticks, tmp_path):
    (run,) = train(snapshots=2, time_derivative="path", data_dim=2)
    status, out, err = ticks("plot", run.folder, "--figure", "two-clocks", "--coordinate", 1)
    assert (status, "--time-derivative path" in out + err) == (0, True)
    _, learned, predicted = table(tmp_path, "action")
    assert np.isfinite(learned).all()
    assert np.isnan(predicted).all()


def test_a_run_without_snapshots_is_refused(train, ticks):
    status, _, err = ticks("plot", train()[0].folder, "--figure", "two-clocks")
    assert (status, "--snapshots" in err) == (2, True)
