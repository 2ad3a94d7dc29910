"""A reported return is the policy's own, and a score is given only where it means something."""

import json
import re
import signal

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ct_ac_martingale
import ct_core
from ct_core import scoring
from ct_core.envs import make_problem
from ct_core.scoring import Scorer
from ct_core.support import evaluation_seed, terminal
from custom_envs import DivergenceError, LQRdEnv, evaluate_policy, optimal_control, register_system

DOUBLE_INTEGRATOR = {"A": [[0, 1], [0, 0]], "B": [0, 1], "u_max": np.inf}
# Two lightly damped floors, and an actuator too weak to matter.
BUILDING = {"A": [[0, 0, 1, 0], [0, 0, 0, 1], [-4000, 2000, -2, 1], [2000, -2000, 1, -1]]}
BUILDING |= {"B": [0, 0, 0.01, 0], "Q": 1, "R": 1, "u_max": np.inf}


def score(policy, episodes=1000, **flags):
    problem = make_problem(ct_core.CommonArgs(**{"beta": 0.1} | flags))
    summary = Scorer(problem, episodes).scored(1, 0, 0.0, policy)
    return summary, " ".join(summary["notes"])


@pytest.mark.slow
def test_where_rare_escapes_dominate_returns_are_plain_and_there_is_no_score():
    plant = {"A": 5, "u_max": 5, "x0_mean": 0, "Sigma": 0.4, "T": 5, "R": 1, "dt": 0.05}
    scorer = Scorer(make_problem(ct_core.CommonArgs(env_kwargs=plant, integrator="euler")), 1000)
    for gain, expected in ((20, -30.4), (10, -42.8)):
        summary = scorer.scored(1, 0, 0.0, lambda s, t, gain=gain: -gain * s)
        assert summary["return"] == pytest.approx(expected, rel=0.05)
        assert summary["score"] is summary["cost_ratio"] is summary["optimal_return"] is None
        assert "rare escapes dominate" in summary["notes"][0]


def test_beside_an_optimum_that_cannot_be_played_returns_are_as_they_are():
    def policy(s, t):
        return -s @ [[30], [10]]

    plant = DOUBLE_INTEGRATOR | {"Q": [[100, -10], [-10, 1]], "R": 0, "T": 2}
    (summary, notes), plain = (
        score(policy, env_kwargs=plant),
        evaluate_policy(LQRdEnv(**plant), policy),
    )
    assert summary["return"] == pytest.approx(plain.mean, abs=6 * plain.standard_error)
    assert (summary["oracle_exact"], summary["score"]) == (False, None)
    assert "float32" in notes


def test_an_indefinite_cost_has_a_score_and_no_cost_ratio():
    plant = DOUBLE_INTEGRATOR | {"Q": [[1, 1.1], [1.1, 1]], "R": 1}
    summary, notes = score(lambda s, t: -s[:, 1:], env_kwargs=plant)
    assert (summary["score"] is None, summary["cost_ratio"]) == (False, None)
    assert "Q is indefinite" in notes


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["linearized", "martingale"])
def test_where_control_barely_helps_a_run_gives_the_cost_ratio_alone(agent, command):
    flags = "--env-kwargs", json.dumps(BUILDING), "--width", 32, "--episodes", 8
    which = {"agent": ct_ac_martingale} if agent == "martingale" else {}
    status, out, _ = command(*flags, "--integrator", "exact", "--learning-rate", 1e-6, **which)
    row = next(line.split() for line in out.splitlines() if "finished" in line)
    assert (status, row[-2], float(row[-1])) == (0, "-", pytest.approx(1, abs=0.01))
    assert "control barely helps" in out
    assert "Euler" not in out


def test_a_run_on_an_oscillating_plant_says_which_problem_it_solved(command):
    status, out, _ = command("--env-kwargs", json.dumps(BUILDING), "--width", 32, "--episodes", 5)
    (line,) = [line for line in out.splitlines() if line.startswith("The problem")]
    assert status == 0
    for part in ("dt = 0.02", "T = 1", "beta = 0.1", "actions from", "integrator = exact"):
        assert part in line


@pytest.mark.slow
def test_a_constant_in_the_reward_and_its_unit_change_no_score():
    def ones(s):
        return np.ones((len(s), 1, 1))

    scores = []
    for index, (constant, unit) in enumerate([(0, 1), (1e6, 1), (-5e-9, 1e-9)]):
        register_system(
            env_id := f"Shifted{index}-v0",
            **{"drift": np.zeros_like, "control_matrix": ones, "diffusion": ones, "dt": 0.2},
            reward_rate=lambda s, a, c=constant, u=unit: c - u * (s**2 + a**2)[:, 0],
        )
        scores.append(score(lambda s, t: -s / 2, 200, env_id=env_id)[0]["score"])
    assert scores == pytest.approx([scores[0]] * 3, rel=1e-4)


