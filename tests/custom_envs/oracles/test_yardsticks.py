"""Exits, controlled diffusions, the systems with yardsticks of their own, and the planner."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

import custom_envs
from ct_core import EnvBatch
from ct_core.envs import make_problem
from custom_envs import NoOracleError, evaluate_policy, optimal_control

EXIT = {"drift": np.zeros_like, "control_matrix": 1.0, "diffusion": 0.6, "exp_noise": 0.8}
EXIT |= {"reward_rate": lambda s, a: -1 - a[:, 0] ** 2 / 2, "exits": lambda s: np.abs(s[:, 0]) >= 1}
EXIT |= {"x0_mean": 0, "dt": 0.1, "u_max": 5}
LQ = {"drift": lambda s: -0.5 * s, "control_matrix": 1.0, "diffusion": 0.1, "u_max": np.inf}
LQ |= {"reward_rate": lambda s, a: -(s**2).sum(axis=1) - 0.1 * (a**2).sum(axis=1), "dt": 0.1}
LQ |= {"integrator": "euler"}


def system(**keywords):
    return gym.make("ControlAffineSDE-v0", **keywords)


@pytest.fixture
def register():
    yield lambda **keywords: custom_envs.register_system("Own-v0", **keywords)
    gym.registry.pop("Own-v0", None)


def test_an_exit_terminates_with_its_own_reward_and_continuing_truncates_with_none():
    calm = EXIT | {"diffusion": 0, "exp_noise": 0, "T": 0.3}
    calm |= {"exit_reward": lambda s: 10 * s[:, 0], "terminal_reward": lambda s: 100 + s[:, 0]}
    for speed, continuing, last in [
        (4, False, (11.1, True, False)),
        (0, False, (99.9, True, False)),
        (0, True, (-0.1, False, True)),
    ]:
        env = system(**calm, continuing=continuing)
        env.reset(seed=0)
        assert [env.step([speed])[1:4] for _ in range(3)][-1] == pytest.approx(last)


def test_agents_meet_the_same_exits_as_the_env_gives(register, small_args):
    register(**EXIT, exit_reward=lambda s: s[:, 0])
    problem = make_problem(small_args(env_id="Own-v0"))
    native = EnvBatch(problem, [1, 2], 8, torch.device("cpu"))
    object.__setattr__(problem, "env", gym.Wrapper(problem.env))
    results = []
    for envs in (native, EnvBatch(problem, [1, 2], 8, torch.device("cpu"))):
        state = envs.reset()
        for _ in envs.times:
            state = envs.advance(state.sign())
        results.append(
            [state, envs.rewards(), envs.played(), envs.terminated, envs.info("exploration_noise")]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert 0.2 < native.played().mean() < 0.9


@pytest.mark.slow
def test_the_optimum_with_an_exit_is_that_of_a_fine_markov_chain():
    edges, actions = np.linspace(-1, 1, 201), np.linspace(-5, 5, 101)
    centres = (edges[1:] + edges[:-1]) / 2
    means = centres[:, None] + 0.1 * actions
    moves = np.diff(stats.norm.cdf(edges, means[..., None], math.sqrt(0.1)))
    value = np.zeros(200)
    for _ in range(20):
        value = (-0.1 * (1 + actions**2 / 2) + moves @ value).max(axis=1)
    oracle = optimal_control(system(**EXIT, T=2), beta=0)
    assert oracle.expected_return == pytest.approx(value[100], rel=3e-3)


@pytest.mark.parametrize(
    ("aversion", "share", "J"),
    [(2, 0.8, -0.94176), (1, 1.6, 0.1), (0.25, 3, math.exp(0.75 * 0.2496875) / 0.75)],
)
def test_mertons_optimum_is_his_formula(aversion, share, J):
    oracle = optimal_control(
        gym.make("Merton-v0", risk_aversion=aversion, dt=0.02 if aversion == 2 else 0.002), 0
    )
    assert oracle.expected_return == pytest.approx(J, abs=1e-4)
    assert oracle.policy([[3.0]], 0.5).item() == pytest.approx(share, abs=0.005)


def test_a_controlled_diffusion_sees_the_clipped_action_without_its_noise():
    keywords = LQ | {"diffusion": None, "control_matrix": 0.0, "u_max": 2, "exp_noise": 5, "T": 0.1}
    envs = gym.make_vec(
        "ControlAffineSDE-v0",
        4000,
        **keywords,
        controlled_diffusion=lambda s, a: a[:, :, None] * [3, 4],
    )
    envs.reset(seed=0)
    assert envs.step(np.full((4000, 1), 7))[0].var() == pytest.approx(2**2 * 25 * 0.1, rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "cost"), [(1, 4.590162), (20, 4.367139), (50, 3.724176)])
def test_the_radial_problem_has_its_published_cost(strength, cost):
    # 4.5901 is Han, Jentzen and E's; all three are integrals over the chi-square law.
    oracle = optimal_control(gym.make("RadialHJB-v0", strength=strength, dt=0.5), beta=0)
    assert (oracle.kind, oracle.expected_return) == ("upper_bound", pytest.approx(-cost, abs=1e-6))


@pytest.mark.parametrize("integrator", ["euler", "exact"])
def test_mixed_copies_are_the_plant_that_they_seem_to_be(integrator):
    part = {"A": [[0, 1], [-2, -1]], "B": [0, 1], "Q": 1, "R": 0.1, "x0_std": 0.5, "u_max": np.inf}
    env = gym.make(
        "MixedCopies-v0", system="LQRd-v1", system_kwargs=part, copies=3, integrator=integrator
    )
    mixed = env.unwrapped
    A = mixed.drift(np.eye(6)).T
    assert np.abs(A).min() > 1e-4
    whole = gym.make(
        "LQRd-v1",
        **part | {"A": A, "B": mixed.control_matrix(np.eye(6))[0]},
        x0_mean=mixed.x0_mean,
        integrator=integrator,
    )
    ours, riccatis, s = optimal_control(env), optimal_control(whole), np.eye(6)
    assert ours.expected_return == pytest.approx(riccatis.expected_return)
    assert ours.policy(s, 0.3) == pytest.approx(riccatis.policy(s, 0.3))
    played = evaluate_policy(env, ours.policy, episodes=500)
    assert played.mean == pytest.approx(ours.expected_return, abs=4 * played.standard_error)


def test_the_planner_finds_the_optimum_of_a_linear_system_that_it_cannot_recognise():
    oracle = optimal_control(system(**LQ, state_dim=3))
    known = optimal_control(
        gym.make("LQRd-v1", state_dim=3, Q=1, R=0.1, dt=0.1, u_max=np.inf, integrator="euler")
    )
    assert (oracle.kind, oracle.bounds[1], oracle.exact) == ("best_known", math.inf, False)
    assert oracle.expected_return == pytest.approx(known.expected_return, abs=2 * oracle.grid_error)
    assert oracle.policy([[2, 0, -1]], 0.2) == pytest.approx(
        known.policy([[2, 0, -1]], 0.2), abs=1e-3
    )


@pytest.mark.slow
def test_the_planner_swings_the_cart_pole_up_and_minds_risk():
    env = gym.make("CartPoleSwingUp-v0", integrator="euler")
    oracle = optimal_control(env)
    assert evaluate_policy(env, oracle.policy, episodes=200).mean > -1.95

    # Merton's problem beside two idle states. A plan without noise would stake all that it may.
    wealth = np.eye(3, 1)
    risky = system(
        drift=lambda s: 0.02 * s,
        control_matrix=lambda s: 0.1 * s[:, :1, None] * wealth,
        controlled_diffusion=lambda s, a: 0.25 * (s[:, :1] * a)[:, None] * wealth,
        reward_rate=lambda s, a: 0 * s[:, 0],
        terminal_reward=lambda s: -1 / np.maximum(s[:, 0], 0.01),
        **{"state_dim": 3, "action_dim": 1, "u_max": 3, "dt": 0.05},
    )
    assert optimal_control(risky, 0).expected_return == pytest.approx(-0.94176, abs=0.02)


@pytest.mark.slow
def test_a_users_yardstick_holds_for_its_own_keywords_and_is_checked(register):
    known = optimal_control(
        gym.make("LQRd-v1", Q=1, R=0.1, dt=0.1, u_max=np.inf, integrator="euler")
    )
    J, both = known.expected_return, {"optimal_policy": known.policy, "optimal_beta": 0.1}
    register(**LQ, **both, optimal_return=J)
    assert optimal_control(gym.make("Own-v0")).bounds == (J, J)
    assert optimal_control(gym.make_vec("Own-v0", 2, dt=0.1)).kind == "exact"
    assert optimal_control(gym.make("Own-v0"), beta=0.2).expected_return > J
    assert optimal_control(gym.make("Own-v0", x0_mean=2)).expected_return < 3 * J
    with pytest.raises(
        NoOracleError, match=r"optimal_return is -0.1, but optimal_policy earns -0.3"
    ):
        optimal_control(system(**LQ, **both, optimal_return=-0.1))
    with pytest.raises(NoOracleError, match="the best policy that we found earns"):
        optimal_control(system(**LQ, optimal_return=-0.5, optimal_beta=0.1))
    with pytest.raises(ValueError, match="give it with optimal_beta"):
        system(**LQ, optimal_return=J)
