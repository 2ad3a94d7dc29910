"""Random linear plants, as keywords of `LQRd-v1`: stiff and badly scaled ones, and hidden ones."""

import math
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random import Generator
from scipy.linalg import block_diag

import custom_envs
from custom_envs.checks import Array

MOST_STATES = 50
MOST_ACTIONS = 4
LEAST_GAIN = 2  # control matters if resting costs this many times the optimum


def linear_plant(seed: int) -> dict[str, Any]:
    """The first plant that `seed` draws on which control matters."""
    rng = np.random.default_rng(seed)
    while True:
        keywords = _draw(rng)
        with gym.make("LQRd-v1", **keywords) as env:
            optimum = custom_envs.optimal_control(env).expected_return
            rest = np.zeros(len(keywords["R"]))
            idle = custom_envs.evaluate_policy(env, partial(_holding, rest), episodes=100).mean
        if idle < LEAST_GAIN * optimum:
            return keywords


def hidden_plant(seed: int) -> dict[str, Any]:
    """Two to six states, one or two noisy sensors and actions, and delays of up to six steps."""
    rng = np.random.default_rng(seed)
    d = int(rng.integers(2, 7))
    m = int(rng.integers(1, 3))
    p = int(rng.integers(1, 3))
    dt = 0.05
    A = rng.standard_normal((d, d)) / math.sqrt(d)
    A += (rng.uniform(-0.5, 0.4) - np.linalg.eigvals(A).real.max()) * np.eye(d)
    return {
        "A": A.tolist(),
        "B": rng.standard_normal((d, m)).tolist(),
        "Q": 1,
        "R": rng.uniform(0.03, 0.5),
        "Sigma": rng.uniform(0.1, 0.4),
        "x0_mean": rng.standard_normal(d).tolist(),
        "x0_std": rng.uniform(0.2, 1),
        "dt": dt,
        "T": dt * int(rng.integers(40, 101)),
        "u_max": math.inf,
        "exp_noise": 0.1,
        "measurement": rng.standard_normal((p, d)).tolist(),
        "sensor_noise": rng.uniform(0.03, 0.4),
        "delay": rng.uniform(0, 6 * dt, m).tolist(),
    }


def _holding(action: Array, states: Array, _time: float) -> Array:
    return np.tile(action, (len(states), 1))


def _draw(rng: Generator) -> dict[str, Any]:
    """Modes from a tenth to a thousand times as fast as the episode, in units from 0.01 to 100."""
    d = round(float(_log_uniform(rng, 2, MOST_STATES)))
    m = int(rng.integers(1, min(d, MOST_ACTIONS) + 1))
    rates = np.sort(_log_uniform(rng, 0.1, 1000, d))
    rates[0] = -rng.uniform(0, 2)  # one mode is unstable
    modes = np.diag(-rates)
    for first in range(1, d - 1, 4):  # half of the others swing, in pairs
        turning = min(rates[first] * rng.uniform(0, 3), 30)
        modes += block_diag(
            np.zeros((first, first)),
            [[0, turning], [-turning, 0]],
            np.zeros((d - first - 2, d - first - 2)),
        )
    axes = np.linalg.qr(rng.standard_normal((d, d))).Q
    sizes = _log_uniform(rng, 0.01, 100, d)
    pushes = _log_uniform(rng, 0.01, 100, m)
    to_states = sizes[:, None] * axes
    gains = np.sqrt(1 + np.abs(rates))[:, None] * rng.standard_normal((d, m))
    outputs = rng.standard_normal((min(d, m + 2), d)) / sizes / math.sqrt(d)
    return {
        "A": (to_states @ modes @ np.linalg.inv(to_states)).tolist(),
        "B": (to_states @ gains / pushes).tolist(),
        "Q": (outputs.T @ outputs).tolist(),
        "R": np.diag(_log_uniform(rng, 0.01, 1, m) / pushes**2 / d).tolist(),
        "Sigma": np.diag(0.1 * sizes).tolist(),
        "x0_mean": (sizes * rng.standard_normal(d)).tolist(),
        "x0_std": (sizes * rng.choice([0, 0.3])).tolist(),
        "exp_noise": (pushes * _log_uniform(rng, 0.01, 0.1)).tolist(),
        "u_max": math.inf,
    }


def _log_uniform(rng: Generator, low: float, high: float, count: int | None = None) -> Array:
    return np.asarray(np.exp(rng.uniform(math.log(low), math.log(high), count)))
