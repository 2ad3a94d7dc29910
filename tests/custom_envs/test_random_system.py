"""`RandomSystem-v0`: its stated optimum is the optimum, in any dimension and any units."""

import math

import gymnasium as gym
import numpy as np
import pytest

from custom_envs import evaluate_policy, optimal_control


def seeds(quick, total):
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


def make(seed, **keywords):
    return gym.make("RandomSystem-v0", problem_seed=seed, **keywords).unwrapped


def lead(first, second):
    """How much more `first` earns on the same noise, in standard errors."""
    gains = first.returns - second.returns
    return gains.mean() / gains.std() * math.sqrt(len(gains))


def earns_its_optimum(env, seed=0, episodes=200):
    played = evaluate_policy(env, lambda s, t: env.optimal_action(s), episodes=episodes, seed=seed)
    assert played.mean == pytest.approx(env.optimal_return, abs=4 * played.standard_error)
    return played


@seeds(3, 100)
def test_the_optimal_policy_earns_the_optimum_and_no_changed_one_earns_more(seed):
    env = make(seed)
    first = 1000 * seed
    optimal = earns_its_optimum(env, first)
    nudge = np.random.default_rng(seed).normal(size=env.action_dim) * (env.u_max - env.u_min) / 200
    for factor, shift in ((0.85, 0), (1.15, 0), (1, nudge), (1, -nudge)):

        def changed(s, t, factor=factor, shift=shift):
            return env.u_nominal + factor * (env.optimal_action(s) - env.u_nominal) + shift

        assert lead(evaluate_policy(env, changed, episodes=200, seed=first), optimal) < 0


@seeds(3, 100)
def test_both_kinds_of_units_give_a_policy_the_same_cost_ratio(seed):
    ratios = []
    for units in ("plain", "scrambled"):
        env = make(seed, units=units)

        def timid(s, t, env=env):
            return (env.u_nominal + env.optimal_action(s)) / 2

        ratios.append(evaluate_policy(env, timid, episodes=20).mean / env.optimal_return)
    assert ratios[1] == pytest.approx(ratios[0], rel=1e-4)


@seeds(2, 10)
def test_the_value_solves_the_bellman_equation_of_the_envs_own_step(seed):
    env = make(seed, T=make(seed).dt * 5)
    oracle = optimal_control(env)
    envs = gym.make_vec("RandomSystem-v0", 4000, problem_seed=seed, T=env.T)
    state = env.reset(seed=0)[0][None].astype(float)
    envs.reset(seed=1, options={"state": state[0]})
    after, rewards, *_ = envs.step(oracle.policy(state, 0).repeat(4000, axis=0))
    targets = rewards + math.exp(-env.beta * env.dt) * oracle.value(after, env.dt)
    assert oracle.exact
    assert oracle.value(state, 0)[0] == pytest.approx(targets.mean(), abs=4 * targets.std() / 63)


@pytest.mark.parametrize(
    "keywords",
    [
        {"state_dim": 100},
        {"state_dim": 1},
        {"state_dim": 2, "action_dim": 5},
        {"dt": 0.07, "beta": 2.0, "exp_noise": 0.3, "x0_std": 0.4},
        {"exploration": "merged"},
        {"continuing": True, "beta": 3.0},
    ],
)
def test_the_optimum_follows_the_keywords(keywords):
    earns_its_optimum(make(7, units="plain", **keywords), episodes=100)


def test_no_reward_is_positive_and_the_clip_never_binds():
    for seed in range(20):
        envs = gym.make_vec("RandomSystem-v0", 8, problem_seed=seed)
        env = envs.single_env
        state, _ = envs.reset(seed=0)
        for _ in range(env.steps):
            action = env.optimal_action(state)
            state, rewards, *_ = envs.step(action)
            assert (np.abs(action - env.u_nominal) < (env.u_max - env.u_min) / 4).all()
            assert (rewards < 0).all()


@pytest.mark.slow
def test_a_clip_that_binds_makes_it_a_bound():
    assert (
        optimal_control(make(0, units="plain", state_dim=3, u_min=-0.1, u_max=0.1)).kind
        == "upper_bound"
    )


def test_it_has_one_step_only():
    with pytest.raises(ValueError, match="defined by one Euler step"):
        make(0, integrator="runge-kutta")


def with_its_optimum_hidden(env):
    functions = "drift", "control_matrix", "diffusion", "reward_rate", "terminal_reward"
    settings = "x0_mean", "x0_std", "u_min", "u_max", "u_nominal", "exp_noise", "dt", "T", "beta"
    keywords = {name: getattr(env, name) for name in (*functions, *settings, "action_dim")}
    return gym.make("ControlAffineSDE-v0", integrator="euler", **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2])
def test_the_referee_finds_a_hidden_optimum(seed):
    env = make(seed)
    found = optimal_control(with_its_optimum_hidden(env))
    assert found.expected_return == pytest.approx(env.optimal_return, rel=0.05)
