"""Systems whose functions depend on the time."""

import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ct_theory
from custom_envs import (
    CoefficientError,
    ControlAffineEnv,
    ControlAffineVectorEnv,
    DivergenceError,
    evaluate_policy,
    optimal_control,
)
from custom_envs.sde import Lockstep


def own(**keywords):
    usual = {"drift": np.negative, "control_matrix": 1.0, "diffusion": 0.1}
    usual["reward_rate"] = lambda s, a: -(s**2).sum(axis=1) - 0.1 * (a**2).sum(axis=1)
    return gym.make("ControlAffineSDE-v0", **usual | keywords)


def varying_plant():
    return gym.make(
        "LQRd-v1",
        A=lambda t: 2 * math.sin(3 * t),
        B=lambda t: 1 + math.cos(t) / 2,
        Q=1,
        R=0.1,
        T=2,
        u_max=np.inf,
        integrator="euler",
    )


def own_varying_plant():
    return own(
        drift=lambda s, t: 2 * np.sin(3 * t)[:, None] * s,
        control_matrix=lambda s, t: (1 + np.cos(t) / 2)[:, None, None],
        T=2,
        u_max=np.inf,
        integrator="euler",
    )


def own_tracking():
    return own(
        reward_rate=lambda s, a, t: -((s[:, 0] - np.sin(2 * np.pi * t)) ** 2) - 0.01 * a[:, 0] ** 2,
        diffusion=0.2,
        exp_noise=0.2,
        x0_mean=0.0,
        dt=0.04,
        T=6,
        integrator="euler",
    )


def own_selling():
    return own(
        drift=np.zeros_like,
        control_matrix=-1.0,
        diffusion=0.0,
        reward_rate=lambda s, a: -1.8e-6 * s[:, 0] ** 2 - 2.5e-6 * a[:, 0] ** 2,
        terminal_reward=lambda s: -1e-4 * s[:, 0] ** 2,
        x0_mean=1e6,
        u_min=0,
        u_max=1e6,
        dt=0.1,
        T=5,
        beta=0,
    )


# Each optimum is from a Riccati recursion that was written apart from this package.
@pytest.mark.parametrize(
    ("make", "optimum", "tolerance"),
    [
        (lambda: gym.make("Tracking-v0", integrator="euler"), -0.659455, 1e-5),
        (varying_plant, -0.251356, 1e-5),
        (lambda: gym.make("OptimalExecution-v0"), -2_214_071, 1e-5),
        pytest.param(own_tracking, -0.659455, 5e-3, marks=pytest.mark.slow),
        pytest.param(own_varying_plant, -0.251356, 5e-3, marks=pytest.mark.slow),
        pytest.param(own_selling, -2_214_071, 5e-3, marks=pytest.mark.slow),
    ],
)
def test_known_optima(make, optimum, tolerance):
    oracle = optimal_control(make())
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(optimum, rel=tolerance)


def random_varying_matrices(seed, d, m):
    rng = np.random.default_rng(seed)

    def varying(*shape, then=lambda x: x):
        mean, swing = rng.normal(size=(2, *shape))
        frequency = rng.uniform(1, 8)
        return lambda t: then(mean + swing * math.sin(frequency * t))

    def definite(root):
        return root @ root.T + np.eye(len(root))

    return {
        "A": varying(d, d),
        "B": varying(d, m),
        "Sigma": varying(d, 2, then=lambda x: 0.1 * x),
        "Q": varying(d, d, then=definite),
        "R": varying(m, m, then=definite),
        "N": varying(d, m, then=lambda x: 0.1 * x),
        "setpoint": varying(d),
        "Qf": 1.0,
        "exp_noise": rng.uniform(0, 0.3, m),
    }


