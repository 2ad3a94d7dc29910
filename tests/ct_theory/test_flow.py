"""The flow against closed forms, and against the same flow solved in weight space."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from scipy import integrate, sparse, stats

import custom_envs
from ct_theory import learning_flow, nngp_kernel, tangent_kernel

DT, STEPS, BETA = 0.1, 6, 0.7


def dot(x, y):
    """The kernel of a linear function's own weights."""
    return x @ y.T


class Plant:
    """A random linear problem, on which a linear policy's moments follow a matrix recursion."""

    def __init__(self, seed, d, m):
        rng = np.random.default_rng(seed)
        self.A, self.B = rng.normal(size=(d, d)) / 2, rng.normal(size=(d, m))
        self.gain, self.mean = rng.normal(size=(m, d)) / 3, rng.normal(size=d)
        self.env = gym.make(
            "LQRd-v1",
            **{"A": self.A, "B": self.B, "Q": 1, "R": 0.2, "Qf": 0.5, "Sigma": 0.2},
            **{"x0_mean": self.mean, "x0_std": 0.3, "exp_noise": 0.3, "u_max": math.inf},
            **{"dt": DT, "T": STEPS * DT, "beta": BETA, "integrator": "euler"},
        )

    def start(self, states):
        return states @ self.gain.T

    def moments(self, gain):
        """The state's mean and covariance at each step, and after the last."""
        eye = np.eye(len(self.A))
        step = eye + (self.A + self.B @ gain) * DT
        noise = (0.2**2 * eye + 0.3**2 * self.B @ self.B.T) * DT
        moments = [(self.mean, 0.3**2 * eye)]
        for _ in range(STEPS):
            mean, covariance = moments[-1]
            moments.append((step @ mean, step @ covariance @ step.T + noise))
        return moments

    def J(self, gain):
        squares = [np.outer(mean, mean) + spread for mean, spread in self.moments(gain)]
        costs = [(own.trace() + 0.2 * (gain @ own @ gain.T).trace()) * DT for own in squares[:-1]]
        costs[-1] += 0.5 * np.trace(squares[-1])
        return -np.exp(-BETA * DT * np.arange(STEPS)) @ costs

    def ascent(self, alpha, end, edit=lambda gain, rate: rate):
        """The gain after gradient ascent on J, whose rate `edit` may change."""

        def rate(_, flat):
            gain = flat.reshape(self.gain.shape)
            nudges = 1e-6 * np.eye(gain.size).reshape(-1, *gain.shape)
            slopes = [(self.J(gain + own) - self.J(gain - own)) / 2e-6 for own in nudges]
            slopes = np.reshape(slopes, gain.shape)
            return edit(gain, alpha * slopes).ravel()

        solved = integrate.solve_ivp(rate, (0, end), self.gain.ravel(), rtol=1e-7, atol=1e-9)
        return solved.y[:, -1].reshape(self.gain.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "d", "m"), [(0, 1, 1), (1, 1, 2), (2, 2, 1), (3, 3, 2)])
def test_the_gradient_flow_is_gradient_ascent_on_J(seed, d, m):
    plant, tolerance = Plant(seed, d, m), 2e-3 if d == 1 else 0.03
    flow = learning_flow(
        plant.env, rule="gradient", alpha=2, gradient_times=[1, 0], start=plant.start, kernel=dot
    )
    gain = plant.ascent(2, 1)
    assert flow.returns == pytest.approx([plant.J(gain), plant.J(plant.gain)], rel=tolerance)
    far = 100 * np.eye(d)  # where no episode goes
    assert flow.policy(1)(far) == pytest.approx(far @ gain.T, abs=100 * tolerance)
    for step, (mean, covariance) in enumerate(plant.moments(gain)):
        law, exact = flow.law(1, step * DT), stats.norm(mean[0], covariance[0, 0] ** 0.5)
        levels = np.linspace(0.02, 0.98, 25)
        assert law.cdf(exact.ppf(levels)) == pytest.approx(levels, abs=tolerance)
        assert exact.cdf(law.quantile(levels)) == pytest.approx(levels, abs=tolerance)
        assert law.mean == pytest.approx(mean, abs=tolerance)
        assert law.std == pytest.approx(covariance.diagonal() ** 0.5, abs=tolerance)


def test_a_kernel_may_mix_the_actions():
    plant, mixing = Plant(4, 1, 2), np.array([[1, 0.6], [0.6, 0.5]])
    flow = learning_flow(
        plant.env,
        **{"rule": "gradient", "alpha": 1, "gradient_times": 1, "start": plant.start},
        kernel=lambda x, y: dot(x, y)[..., None, None] * mixing,
    )
    gain = plant.ascent(1, 1, lambda _, rate: mixing @ rate)
    assert flow.policy(1)([[1.0]]) == pytest.approx(gain.T, abs=2e-3)


def weight_decay(now):
    return now.gradient - now.flags["decay"] * (now.actions - now.first_actions)


def action_penalty(now):
    return now.through_kernel(lambda states, times, actions, slopes: slopes - 2 * actions)


