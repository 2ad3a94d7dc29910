import csv

import numpy as np
import pytest

from ct_core.storage import import_agent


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


@pytest.mark.slow
def test_an_edited_copy_gets_its_own_flow_or_none(root, ticks, tmp_path):
    decay = "    actor.displacement.mul_(1 - 2 * args.learning_rate)\n    return advantage\n"
    rule = "FLOW = lambda now: now.gradient - 2 * (now.actions - now.first_actions)"
    source = (root / "agents/ct_ac_gradient.py").read_text()
    copy = tmp_path / "ct_ac_gradient.py"  # so its runs bear the built-in agent's name
    copy.write_text(
        source.replace("    return advantage\n", decay).replace("FLOW = plain_gradient", rule)
    )
    agent = import_agent(copy)
    flags = {"env_id": "ModulatedGain-v0", "dt": 0.1, "alpha_actor": 10, "width": 4096}
    flags |= {"episodes": 8192, "batch_size": 32, "snapshots": 9, "score_episodes": 0}
    (run,) = agent.train(agent.Args(**flags, runs_dir=tmp_path / "runs"))

    assert ticks("plot", run.folder, "--figure", "two-clocks", "--agent-file", copy)[0] == 0
    _, learned, predicted = table(tmp_path, "return")
    assert learned.mean() == pytest.approx(predicted.mean(), rel=0.02)

    status, out, err = ticks("plot", run.folder, "--figure", "two-clocks")
    assert (status, "off those of its agent's FLOW" in out + err) == (0, True)
    assert np.isnan(table(tmp_path, "return")[2]).all()


@pytest.mark.slow
def test_the_curves_get_the_band_that_the_flow_predicts(train, ticks, tmp_path):
    runs = train(width=1024, num_seeds=20, episodes=8, dt=0.25, integrator="euler")
    assert ticks("plot", tmp_path / "runs", "--starts", 19)[0] == 0
    with (tmp_path / "runs/curves.csv").open() as stream:
        *_, last = csv.DictReader(stream)
    returns = np.array([run.curves["discounted_return"][-1] for run in runs])
    assert "predicted" in last["group"]
    assert np.mean((float(last["95% low"]) < returns) & (returns < float(last["95% high"]))) > 0.7
    assert ticks("plot", tmp_path / "runs", "--starts", 19, "--metric", "score")[0] == 2