@pytest.mark.parametrize("seed", range(3))
def test_riccati_is_the_least_squares_optimum_when_every_matrix_varies(seed):
    d, m, steps, dt = 3, 2, 8, 0.1
    given = random_varying_matrices(seed, d, m) | {"Sigma": 0, "exp_noise": 0}
    env = gym.make("LQRd-v1", **given, dt=dt, T=steps * dt, u_max=np.inf, integrator="euler")

    # The whole return is one quadratic form in z = (all the actions, 1).
    state = np.outer(np.ones(d), np.eye(steps * m + 1)[-1])
    one = np.eye(1, steps * m + 1, steps * m)
    form = 0
    for k in range(steps):
        A, B, Q, R, N, setpoint = (given[x](k * dt) for x in ("A", "B", "Q", "R", "N", "setpoint"))
        action = np.eye(m, steps * m + 1, k * m)
        both = np.vstack([state - setpoint[:, None] * one, action])
        form = form + math.exp(-0.1 * k * dt) * dt * both.T @ np.block([[Q, N], [N.T, R]]) @ both
        state = state + (A @ state + B @ action) * dt
    error = state - given["setpoint"](steps * dt)[:, None] * one
    form = form + math.exp(-0.1 * (steps - 1) * dt) * error.T @ error
    least = form[-1, -1] - form[-1, :-1] @ np.linalg.solve(form[:-1, :-1], form[:-1, -1])

    assert optimal_control(env).expected_return == pytest.approx(-least, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"u_max": np.inf}, {"u_max": 0.7, "substeps": 3}])
def test_the_policy_of_a_varying_plant_earns_what_the_oracle_says(keywords):
    env = gym.make("LQRd-v1", **random_varying_matrices(5, 3, 2), dt=0.1, **keywords)
    oracle = optimal_control(env)
    played = evaluate_policy(env, oracle.policy, episodes=300)
    assert oracle.kind == ("exact" if keywords["u_max"] == np.inf else "upper_bound")
    assert oracle.bounds[0] == pytest.approx(oracle.bounds[1], rel=0.02)
    allowed = 4 * played.standard_error + oracle.grid_error
    assert played.mean == pytest.approx(oracle.bounds[0], abs=allowed)


def test_the_default_step_follows_the_time_within_a_step():
    def drift(s, t):
        return np.cos(9 * t)[:, None] - np.where(t < 0.5, 1, 4)[:, None] * s**3

    env = own(drift=drift, diffusion=0.0, exp_noise=0.0, dt=0.1)
    env.reset(seed=0)
    path = [env.step([0.0])[0][0] for _ in range(10)]
    times = np.arange(1, 11) * 0.1
    solved = solve_ivp(
        lambda t, s: drift(s[None], np.array([t]))[0], (0, 1), [1.0], t_eval=times, rtol=1e-9
    )
    assert path == pytest.approx(solved.y[0], abs=1e-3)


class Timed(ControlAffineEnv):
    """Every function takes t, and the wall moves in, so that episodes end at different steps."""

    state_dim = action_dim = 1
    defaults = dict(dt=0.1, T=1.0, x0_mean=0.0, x0_std=0.4, u_max=3.0, exp_noise=0.3)  # noqa: C408, RUF012

    def drift(self, state, t):
        return -30 * t[:, None] * state**3

    def control_matrix(self, state, t):
        return (1 + t)[:, None, None]

    def controlled_diffusion(self, state, action, *, t):
        return (0.1 * t[:, None] * action)[:, None]

    def reward_rate(self, state, action, t):
        return -((action[:, 0] - t) ** 2)

    def terminal_reward(self, state, t):
        return 100 * t

    def exits(self, state, t):
        return np.abs(state[:, 0]) > 1.3 - t

    def exit_reward(self, state, t):
        return -1000 * t


@pytest.mark.parametrize("integrator", ["euler", "runge-kutta"])
def test_each_copy_of_a_vector_env_has_its_own_clock(integrator):
    def make():
        return Timed(integrator=integrator, substeps=2)

    native = ControlAffineVectorEnv(pickle.loads(pickle.dumps(make())), 9)
    singles = gym.vector.SyncVectorEnv([make] * 9)
    native.reset(seed=0)
    singles.reset(seed=0)
    clocks = set()
    for action in np.random.default_rng(0).normal(size=(25, 9, 1)):
        ours, theirs = native.step(action), singles.step(action)
        assert all(map(np.array_equal, ours[:4], theirs[:4]))
        clocks.add(len(set(ours[4]["time"])))
    assert max(clocks) > 1


