import math
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ct_core
import custom_envs
from ct_core.sb3 import NativeVecEnv, RecordRun
from ct_core.storage import import_agent
from ct_core.support import evaluation_seed


def quiet(model):
    model.set_logger(Logger(None, []))
    return model


@pytest.mark.parametrize("keywords", [{}, {"continuing": True}])
def test_the_adapter_gives_what_a_dummy_vec_env_gives(keywords):
    keywords |= {"T": 0.06, "x0_std": 1, "observe_time": True}
    ours = NativeVecEnv(gym.make_vec("LQRd-v1", 3, **keywords))
    theirs = DummyVecEnv([lambda: gym.make("LQRd-v1", **keywords)] * 3)
    for envs in (ours, theirs):
        envs.seed(5)
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    for actions in np.random.default_rng(0).normal(size=(7, 3, 1)):
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))


def test_a_run_is_scored_through_its_wrappers_on_the_env_that_it_trained_on(tmp_path):
    def make():
        env = gym.make("LQRd-v1", T=0.2, u_max=7, B=np.array([[2.0]]), observe_time=True)
        return wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    envs = VecNormalize(DummyVecEnv([make] * 2))
    model = quiet(PPO("MlpPolicy", envs, n_steps=20, batch_size=40, n_epochs=2, seed=4))
    model.learn(80, callback=(record := RecordRun(runs_dir=tmp_path, eval_episodes=20)))

    run = ct_core.load_run(record.result.folder)
    assert (run.config["agent"], run.args.seed, run.summary["episodes"]) == ("PPO", 4, 8)
    assert run.config["model_settings"]["n_steps"] == 20
    assert run.curves["episodic_return"].max() < -10  # not the normalised rewards
    as_trained = custom_envs.evaluate_on_observations(
        make(),
        lambda o: model.predict(envs.normalize_obs(o), deterministic=True)[0],
        0.1,
        20,
        evaluation_seed(4),
    )
    assert record.result.evaluate(episodes=20).returns == pytest.approx(
        as_trained.returns, rel=1e-5
    )
    assert len(run.series("score")[0]) == 4


def test_an_off_policy_run_on_another_librarys_env_stops_at_its_episodes(tmp_path):
    model = quiet(TD3("MlpPolicy", gym.make("Pendulum-v1", max_episode_steps=5), buffer_size=99))
    with RecordRun("mine", runs_dir=tmp_path, episodes=3, eval_episodes=4) as record:
        model.learn(1000, callback=record)
    assert (model.num_timesteps, record.result.config["agent"]) == (15, "mine")
    assert record.result.summary["zero_policy_return"] > -5 * 16.3  # the worst reward, five times


def test_a_wrapper_that_changes_what_the_model_sees_is_refused(tmp_path):
    handler, env = (
        signal.getsignal(signal.SIGINT),
        wrappers.NormalizeObservation(gym.make("LQRd-v1")),
    )
    with pytest.raises(ct_core.BadInputError, match="NormalizeObservation"):
        quiet(PPO("MlpPolicy", env)).learn(1, callback=RecordRun(runs_dir=tmp_path / "runs"))
    assert signal.getsignal(signal.SIGINT) is handler
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo", {"rollout_steps": 16}),
        ("sac", {}),
        pytest.param("crossq", {}, marks=pytest.mark.slow),
    ],
)
def test_a_peer_trains_resumes_and_loads(name, flags, tmp_path, monkeypatch):
    agent, models = import_agent(name), []
    make_model = agent.make_model
    monkeypatch.setattr(
        agent, "make_model", lambda *a, **k: models.append(make_model(*a, **k)) or models[-1]
    )
    flags |= {"width": 8, "horizon": 0.26, "u_max": 3.0, "beta": 0.5, "eval_episodes": 8}
    flags |= {"probes": 0, "num_envs": 4, "minibatch": 8}
    (first,) = agent.train(agent.Args(episodes=8, runs_dir=tmp_path, **flags))
    assert (models[0].gamma, models[0].observation_space.shape) == (math.exp(-0.5 * 0.02), (2,))

    seen = models[0].env.normalize_obs(np.array([[0.7, 0.1]], np.float32))
    expected = 3 * models[0].predict(seen, deterministic=True)[0]
    assert ct_core.load_policy(first.folder)([[0.7]], 0.1) == pytest.approx(expected, abs=1e-5)

    (again,) = agent.train(agent.Args(resume=[first.folder], eval_episodes=8))
    assert again.summary["return"] == pytest.approx(first.summary["return"])
    (longer,) = agent.train(agent.Args(resume=[first.folder], episodes=12))
    assert (longer.summary["episodes"], models[-1].num_timesteps) == (12, 12 * 13)
    if name != "ppo":
        old, new = (model.replay_buffer.observations[:25] for model in (models[0], models[-1]))
        np.testing.assert_array_equal(old, new)


def test_the_adapter_refuses_what_it_cannot_do():
    with pytest.raises(TypeError, match="make_vec_env"):
        NativeVecEnv(gym.make_vec("Pendulum-v1", 2))
    with pytest.raises(ValueError, match="set for all"):
        NativeVecEnv(gym.make_vec("LQRd-v1", 2)).set_attr("exp_noise", 0.0, [0])


def noise(sigma):
    return {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, sigma))}


@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [
        (TD3, noise(0.1), noise(0.9)),
        (SAC, {"train_freq": 1}, {"train_freq": 32}),
        (PPO, {"policy_kwargs": {"activation_fn": torch.nn.ReLU}}, {"policy_kwargs": {}}),
    ],
)
def test_models_with_other_settings_are_told_apart(tmp_path, algorithm, first, second):
    def stored(keywords, seed):
        small = {"n_steps": 4, "batch_size": 4} if algorithm is PPO else {"buffer_size": 64}
        env = gym.make("LQRd-v1", dt=0.5)
        model = quiet(algorithm("MlpPolicy", env, seed=seed, **small | keywords))
        with RecordRun(runs_dir=tmp_path, eval_episodes=2, score_episodes=0) as record:
            model.learn(4, callback=record)
        return record.result.config["model_settings"]

    assert stored(first, 1) == stored(first, 2) != stored(second, 1)


@pytest.mark.slow
def test_ppo_that_is_stopped_in_its_second_seed_resumes_to_all_three(command, monkeypatch):
    ppo, learn = import_agent("ppo"), PPO.learn

    def stopped(model, *arguments, **keywords):
        if len(ct_core.load_runs("runs")) == 2:
            signal.raise_signal(signal.SIGINT)
        return learn(model, *arguments, **keywords)

    flags = "--num-seeds", 3, "--episodes", 8, "--dt", 0.25, "--num-envs", 1, "--eval-episodes", 2
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "learn", stopped)
        assert command(*flags, agent=ppo)[0] == 130
    assert (
        command("--resume", *(run.folder for run in ct_core.load_runs("runs")), agent=ppo)[0] == 0
    )
    assert [run.status for run in ct_core.load_runs("runs")] == ["finished"] * 3
