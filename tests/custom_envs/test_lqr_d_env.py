import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from custom_envs import DivergenceError, LQRdEnv


def test_the_package_needs_no_import_and_loads_no_torch():
    code = "import gymnasium, sys; gymnasium.make('custom_envs:LQRd-v1'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "custom_envs.lqr_d_env" in modules
    assert not {"torch", "llvmlite", "matplotlib", "pygame"} & set(modules)


@pytest.mark.parametrize(("d", "m"), [(1, 1), (8, 8), (3, 2)])
@pytest.mark.parametrize("use_none", [False, True])
def test_the_keywords_of_listing_1(d, m, use_none):
    keywords = {
        "A": -0.5 * np.eye(d),
        "B": np.eye(d, m),
        "Q": 500 * np.eye(d),
        "R": np.zeros((m, m)),
        "Qf": np.zeros((d, d)),
        "Sigma": None if use_none else 0.1 * np.eye(d),
        "x0_mean": None if use_none else 1.0,
        "x0_std": 0.0,
        "dt": 0.02,
        "T": 1.0,
        "u_max": 20.0,
        "exp_noise": 0.05,
        "seed": 124,
    }
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("LQRd-v1", **keywords))]
    )
    observation, _ = envs.reset()
    assert observation.tolist() == [[1.0] * d]
    assert np.array_equal(envs.get_attr("Sigma")[0], 0.1 * np.eye(d))
    steps = [envs.step(np.zeros((1, m), np.float32)) for _ in range(50)]
    assert [bool(step[2][0]) for step in steps] == [False] * 49 + [True]
    assert steps[0][1][0] == pytest.approx(-500 * d * 0.02)
    statistics = steps[-1][4]["episode"]
    assert statistics["l"][0] == 50
    assert statistics["r"][0] == pytest.approx(sum(step[1][0] for step in steps))


def test_two_steps_by_hand():
    env = LQRdEnv(
        A=[[0, 1], [-2, -3]],
        B=[0, 2],
        Q=[[2, 1], [1, 2]],
        R=3,
        integrator="euler",
        Qf=[1, 10],
        x0_mean=[1, 2],
        **{"Sigma": 0, "exp_noise": 0, "dt": 0.5, "T": 1, "u_max": 1, "observe_time": True},
    )
    assert env.reset()[0].tolist() == [1, 2, 0]
    observation, reward, terminated, truncated, info = env.step([5.0])  # clipped to 1
    assert observation.dtype == np.float32
    assert observation.tolist() == [1 + 2 * 0.5, 2 + (-8 + 2) * 0.5, 0.5]
    assert (reward, terminated, truncated) == (-(14 + 3) * 0.5, False, False)
    assert (info["time"], info["reward_action_gradient"].tolist()) == (0.5, [-6])
    observation, reward, terminated, truncated, _ = env.step([0.0])
    assert observation.tolist() == [1.5, -1.5, 1.0]
    assert (reward, terminated, truncated) == (-6 * 0.5 - 11 * 1.5**2, True, False)


@pytest.mark.parametrize(
    ("T", "dt", "steps"),
    [(1, 0.02, 50), (0.3, 0.1, 3), (0.35, 0.1, 3), (0.39, 0.1, 3), (1, np.float32(0.1), 10)],
)
def test_episode_length(T, dt, steps):
    env = LQRdEnv(T=T, dt=dt, observe_time=True)
    env.reset()
    results = [env.step([0.0]) for _ in range(steps)]
    assert [result[2] for result in results] == [False] * (steps - 1) + [True]
    assert results[-1][0] in env.observation_space


def test_a_time_limit_truncates():
    env = gym.make("LQRd-v1", max_episode_steps=10)
    env.reset()
    flags = [env.step(np.zeros(1))[2:4] for _ in range(10)]
    assert flags == [(False, False)] * 9 + [(False, True)]


def test_the_env_shares_no_array_with_its_user():
    A, start = np.array([[-0.5]]), np.array([1.0])
    env, twin = LQRdEnv(A=A), LQRdEnv()
    first, _ = env.reset(seed=0, options={"state": start})
    twin.reset(seed=0)
    A[:], start[:], first[:] = 100, 100, 100
    kept, *_, info = env.step([1.0])
    assert np.array_equal(kept, twin.step([1.0])[0])
    before = kept.copy()
    info["exploration_noise"][:] = env.state[:] = 100
    assert np.array_equal(env.step([1.0])[0], twin.step([1.0])[0])
    assert np.array_equal(kept, before)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([np.nan, 0], "NaN"),
        ([np.inf, 0], "inf"),
        ([0.0], r"shape \(2,\)"),
        (0.0, r"shape \(2,\)"),
        ([[0.0, 0.0]], r"shape \(2,\)"),
        ([1j, 0], "real"),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(action, message):
    env, twin = LQRdEnv(state_dim=2), LQRdEnv(state_dim=2)
    env.reset(seed=0)
    twin.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        env.step(action)
    assert np.array_equal(env.step([1, 1])[0], twin.step([1, 1])[0])