@pytest.mark.parametrize("fault", ["a weak policy", "too high a claim"])
def test_a_wrong_oracle_is_called_wrong_and_no_seed_keeps_a_score(
    fault, train, monkeypatch, capsys
):
    def wrong(env, beta):
        if fault == "a weak policy":  # its claim is what that policy earns
            oracle = optimal_control(LQRdEnv(u_max=1), beta)
        else:
            oracle = optimal_control(env, beta)
            oracle.expected_return += 5
        return oracle

    monkeypatch.setattr(scoring, "optimal_control", wrong)
    results = train(width=256, episodes=30, num_seeds=2)
    assert "the oracle was wrong" in capsys.readouterr().out
    for folder, summary in ((result.folder, result.summary) for result in results):
        assert summary["score"] is summary["cost_ratio"] is summary["optimal_return"] is None
        plain = evaluate_policy(LQRdEnv(), ct_core.load_policy(folder))
        assert summary["return"] == pytest.approx(plain.mean, rel=0.1)


def test_a_score_is_withdrawn_when_a_later_policy_beats_the_oracle(monkeypatch):
    monkeypatch.setattr(scoring, "optimal_control", lambda *_: optimal_control(LQRdEnv(u_max=1)))
    scorer = Scorer(make_problem(ct_core.CommonArgs()), 50)
    first = scorer.scored(1, 0, 0.0, lambda s, t: -s / 2)
    assert 0 < scorer.revised(first)["score"] < 1
    scorer.scored(2, 0, 0.0, lambda s, t: -20 * s)
    assert scorer.revised(first)["score"] is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::custom_envs.ProblemWarning")
@given(data=st.data())
def test_a_reported_return_agrees_with_plain_monte_carlo(linear_problems, data):
    problem = make_problem(ct_core.CommonArgs(env_kwargs=data.draw(linear_problems)))
    scorer, strength = Scorer(problem, 300), data.draw(st.sampled_from([0, 0.5, 1]))

    def policy(s, t):
        idle = np.zeros((len(s), problem.sizes.action_dim))
        return strength * scorer_policy(s, t) if scorer_policy else idle

    scorer_policy = scorer.oracle and scorer.oracle.policy
    try:
        summary = scorer.scored(1, 0, 0.0, policy)
        plain = evaluate_policy(problem.env, policy, 0.1, 1000, seed=7)
    except DivergenceError:
        return
    error = np.hypot(plain.standard_error, summary["return_standard_error"])
    assert abs(summary["return"] - plain.mean) <= 5 * error
    assert summary["return"] <= 0


def test_the_look_before_training_is_small_and_ctrl_c_stops_the_scoring(
    small_args, monkeypatch, tmp_path, train
):
    sizes, steps = [], []

    class Interrupted(scoring.SameEpisodes):
        def __init__(self, env, beta, episodes, seed):
            super().__init__(env, beta, episodes, seed)
            self.episodes = episodes

        def evaluate(self, policy):
            def interrupting(s, t):
                steps.append(t)
                if len(steps) == 3:
                    signal.raise_signal(signal.SIGINT)
                return policy(s, t)

            sizes.append(self.episodes)
            return super().evaluate(interrupting if self.episodes > 1000 else policy)

    monkeypatch.setattr(scoring, "SameEpisodes", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(eval_episodes=10**6)
    assert (sizes, len(steps)) == ([1000, 1000, 10**6], 3)
    (folder,) = (tmp_path / "runs").iterdir()
    summary = train(resume=[folder], eval_episodes=8)[0].summary
    assert (summary["status"], summary["episodes"]) == ("finished", 3)


def test_long_work_shows_its_progress_in_a_log_too(train, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "FIRST_SIGN", 0.001)
    monkeypatch.setattr(terminal, "BETWEEN_SIGNS", 0.01)
    train(eval_episodes=3000)
    assert "Scoring seed 1: " in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("nominal", "held"), [(None, 2.6), (1.2, 1.2)])
def test_a_score_starts_from_the_nominal_action_or_else_the_best_constant(train, nominal, held):
    # Without noise, s_k = a + (2.6 - a) 0.9^k under a constant action a.
    keywords = {"A": -1, "Q": 1, "setpoint": 2.6, "x0_mean": 2.6, "Sigma": 0, "exp_noise": 0}
    keywords |= {"u_min": 1, "u_max": 3, "u_nominal": nominal, "integrator": "euler"}
    summary = train(env_kwargs=keywords, dt=0.1, beta=0)[0].summary
    assert summary["zero_policy_action"] == pytest.approx([held], abs=0.01)
    cost = sum(0.1 * ((2.6 - held) * (1 - 0.9**k)) ** 2 for k in range(10))
    assert summary["zero_policy_return"] == pytest.approx(-cost, abs=1e-4)


