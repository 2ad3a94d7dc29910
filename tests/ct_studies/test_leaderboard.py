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
from ct_studies.intervals import bootstrapped_mean, median
from ct_studies.leaderboard import overview, standings, suite
from ct_studies.leaderboard.command import Leaderboard
from ct_studies.leaderboard.standings import Contest, Standing
from ct_studies.problems import plants


def test_every_built_in_system_is_in_the_suite():
    entries = (suite.FAMILY | suite.UNSEEN).values()
    ids = {entry.flags.get("env_id", "LQRd-v1") for entry in entries}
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
    columns["cost_ratio"] = np.full(len(scores), math.nan)
    run = types.SimpleNamespace(scores=columns, status=status)
    assert standings.effort(run, 0.9, "episode") == expected


def test_the_bootstraps_interval_is_near_the_normal_one():
    values = np.random.default_rng(0).normal(size=200)
    margin = 1.96 * values.std() / math.sqrt(200)
    expected = values.mean() + np.array([0, -margin, margin])
    assert np.array(bootstrapped_mean(values)) == pytest.approx(expected, abs=0.01)


def standing(contest, agent, *results, seconds=1.0, settings="default"):
    """Each run has a limit of 10 s and a budget of 100 episodes, of which a stopped one has 40."""
    runs = [
        types.SimpleNamespace(
            status="diverged" if result is None else "finished",
            args=types.SimpleNamespace(cpu_limit=10, episodes=100),
            scores={"cpu_seconds": np.array([seconds])},
            summary={
                "score": result,
                "cost_ratio": None,
                "breach_share": None,
                "undiscounted_return": result,
                "zero_policy_undiscounted": -100,
                "episodes": 100 if seconds < 10 else 40,
            },
        )
        for result in results
    ]
    return Standing(contest, agent, runs, settings, "" if runs else "refuses: no")


def test_the_headline_counts_a_refusal_as_0_and_gives_no_result_to_an_unfinished_run():
    found = []
    for race in ("time", "episodes"):
        first, second = (Contest("family", name, race) for name in "ab")
        found += [standing(first, "ct_td3", 1.2, -5, None, 0.6), standing(second, "ct_td3")]
        found += [standing(first, "sac", 0.9, seconds=11), standing(second, "sac", 0.5)]
        found += [standing(own, "crossq", 0.1, seconds=11) for own in (first, second)]
    assert list(overview.headline(overview.overview(found)))[1:] == [
        ("ct_td3", "0.200", "0.200"),
        ("sac", "0.700", "0.500 on 1 of 2"),
        ("crossq", "0.100*", "too slow"),
    ]
    wins = [sentence.partition(":")[0] for sentence in overview.wins_of_peers(found)]
    assert wins == [
        "sac wins on a for equal time",
        "sac wins on b for equal time",
        "sac wins on b for equal episodes",
    ]


def test_a_high_score_at_many_times_the_optimal_cost_has_little_merit():
    contest = Contest("family", "ball", "time")
    found = [standing(contest, "ct_td3", 0.979), standing(contest, "ppo", 0.95)]
    for own, ratio in zip(found, (500, 1.5), strict=True):
        own.runs[0].summary["cost_ratio"] = ratio
    merits = overview.merits(overview.by_contest(found)[contest])
    assert merits == pytest.approx({"ct_td3": 0, "ppo": 0.8239}, abs=1e-4)  # log10(1.5) = 0.1761
    scores = {"score": np.full(2, 0.979), "cost_ratio": np.full(2, 500), "episode": np.ones(2)}
    run = types.SimpleNamespace(scores=scores, status="finished")
    assert standings.effort(run, 0.9, "episode") == math.inf


def test_a_seed_that_breaks_the_limits_counts_as_0_and_does_not_drop_out_of_the_mean():
    contest = Contest("family", "heater", "time")
    found = [standing(contest, "ct_td3", 0.9, 0.8), standing(contest, "sac", 0.7, 0.5)]
    found[0].runs[0].summary |= {"score": None, "breach_share": 0.19}
    found[1].runs[0].summary |= {"breach_share": 0.005}
    merits = overview.merits(overview.by_contest(found)[contest])
    assert merits == pytest.approx({"ct_td3": 0.4, "sac": 0.6})


def test_a_lone_entrant_has_no_merit_where_the_best_agent_sets_the_scale():
    contest = Contest("gymnasium", "Hopper-v5", "time")
    assert overview.merits(overview.by_contest([standing(contest, "ppo", 150)])[contest]) == {}


@pytest.mark.slow
def test_the_solver_is_a_row_on_our_own_envs(in_this_process, tmp_path):
    board = Leaderboard(
        usual_agents=("solver",), problems=("delay", "Pendulum-v1"), num_seeds=1, out=tmp_path
    )
    found = board.standings()
    assert {(own.agent, own.contest.problem) for own in found} == {("solver", "delay")}
    assert min(own.results()[0] for own in found) > 0.95


def test_without_an_optimum_merit_runs_from_the_zero_policy_to_the_best_agent():
    contest = Contest("gymnasium", "Hopper-v5", "time")
    found = [standing(contest, "ct_td3", 900), standing(contest, "ppo", 5000)]
    found += [standing(contest, "ppo", 100, 150, 200, settings="zoo")]  # it won the first seed
    assert overview.merits(overview.by_contest(found)[contest]) == {"ct_td3": 1, "ppo": 0.25}
    assert overview.returns(found)[1] == ("Hopper-v5", "time", "900", "150 (Zoo)")


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(
        "ct_studies.sweep.running.run_on_pool", lambda jobs, *_: [(job, job()) for job in jobs]
    )


@pytest.mark.slow
def test_the_better_of_a_peers_two_settings_gets_the_other_seeds(
    in_this_process, monkeypatch, tmp_path
):
    monkeypatch.setattr(suite, "budget", lambda *_: {"episodes": 8, "horizon": 1.0})
    tiny = {"num_envs": 2, "rollout_steps": 8, "learning_rate": 0.05}
    monkeypatch.setattr(suite, "PUBLISHED", {"ppo": {"Pendulum-v1": tiny}})
    board = Leaderboard(
        usual_agents=("ppo", "ct_q_learning"),
        problems=("Pendulum-v1",),
        races=("episodes",),
        num_seeds=2,
        out=tmp_path,
    )
    worse, better = sorted(board.standings(), key=lambda own: own.results()[0])
    assert {worse.settings, better.settings} == {"default", "zoo"}
    assert (len(worse.runs), len(better.runs)) == (1, 2)


@pytest.mark.slow
def test_it_ranks_a_users_agent_on_a_users_plant_and_resumes(
    in_this_process, ticks, tmp_path, root, monkeypatch
):
    monkeypatch.setattr(
        suite, "budget", lambda *_: {"episodes": 8, "width": 8, "eval_episodes": 32}
    )
    shutil.copy(root / "agents" / "ct_ac_martingale.py", tmp_path / "mine.py")
    scipy.io.savemat(tmp_path / "tiny.mat", {"A": 1, "B2": 1, "C1": [[1], [0]], "D12": [[0], [1]]})
    words = (
        "leaderboard",
        "--usual-agents",
        "Algorithm 1",
        "--agent",
        "mine.py",
        "--plants",
        ".",
    )
    words += "--problems", "tiny", "Merton-v0", "--num-seeds", 1, "--out", "board"
    words += "--races", "episodes"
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