def test_a_reward_sees_the_steps_start_and_an_ending_sees_its_end():
    envs = Lockstep(Timed(integrator="euler").simulator, 40)
    envs.reset(range(40))
    for _ in range(10):
        envs.advance(np.zeros((40, 1)))
    rewards, info = envs.outcomes(0)
    for own_rewards, steps in zip(rewards.T, envs.lengths, strict=True):
        times = 0.1 * np.arange(steps)
        ending = own_rewards.sum() + 0.1 * (times**2).sum()
        assert ending in (pytest.approx(-100 * steps), pytest.approx(100))
    assert len(set(envs.lengths)) > 3
    survivor = envs.lengths.argmax()
    assert info["reward_action_gradient"][:, survivor, 0] == pytest.approx(0.2 * np.arange(10))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "d", "m", "dt", "kind", "tolerance"),
    [(7, 3, 2, 0.05, "best_known", 0.01), (8, 2, 1, 0.1, "exact", 5e-3)],
)
def test_the_searches_and_the_grid_take_the_time(seed, d, m, dt, kind, tolerance):
    given = random_varying_matrices(seed, d, m)
    settings = {"dt": dt, "u_max": np.inf, "integrator": "euler"}
    linear = gym.make("LQRd-v1", **given, **settings).unwrapped
    names = "drift", "control_matrix", "diffusion", "reward_rate", "terminal_reward"
    functions = {name: getattr(linear, name) for name in names}
    hidden = own(**functions, **settings, state_dim=d, action_dim=m, exp_noise=given["exp_noise"])
    found = optimal_control(hidden)
    optimum = optimal_control(linear).expected_return
    assert found.kind == kind
    assert found.expected_return == pytest.approx(optimum, rel=tolerance)


def test_mixed_copies_of_a_varying_system_add_up():
    one = optimal_control(gym.make("Tracking-v0", T=1)).expected_return
    env = gym.make("MixedCopies-v0", system="Tracking-v0", copies=3, T=1)
    played = evaluate_policy(env, optimal_control(env).policy, episodes=400)
    assert played.mean == pytest.approx(3 * one, abs=4 * played.standard_error)


def test_an_assigned_function_of_the_time_takes_effect():
    env = gym.make("LQRd-v1", Sigma=0, exp_noise=0, Q=1, A=0, dt=0.25).unwrapped
    env.setpoint = lambda t: t
    env.reset(seed=0)
    assert [env.step([0.0])[1] for _ in range(2)] == pytest.approx([-0.25, -0.25 * 0.75**2])
    env.reward_rate = lambda s, a, t: t * a[:, 0]
    _, reward, _, _, info = env.step([2.0])
    assert (reward, info["reward_action_gradient"][0]) == pytest.approx((0.25, 0.5))


def test_a_system_without_t_is_never_copied_or_told_the_time():
    system = own(drift=lambda t: -t).unwrapped.system  # its one parameter is the state
    assert system.at(0.5) is system
    assert system.time_of(3) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: own(drift=lambda s, t: s / (t[:, None] - 0.5)), "drift is not finite at t = 0.5"),
        (
            lambda: own(terminal_reward=lambda s, t: np.log(0.5 - t)),
            "terminal_reward is not finite at t = 1",
        ),
        (lambda: own(drift=lambda s, t: t * s), r"drift must return shape \(N, d\)"),
        (lambda: gym.make("LQRd-v1", A=lambda t: 1 / (t - 0.5)), "A at t = 0.5 failed: ZeroDiv"),
        (lambda: gym.make("LQRd-v1", R=lambda t: 0.5 - t), "R at t = 0.52 must be positive"),
        (
            lambda: gym.make("LQRd-v1", setpoint=lambda t: math.nan if t > 0.9 else 0),
            "setpoint at t = 0.92 must be finite",
        ),
        (
            lambda: gym.make("LQRd-v1", B=lambda t: [1] if t < 0.5 else [1, 1]),
            r"B at t = 0.5 must have shape \(1, 1\)",
        ),
    ],
)
def test_a_faulty_function_of_the_time_is_named_when_the_env_is_made(make, message):
    with pytest.raises(CoefficientError, match=message):
        make()


def test_what_needs_a_constant_system_refuses_a_varying_one():
    with pytest.raises(ValueError, match="continuing problem must be the same at all times"):
        gym.make("Tracking-v0", continuing=True)
    with pytest.raises(ValueError, match="for the constant linear dynamics"):
        gym.make("LQRd-v1", A=math.sin, integrator="exact")
    with pytest.raises(ValueError, match="dynamics in time"):
        ct_theory.play(varying_plant(), np.zeros_like, seed=0)
    with pytest.raises(TypeError, match="drift depends on the time"):
        varying_plant().unwrapped.drift(np.ones((1, 1)))


def test_a_failure_on_the_way_gives_its_time():
    env = own(drift=lambda s, t: np.sqrt(s - t[:, None]), integrator="euler", dt=0.5)
    env.reset(seed=0)
    env.step([-5.0])
    with pytest.raises(DivergenceError, match=r"drift is NaN at s = .*, t = 0.5"):
        env.step([0.0])