@pytest.fixture(scope="module", params=[True, False], ids=["costs", "rewards"])
def maglev(request):
    """A ball under a magnet, which even the best policy drops now and then."""

    def pull(s):
        return np.stack([0 * s[:, 0], -9.81e-4 / np.maximum(s[:, 0], 0.002) ** 2], 1)[..., None]

    register_system(
        "Maglev-v0",
        drift=lambda s: np.stack([s[:, 1], 9.81 + 0 * s[:, 0]], 1),
        control_matrix=pull,
        diffusion=[0, 0.002],
        reward_rate=lambda s, a: -(((s[:, 0] - 0.01) / 0.001) ** 2) - (a[:, 0] - 1) ** 2,
        rewards_are_costs=request.param,
        **{"x0_mean": [0.011, 0], "u_min": 0, "u_max": 4, "u_nominal": 1, "dt": 0.005, "T": 0.25},
    )
    problem = make_problem(ct_core.CommonArgs(env_id="Maglev-v0"))
    del gym.registry["Maglev-v0"]
    return Scorer(problem, 4000), problem


@pytest.mark.slow
def test_runaways_are_left_out_of_a_run_as_of_its_yardstick(maglev):
    scorer, problem = maglev
    summary = scorer.scored(1, 0, 0.0, policy := scorer.oracle.policy)
    returns = evaluate_policy(problem.env, policy, episodes=4000, seed=evaluation_seed(1)).returns
    is_dropped = returns < -5
    assert returns.mean() < 10 * np.median(returns)
    assert summary["return"] == summary["optimal_return"]
    assert summary["return"] == pytest.approx(returns[~is_dropped].mean(), rel=0.02)
    assert summary["score"] == 1
    shares = re.findall(r"([\d.]+)%", summary["notes"][-1])
    assert list(map(float, shares)) == pytest.approx([100 * is_dropped.mean()] * 2, abs=0.1)
    assert scorer.evaluate(policy, evaluation_seed(1)).mean == summary["return"]
    assert "may be off" not in " ".join(summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 1])
def test_a_policy_that_often_drops_the_ball_late_is_charged_for_it(maglev, share):
    scorer, _ = maglev

    def policy(s, t):
        is_dropped = (np.arange(len(s)) < share * len(s)) & (t > 0.15)
        return scorer.oracle.policy(s, t) * ~is_dropped[:, None]

    summary = scorer.scored(1, 0, 0.0, policy)
    assert summary["score"] > 0.95
    notes = " ".join(summary["notes"])
    assert "They count in every return" in notes
    assert summary["return"] < summary["optimal_return"] < -1  # the usual episode has -0.15
    assert ("Seed 1 has failed" in notes) == (share == 1)


def test_a_score_near_1_at_several_times_the_optimal_cost_is_called_far_off():
    summary, notes = score(lambda s, t: -6 * s, 50)
    assert (summary["score"] > 0.9, 2 < summary["cost_ratio"] < 10) == (True, True)
    assert f"far from the optimum: its cost is {summary['cost_ratio']:.1f} times" in notes
    assert score(lambda s, t: -40 * s, 50)[1] == ""


def test_a_best_known_yardstick_does_not_show_that_control_cannot_help(monkeypatch):
    def idle(env, beta):
        oracle = optimal_control(LQRdEnv(u_max=1e-9), beta)
        oracle.kind, oracle.exact, oracle.grid_error = "best_known", False, 0.15
        return oracle

    monkeypatch.setattr(scoring, "optimal_control", idle)
    summary, notes = score(lambda s, t: -20 * s, 50)
    assert (summary["score"], "There may well be one" in notes) == (None, True)
    assert not re.search(r"barely helps|may be off|\+-", notes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"dt": 0.005}, "exp_noise = 0.05 (which adds about 0.71 to each action)"),
        ({"data_dim": 2, "env_kwargs": {"exp_noise": [0, 2]}}, "exp_noise = (0, 2)"),
        ({"exploration_noise": 0}, "no exploration noise"),
        ({"env_id": "Pendulum-v1", "exploration_noise": 0.1}, "in training only"),
    ],
)
def test_the_line_that_states_the_problem_has_its_exploration_noise(flags, words):
    assert words in str(make_problem(ct_core.CommonArgs(**flags)))


def test_a_continuing_problem_plays_each_policy_beyond_its_episode(train):
    keywords = {"A": -1, "Q": 1, "R": 1, "Sigma": 0, "exp_noise": 0, "continuing": True}
    (run,) = train(env_kwargs=keywords, beta=2, horizon=0.1, episodes=1)
    assert run.summary["zero_policy_return"] == pytest.approx(-1 / (2 + 2), rel=0.05)
