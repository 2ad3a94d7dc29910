"""The referee on problems drawn at random: no kind that it gives may mislead."""

import numpy as np
import pytest
from scipy.special import ndtr

from custom_envs import ControlAffineSDEEnv, DivergenceError, evaluate_policy, optimal_control

STATE_COSTS = {
    "square": np.square,
    "quartic": lambda x: np.square(x) ** 2,
    "kink": np.abs,
    "dead zone": lambda x: np.maximum(np.abs(x) - 0.5, 0),
    "saturating": lambda x: 2 * (1 - np.exp(-2 * x**2)),
    "lopsided": lambda x: np.where(x > 0, 3 * x**2, -0.3 * x),
    "two wells": lambda x: (x**2 - 0.5) ** 2,
}
DRIFTS = {
    "none": np.zeros_like,
    "stable": lambda x: -x,
    "unstable": lambda x: 0.7 * x,
    "sine": lambda x: np.sin(2 * x),
    "cubic": lambda x: x * (1 - x**2),
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def small_problem(seed):
    """An env of one or two states, and policies that a user might try on it."""
    rng = np.random.default_rng([20, seed])
    d = pick(rng, [1, 2])
    m = pick(rng, [1, d])
    is_odd = rng.random() < 0.5
    length, force, worth = (10 ** (rng.uniform(-4, 4, size) * is_odd) for size in (d, m, None))
    origin = length * pick(rng, [0, 0, 30])
    feature = pick(rng, ["plain", "steep end", "goal", "exit", "step"])
    cost, flow = STATE_COSTS[pick(rng, STATE_COSTS)], DRIFTS[pick(rng, DRIFTS)]
    noise, effort = pick(rng, [0, 0.1, 0.5]), 10 ** rng.uniform(-2, 0)
    target, steepness = rng.uniform(-1.5, 1.5, d), 10 ** rng.uniform(2, 4)
    low, high = pick(rng, [(-1, 1), (-5, 5), (0, 4), (-3, 0), (-20, 20), (-np.inf, np.inf)])
    coupling = np.eye(d, k=1) * (m < d)  # a second-order system, if one action drives two states
    gain = np.eye(d)[:, -m:] * pick(rng, [1, -1, 2])

    def plain(s):
        return (s - origin) / length

    def reward_rate(s, a):
        x = plain(s)
        reward = -cost(x).sum(axis=1) - effort * np.square(a / force).sum(axis=1)
        if feature == "goal":
            reward = reward / 10 + 10 * (np.linalg.norm(x - target, axis=1) < 0.25)
        if feature == "step":
            reward = reward / 10 - (np.abs(x[:, 0]) > 0.2)
        return worth * reward

    keywords = {
        "drift": lambda s: length * (flow(plain(s)) + plain(s) @ coupling.T),
        "control_matrix": length[:, None] * gain / force,
        "diffusion": length * noise,
        "reward_rate": reward_rate,
        "exp_noise": force.min() * noise / 2,
        "x0_mean": origin + length * rng.uniform(-1, 1, d) * pick(rng, [0, 1, 1]),
        "x0_std": length * noise * pick(rng, [0, 1]),
        "u_min": force * low,
        "u_max": force * high,
        "dt": pick(rng, [0.05, 0.1]),
        "T": pick(rng, [1, 2]),
        "beta": pick(rng, [0, 0.1, 1]),
    }
    if feature == "steep end":
        keywords["terminal_reward"] = lambda s: -worth * steepness * np.square(plain(s)).sum(axis=1)
    if feature == "exit":
        prize = pick(rng, [-3, 2])
        keywords["exits"] = lambda s: np.abs(plain(s)[:, 0]) > 1.6
        keywords["exit_reward"] = lambda s: np.full(len(s), worth * prize)

    def steering(aim, strength):
        law = strength * np.linalg.pinv(gain + coupling @ gain)
        return lambda s, t: force * ((aim - plain(s)) @ law.T)

    aims = [0, target, 2] if feature in ("goal", "exit") else [0]
    rivals = [steering(aim, strength) for aim in aims for strength in (1, 3, 1 / keywords["dt"])]
    return ControlAffineSDEEnv(**keywords), rivals


def played(env, policy, episodes):
    try:
        return evaluate_policy(env, policy, episodes=episodes, seed=1000).returns
    except DivergenceError:
        return np.full(episodes, -np.inf)


def beyond_chance(differences):
    """How far the mean is above 0, less four standard errors."""
    if not np.isfinite(differences).all():
        return -np.inf
    return differences.mean() - 4 * differences.std() / np.sqrt(len(differences))


def check_yardstick(env, rivals, oracle):
    assert np.isfinite(oracle.expected_return)
    assert oracle.doubt is None
    episodes = 300 if env.exp_noise else 2
    own = played(env, oracle.policy, episodes)
    zero = played(env, lambda s, t: np.zeros((len(s), env.action_dim)), episodes)
    claim = oracle.expected_return
    margin = 0.01 * (own - zero).mean()
    if (own <= 0).all():
        margin = min(margin, 0.05 * abs(claim))
    # A best known return is itself a sample's mean.
    margin = (
        max(margin, 0) + 1e-4 * oracle.reward_swing + 2 * oracle.grid_error * (not oracle.exact)
    )
    margin += 1e-9 * abs(claim)
    assert max(beyond_chance(own - claim), beyond_chance(claim - own)) <= margin
    assert beyond_chance(zero - own) <= margin
    if oracle.exact:
        assert oracle.grid_error <= 1.5 * margin  # two samples differ on the gap
        for rival in rivals:
            assert beyond_chance(played(env, rival, episodes) - own) <= margin


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_every_small_problem_gets_a_yardstick_that_holds(seed):
    env, rivals = small_problem(seed)
    check_yardstick(env, rivals, optimal_control(env))


def chain_optimum(flow, cost, noise, effort, start, dt, steps):
    """The least cost of one state under Euler's step, by a Markov chain on a fine lattice."""
    edges, actions = np.linspace(-4, 4, 802), np.linspace(-20, 20, 801)
    cells = (edges[1:] + edges[:-1]) / 2
    edges[[0, -1]] = -np.inf, np.inf
    spread = np.diff(ndtr((edges - cells[:, None]) / (noise * np.sqrt(dt))))
    means = (cells + flow(cells) * dt)[:, None] + actions * dt
    to_go = np.zeros(len(cells))
    for _ in range(steps):
        ahead = np.interp(means, cells, spread @ to_go)
        to_go = cost(cells) * dt + np.exp(-0.1 * dt) * (
            ahead + np.exp(0.1 * dt) * effort * actions**2 * dt
        ).min(axis=1)
    return np.interp(start, cells, to_go)


def sum_of_problems(seed):
    """Three to six independent problems, in half of the draws turned so that none shows."""
    rng = np.random.default_rng([21, seed])
    d, dt, T = rng.integers(3, 7), 0.05, pick(rng, [1, 2, 3])
    costs = [STATE_COSTS[pick(rng, list(STATE_COSTS)[1:])] for _ in range(d)]
    flows = [DRIFTS[pick(rng, DRIFTS)] for _ in range(d)]
    noises, efforts = rng.uniform(0.2, 0.8, d), 10 ** rng.uniform(-1.5, -0.3, d)
    starts = rng.uniform(-1.2, 1.2, d)
    turn = np.linalg.qr(rng.normal(size=(d, d)))[0] if seed % 2 else np.eye(d)

    def each(functions, s):
        return np.column_stack([f(x) for f, x in zip(functions, (s @ turn).T, strict=True)])

    env = ControlAffineSDEEnv(
        drift=lambda s: each(flows, s) @ turn.T,
        control_matrix=turn,
        diffusion=turn * noises,
        reward_rate=lambda s, a: -each(costs, s).sum(axis=1) - a**2 @ efforts,
        x0_mean=turn @ starts,
        exp_noise=0,
        dt=dt,
        T=T,
        integrator="euler",
    )
    parts = zip(flows, costs, noises, efforts, starts, strict=True)
    return env, sum(chain_optimum(*part, dt, env.steps) for part in parts)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_best_known_of_a_sum_is_near_the_sum_of_the_optima(seed):
    env, least_cost = sum_of_problems(seed)
    assert 0.97 < -optimal_control(env).expected_return / least_cost < 1.1
