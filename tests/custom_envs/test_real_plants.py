"""Sensors, delays, rate limits, parameters, limits and the memory, alone and together."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import custom_envs
from benchmarks.linear_plants import hidden_plant
from custom_envs import evaluate_policy, optimal_control, solve

DOUBLE_INTEGRATOR = {
    "A": [[0, 1], [0, 0]],
    "B": [0, 1],
    "Q": 1,
    "R": 0.1,
    "Sigma": 0.3,
    "x0_mean": [1, 0],
}
DOUBLE_INTEGRATOR |= {
    "x0_std": 0.5,
    "dt": 0.1,
    "T": 6,
    "beta": 0,
    "exp_noise": 0,
    "u_max": math.inf,
}
DOUBLE_INTEGRATOR |= {"integrator": "euler"}


def lag(**keywords):
    """x' = -x + a from 0, without noise, at the cost a^2."""
    usual = {
        "A": -1,
        "Q": 0,
        "R": 1,
        "Sigma": 0,
        "x0_mean": 0,
        "exp_noise": 0,
        "dt": 0.5,
        "T": 5,
        "integrator": "exact",
    }
    return gym.make("LQRd-v1", **usual | keywords)


def spring(**keywords):
    usual = {
        "drift": lambda s, stiffness=1.0: np.column_stack([s[:, 1], -stiffness * np.sin(s[:, 0])]),
        "control_matrix": [0, 1],
        "diffusion": 0.1,
        "reward_rate": lambda s, a, goal=0.0: -((s[:, 0] - goal) ** 2) - 0.1 * a[:, 0] ** 2,
        "x0_mean": [0.5, 0],
        "x0_std": 0.1,
        "state_names": ["angle (rad)", "speed (rad/s)"],
        "dt": 0.1,
        "T": 1.5,
        "u_max": 3.0,
    }
    return usual | keywords


def drawn_keywords(seed):
    rng = np.random.default_rng(seed)
    sensors = [{"measured": ["angle"]}, {"measurement": [[1, 2]]}, {"measurement": np.tanh}]
    options = [
        sensors[rng.integers(3)],
        {"sensor_noise": rng.uniform(0, 0.2)},
        {"delay": rng.uniform(0, 0.5)},
        {"rate_limit": rng.uniform(1, 10)},
        {"uncertain": {"stiffness": (0.5, 2)}},
        {"setpoints": {"goal": (-1, 1)}},
        {"state_max": [None, 0.5], "risk": 0.1},
        {"memory": int(rng.integers(4))},
        {"periods": [2 * math.pi, None]},
        {"exploration": ["merged", "wiener"][rng.integers(2)]},
        {"noise_dt": 0.05},
        {"observe_time": True},
        {"continuing": True, "beta": 2.0},
    ]
    return spring(**{k: x for own in options if rng.random() < 0.5 for k, x in own.items()})


def play(env, actions, seed=0):
    observation, info = env.reset(seed=seed)
    steps = [env.step(np.atleast_1d(action)) for action in actions]
    return np.array([observation, *(step[0] for step in steps)]), [info, *(x[4] for x in steps)]


@pytest.mark.parametrize("delay", [0.2, 1.0, 1.37])
def test_a_step_response_begins_after_the_dead_time(delay):
    _, infos = play(lag(delay=delay), [1.0] * 10)
    expected = 1 - np.exp(-np.maximum(0.5 * np.arange(11) - delay, 0))
    assert [info["state"][0] for info in infos] == pytest.approx(expected, abs=1e-12)


def test_each_action_has_its_own_delay_and_the_nominal_one_holds_until_then():
    env = lag(A=0, state_dim=2, delay=[0.3, 1.1], u_nominal=[2, -1])
    _, infos = play(env, [[1.0, 1.0]] * 4)
    assert infos[-1]["state"] == pytest.approx([2 * 0.3 + 1.7, -1.1 + 0.9])


def test_a_split_step_keeps_the_variance_of_the_noise():
    envs = gym.make_vec("LQRd-v1", 20_000, A=0, Sigma=1, exp_noise=0, dt=0.5, delay=0.2)
    envs.reset(seed=0)
    assert envs.step(np.zeros((20_000, 1)))[4]["state"].var() == pytest.approx(0.5, rel=0.03)


