"""The discount rate belongs to the problem, and a noise matrix has any number of columns."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.io import savemat

from custom_envs import (
    ContinuousTime,
    ControlAffineSDEEnv,
    DoubleWellEnv,
    LQRdEnv,
    evaluate_on_observations,
    evaluate_policy,
    optimal_control,
    read_env_file,
)

FREE = {"Q": 1, "R": 0.1, "u_max": np.inf}


@pytest.mark.parametrize(("T", "beta"), [(1, 0.1), (10, 0.1), (150, 1 / 150)])
def test_the_default_discount_never_discards_the_episode(T, beta):
    env = LQRdEnv(A=0, Q=1, Sigma=0, exp_noise=0, dt=T / 50, T=T)
    expected = -T / 50 * np.exp(-beta * T / 50 * np.arange(50)).sum()
    assert (
        env.beta == ContinuousTime(gym.make("Pendulum-v1", max_episode_steps=20 * T)).beta == beta
    )
    assert evaluate_policy(env, lambda s, t: 0 * s, episodes=1).mean == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.FlattenObservation])
def test_the_env_carries_its_beta(wrap):
    env = gym.make("LQRd-v1", beta=1, Sigma=0, exp_noise=0, **FREE)
    oracle = optimal_control(env)
    assert oracle.expected_return == optimal_control(env, beta=1).expected_return
    assert oracle.expected_return > optimal_control(env, beta=0.1).expected_return
    played = evaluate_policy(wrap(env), lambda s, t: oracle.policy(s, t), episodes=1)
    assert played.mean == pytest.approx(oracle.expected_return, rel=1e-6)
    idle = evaluate_on_observations(wrap(env), np.zeros_like, episodes=1)
    assert idle.mean == evaluate_policy(env, lambda s, t: 0 * s, beta=1, episodes=1).mean


def test_beta_can_be_assigned_and_a_subclass_may_have_its_own():
    class Duffing(DoubleWellEnv):
        def __init__(self, beta=5.0):
            self.beta = beta
            super().__init__(integrator="euler")

    plain, own = LQRdEnv(), Duffing()
    plain.beta = own.beta = 2
    assert (plain.beta, plain.problem_beta, own.beta, own.problem_beta) == (2, 2, 2, 0.1)
    with pytest.raises(ValueError, match="beta must be"):
        LQRdEnv(beta=-1)


def test_a_subclass_keeps_the_space_that_it_set_when_its_step_is_chosen():
    class Boxed(DoubleWellEnv):
        def __init__(self):
            super().__init__(k=30, T=0.1)
            self.observation_space = gym.spaces.Box(-9, 9)

    env = Boxed()
    env.reset(seed=0)
    assert env.integrator == "adaptive"
    assert env.step([0.0])[0] in env.observation_space == gym.spaces.Box(-9, 9)


@pytest.mark.parametrize("wrapper", [gym.wrappers.ClipAction, gym.wrappers.FlattenObservation])
def test_a_continuing_return_goes_on_under_a_wrapper(wrapper):
    env = gym.make("LQRd-v1", A=1, Sigma=1, continuing=True, beta=1, dt=0.1, **FREE)
    policy = optimal_control(env).policy
    plain = evaluate_policy(env, policy, episodes=2)
    assert evaluate_policy(wrapper(env), policy, episodes=2).returns == pytest.approx(
        plain.returns, rel=2e-3
    )
    assert env.unwrapped.steps == 10
    with pytest.raises(ValueError, match="cuts this continuing env off after 10 steps"):
        evaluate_policy(gym.wrappers.TimeLimit(wrapper(env), 10), policy, episodes=2)


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize("integrator", ["euler", "exact", "runge-kutta"])
@pytest.mark.parametrize("Sigma", [[[1, 0], [1, 1], [0, 2]], [[1], [2]], [[1, 2, 2]]])
def test_a_steps_covariance_is_that_of_any_number_of_noises(Sigma, integrator, exploration):
    keywords = {"A": 0, "exp_noise": 0, "integrator": integrator, "exploration": exploration}
    envs = gym.make_vec("LQRd-v1", 4000, Sigma=Sigma, **keywords)
    envs.reset(seed=0)
    states = envs.step(np.zeros(envs.action_space.shape))[0]
    assert np.atleast_2d(np.cov(states.T)) / 0.02 == pytest.approx(
        np.inner(Sigma, Sigma), rel=0.1, abs=0.1
    )


@pytest.mark.parametrize("diffusion", [[[1], [1]], lambda s: np.ones((len(s), 2, 1))])
def test_one_gust_moves_two_states_alike(diffusion):
    env = ControlAffineSDEEnv(
        *(np.negative, [1, 0], diffusion, lambda s, a: -((s[:, 0] - s[:, 1]) ** 2)),
        **{"x0_mean": [0, 0], "exp_noise": 0, "T": 0.2},
    )
    assert evaluate_policy(env, lambda s, t: 0 * s[:, :1], episodes=4).mean == 0


def test_a_saved_column_is_one_noise_and_a_saved_row_is_refused(tmp_path):
    file = tmp_path / "plant.mat"
    plant = {"A": -np.eye(2), "B": [[1], [0]], "Q": [[1, -1], [-1, 1]], "R": 1}
    savemat(file, plant | {"Sigma": [[1], [1]]})
    env = LQRdEnv(**read_env_file(file), x0_mean=0, exp_noise=0)
    assert optimal_control(env, beta=0).expected_return == pytest.approx(0, abs=1e-12)
    savemat(file, plant | {"Sigma": [[1, 1]]})
    with pytest.raises(ValueError, match=r"diag\(Sigma\).*Sigma\(:\)"):
        read_env_file(file)


def test_a_subclass_may_keep_its_own_states_but_not_replace_the_frozen_problem():
    class Remembering(DoubleWellEnv):
        def __init__(self):
            super().__init__()
            self.states = []

    env = Remembering()
    env.states.append(env.reset(seed=0)[0].item())
    assert env.states == [-1]
    with pytest.raises(AttributeError, match="choose another name"):
        env.system = "mine"
