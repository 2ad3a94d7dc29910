import math

import gymnasium as gym
import numpy as np
import pytest

import ct_core
from benchmarks import ablation_suite, unseen_suite
from benchmarks.command import Benchmark
from benchmarks.linear_plants import linear_plant
from benchmarks.unseen_suite import Goal
from ct_core.storage import import_agent


@pytest.mark.parametrize(
    ("figure", "values", "goal", "verdict"),
    [
        ("cost_ratio", [1.0, 1.02, 1.3], Goal(1, 1.03, 1.2), (1.02, 1.3, False)),
        ("cost_ratio", [1.0, 1.02, 1.3], Goal(1, 1.03), (1.02, 1.3, True)),
        ("cost_ratio", [1.0, 1.02, None], Goal(1, 1.03, 2), (1.02, math.inf, False)),
        ("score", [1.0, 0.99, 0.85], Goal(1, 0.98, 0.8), (0.99, 0.85, True)),
        ("score", [1.0, 0.97, 0.85], Goal(1, 0.98, 0.8), (0.97, 0.85, False)),
    ],
)
def test_a_goal_needs_its_median_and_its_worst(figure, values, goal, verdict):
    assert unseen_suite.judged([{figure: value} for value in values], figure, goal) == verdict


def test_the_random_linear_plants_are_unstable_stiff_and_badly_scaled():
    plants = [gym.make("LQRd-v1", **linear_plant(seed)).unwrapped for seed in range(3)]
    rates = [np.linalg.eigvals(plant.A).real for plant in plants]
    assert all(own.max() > 0 for own in rates)
    assert min(own.min() for own in rates) < -100
    assert max(np.linalg.cond(plant.Sigma) for plant in plants) > 100


def test_every_safeguard_in_an_ablation_is_a_flag_of_its_agent():
    for name, study in ablation_suite.STUDIES.items():
        agent = import_agent(unseen_suite.AGENTS[name])
        for words, flags in study.without.items():
            assert (
                ct_core.parse_flags(agent.Args, words.split())
                == agent.Args(**flags)
                != agent.Args()
            )


@pytest.mark.slow
def test_both_suites_print_what_they_measured(monkeypatch, capsys):
    monkeypatch.setitem(unseen_suite.GROUPS["shares"].goals, "martingale", Goal(8, 1.01))
    study = ablation_suite.Study({"paper": 240}, {"--learning-rate 0": {"learning_rate": 0}})
    monkeypatch.setitem(ablation_suite.STUDIES, "martingale", study)
    Benchmark(("unseen",), problems=("martingale/shares",), num_seeds=2).run()
    Benchmark(("ablation",), problems=("martingale",), width=64).run()
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    shares, whole, without = (row for row in rows if row and row[0].startswith("martingale"))
    assert (shares[2], shares[-1]) == ("2", "NO")
    assert float(whole[4]) < 1.1
    assert float(without[4]) == pytest.approx(308.69 / 13.931, rel=0.02)  # the zero policy's
