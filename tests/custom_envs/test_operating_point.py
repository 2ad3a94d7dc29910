"""The nominal action, a noise for each action, names, and problems in other units."""

import math

import gymnasium as gym
import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from custom_envs import Traits, evaluate_policy, optimal_control, zero_policy_action


@pytest.mark.parametrize(
    ("low", "high", "nominal"),
    [(-1, 3, 0), (1, 3, 2), (0, 10, 5), (2, np.inf, 2), (-np.inf, -4, -4), (-np.inf, np.inf, 0)],
)
def test_the_default_nominal_action(low, high, nominal):
    system = gym.make("LQRd-v1", u_min=low, u_max=high).unwrapped
    assert system.u_nominal.tolist() == [nominal]
    assert system.nominal_is_guessed == (not low < 0 < high)


def test_a_guessed_nominal_action_gives_way_to_the_best_constant():
    # The state rests at a, so only a = (2.6, -1) costs nothing.
    keywords = {"A": -1, "Q": 1, "setpoint": [2.6, -1], "x0_mean": [2.6, -1], "Sigma": 0}
    keywords |= {"u_min": [1, -5], "u_max": [3, 5], "exp_noise": 0, "dt": 0.1}
    guessed = gym.make("LQRd-v1", **keywords)
    assert zero_policy_action(guessed.unwrapped, 0.1) == pytest.approx([2.6, -1], abs=0.01)
    given = gym.make("LQRd-v1", **keywords, u_nominal=[1.5, 0])
    assert zero_policy_action(given.unwrapped, 0.1).tolist() == [1.5, 0]


def test_each_action_has_its_own_noise():
    keywords = {"state_dim": 2, "A": 0, "Sigma": 0, "exp_noise": [0.5, 0.0], "T": 0.02}
    for exploration in ("white", "merged"):
        envs = gym.make_vec("LQRd-v1", 4000, exploration=exploration, **keywords)
        envs.reset(seed=0)
        spread = envs.step(np.zeros((4000, 2)))[0].std(axis=0)
        assert spread == pytest.approx([0.5 * math.sqrt(0.02), 0], rel=0.04, abs=1e-7)


def test_the_optimum_is_that_of_each_actions_own_noise():
    def optimum(**keywords):
        return optimal_control(gym.make("LQRd-v1", R=1, u_max=np.inf, **keywords)).expected_return

    apart = optimum(exp_noise=0.1) + optimum(exp_noise=2.0)
    assert optimum(state_dim=2, exp_noise=[0.1, 2.0]) == pytest.approx(apart)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"u_nominal": [0, 21]}, r"u_nominal must lie between .* action 1 has 21, outside \[-20"),
        ({"u_nominal": [0, 0, 0]}, r"u_nominal must be a scalar or have shape \(2,\)"),
        ({"u_nominal": np.nan}, "u_nominal must be finite"),
        ({"exp_noise": [0.1, -1]}, "exp_noise must be >= 0"),
        ({"exp_noise": [0.1] * 3}, r"exp_noise must be a scalar or have shape \(2,\)"),
        ({"state_names": ["x"]}, "state_names must have 2 names, got 1"),
        ({"state_names": "xy"}, "state_names must have 2 names, got 1"),
        ({"action_names": ["a", 2]}, "action_names must hold text"),
        ({"action_names": ["a", "b\x1b[2J"]}, "action_names must hold text of one line"),
        ({"action_names": ["a", "a"]}, "action_names has the same name twice"),
        ({"state_names": 5}, "state_names must be a list of names"),
    ],
)
def test_bad_keywords_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        gym.make("LQRd-v1", state_dim=2, **keywords)


def test_a_wrapper_that_rescales_the_action_has_a_nominal_action_of_its_own():
    env = gym.make("QuadrupleTank-v0", integrator="euler")
    assert Traits.of(env).u_nominal.tolist() == [3, 3]
    rescaled = Traits.of(gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)))
    assert rescaled.u_nominal.tolist() == [0, 0]
    assert rescaled.action_names == ("action 0", "action 1")
    assert rescaled.state_names[0] == "level 1 (cm)"


def test_a_name_is_drawn_as_text():
    env = gym.make(
        "LQRd-v1", state_dim=2, state_names=[r"$\nope$", "_y\xa0(°C)"], render_mode="rgb_array"
    )
    env.reset(seed=0)
    assert env.render().shape == (384, 768, 3)


