import math
from dataclasses import replace

import gymnasium as gym
import pytest
import scipy.io

import custom_envs
from benchmarks import command as benchmark
from benchmarks import martingale_suites, measurement, research_suite
from benchmarks.targets import TARGETS, Target, Verdict
from ct_core import BadInputError, CommonArgs
from ct_core.envs import make_problem
from ct_studies.problems import PROBLEMS


@pytest.mark.parametrize(
    ("figure", "bound", "seeds", "verdict"),
    [
        ("cost_ratio", 1.1, [(1.0, 1), (1.1, 0.9), (3, 0.5)], (1.1, 3, 0, True)),
        ("cost_ratio", 1.1, [(1.0, 1), (1.2, 0.9), (3, 0.5)], (1.2, 3, 0, False)),
        ("cost_ratio", 1.1, [(1.0, 1), (1.0, 1), (30, -0.1)], (1.0, 30, 1, False)),
        ("cost_ratio", 1.1, [(1.0, 1), (1.0, 1), (None, None)], (1.0, math.inf, 1, False)),
        ("score", 0.95, [(None, 1), (None, 0.96), (None, 0.5)], (0.96, 0.5, 0, True)),
        ("score", 0.95, [(None, 1), (None, 0.94), (None, 0.5)], (0.94, 0.5, 0, False)),
    ],
)
def test_a_target_needs_its_median_and_every_seed_above_zero(figure, bound, seeds, verdict):
    summaries = [
        {"cost_ratio": ratio, "score": score, "return": score, "zero_policy_return": 0}
        for ratio, score in seeds
    ]
    assert Target(1, bound, figure).judge(summaries) == Verdict(*verdict)


def test_every_built_in_env_has_a_target_that_can_be_posed():
    names = [target.problem or name for name, target in TARGETS.items()] + [*research_suite.CASES]
    ids = {make_problem(CommonArgs(**PROBLEMS[name])).spec.id for name in names}
    assert research_suite.FEW_EPISODES.keys() <= PROBLEMS.keys()
    assert set(custom_envs.BUILT_IN_SYSTEMS) - ids == {"Merton-v0"}  # which it refuses


def test_the_suites_print_what_they_measured(monkeypatch, capsys):
    def measure_briefly(args):
        return measurement._measure_here(replace(args, episodes=4, eval_episodes=8), False)

    monkeypatch.setattr(martingale_suites, "measure", measure_briefly)
    suites = ("solve", "memory")
    benchmark.Benchmark(suites, width=8, num_seeds=1, problems=("paper",)).run()

    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    (solved,) = (row[1:] for row in rows if row[:1] == ["paper"])
    assert (solved[1], solved[5]) == ("cost ratio 1.02", "NO")
    assert float(solved[2]) > 10  # after one update
    assert [row[0] for row in rows if len(row) == 3][2:] == ["50", "500", "5,000"]


def test_an_unknown_problem_or_a_missing_extra_is_refused(monkeypatch):
    with pytest.raises(BadInputError, match="'d=9' is not one of paper "):
        benchmark.Benchmark(("solve",), problems=("d=9",)).run()
    monkeypatch.setattr(custom_envs.rendering, "find_spec", lambda name: None)
    with pytest.raises(BadInputError, match=r"\[peers\]"):
        benchmark.Benchmark(("search",)).run()


def test_the_research_suite_takes_a_folder_of_plants(tmp_path, monkeypatch, capsys):
    scipy.io.savemat(tmp_path / "tiny.mat", {"A": -1, "B2": 1, "C1": [[1], [0]], "D12": [[0], [1]]})
    monkeypatch.setattr(research_suite, "EPISODES", 4)
    monkeypatch.setattr(
        research_suite, "measure", lambda args: measurement._measure_here(args, False)
    )
    benchmark.Benchmark(
        ("research",), width=8, num_seeds=1, problems=("tiny",), plants=tmp_path
    ).run()
    (row,) = (line.split("|") for line in capsys.readouterr().out.splitlines() if "tiny" in line)
    env = gym.make("LQRd-v1", A=-1, Q=1, R=1, integrator="exact")
    assert float(row[3]) == pytest.approx(custom_envs.optimal_control(env).expected_return)
    assert (row[4].strip(), row[8].strip()) == ("exact", "NO")  # after one update