def test_an_action_is_charged_when_it_is_chosen_and_as_the_rate_limit_leaves_it():
    env = lag(delay=2, rate_limit=2, u_nominal=1)
    env.reset(seed=0)
    rewards = [env.step([action])[1] for action in (5.0, 5.0, 2.5, -5.0)]
    assert rewards == pytest.approx([-0.5 * a**2 for a in (2, 3, 2.5, 1.5)])


def test_the_memory_is_a_bank_of_lags_that_starts_at_rest():
    actions = np.random.default_rng(0).normal(size=9)
    seen, _ = play(lag(x0_mean=2, sensor_noise=0.3, memory=3, u_nominal=0.5), actions)
    shares = 1 - np.exp(-0.5 / np.geomspace(0.5, 2.5, 3))[:, None]
    banks = np.tile([seen[0, 0], 0.5], (3, 1))
    for observation, action in zip(seen, actions, strict=False):
        assert observation[1:] == pytest.approx(banks.ravel(), abs=1e-6)
        banks = banks + shares * ([observation[0], action] - banks)


def test_readings_have_their_noise_and_parameters_are_uniform_and_hidden():
    keywords = spring(measured=["speed", 0], sensor_noise=[0.2, 0], memory=0, exp_noise=0)
    keywords |= {
        "uncertain": {"stiffness": (1, 3)},
        "setpoints": {"goal": (-1, 0)},
        "diffusion": 0.0,
    }
    envs = gym.make_vec("ControlAffineSDE-v0", 20_000, **keywords, integrator="euler")
    seen, first = envs.reset(seed=0)
    assert seen.shape == (20_000, 3)
    assert (seen[:, :2] - first["state"][:, ::-1]).std(axis=0) == pytest.approx([0.2, 0], abs=3e-3)
    after, rewards, *_, info = envs.step(np.zeros((20_000, 1)))
    stiffness = (first["state"] - info["state"])[:, 1] / np.sin(first["state"][:, 0]) / 0.1
    assert np.quantile(stiffness, [0, 0.25, 1]) == pytest.approx([1, 1.5, 3], abs=0.02)
    assert (after[:, 2] == seen[:, 2]).all()
    assert rewards == pytest.approx(-0.1 * (first["state"][:, 0] - seen[:, 2]) ** 2, abs=1e-6)


def test_a_matrix_may_name_a_parameter():
    env = lag(
        B=lambda b: b,
        Q=1,
        R=0,
        setpoint=lambda r, t: r + t,
        uncertain={"b": (3, 3)},
        setpoints={"r": (2, 2)},
        integrator="auto",
    )
    env.reset(seed=0)
    (_, first, *_, info), (_, second, *_) = env.step([1.0]), env.step([1.0])
    reached = 3 * (1 - math.exp(-0.5))
    assert info["state"] == pytest.approx([reached], rel=1e-3)
    assert [first, second] == pytest.approx([-0.5 * 4, -0.5 * (2.5 - reached) ** 2], rel=1e-2)


def test_a_broken_limit_is_reported_and_leaves_the_reward_alone():
    _, infos = play(lag(state_max=0.5), [1.0] * 3)
    assert [info["cost"] for info in infos] == [0, 0, 1, 1]
    keywords = {"A": 0, "Sigma": 1, "T": 0.5, "x0_mean": 0}  # one step, which ends in N(0, 1/2)
    free, limited = (
        evaluate_policy(lag(**keywords, state_min=low), lambda s, t: 0 * s, episodes=4000)
        for low in (None, -math.sqrt(0.5))
    )
    assert free.has_broken is None
    assert free.mean == limited.mean
    assert limited.has_broken.mean() == pytest.approx(0.1587, abs=0.02)