def in_units(seed, is_scrambled):
    """A random nonlinear problem, written around 0 or with other origins and units."""
    rng = np.random.default_rng(seed)
    d, m = [(1, 1), (2, 1), (3, 2), (4, 2)][seed % 4]
    A, bend = rng.normal(size=(2, d, d)) * rng.choice([0.03, 1, 3]) / math.sqrt(d)
    B = rng.normal(size=(d, m))
    start = rng.normal(size=d)
    low = rng.choice([-3, 0.0])  # with 0 at the edge, the nominal action is left to be guessed
    spread = rng.choice([0, 0.2])
    size, push = (
        10 ** rng.uniform(-2, 3, count) if is_scrambled else np.ones(count) for count in (d, m)
    )
    origin = size * rng.uniform(-60, 60, d) * is_scrambled
    shift = push * rng.uniform(5, 60, m) * is_scrambled
    time, money = 10 ** (rng.uniform(-2, 2, 2) * is_scrambled)

    def drift(s):
        x = (s - origin) / size
        return (x @ A.T - x + np.sin(x) @ bend.T - B @ (shift / push)) * size / time

    def reward_rate(s, a):
        costs = (((s - origin) / size) ** 2).sum(axis=1) + 0.2 * (((a - shift) / push) ** 2).sum(1)
        return -costs * money / time

    env = gym.make(
        "ControlAffineSDE-v0",
        drift=drift,
        control_matrix=B * size[:, None] / push / time,
        diffusion=0.1 * size / math.sqrt(time),
        reward_rate=reward_rate,
        x0_mean=origin + size * start,
        x0_std=size * spread,
        u_min=shift + push * low,
        u_max=shift + push * 3,
        u_nominal=shift if low else None,
        exp_noise=0.1 * push * math.sqrt(time),
        dt=0.05 * time,
        T=time,
        beta=0.1 / time,
    )
    return env.unwrapped, money, lambda action: (action - shift) / push


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_the_step_and_the_zero_policy_do_not_depend_on_the_units(seed):
    (plain, _, _), (scrambled, _, as_plain) = in_units(seed, False), in_units(seed, True)
    assert (scrambled.integrator, scrambled.substeps) == (plain.integrator, plain.substeps)
    actions = [zero_policy_action(env, env.beta) for env in (plain, scrambled)]
    assert as_plain(actions[1]) == pytest.approx(actions[0], abs=0.03)  # 1% of the bounds


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_yardstick_does_not_depend_on_the_units(seed):
    plain = optimal_control(in_units(seed, False)[0])
    env, money, _ = in_units(seed, True)
    scrambled = optimal_control(env)
    assert scrambled.kind == plain.kind
    assert scrambled.expected_return / money == pytest.approx(plain.expected_return, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "point", "weights"),
    [
        ("CSTR-v0", [0.5, 350], [100, 1]),
        ("QuadrupleTank-v0", [12.26, 12.78, 1.63, 1.41], [1, 1, 0, 0]),
        ("PlanarQuadrotor-v0", [0] * 6, [1, 1, 1, 0.1, 0.1, 0.01]),
    ],
)
def test_a_plants_yardstick_is_at_least_as_good_as_a_clipped_lqr(
    env_id, point, weights, shared_oracle
):
    calm = gym.make(env_id, exp_noise=0).unwrapped
    d, nominal = calm.state_dim, calm.u_nominal

    def step(z):
        calm.reset(seed=0, options={"state": z[:d]})
        calm.step(z[d:])
        return calm.state

    z = np.append(point, nominal)
    changes = [step(z + nudge) - step(z - nudge) for nudge in 1e-4 * np.eye(len(z))]
    F, G = np.hsplit(np.transpose(changes) / 2e-4, [d])
    R = 0.1 * np.eye(len(nominal))
    P = solve_discrete_are(F, G, np.diag(weights), R)
    K = np.linalg.solve(R + G.T @ P @ G, G.T @ P @ F)

    env = gym.make(env_id)
    assert step(z) == pytest.approx(point, abs=0.15)  # the plant rests there, but for its noise
    ours = evaluate_policy(env, shared_oracle(env).policy).returns
    theirs = evaluate_policy(env, lambda s, t: nominal - (s - point) @ K.T).returns
    assert ours.mean() >= theirs.mean()


@pytest.mark.slow
def test_the_reactors_yardstick_is_what_a_usual_evaluation_sees(shared_oracle):
    env = gym.make("CSTR-v0")
    oracle = shared_oracle(env)
    usual = np.median([evaluate_policy(env, oracle.policy, seed=1000 * k).mean for k in range(9)])
    assert oracle.expected_return == pytest.approx(usual, rel=0.1)
    assert "as rare runaways" in oracle.remark