def test_a_step_outside_an_episode_is_refused():
    env = LQRdEnv(T=0.02)
    with pytest.raises(gym.error.ResetNeeded):
        env.step([0.0])
    env.reset()
    env.step([0.0])
    final = env.state
    with pytest.raises(gym.error.ResetNeeded, match="reset"):
        env.step([0.0])
    assert env.state == final


def test_an_overflow_names_the_remedy_and_changes_nothing():
    env = LQRdEnv(u_max=np.inf)
    env.reset()
    with pytest.raises(DivergenceError, match="smaller dt"):
        env.step([1e300])
    assert env.state == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"state": [1, 2]}, "shape"), ({"state": [np.nan]}, "finite"), ({"stat": [1]}, "'stat'")],
)
def test_bad_reset_options(options, message):
    with pytest.raises(ValueError, match=message):
        LQRdEnv().reset(options=options)


def test_shorthand_for_matrices():
    env = LQRdEnv(A=[1, 2, 3], B=2, Q=4, R=[5, 6], x0_mean=7)
    assert env.A.tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 3]]
    assert env.B.tolist() == [[2, 0], [0, 2], [0, 0]]
    assert env.R.tolist() == [[5, 0], [0, 6]]
    assert np.array_equal(env.Q, 4 * np.eye(3))
    assert env.reset()[0].tolist() == [7, 7, 7]
    assert LQRdEnv(B=[1, 2]).B.tolist() == [[1], [2]]
    assert LQRdEnv(x0_mean=[1, 2]).action_space.shape == (2,)


def test_rounding_in_a_cost_matrix_is_forgiven():
    Q = LQRdEnv(Q=[[2, 1], [1 + 4e-16, 2]]).Q
    assert np.array_equal(Q, Q.T)
    factor = np.random.default_rng(0).normal(size=(6, 2))
    for dtype in (np.float32, np.float64):  # of rank 2, so rounding makes eigenvalues negative
        product = factor.astype(dtype) @ factor.astype(dtype).T
        assert np.allclose(LQRdEnv(Q=product).Q, product)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"Q": [[2, 1], [0, 2]]}, "Q must be symmetric"),
        ({"Q": -1}, "Q must be positive semidefinite"),
        ({"Q": [1e8, -1]}, "Q must be positive semidefinite"),
        ({"Qf": [[1, 2], [2, -1]]}, "Qf must be positive semidefinite"),
        ({"R": -1}, "R must be positive semidefinite"),
        ({"A": [[1, 2], [3]]}, "A is ragged"),
        ({"A": [[1, 2, 3], [4, 5, 6]]}, r"A must have shape \(2, 2\)"),
        ({"A": np.zeros((2, 2, 2))}, "A must have shape"),
        ({"A": []}, "size of A"),
        ({"A": 1j}, "A must hold real numbers"),
        ({"A": None}, "A must hold real numbers"),
        ({"B": "1"}, "B must hold real numbers"),
        ({"Sigma": np.nan}, "Sigma must be finite"),
        ({"A": np.eye(2), "Q": np.eye(3)}, "Q has size 3, but A has 2"),
        ({"A": np.eye(2), "state_dim": 3}, "A has size 2, but state_dim has 3"),
        ({"B": np.ones((2, 1)), "R": np.eye(2)}, "R has size 2, but B has 1"),
        ({"x0_mean": [[1.0]]}, "x0_mean must be a scalar or"),
        ({"x0_std": -1}, "x0_std"),
        ({"x0_mean": 1e60}, "x0_mean and x0_std must be at most"),
        ({"state_dim": 0}, "state_dim"),
        ({"state_dim": 10**9}, "state_dim must be an integer from 1 to 1,024"),
        ({"action_dim": 1.5}, "action_dim"),
        ({"dt": 0}, "dt must"),
        ({"dt": np.nan}, "dt must"),
        ({"dt": 1e-300, "T": 1e300}, "above the limit"),
        ({"dt": 2}, "shorter than one step"),
        ({"T": np.inf}, "T must"),
        ({"u_max": 0}, "u_max"),
        ({"u_max": 10**400}, "u_max"),
        ({"exp_noise": -1}, "exp_noise"),
        ({"exploration": "pink"}, "exploration must be one of"),
        ({"observe_time": "no"}, "observe_time"),
        ({"seed": -1}, "seed"),
        ({"render_mode": "ansi"}, "render_mode"),
    ],
)
def test_bad_keywords_get_one_line_that_names_them(keywords, message):
    with pytest.raises(ValueError, match=message) as error:
        LQRdEnv(**keywords)
    assert "\n" not in str(error.value)


def test_a_subclass_with_its_own_reward_gets_its_own_gradient():
    class QuarticCost(LQRdEnv):
        def reward_rate(self, state, action):
            return -(action**4).sum(axis=1)

    env = QuarticCost(state_dim=2)
    env.reset()
    assert env.step([1.0, -2.0])[4]["reward_action_gradient"] == pytest.approx([-4, 32], rel=1e-7)
