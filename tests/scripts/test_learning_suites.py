import gymnasium as gym
import numpy as np
import pytest
import scipy.io

import ct_core
import custom_envs
from benchmarks import learning_suites as suites
from benchmarks import trials
from benchmarks.command import Benchmark
from benchmarks.linear_plants import linear_plant
from benchmarks.trials import Target, Trial
from ct_core.envs import make_problem
from ct_core.storage import import_agent


def runs_with(figure, values, returns=(-1, -1, -1)):
    pairs = zip(values, returns, strict=True)
    return [{"return": J, "zero_policy_return": -2, figure: value} for value, J in pairs]


@pytest.fixture
def table(capsys, monkeypatch):
    """The rows that a benchmark prints, by name and column."""
    in_process = "ct_studies.sweep.running.run_on_pool"
    monkeypatch.setattr(in_process, lambda jobs, *_: [(job, job()) for job in jobs])

    def measure(*names, **flags):
        Benchmark(names, **flags).run()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    return measure


def median_in(cell):
    return float(cell.split()[0])


@pytest.mark.parametrize(
    ("target", "values", "figures", "met"),
    [
        (Target("cost_ratio", 1.1), [1.0, 1.1, 3], (1.1, 3), True),
        (Target("cost_ratio", 1.1), [1.0, 1.2, 3], (1.2, 3), False),
        (Target("cost_ratio", 1.03, 1.2), [1.0, 1.02, 1.3], (1.02, 1.3), False),
        (Target("cost_ratio", 1.03, 1.4), [1.0, 1.02, 1.3], (1.02, 1.3), True),
        (Target("cost_ratio", 1.03, 2), [1.0, 1.02, None], (1.02, np.inf), False),
        (Target("score", 0.95), [1, 0.94, 0.5], (0.94, 0.5), False),
        (Target("score", 0.98, 0.8), [1.0, 0.99, 0.85], (0.99, 0.85), True),
        (Target("score", 0.98, 0.8), [1.0, 0.99, 0.75], (0.99, 0.75), False),
        (Target("score", 0.98), [None] * 3, None, None),
    ],
)
def test_a_target_bounds_the_median_run_and_maybe_the_worst(target, values, figures, met):
    runs = runs_with(target.figure, values)
    assert trials.median_and_worst(runs, target.figure) == figures
    assert target.is_met(runs, {}) is met


@pytest.mark.parametrize("worst", [-3, None])
def test_a_run_that_diverged_or_is_below_the_zero_policy_fails_a_target(worst):
    runs = runs_with("cost_ratio", [1, 1, 1], returns=(-1, -1, worst))
    assert Target("cost_ratio", 1.1).is_met(runs, {}) is False


@pytest.mark.parametrize(("median", "met"), [(1500, False), (1501, True)])
def test_td3_must_reach_the_median_that_ppo_has_in_the_same_time(median, met):
    race = suites.race()
    trial = race["Hopper-v5"]
    _, target = trial.targets
    (rival,) = target.rivals
    assert race[rival].agent == "ppo"
    assert race[rival].flags["cpu_limit"] == trial.flags["cpu_limit"] == 300
    others = {rival: runs_with(target.figure, [5, 1501, 8000])}
    assert target.is_met(runs_with(target.figure, [0, median, 9000]), others) is met


def test_every_built_in_env_has_a_target_that_can_be_posed():
    posed = [*suites.solve().values(), *suites.research(None).values()]
    posed += suites.sensors().values()
    ids = {make_problem(ct_core.CommonArgs(**trial.problems()[0])).spec.id for trial in posed}
    assert set(custom_envs.BUILT_IN_SYSTEMS) - ids == {"Merton-v0"}  # which it refuses


def test_every_safeguard_in_an_ablation_is_a_flag_of_its_agent():
    for name, safeguards in suites.SAFEGUARDS.items():
        Args = import_agent(suites.AGENTS[name]).Args
        for words, flags in safeguards.items():
            assert ct_core.parse_flags(Args, words.split()) == Args(**flags) != Args()


def test_the_random_linear_plants_are_unstable_stiff_and_badly_scaled():
    plants = [gym.make("LQRd-v1", **linear_plant(seed)).unwrapped for seed in range(3)]
    rates = [np.linalg.eigvals(plant.A).real for plant in plants]
    assert all(own.max() > 0 for own in rates)
    assert min(own.min() for own in rates) < -100
    assert max(np.linalg.cond(plant.Sigma) for plant in plants) > 100


def test_an_unknown_problem_or_a_missing_extra_is_refused(monkeypatch):
    with pytest.raises(ct_core.BadInputError, match="'d=9' is not one of paper "):
        Benchmark(("solve",), problems=("d=9",)).run()
    monkeypatch.setattr(custom_envs.rendering, "find_spec", lambda name: None)
    with pytest.raises(ct_core.BadInputError, match=r"\[peers\]"):
        Benchmark(("search",)).run()


def test_the_median_episode_of_a_resting_policy_against_its_closed_form(table, monkeypatch):
    """Without noise, ds = a dt and the cost s^2 + a^2 have the optimum tanh(T), and rest has T."""
    plant = {"env_kwargs": {"A": 0, "Q": 1, "R": 1, "Sigma": 0, "exp_noise": 1e-6}, "beta": 0}
    flags = {"episodes": 4, "eval_episodes": 2}
    trial = Trial("ct_ac_martingale", lambda: [plant], flags, [Target("cost_ratio", 1.01)], True)
    monkeypatch.setattr(suites, "unseen", lambda: {"rest": trial})
    row = table("unseen", width=16, num_seeds=2)["rest"]
    assert median_in(row["cost ratio"]) == pytest.approx(1 / np.tanh(1), rel=0.01)
    assert (row["runs"], row["met"], row["yardstick"]) == ("2", "NO", "exact")


@pytest.mark.slow
def test_an_ablation_trains_with_and_without_each_flag(table, monkeypatch):
    monkeypatch.setitem(suites.ABLATED, "martingale", {"paper": 240})
    monkeypatch.setitem(suites.SAFEGUARDS, "martingale", {"frozen": {"learning_rate": 0}})
    rows = table("ablation", problems=("martingale",), width=64)
    whole, frozen = (median_in(row["cost ratio"]) for row in rows.values())
    assert whole < 1.1
    assert frozen == pytest.approx(308.69 / 13.931, rel=0.02)  # the zero policy's


@pytest.mark.slow
def test_a_suite_takes_a_folder_of_plants(table, tmp_path):
    scipy.io.savemat(tmp_path / "tiny.mat", {"A": -1, "B2": 1, "C1": [[1], [0]], "D12": [[0], [1]]})
    row = table("model", width=64, num_seeds=1, problems=("tiny",), plants=tmp_path)["tiny"]
    env = gym.make("LQRd-v1", A=-1, Q=1, R=1, integrator="exact")
    optimum = custom_envs.optimal_control(env).expected_return
    assert median_in(row["return"]) == pytest.approx(optimum, rel=0.03)


@pytest.mark.slow
def test_the_search_trains_each_candidate(table, monkeypatch):
    monkeypatch.setattr(suites, "_tuning_problems", lambda: [{"horizon": 0.04}])
    rows = table("search", problems=("crossq",))
    assert [name == "crossq/none" for name in rows] == [True, False, False]
    assert all(-1 <= float(row["mean score"]) <= 1.01 for row in rows.values())
