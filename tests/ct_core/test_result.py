import csv
import math
import os
import pickle

import pytest

import ct_core
from ct_core import BadInputError, load_runs

DAMAGE = {
    "no config": lambda folder: (folder / "config.json").unlink(),
    "another program's": lambda folder: (folder / "config.json").write_text('{"lr": 0.1}'),
    "half a summary": lambda folder: os.truncate(folder / "summary.json", 40),
    "no metrics": lambda folder: (folder / "metrics.csv").unlink(),
    "lost rows": lambda folder: os.truncate(folder / "metrics.csv", 0),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_folder_that_cannot_be_read_is_named(train, tmp_path, capsys, damage):
    good, bad = (result.folder for result in train(num_seeds=2, dt=0.25))
    damage(bad)
    with pytest.raises(BadInputError, match=bad.name):
        load_runs(good, bad, with_curves=True)
    assert [run.folder for run in load_runs(tmp_path, with_curves=True)] == [good]
    assert f"Left out {bad}" in capsys.readouterr().out


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(BadInputError, match="nowhere is not a folder"):
        load_runs(tmp_path / "nowhere")
    with pytest.raises(BadInputError, match=f"{tmp_path.name} holds no run folder"):
        load_runs(tmp_path)


def test_a_killed_run_is_read_without_its_torn_row(train, read_metrics):
    folder = train(episodes=4, dt=0.25)[0].folder
    rows = read_metrics(folder)
    (folder / "summary.json").unlink()
    os.truncate(folder / "metrics.csv", (folder / "metrics.csv").stat().st_size - 9)
    (run,) = load_runs(folder)
    assert run.status == "interrupted"
    assert run.curves["td_error"].tolist() == [row["td_error"] for row in rows[:3]]


def test_a_result_gives_all_that_a_run_holds(train, read_metrics):
    (trained,) = train(beta=2.0, dt=0.25, env_kwargs={"A": -1})
    result = ct_core.load_run(str(trained.folder))
    folder, summary = result.folder, result.summary
    assert result == trained == pickle.loads(pickle.dumps(trained))
    assert result.config["beta"] == 2
    assert result.curves["td_error"].tolist() == [row["td_error"] for row in read_metrics(folder)]
    assert result.policy([[1.0]], 0) == ct_core.load_policy(folder)([[1.0]], 0)
    assert trained.critic([[1.0]], 0) == ct_core.load_critic(folder)([[1.0]], 0)
    env = result.make_env(T=2).unwrapped
    assert (env.A.item(), env.dt, env.steps) == (-1, 0.25, 8)

    # Without noise or control the state is exp(-t).
    calm = result.evaluate(B=0, Sigma=0, episodes=2)
    assert calm.mean == pytest.approx(-sum(125 * math.exp(-k) for k in range(4)))

    curve, optimum = result.plot().axes[0].lines
    assert curve.get_ydata().tolist() == result.curves["discounted_return"].tolist()
    assert optimum.get_ydata()[0] == summary["optimal_return"]
    with pytest.raises(BadInputError, match="has no curve 'los'; it has update"):
        result.plot("los")
    with pytest.raises(BadInputError, match="use load_runs"):
        ct_core.load_run(folder.parent)


@pytest.mark.slow
def test_evaluate_repeats_the_summary_and_the_command(train, ticks, tmp_path):
    (result,) = train(width=256, episodes=300, eval_episodes=40)
    own = result.evaluate(episodes=40)
    assert own.mean == pytest.approx(result.summary["return"], rel=1e-9)
    assert own.standard_error == pytest.approx(result.summary["return_standard_error"], rel=1e-6)
    assert own.standard_error < own.returns.std() / math.sqrt(40) / 2  # by the control variate

    flags = "--episodes", 40, "--process-noise", 0.3, "--dt", 0.01, "--beta", 1, "--csv", "t.csv"
    assert ticks("evaluate", result.folder, *flags)[0] == 0
    (row,) = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert float(row["return"]) == result.evaluate(episodes=40, Sigma=0.3, dt=0.01, beta=1).mean
    assert math.isnan(result.evaluate(episodes=1).standard_error)
    with pytest.raises(ValueError, match="has no keyword 'mass'"):
        result.evaluate(mass=2)