def natural_gradient(now):
    def damped_fisher(change):
        shift = now.between(change)
        return change + now.through_kernel(lambda states, *_: shift(states)).ravel()

    operator = sparse.linalg.LinearOperator((now.gradient.size,) * 2, damped_fisher, dtype=float)
    return sparse.linalg.gmres(operator, now.gradient.ravel())[0].reshape(now.gradient.shape)


@pytest.mark.parametrize("rule", [weight_decay, action_penalty, natural_gradient])
@pytest.mark.parametrize(
    ("seed", "d", "m"), [(7, 1, 2), pytest.param(8, 2, 1, marks=pytest.mark.slow)]
)
def test_a_users_rule_is_the_same_edit_in_weight_space(rule, seed, d, m):
    plant, alpha = Plant(seed, d, m), 2

    def edit(gain, rate):
        squares = [np.outer(mean, mean) + spread for mean, spread in plant.moments(gain)[:-1]]
        fisher = alpha * DT * np.tensordot(np.exp(-BETA * DT * np.arange(STEPS)), squares, 1)
        return {
            weight_decay: rate - 3 * (gain - plant.gain),
            action_penalty: rate - 2 * gain @ fisher,
            natural_gradient: rate @ np.linalg.inv(np.eye(d) + fisher),
        }[rule]

    flow = learning_flow(
        plant.env,
        **{"rule": rule, "alpha": alpha, "gradient_times": 1, "flags": {"decay": 3}},
        **{"start": plant.start, "kernel": dot},
    )
    gain, tolerance = plant.ascent(alpha, 1, edit), 2e-3 if d == 1 else 0.02
    assert flow.policy(1)(np.eye(d)) == pytest.approx(gain.T, abs=tolerance)
    assert np.abs(gain - plant.ascent(alpha, 1)).max() > 2 * tolerance


@pytest.mark.parametrize(("seed", "d", "m"), [(5, 1, 1), (6, 2, 2)])
def test_the_printed_flow_is_algorithm_1s_mean_update_with_its_critic(seed, d, m):
    plant, alphas, first_critic = Plant(seed, d, m), (0.3, 4.0), np.linspace(1, 2, d + 1)
    normals = stats.qmc.MultivariateNormalQMC(np.zeros(d), rng=0).random(2**10)
    normals = np.concat([normals, -normals]) / normals.std(axis=0)

    def rate(_, flat):  # pi = gain s, and v = weights.(s, t)
        gain, weights = flat[: m * d].reshape(m, d), flat[m * d :]
        total = np.zeros(d + 1)
        for k, (mean, covariance) in enumerate(plant.moments(gain)[:-1]):
            s = mean + normals @ np.linalg.cholesky(covariance).T
            x = np.column_stack([s, np.full(len(s), k * DT)])
            r = -(s**2).sum(axis=1) - 0.2 * ((s @ gain.T) ** 2).sum(axis=1)
            if k == STEPS - 1:
                after = s + s @ (plant.A + plant.B @ gain).T * DT
                noise = (0.2**2 * d + 0.3**2 * (plant.B**2).sum()) * DT
                r -= 0.5 * ((after**2).sum(axis=1) + noise) / DT
            delta = weights[-1] + r - BETA * x @ weights
            total += math.exp(-BETA * k * DT) * DT * delta @ x / len(s)
        return np.concat([alphas[0] * np.tile(total[:d], m), alphas[1] * total])

    first = np.concat([plant.gain.ravel(), first_critic])
    last = integrate.solve_ivp(rate, (0, 1), first, rtol=1e-6).y[:, -1]
    flow = learning_flow(
        plant.env,
        **{"rule": "printed", "gradient_times": 1, "alpha": alphas[0], "alpha_critic": alphas[1]},
        **{"start": plant.start, "kernel": dot},
        **{"critic_start": lambda x: x @ first_critic, "critic_kernel": dot},
    )
    tolerance = 3e-3 if d == 1 else 0.03
    assert flow.policy(1)(np.eye(d)).T.ravel() == pytest.approx(last[: m * d], abs=tolerance)
    corners = np.eye(d + 1)
    weights = flow.critic(1)(corners[:, :d], corners[:, d])
    assert weights == pytest.approx(last[m * d :], rel=tolerance, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("ModulatedGain-v0", {"u_max": 0.7}),
        ("Tracking-v0", {"T": 0.6}),
        ("ConverseHJB-v0", {"u_max": 2, "T": 0.3}),
    ],
)
def test_the_first_rate_is_the_slope_of_simulated_returns(env_id, keywords):
    # Under K(x, y) = f(x) f(y), the policy moves along f at the rate dJ/dc of start + c f.
    env = gym.make(env_id, dt=0.1, **keywords)

    def f(states):
        return 1 + np.sin(states[:, -1:])

    def J(c):
        policy = lambda s, _: -s[:, -1:] + c * f(s)  # noqa: E731
        return custom_envs.evaluate_policy(env, policy, episodes=8000).mean

    flow = learning_flow(
        env,
        **{"rule": "gradient", "alpha": 1, "gradient_times": [0, 1e-4], "paths": 2048},
        start=lambda s: -s[:, -1],
        kernel=lambda x, y: f(x) @ f(y).T,
    )
    origin = np.zeros((1, env.observation_space.shape[0]))
    assert flow.returns[0] == pytest.approx(J(0), rel=0.04)
    assert flow.policy(1e-4)(origin) / 1e-4 == pytest.approx((J(0.01) - J(-0.01)) / 0.02, rel=0.06)


