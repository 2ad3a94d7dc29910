"""Convergence in dt: the Ito-Taylor schemes, and the residual of Lemma 4.2."""

from typing import Any

import gymnasium as gym
import numpy as np
import sympy
from scipy.integrate import trapezoid

from ct_studies.theory_checks.findings import Finding, Plan, Rate
from ct_theory import ito_taylor, value_residual
from custom_envs import optimal_control
from custom_envs.checks import Array

ORDERS = (0.5, 1.0, 1.5)
STEP_COUNTS = (16, 32, 64, 128)
GROWTH, VOLATILITY, START = 1.0, 0.8, 0.5
SDES = {"geometric Brownian motion": 0.0, "stochastic logistic": 1.0}  # by their crowding c

# Without a clip that binds, where the curvature of the value would jump.
VALUE_PROBLEMS: dict[str, dict[str, Any]] = {
    "LQRd-v1": {"Q": 1.0, "R": 0.1, "exp_noise": 0.3, "u_max": np.inf},
    "ModulatedGain-v0": {},
}
TIME_STEPS = (0.04, 0.02, 0.01, 0.005)


def strong_errors(crowding: float, paths: int, seed: int, fine_steps: int = 2**12) -> Array:
    """E|error| at t = 1 for dX = X (r - c X) dt + sigma X dW, as (orders, step counts).

    With G the geometric Brownian motion from 1, X = X0 G / (1 + c X0 int G dt) exactly.
    """
    dt = 1 / fine_steps
    increments = np.random.default_rng(seed).normal(scale=dt**0.5, size=(paths, fine_steps))
    logs = ((GROWTH - VOLATILITY**2 / 2) * dt + VOLATILITY * increments).cumsum(axis=1)
    G = np.exp(np.pad(logs, ((0, 0), (1, 0))))
    exact = START * G[:, -1] / (1 + crowding * START * trapezoid(G, dx=dt))

    x = sympy.Symbol("x")
    sde = ito_taylor.ScalarSDE(x, x * (GROWTH - crowding * x), VOLATILITY * x)
    ends = [
        [
            sde.solve(indices, START, increments.reshape(paths, n, -1), dt)[:, -1]
            for n in STEP_COUNTS
        ]
        for indices in map(ito_taylor.strong_order_indices, ORDERS)
    ]
    return np.asarray(np.abs(ends - exact).mean(axis=-1))


def largest_residual(env_id: str, dt: float, horizon: float = 1.0) -> float:
    """The largest residual of the oracle's value and policy, for |s| <= 1 and t = 0.2 T, 0.8 T."""
    env = gym.make(env_id, dt=dt, T=horizon, integrator="euler", **VALUE_PROBLEMS[env_id])
    oracle, states = optimal_control(env), np.linspace(-1, 1, 21)[:, None]
    residuals = [
        value_residual(env, oracle.value, oracle.policy, states, share * horizon)
        for share in (0.2, 0.8)
    ]
    return float(np.abs(residuals).max())


def orders(plan: Plan) -> Finding:
    finding = Finding()
    (panels,) = finding.panels("orders_in_dt", 1, 3)
    rows = finding.tables["strong_orders"] = [("SDE", *(f"order {order:g}" for order in ORDERS))]
    for (name, crowding), axes in zip(SDES.items(), panels, strict=False):
        errors = np.array([strong_errors(crowding, 100, seed) for seed in range(plan.num_seeds)])
        rates = [Rate(1 / np.array(STEP_COUNTS), by_seed) for by_seed in errors.swapaxes(0, 1)]
        for order, rate in zip(ORDERS, rates, strict=True):
            rate.draw(axes, f"order {order:g}")
            finding.between(f"{name}: strong order", [rate.slope], order - 0.1, order + 0.1)
        axes.set(title=name, ylabel="mean absolute error at t = 1")
        rows.append((name, *rates))

    rows = finding.tables["lemma_4_2"] = [("env", *(f"dt = {dt}" for dt in TIME_STEPS), "slope")]
    for env_id in VALUE_PROBLEMS:
        rate = Rate(TIME_STEPS, [largest_residual(env_id, dt) for dt in TIME_STEPS])
        rate.draw(panels[-1], env_id)
        rows.append((env_id, *rate.typical, rate))
        finding.between(f"Lemma 4.2, {env_id}: slope of the residual", [rate.slope], 0.85, 1.15)
    panels[-1].set(title="Lemma 4.2", ylabel="largest residual")
    for axes in panels:
        axes.set_xlabel("dt")
        axes.legend(fontsize=7, title="slope", title_fontsize=7)
    return finding
