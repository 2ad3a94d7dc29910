"""A user's own functions as an env, and what their faults look like."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from custom_envs import CoefficientError, ControlAffineVectorEnv, DivergenceError, register_system

LINEAR = {
    "drift": lambda s: -0.5 * s,
    "control_matrix": lambda s: np.tile([[1.0], [2.0]], (len(s), 1, 1)),
    "diffusion": lambda s: np.tile(0.1 * np.eye(2), (len(s), 1, 1)),
    "reward_rate": lambda s, a: -(s**2).sum(axis=1) - 3 * a[:, 0] ** 2,
    "terminal_reward": lambda s: -2 * (s**2).sum(axis=1),
    "x0_mean": [1, 2],
    "action_dim": 1,
}


def make(**changes):
    return gym.make("ControlAffineSDE-v0", **LINEAR | changes)


def play(env, action=1.0):
    env.reset(seed=0)
    return [env.step(np.full(1, action)) for _ in range(env.unwrapped.steps)]


@pytest.mark.parametrize("action", [0.7, -100])  # the second is clipped
def test_linear_functions_repeat_lqrd(action):
    twin = gym.make("LQRd-v1", B=[1, 2], Q=1, R=3, Qf=2, x0_mean=[1, 2])
    for (state, reward, ended, _, info), other in zip(
        play(make(), action), play(twin, action), strict=True
    ):
        assert (*state, reward, ended) == pytest.approx((*other[0], *other[1:3]), rel=1e-6)
        slope = other[4]["reward_action_gradient"]
        assert info["reward_action_gradient"] == pytest.approx(slope, rel=1e-5)


def test_a_function_may_change_its_argument():
    def drift(s):
        s *= -0.5
        return s

    assert data_equivalence(play(make(drift=drift)), play(make()), exact=True)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("drift", lambda s: s[:, 0], r"shape \(N, d\) = \(3, 2\), got \(3,\)"),
        ("drift", lambda s: s.T, r"got \(2, 3\)"),
        ("drift", lambda s: np.array([s[1], -s[0]]), r"got \(2, 2\)"),  # written for one state
        ("drift", lambda s: None, "real numbers"),
        ("drift", lambda s: 1j * s, "real numbers"),
        ("drift", lambda t, s: s, "TypeError"),
        ("control_matrix", lambda s: np.ones((2, 1)), r"\(N, d, m\)"),
        ("diffusion", lambda s: 0.1 * s[:, 0], r"\(N, d, k\)"),
        ("reward_rate", lambda s, a: -(a**2), r"\(N,\) = \(3,\), got \(3, 1\)"),
        ("terminal_reward", lambda s: (s**2).sum(), r"got \(\)"),
    ],
)
def test_a_wrong_result_names_the_function_at_once(name, function, message):
    with pytest.raises(CoefficientError, match=f"^{name} .*{message}"):
        make(**{name: function})


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize(
    "name", ["drift", "control_matrix", "diffusion", "reward_rate", "terminal_reward"]
)
def test_nan_in_mid_episode_names_the_function_and_the_state(name, exploration):
    def undefined_beyond_3(s, *action):
        return (LINEAR[name](s, *action).T + 0 * np.sqrt(3 - s[:, 1])).T

    env = make(exploration=exploration, **{name: undefined_beyond_3})
    with pytest.raises(DivergenceError, match=rf"^{name} is NaN at s = \[.*, \d"):
        play(env, action=3)
    assert np.isfinite(env.unwrapped.state).all()


@pytest.mark.parametrize("drift", [lambda s: s**3, np.exp, lambda s: 1000 * s])
@pytest.mark.slow
def test_an_overflow_names_the_remedy(drift):
    with pytest.raises(DivergenceError, match=r"smaller dt, or a tighter clip"):
        play(make(drift=drift))


def test_text_in_place_of_a_function_points_to_register_system():
    with pytest.raises(ValueError, match=r"drift must be a function.*register_system"):
        make(drift="lambda s: -s")


def test_a_registered_system_has_a_native_vector_env(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", None)
    del gym.registry["Mine-v0"]
    register_system("Mine-v0", **LINEAR)
    assert data_equivalence(play(gym.make("Mine-v0", dt=0.1)), play(make(dt=0.1)), exact=True)
    assert isinstance(gym.make_vec("Mine-v0", 2), ControlAffineVectorEnv)


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize(
    "diffusion", [[0.1, 0.3], np.diag([0.1, 0.3]), lambda s: 0 * s + [0.1, 0.3]]
)
def test_a_constant_or_diagonal_diffusion_is_the_full_matrix(diffusion, exploration):
    common = {"drift": np.sin, "reward_rate": lambda s, a: s[:, 0], "exploration": exploration}
    envs = [
        gym.make("ControlAffineSDE-v0", **common, control_matrix=[1, 2], diffusion=diffusion),
        gym.make(
            "ControlAffineSDE-v0",
            **common,
            control_matrix=lambda s: np.tile([[1], [2]], (len(s), 1, 1)),
            diffusion=lambda s: np.tile(np.diag([0.1, 0.3]), (len(s), 1, 1)),
            state_dim=2,
            action_dim=1,
        ),
    ]
    paths = [[env.reset(seed=0)[0], *(env.step([1.0])[0] for _ in range(3))] for env in envs]
    np.testing.assert_array_equal(*paths)


@pytest.mark.parametrize("diffusion", [0.1, lambda s: 0.1 * s])
def test_such_a_diffusion_is_never_expanded(diffusion):
    copies, d = 64, 256
    keywords = {"drift": np.sin, "reward_rate": lambda s, a: s[:, 0], "state_dim": d, "T": 0.02}
    envs = gym.make_vec(
        "ControlAffineSDE-v0", copies, **keywords, control_matrix=np.ones(d), diffusion=diffusion
    )
    envs.reset(seed=0)
    tracemalloc.start()
    envs.step(np.zeros((copies, 1)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * copies * d * d / 10


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("has_time", [False, True])
def test_a_control_matrix_function_tells_the_number_of_actions(m, has_time):
    def gain(s):
        return np.ones((len(s), 2, m))

    env = gym.make(
        "ControlAffineSDE-v0",
        drift=np.negative,
        control_matrix=(lambda s, t: gain(s) + t[:, None, None]) if has_time else gain,
        diffusion=0.1,
        reward_rate=lambda s, a: -s[:, 0],
        x0_mean=[1, 0],
    )
    assert env.action_space.shape == (m,)
