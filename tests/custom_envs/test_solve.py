"""`solve` against closed forms, dynamic programming, and optima that are known by construction."""

import math
import pickle

import gymnasium as gym
import numpy as np
import pytest

import custom_envs
from custom_envs import ControlAffineSDEEnv, evaluate_policy, optimal_control, solve

slow = pytest.mark.slow


def system(**keywords):
    usual = {"drift": np.zeros_like, "control_matrix": 1.0, "diffusion": 0.1, "exp_noise": 0.0}
    usual |= {"reward_rate": lambda s, a: -np.vecdot(s, s) - np.vecdot(a, a), "beta": 0.0}
    return ControlAffineSDEEnv(**usual | keywords)


def returns(env, *policies, episodes=500):
    return [evaluate_policy(env, own, episodes=episodes, seed=5).mean for own in policies]


def cost_ratio(env, **options):
    policies = solve(env, **options).policy, optimal_control(env).policy
    ours, best = returns(env, *policies, episodes=20 if env.unwrapped.steps > 1000 else 200)
    return ours / best


def test_it_finds_the_gains_and_the_cost_of_riccatis_recursion():
    solution = solve(system(drift=lambda s: 2 * s, dt=0.05, integrator="euler"))
    a, dt, P, of_noise = 1.1, 0.05, 0.0, 0.0
    for step in reversed(range(20)):
        of_noise += P * 0.1**2 * dt
        gain = a * P / (1 + dt * P)
        P = dt + a * P * (a - dt * gain)
        actions = solution.policy([[1.0], [0.5]], step * dt)
        assert actions[:, 0] == pytest.approx([-gain, -gain / 2], abs=2e-3)
    assert solution.expected_return == pytest.approx(-P - of_noise, abs=4 * solution.standard_error)
    assert solution.standard_error < 0.01


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"Q": 0, "Qf": 10, "R": 0.1},
        {"B": 1e-4, "u_max": 2e5, "exp_noise": 500, "R": 1e-10, "Q": 1e-3},
        {"A": lambda t: np.sin(5 * t), "Q": 1, "R": 0.1},
        pytest.param({"A": 2, "T": 5}, marks=slow),
        pytest.param({"state_dim": 32}, marks=slow),
        pytest.param({"state_dim": 100, "Q": 1, "R": 0.1, "dt": 0.1}, marks=slow),
        pytest.param({"A": 1, "Q": 1, "R": 0.01, "T": 200, "Sigma": 1, "beta": 0}, marks=slow),
    ],
    ids=["paper", "terminal", "units", "time", "runaway", "d = 32", "d = 100", "10,000 steps"],
)
def test_it_meets_the_linear_theory(keywords):
    assert cost_ratio(gym.make("LQRd-v1", **keywords)) < 1.005


def test_a_continuing_problems_policy_ignores_the_time():
    keywords = {"A": 1, "Q": 1, "R": 0.1, "u_max": math.inf, "dt": 0.1}
    env = gym.make("LQRd-v1", **keywords, continuing=True, beta=0.5)
    solution, oracle = solve(env), optimal_control(env)
    actions = solution.policy([[1.0]] * 3, [0, 0.7, 1e6])
    assert actions[:, 0] == pytest.approx([-oracle.gain().item()] * 3, rel=0.01)
    assert solution.expected_return == pytest.approx(oracle.expected_return, rel=0.02)


@pytest.mark.parametrize("seed", [40, *(pytest.param(seed, marks=slow) for seed in range(41, 46))])
def test_random_nonlinear_problems_in_any_units(seed):
    assert cost_ratio(gym.make("RandomSystem-v0", problem_seed=seed), effort=0.3) < 1.02


def hidden_goal(seed):
    """Its radius is a twentieth to a tenth of its distance. It is smooth for an odd seed."""
    rng = np.random.default_rng(seed)
    distance = math.exp(rng.uniform(math.log(0.5), math.log(8)))
    angle = rng.uniform(0, 2 * math.pi)
    centre = distance * np.array([math.cos(angle), math.sin(angle)])
    radius = distance * rng.uniform(0.05, 0.1)
    height = distance**2 * rng.uniform(10, 40)

    def reward_rate(s, a):
        squares = np.square(s - centre).sum(axis=1) / radius**2
        goal = np.exp(-squares) if seed % 2 else squares < 1
        return height * goal - np.vecdot(s, s) - 0.01 * np.vecdot(a, a)

    noise = radius * rng.uniform(0.05, 0.3)
    env = system(reward_rate=reward_rate, diffusion=noise, x0_mean=[0, 0], dt=0.1)
    return env, lambda s, t: (centre - s) / 0.1


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=slow) for seed in range(2, 12))])
def test_a_hidden_goal_earns_what_heading_straight_for_it_does(seed):
    env, straight = hidden_goal(seed)
    ours, theirs = returns(env, solve(env, effort=0.15).policy, straight)
    assert ours > 0.97 * theirs > 0


@slow
def test_the_yardstick_of_a_far_goal_is_no_false_optimum():
    env, straight = hidden_goal(13)
    assert optimal_control(env).expected_return > 0.97 * returns(env, straight)[0] > 0


@slow
def test_mean_and_variance_get_the_closed_form():
    env = system(
        control_matrix=0.08,
        diffusion=None,
        controlled_diffusion=lambda s, a: 0.2 * a[:, :, None],
        reward_rate=lambda s, a: np.zeros(len(s)),
        terminal_reward=lambda s: -np.square(s[:, 0] - 2),
        u_max=10,
    )
    share = 0.08 / (0.2**2 + 0.08**2 * 0.02)  # which minimises E (X' - 2)^2 over one step
    actions = solve(env).policy([[1.0], [1.4], [0.7]], [0.0, 0.5, 0.9])
    assert actions[:, 0] == pytest.approx(share * np.array([1, 0.6, 1.3]), rel=0.03)


