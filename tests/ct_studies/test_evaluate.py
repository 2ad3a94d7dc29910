import csv

import gymnasium as gym
import pytest

import ct_core
from ct_studies.evaluate import Evaluate
from custom_envs import evaluate_policy, optimal_control


@pytest.fixture
def evaluate(tmp_path):
    def run(*folders, **flags):
        finished = Evaluate(list(folders), csv=tmp_path / "new/table.csv", **flags).run()
        with (tmp_path / "new/table.csv").open() as stream:
            return finished, list(csv.DictReader(stream))

    return run


def test_on_its_own_env_it_repeats_the_summary(train, evaluate, tmp_path):
    results = train(num_seeds=2, dt=0.1)
    _, rows = evaluate(tmp_path / "runs", results[0].folder, episodes=8)
    for row, result in zip(rows, results, strict=True):
        folder, summary = result.folder, result.summary
        assert row["run"] == str(folder)
        assert float(row["return"]) == pytest.approx(summary["return"], rel=1e-5)
        assert float(row["standard error"]) == pytest.approx(
            summary["return_standard_error"], rel=1e-4
        )


def test_on_a_changed_env(train, evaluate):
    folder = train(dt=0.1, process_noise=0.3, env_kwargs={"A": -1})[0].folder
    changes = {
        "env_kwargs": {"x0_mean": 0.5, "dt": 0.05},
        "process_noise": 0,
        "exploration_noise": 0,
    }
    _, (row,) = evaluate(folder, episodes=2, beta=0.4, **changes)
    env = gym.make("LQRd-v1", A=-1, x0_mean=0.5, dt=0.05, Sigma=0, exp_noise=0)
    expected = evaluate_policy(env, ct_core.load_policy(folder), beta=0.4, episodes=1).mean
    assert float(row["return"]) == pytest.approx(expected, rel=1e-4)
    assert float(row["optimum"]) == optimal_control(env, 0.4).expected_return


def test_a_policy_that_overflows_is_reported(train, evaluate, capsys):
    finished, (row,) = evaluate(
        train()[0].folder, episodes=2, env_kwargs={"A": 1e4, "u_max": 1e999}
    )
    assert (finished, row["return"]) == (False, "")
    assert "diverged here" in capsys.readouterr().out


def test_bad_input_names_the_folder_or_the_flag(train, evaluate):
    folder = train()[0].folder
    for flags, cause in [
        ({"env_kwargs": {"state_dim": 2}}, rf"{folder.name}: its \(d, m\) is \(1, 1\)"),
        ({"env_kwargs": {"mass": 2}}, "no keyword 'mass'"),
        ({"dt": -1}, "--dt"),
        ({"episodes": 1}, "--episodes"),
    ]:
        with pytest.raises(ct_core.BadInputError, match=cause):
            evaluate(folder, **flags)
    (folder / "checkpoint.pt").write_bytes(b"PK")
    with pytest.raises(ct_core.BadInputError, match=f"{folder.name}/checkpoint.pt"):
        evaluate(folder)


def test_a_path_is_never_markup(train, evaluate, tmp_path, capsys):
    train(runs_dir=tmp_path / "a[/x]b\udcff")
    _, (row,) = evaluate(tmp_path / "a[", episodes=2)
    assert "a[/x]b\\udcff" in row["run"]
    assert row["run"] in capsys.readouterr().out


def test_a_policy_can_be_scored_under_another_integrator(train, evaluate):
    folder = train(substeps=3, dt=0.25)[0].folder
    _, (row,) = evaluate(folder, integrator="exact", episodes=2)
    exact = optimal_control(gym.make("LQRd-v1", dt=0.25, integrator="exact"))
    assert float(row["optimum"]) == exact.expected_return
