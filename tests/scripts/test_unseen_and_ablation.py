import gymnasium as gym
import numpy as np
import pytest

import ct_core
from benchmarks import ablation_suite, unseen_suite
from benchmarks.command import Benchmark
from benchmarks.linear_plants import linear_plant
from benchmarks.targets import Target
from ct_core.storage import import_agent


@pytest.mark.parametrize(
    ("figure", "values", "bounds", "verdict"),
    [
        ("cost_ratio", [1.0, 1.02, 1.3], (1.03, 1.2), (1.02, 1.3, 0, False)),
        ("cost_ratio", [1.0, 1.02, 1.3], (1.03, 1.4), (1.02, 1.3, 0, True)),
        ("cost_ratio", [1.0, 1.02, None], (1.03, 2), (1.02, np.inf, 0, False)),
        ("score", [1.0, 0.99, 0.85], (0.98, 0.8), (0.99, 0.85, 0, True)),
        ("score", [1.0, 0.99, 0.75], (0.98, 0.8), (0.99, 0.75, 0, False)),
    ],
)
def test_a_target_may_bound_the_worst_run(figure, values, bounds, verdict):
    target = Target(1, bounds[0], figure, worst_bound=bounds[1])
    returns = {"return": -1, "zero_policy_return": -2}
    assert target.judge([returns | {figure: value} for value in values]) == verdict


def test_a_run_below_the_zero_policy_fails_a_target_even_without_a_score():
    run = {"return": -3, "zero_policy_return": -2, "score": None, "cost_ratio": 1.0}
    assert Target(1, 1.1).judge([run]) == (1.0, 1.0, 1, False)


def test_the_median_episode_of_a_resting_policy_against_its_closed_form(tmp_path):
    """Without noise, ds = a dt and the cost s^2 + a^2 have the optimum tanh(T), and rest has T."""
    plant = {"A": 0, "Q": 1, "R": 1, "Sigma": 0, "exp_noise": 1e-6}
    agent = import_agent("ct_ac_martingale")
    flags = {"episodes": 4, "width": 16, "eval_episodes": 2, "beta": 0, "runs_dir": tmp_path}
    (result,) = agent.train(agent.Args(env_kwargs=plant, **flags))
    summary = unseen_suite.by_the_median_episode(result)
    assert summary["cost_ratio"] == pytest.approx(1 / np.tanh(1), rel=0.01)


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
    monkeypatch.setitem(unseen_suite.GROUPS["shares"].targets, "martingale", Target(8, 1.01))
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