@slow
@pytest.mark.parametrize("env_id", ["DoubleWell-v0", "StochasticPendulum-v0"])
def test_what_no_derivative_sees_comes_near_the_grid(env_id, shared_oracle):
    env = gym.make(env_id)
    policies = solve(env).policy, shared_oracle(env).policy, lambda s, t: np.zeros((len(s), 1))
    ours, best, zero = returns(env, *policies)
    assert (ours - zero) / (best - zero) > 0.97


@slow
def test_it_leaves_by_the_nearer_exit():
    env = system(
        diffusion=1.0,
        reward_rate=lambda s, a: -1 - a[:, 0] ** 2 / 2,
        exits=lambda s: np.abs(s[:, 0]) >= 1,
        x0_mean=0.0,
        T=4.0,
        dt=0.025,
    )
    states = np.array([[-0.6], [0.6]])
    best = math.sqrt(2) * np.tanh(math.sqrt(2) * states)  # by Cole and Hopf's transform
    assert solve(env).policy(states, 0.5) == pytest.approx(best, rel=0.2)


def test_an_angle_is_brought_back_the_shorter_way():
    env = system(reward_rate=lambda s, a: np.cos(s[:, 0]) - a[:, 0] ** 2 / 10, periods=2 * np.pi)
    policy = solve(env, effort=0.1).policy
    assert policy([[1.0]], 0.1).item() < -0.5
    assert policy([[1.0 - 2 * np.pi]], 0.1) == pytest.approx(policy([[1.0]], 0.1), rel=1e-4)


def test_wiener_exploration_is_solved_from_the_plants_state_alone():
    solution = solve(gym.make("LQRd-v1", exploration="wiener"), effort=0.1)
    assert solution.policy([[1.0]], 0).shape == (1, 1)
    assert solution.expected_return > -14  # white noise disturbs more, and its optimum is -13.93


def test_a_seed_fixes_the_result_which_can_be_pickled():
    env = gym.make("ModulatedGain-v0")
    shares = []
    first = solve(env, 0.1, seed=3, progress=shares.append)
    again, other = pickle.loads(pickle.dumps(solve(env, 0.1, seed=3))), solve(env, 0.1, seed=4)
    assert first.expected_return == again.expected_return != other.expected_return
    assert first.policy([[0.3]], 0.2) == again.policy([[0.3]], 0.2)
    assert 0 < shares[0] < shares[-1] <= 1


@pytest.mark.parametrize("keywords", [{"control_matrix": 0.0}, {"x0_mean": 0.0, "diffusion": 0.0}])
def test_where_control_cannot_help_it_does_no_harm(keywords):
    env = system(**keywords)
    ours, zero = returns(env, solve(env, effort=0.2).policy, lambda s, t: 0 * s, episodes=50)
    assert ours >= zero - 1e-12


def test_a_function_that_exists_only_where_episodes_go_is_enough():
    def drift(s):
        assert (np.abs(s) < 3).all()
        return 0 * s

    solution = solve(system(drift=drift, dt=0.05), effort=0.2)
    assert solution.expected_return == pytest.approx(-math.tanh(1), rel=0.05)


def failing(s, a):
    if len(s) > 4:
        raise KeyError("no table")
    return 0 * s[:, 0]


@pytest.mark.parametrize(
    ("keywords", "options", "cause"),
    [
        ({"reward_rate": lambda s, a: s[:, 0], "u_max": math.inf}, {}, "unbounded"),
        ({"reward_rate": failing}, {}, "reward_rate failed .*no table"),
        ({"drift": lambda s: np.sqrt(-s)}, {"effort": 0.1}, "drift is NaN"),
        ({"state_dim": 200}, {}, "up to 300 states and actions"),
        ({}, {"effort": 0}, "effort"),
        ({}, {"effort": 1e6}, "effort must be at most"),
        ({}, {"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_refused_by_its_cause(keywords, options, cause):
    with pytest.raises(ValueError, match=cause):
        solve(system(**keywords), **options)


def test_an_env_without_equations_is_refused():
    with pytest.raises(ValueError, match="not a ControlAffineEnv"):
        solve(gym.make("Pendulum-v1").unwrapped)
    with pytest.raises(ValueError, match="ContinuousTime"):
        solve(custom_envs.ContinuousTime(gym.make("Pendulum-v1")))


def test_a_function_that_fails_wherever_an_action_leads_is_named():
    def drift(s):
        assert (s == 1).all()
        return 0 * s

    with pytest.raises(custom_envs.CoefficientError, match="drift failed"):
        solve(system(drift=drift, diffusion=0.0, integrator="euler"), effort=0.1)


@slow
def test_a_grid_that_misses_pulse_fishing_is_not_exact():
    env = system(
        drift=lambda s: 0.5 * s * (1 - s / 1e5),
        control_matrix=lambda s: -0.002 * s[:, :, None],
        diffusion=lambda s: 0.1 * s,
        reward_rate=lambda s, a: (2 * s * a - 3e4 * a - 50 * a**2)[:, 0],
        **{"x0_mean": 2e4, "u_min": 0, "u_max": 400, "u_nominal": 100},
        **{"dt": 0.5, "T": 25, "beta": 0.05},
    )
    # Dynamic programming on the exact logistic flow gives 1.029e8, and steady fishing 1.001e8.
    oracle = optimal_control(env)
    assert oracle.kind == "best_known"
    assert 1.005e8 < oracle.expected_return < 1.035e8