@pytest.mark.slow
def test_the_band_at_the_start_is_that_of_the_gaussian_process():
    # One step from s = 1 earns -a^2 dt, and a = f(1) is normal with the variance N(1, 1).
    keywords = {"Q": 0, "R": 1, "Sigma": 0, "dt": 0.5, "T": 0.5, "u_max": math.inf}
    env = gym.make("LQRd-v1", **keywords, A=0, integrator="euler")
    flow = learning_flow(env, rule="gradient", alpha=0, gradient_times=0, starts=60)
    squares = np.ravel(flow.returns_of_starts) / (-0.5 * nngp_kernel([[1.0]], [[1.0]], 1).item())
    assert stats.kstest(squares, stats.chi2(1).cdf).pvalue > 0.05
    low, high = flow.band(0.5)
    assert np.mean((low < flow.returns_of_starts) & (flow.returns_of_starts < high)) == 0.5
    with pytest.raises(ValueError, match="starts=199"):
        flow.band(0.99)


def test_a_noiseless_system_and_many_gradient_times():
    env = gym.make("LQRd-v1", A=0, Q=1, Sigma=0, exp_noise=0, dt=0.5, T=0.5, integrator="euler")
    times = np.linspace(0, 3, 1000)
    flow = learning_flow(env, rule="printed", alpha=2, alpha_critic=0, gradient_times=times)
    # One step from s = 1, where delta = -1.
    moved = -2 * 3 * 0.5 * tangent_kernel([[0.3]], [[1.0]], 1)
    assert flow.policy(3)([[0.3]]) == pytest.approx(moved, rel=1e-3)
    assert flow.returns == pytest.approx(-0.5, rel=1e-6)


def test_the_activation_and_the_depth_choose_the_kernel():
    flow = partial(learning_flow, Plant(0, 1, 1).env, rule="gradient", alpha=1, gradient_times=1)
    kernel = partial(tangent_kernel, weight_variance=1, activation="relu", depth=2)
    assert flow(activation="relu", depth=2).returns == flow(kernel=kernel).returns != flow().returns


@pytest.mark.parametrize(
    ("env_id", "keywords", "changes", "message"),
    [
        ("LQRd-v1", {"continuing": True}, {}, "continuing"),
        ("LQRd-v1", {"exploration": "wiener"}, {}, "wiener"),
        ("LQRd-v1", {"exp_noise": 0}, {}, "exp_noise of 0"),
        ("Merton-v0", {}, {}, "'controlled diffusion' or 'exits'"),
        ("StochasticPendulum-v0", {}, {}, "'angles'"),
        ("Pendulum-v1", {}, {}, "not a ControlAffineEnv"),
        ("LQRd-v1", {"state_dim": 65}, {}, "at most 64 states"),
        ("LQRd-v1", {"state_dim": 2}, {"paths": 2**30}, "above the limit"),
        ("LQRd-v1", {}, {"paths": 100}, "power of 2"),
        ("LQRd-v1", {}, {"rule": "natural"}, "rule"),
        ("LQRd-v1", {}, {"rule": lambda now: now.gradient[:, 0]}, "the rule must give shape"),
        ("LQRd-v1", {}, {"rule": lambda now: now.through_kernel(lambda *_: 1)}, "a signal must"),
        ("LQRd-v1", {}, {"alpha": math.nan}, "alpha"),
        ("LQRd-v1", {}, {"activation": "gelu"}, "activation"),
        ("LQRd-v1", {}, {"gradient_times": [-1, 2]}, "gradient_times"),
        ("LQRd-v1", {}, {"gradient_times": []}, "gradient_times"),
        ("LQRd-v1", {}, {"start": lambda s: np.hstack([s, s])}, "start must give shape"),
        ("LQRd-v1", {}, {"kernel": lambda x, y: x}, "kernel must give shape"),
    ],
)
def test_what_it_does_not_cover_is_refused_by_name(env_id, keywords, changes, message):
    settings = {"rule": "gradient", "alpha": 1, "gradient_times": 1} | changes
    with pytest.raises(ValueError, match=message):
        learning_flow(gym.make(env_id, **keywords), **settings)


def test_a_flow_refuses_times_beyond_its_ends():
    flow = learning_flow(Plant(0, 1, 1).env, rule="gradient", alpha=1, gradient_times=0.1)
    for ask in (lambda: flow.policy(0.2), lambda: flow.returns_at([0, 1]), lambda: flow.law(0, 1)):
        with pytest.raises(ValueError, match="end"):
            ask()