@pytest.mark.filterwarnings("ignore:.*Box")
@pytest.mark.parametrize("seed", range(16))
def test_any_combination_passes_the_checker_and_its_vector_env_is_the_same(seed):
    keywords = drawn_keywords(seed)
    env = gym.make("ControlAffineSDE-v0", **keywords)
    check_env(env.unwrapped, skip_render_check=True)
    ours = gym.make_vec("ControlAffineSDE-v0", 2, **keywords)
    theirs = gym.make_vec("ControlAffineSDE-v0", 2, vectorization_mode="sync", **keywords)
    np.testing.assert_equal(ours.reset(seed=3), theirs.reset(seed=3))
    for action in np.random.default_rng(seed).normal(0, 2, (20, 2, 1)):
        np.testing.assert_equal(ours.step(action), theirs.step(action))


@pytest.mark.parametrize("env_id", custom_envs.BUILT_IN_SYSTEMS)
def test_every_built_in_env_takes_the_keywords(env_id):
    env = gym.make(env_id, measured=[0], sensor_noise=0.1, delay=1e-3, rate_limit=1, memory=0)
    observation, info = env.reset(seed=0)
    assert observation[0] == pytest.approx(info["state"][0], abs=0.5) or env.unwrapped.wraps
    assert env.step(env.unwrapped.u_nominal)[0] in env.observation_space


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"measured": [2]}, "an index in measured must be an integer from 0 to 1"),
        ({"measured": ["height"]}, "measured names 'height'"),
        ({"measured": []}, "measured must list"),
        ({"measured": [0], "measurement": [[1, 0]]}, "either measured or measurement"),
        ({"measurement": [[1, 0, 0]]}, r"measurement must have shape \(p, 2\)"),
        ({"measurement": lambda s: s[0]}, r"measurement must return shape \(N, p\)"),
        ({"sensor_noise": [1, 2, 3]}, "sensor_noise must be a scalar or have shape"),
        ({"sensor_noise": -1}, "sensor_noise must be >= 0"),
        ({"delay": -0.1}, "delay must be >= 0"),
        ({"delay": math.nan}, "delay must be finite"),
        ({"delay": 1e9}, "delay / dt keeps"),
        ({"rate_limit": 0}, "rate_limit must be > 0"),
        ({"uncertain": {"mass": (1, 2)}}, "uncertain has 'mass', but no function takes"),
        ({"uncertain": {"stiffness": (2, 1)}}, r"uncertain\['stiffness'\] must be \(low, high\)"),
        ({"setpoints": ["goal"]}, "setpoints must be like"),
        ({"uncertain": {"goal": (0, 1)}, "setpoints": {"goal": (0, 1)}}, "cannot name 'goal'"),
        ({"state_max": [0.4, None]}, "the start already breaks state_max"),
        ({"risk": 0.1}, "risk needs state_min or state_max"),
        ({"state_max": 9, "risk": 5}, "risk is a share"),
        ({"memory": 1.5}, "memory must be an integer"),
        (
            {"measurement": np.ones((1000, 2)), "memory": 6},
            "memory=6 makes an observation of 7,006",
        ),
    ],
)
def test_bad_input_names_the_keyword(keywords, message):
    with pytest.raises(ValueError, match=message):
        gym.make("ControlAffineSDE-v0", **spring(**keywords))


def test_the_memory_outlasts_a_change_of_the_exploration():
    seen = []
    for exploration in ("white", "wiener"):  # without a step before, the Wiener noise is still 0
        env = lag(x0_mean=2, sensor_noise=0.1, exp_noise=1e-9)
        env.reset(seed=0)
        env.unwrapped.exploration = exploration
        seen.append(env.step([1.0])[0])
    assert seen[0] == pytest.approx(seen[1])


def test_a_keyword_cannot_be_assigned_but_a_subclass_may_have_its_name():
    with pytest.raises(AttributeError, match="delay cannot change"):
        lag(delay=1).unwrapped.delay = 2

    class Own(custom_envs.DoubleWellEnv):
        risk = 3.0

    env = Own()
    env.risk = 4.0
    assert env.reset(seed=0)[1] == {"time": 0.0}


