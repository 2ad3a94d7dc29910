import csv
import math
import shutil
import types

import numpy as np
import pytest
import scipy.io
from scipy.io import savemat

import ct_core
import custom_envs
from ct_core.envs import make_problem
from ct_studies.intervals import median
from ct_studies.leaderboard import standings, suite
from ct_studies.problems import PROBLEMS, plants


def test_every_built_in_system_has_a_budget():
    ids = {
        PROBLEMS[name].get("env_id", "LQRd-v1") for name in suite.EPISODES | suite.OTHER_EPISODES
    }
    assert ids == set(custom_envs.BUILT_IN_SYSTEMS)


@pytest.mark.parametrize(("count", "ends"), [(5, (1, 5)), (10, (2, 9)), (20, (6, 15))])
def test_the_medians_interval_is_the_sign_tests(count, ends):
    assert median(np.arange(count, 0, -1)) == ((count + 1) / 2, *ends)


@pytest.mark.parametrize(
    ("scores", "status", "expected"),
    [
        ([0.1, 0.95, 0.5, 0.91, math.nan, 0.92], "finished", 40),
        ([0.1, 0.2, 0.95], "finished", 30),
        ([0.1, 0.2, 0.95], "diverged", math.inf),
        ([], "diverged", math.inf),
    ],
)
def test_a_goal_counts_once_it_is_confirmed(scores, status, expected):
    columns = {"score": np.array(scores), "episode": 10.0 * np.arange(1, len(scores) + 1)}
    run = types.SimpleNamespace(scores=columns, status=status)
    assert standings.effort(run, 0.9, "episode") == expected


def test_it_ranks_a_users_agent_on_a_users_plant_and_resumes(ticks, tmp_path, root, monkeypatch):
    monkeypatch.setattr(
        "ct_studies.sweep.running.run_on_pool", lambda jobs, *_: [(job, job()) for job in jobs]
    )
    monkeypatch.setattr(
        suite, "budget", lambda *_: {"episodes": 8, "width": 8, "eval_episodes": 32}
    )
    shutil.copy(root / "agents" / "ct_ac_martingale.py", tmp_path / "mine.py")
    scipy.io.savemat(tmp_path / "tiny.mat", {"A": 1, "B2": 1, "C1": [[1], [0]], "D12": [[0], [1]]})
    words = (
        "leaderboard",
        "--usual-agents",
        "ct_ac_linearized",
        "--agent",
        "mine.py",
        "--plants",
        ".",
    )
    words += "--problems", "tiny", "Merton-v0", "--num-seeds", 1, "--out", "board"
    status, out, _ = ticks(*words)
    assert (status, "mine on Merton-v0 refuses" in out) == (0, True)
    with (tmp_path / "board" / "leaderboard.csv").open() as stream:
        rows = {(row["problem"], row["agent"]): row for row in csv.DictReader(stream)}
    (run,) = ct_core.load_runs(*tmp_path.glob("board/agent-mine_seed-1__*"))
    assert float(rows["tiny", "mine"]["score"]) == run.summary["score"]
    assert (len(rows), rows["Merton-v0", "mine"]["score"]) == (4, "")
    assert (tmp_path / "board" / "leaderboard.png").stat().st_size
    assert "4 cells, of which 3 are done" in ticks(*words)[1]


@pytest.mark.parametrize("flags", [("--problems", "d=9"), ("--cpu-limit", 0), ("--plants", "none")])
def test_a_bad_flag_is_named_before_anything_is_written(ticks, tmp_path, flags):
    status, _, error = ticks("leaderboard", *flags)
    assert (status, flags[0] in error, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("key", ["B", "B2"])
def test_a_plants_control_matrix_may_have_either_name(tmp_path, key):
    savemat(tmp_path / "one.mat", {"A": -1, key: 3, "B1": 9, "C1": [[1], [0]], "D12": [[0], [1]]})
    args = ct_core.CommonArgs(**plants(tmp_path)["one"])
    assert make_problem(args).env.unwrapped.B == 3
