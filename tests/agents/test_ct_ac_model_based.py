import csv
import math
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_model_based as agent
import ct_core
from ct_studies.plots.command import Plot
from custom_envs import ControlAffineSDEEnv

SMALL = {"width": 64, "features": 60, "effort": 0.3}


class Sealed(gym.Env):
    """ds = (s + 2 (a + b)) dt + 0.1 dw. The coefficients are in no attribute and no function."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-50, 50, (1,))
    dt, T, exploration, exp_noise = 0.05, 1.0, "white", 0.1

    def __init__(self, stop_at=20, pay=1.0):
        self.stop_at, self.pay = stop_at, pay

    def reward_rate(self, state, action):
        return -(state[:, 0] ** 2) - 0.1 * action[:, 0] ** 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.ones(1), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        reward = self.pay * float(self.reward_rate(self.state[None], action[None])[0]) * self.dt
        b, w = self.np_random.normal(size=(2, 1)) * 0.1 / math.sqrt(self.dt)
        self.state = self.state + (self.state + 2 * (action + b) + w) * self.dt
        self.steps += 1
        ended = self.steps == self.stop_at
        return self.state.astype(np.float32), reward, ended, False, {"exploration_noise": b}


@pytest.fixture
def sealed(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Sealed-v0", Sealed)
    monkeypatch.setitem(gym.registry, "Sealed-v0", spec)


@pytest.fixture
def train(tmp_path):
    usual = SMALL | {"episodes": 2, "eval_episodes": 100, "runs_dir": tmp_path / "runs"}
    return lambda **flags: agent.train(agent.Args(**usual | flags))


@pytest.mark.usefixtures("sealed")
def test_it_learns_an_env_whose_coefficients_cannot_be_reached(train):
    (result,) = train(env_id="Sealed-v0", beta=0.0, episodes=3)
    a, b, P, cost, dt = 1.05, 0.1, 0.0, 0.0, 0.05  # the discrete Riccati recursion
    for _ in range(20):
        cost += P * (4 * 0.01 + 0.01) * dt
        gain = a * b * P / (0.1 * dt + b * b * P)
        P = dt + a * P * (a - b * gain)
    assert -result.summary["return"] == pytest.approx(P + cost, rel=0.05)
    assert result.policy([[1.0]], 0).item() == pytest.approx(-gain, rel=0.1)
    assert -result.critic([[1.0]], 0).item() == pytest.approx(P + cost, rel=0.15)

    model = ct_core.load_run(result.folder).model
    assert model.drift([[0.5]]).item() == pytest.approx(0.5, abs=0.2)
    assert model.control_matrix([[0.5]]).item() == pytest.approx(2, rel=0.05)
    assert model.sigma.item() == pytest.approx(0.1, rel=0.25)
    errors, noise = result.curves["model_error"], 0.1 / math.sqrt(dt)
    assert errors[0] > 3 * noise
    assert errors[-1] == pytest.approx(noise, rel=0.5)


@pytest.mark.parametrize(
    "keywords",
    [
        {"B": -1},
        {"A": 3, "T": 2, "dt": 0.05},
        {"Q": 0, "Qf": 10, "R": 0.1, "observe_time": True},
        {"B": 1e-4, "u_max": 2e5, "exp_noise": 500, "R": 1e-10, "Q": 1e-3},
        {"A": 1, "Q": 1, "R": 0.1, "u_max": math.inf, "continuing": True, "dt": 0.1},
    ],
    ids=["B = -1", "runaway", "terminal cost", "odd units", "continuing"],
)
@pytest.mark.slow
def test_three_episodes_reach_the_optimum_of_a_linear_problem(train, keywords):
    results = train(env_kwargs=keywords, beta=0.5, episodes=3, num_seeds=3)
    assert np.median([result.summary["cost_ratio"] for result in results]) < 1.05


@pytest.mark.slow
def test_where_the_data_cannot_tell_what_control_does_it_does_no_harm(train):
    for result in train(env_id="RadialHJB-v0", data_dim=12, dt=0.1, num_seeds=2):
        assert result.summary["return"] >= 1.01 * result.summary["zero_policy_return"]


@pytest.mark.slow
def test_the_pendulum_swings_up_within_four_episodes(tmp_path):
    flags = {"env_id": "StochasticPendulum-v0", "episodes": 4, "eval_episodes": 200}
    (result,) = agent.train(agent.Args(**flags, runs_dir=tmp_path))
    assert result.summary["score"] > 0.9


@pytest.mark.slow
def test_a_seed_resumes_to_the_same_bits_and_is_the_same_in_a_batch(train, tmp_path):
    flags = {"env_id": "StochasticPendulum-v0", "horizon": 0.8, "episodes": 3, "eval_episodes": 2}
    whole = train(**flags, num_seeds=2)[1]

    def interrupt(run):
        if run.episodes == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), ct_core.observing(interrupt):
        train(**flags, seed=2, runs_dir=tmp_path / "parts")
    (resumed,) = agent.train(agent.Args(resume=list((tmp_path / "parts").iterdir())))
    for name, state in whole.state.items():
        for key, value in state.items():
            own = resumed.state[name][key]
            np.testing.assert_equal(*(x.numpy() if torch.is_tensor(x) else x for x in (own, value)))
    np.testing.assert_equal(resumed.curves, whole.curves)
    policy = ct_core.load_policy(resumed.folder)
    np.testing.assert_equal(policy([[3.0, 0.0]], 0.1), whole.policy([[3.0, 0.0]], 0.1))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"env_id": "Merton-v0"}, "controlled diffusion"),
        ({"env_id": "ct_studies.problems:benchmark/Exit-v0"}, "exits"),
        ({"env_kwargs": {"exploration": "wiener"}}, "'wiener exploration'"),
        ({"env_kwargs": {"A": np.sin}}, "'dynamics in time'"),
        ({"env_id": "Pendulum-v1"}, "reward_rate"),
        ({"env_id": "Sealed-v0", "env_kwargs": {"pay": 2}}, "must change reward_rate"),
        ({"episodes": 3000}, "150,000 steps"),
        ({"data_dim": 150}, "up to 200 states and actions"),
        ({"learning_rate": 0.1}, "--learning-rate"),
    ],
)
@pytest.mark.usefixtures("sealed")
def test_what_it_cannot_learn_from_is_refused_by_name(train, tmp_path, flags, cause):
    with pytest.raises(ct_core.BadInputError, match=cause):
        train(**flags)
    assert not (tmp_path / "runs").exists()


@pytest.mark.usefixtures("sealed")
def test_an_episode_that_ends_early_is_not_taken_for_a_standstill(train):
    with pytest.raises(ct_core.BadInputError, match="ended before T"):
        train(env_id="Sealed-v0", env_kwargs={"stop_at": 7})


@pytest.mark.slow
@pytest.mark.parametrize("integrator", ["euler", "exact"])
def test_the_figure_has_the_learned_drift_beside_the_true_one(train, tmp_path, integrator):
    train(env_kwargs={"A": -20, "Sigma": 0.001}, integrator=integrator, episodes=1, effort=0.01)
    Plot((tmp_path / "runs",), figure="model", out=tmp_path / "model").run()
    rows = list(csv.DictReader((tmp_path / "model.csv").read_text().splitlines()))
    learned, true = (
        np.array([(row["state"], row["drift"]) for row in rows if row["seed"] == seed], float)
        for seed in ("1", "")
    )
    slope = -20 if integrator == "euler" else math.expm1(-20 * 0.02) / 0.02
    np.testing.assert_allclose(true[:, 1], slope * true[:, 0])
    np.testing.assert_allclose(learned, true, atol=0.05)


def test_the_regression_finds_a_curve_only_where_there_is_one():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (400, 1))
    features = np.hstack([x**0, x, np.tanh(x * rng.normal(size=40) + rng.normal(size=40))])
    truth = np.hstack([1 + 2 * x, np.sin(2 * x)])
    kept, mean, roots, noise = agent.regress(features, truth + 0.1 * rng.normal(size=(400, 2)), 2)
    assert not mean[2:, 0].any()
    np.testing.assert_allclose(features[:, kept] @ mean, truth, atol=0.1)
    np.testing.assert_allclose(noise, 0.1 * np.eye(2), atol=0.01)
    least_squares = noise[0, 0] ** 2 * np.linalg.inv(features[:, :2].T @ features[:, :2])
    np.testing.assert_allclose((roots[0] @ roots[0].T)[:2, :2], least_squares, rtol=0.02)


def test_tensorboard_gets_each_update_of_a_short_run(tmp_path, read_events):
    small = {"width": 8, "features": 8, "effort": 0.01, "dt": 0.25}
    (run,) = agent.train(
        agent.Args(episodes=20, eval_episodes=2, score_episodes=0, runs_dir=tmp_path, **small)
    )
    events = read_events(run.folder)
    losses = [tag for tag in events.Tags()["scalars"] if tag.startswith("losses/")]
    assert {len(events.Scalars(tag)) for tag in losses} == {20}


def test_it_follows_a_moving_reference_with_a_noise_for_each_action(tmp_path):
    keywords = {"T": 1.0, "B": [[1, 0.5]], "exp_noise": [0.2, 0.0], "action_names": ["a", "b"]}
    small = {"episodes": 3, "eval_episodes": 100, "width": 64, "features": 20, "runs_dir": tmp_path}
    (run,) = agent.train(agent.Args(env_id="Tracking-v0", env_kwargs=keywords, **small))
    assert run.summary["score"] > 0.95


def test_it_learns_a_users_system_whose_rewards_depend_on_the_time(train, monkeypatch):
    keywords = {"drift": lambda s: -s, "control_matrix": 1, "diffusion": 0.05, "dt": 0.05}
    keywords["reward_rate"] = lambda s, a, t: -((s[:, 0] - 2 * t) ** 2) - 0.1 * a[:, 0] ** 2
    keywords["terminal_reward"] = lambda s, t: -((s[:, 0] - 3 * t) ** 2)
    spec = gym.envs.registration.EnvSpec("Ramp-v0", ControlAffineSDEEnv, kwargs=keywords)
    monkeypatch.setitem(gym.registry, "Ramp-v0", spec)
    (result,) = train(env_id="Ramp-v0", episodes=3)
    assert result.summary["score"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("problem_seed", [73, 100])
def test_it_tames_a_nonlinear_plant_that_runs_away_in_its_first_episodes(tmp_path, problem_seed):
    flags = {"env_id": "RandomSystem-v0", "env_kwargs": {"problem_seed": problem_seed}}
    (run,) = agent.train(agent.Args(**flags, episodes=8, eval_episodes=200, runs_dir=tmp_path))
    assert run.summary["zero_policy_return"] < 500 * run.summary["optimal_return"]
    assert run.summary["cost_ratio"] < 1.2