@pytest.mark.parametrize(
    ("keywords", "optimum", "in_view"),
    [
        ({}, -2.734412, None),
        ({"measured": [0], "sensor_noise": 0.1}, -4.008355, -2.734412),
        ({"measured": [0], "sensor_noise": 0.5}, -5.208226, -2.734412),
    ],
)
def test_the_optimum_with_sensors(keywords, optimum, in_view):
    """The values are of an independent Kalman filter and Riccati recursion."""
    oracle = optimal_control(gym.make("LQRd-v1", **DOUBLE_INTEGRATOR, **keywords))
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(optimum, abs=1e-6)
    assert oracle.whole_state_return == pytest.approx(in_view, abs=1e-6)


def test_the_optimum_with_a_delay_needs_its_observations_in_order():
    env = gym.make("LQRd-v1", **DOUBLE_INTEGRATOR, measured=[0], sensor_noise=0.1, delay=0.5)
    oracle = optimal_control(env)
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(-6.446491, abs=1e-6)
    with pytest.raises(ValueError, match="in order"):
        oracle.policy(env.reset()[0][None], 3.0)


VARIANTS = [{}, {"memory": 0, "exp_noise": 0.3}, {"continuing": True, "beta": 2.0}]
VARIANTS += [{"setpoint": lambda t: math.sin(3 * t), "Qf": 1}, {"exploration": "merged"}]


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 50))]
)
def test_the_filter_earns_its_claim(seed):
    env = gym.make("LQRd-v1", **hidden_plant(seed) | VARIANTS[seed % 5])
    oracle = optimal_control(env)
    played = evaluate_policy(env, oracle.policy, episodes=2000)
    assert oracle.exact
    assert oracle.grid_error == 0
    assert played.mean == pytest.approx(oracle.expected_return, abs=4 * played.standard_error)


@pytest.mark.slow
def test_a_clip_that_binds_leaves_a_best_known_yardstick_below_the_whole_state():
    keywords = DOUBLE_INTEGRATOR | {"measured": [0], "sensor_noise": 0.1, "u_max": 0.7, "T": 3}
    oracle = optimal_control(gym.make("LQRd-v1", **keywords))
    assert oracle.kind == "best_known"
    assert oracle.expected_return < oracle.whole_state_return - 0.3


@pytest.mark.parametrize("seed", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_the_solver_nearly_matches_the_filter(seed):
    env = gym.make("LQRd-v1", **hidden_plant(seed))
    ours, best = (
        evaluate_policy(env, own.policy, episodes=200).mean
        for own in (solve(env, effort=0.3), optimal_control(env))
    )
    assert ours / best < 1.02


@pytest.mark.slow
def test_the_solver_swings_a_pole_up_from_positions_alone():
    env = gym.make("CartPoleSwingUp-v0", measured=[0, 2], sensor_noise=[0.02, 0.063])
    assert evaluate_policy(env, solve(env).policy, episodes=100).mean > -1.15 * 2.02  # in view


@pytest.mark.slow
@pytest.mark.parametrize("sensors", [{}, {"measured": [0], "sensor_noise": 0.02}])
def test_the_solver_keeps_a_speed_limit_that_it_would_else_break(sensors):
    keywords = DOUBLE_INTEGRATOR | sensors | {"Q": [1, 0], "Sigma": 0.05, "x0_std": 0.05, "T": 3}
    env = gym.make("LQRd-v1", **keywords, state_min=[None, -0.5], risk=0.05)
    free = evaluate_policy(env, optimal_control(gym.make("LQRd-v1", **keywords)).policy)
    solution = solve(env, effort=0.3)
    kept = evaluate_policy(env, solution.policy, episodes=4000)
    assert free.has_broken.mean() > 0.99
    assert kept.has_broken.mean() < 0.065
    assert solution.breach_share == pytest.approx(kept.has_broken.mean(), abs=0.025)
    assert kept.mean > 1.4 * free.mean  # the zero policy, which keeps it too, costs 3.3 times


def test_the_solver_says_when_it_cannot_keep_the_limits():
    env = lag(A=0, Sigma=1, T=1, state_max=0.01, u_max=0.1, risk=0.1)
    with pytest.warns(custom_envs.ProblemWarning, match="cannot keep the limits"):
        assert solve(env, effort=0.05).breach_share > 0.4
