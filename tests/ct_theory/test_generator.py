"""Lemma 4.2."""

import gymnasium as gym
import numpy as np
import pytest

from ct_studies.theory_checks.orders import largest_residual
from ct_theory import value_residual
from custom_envs import optimal_control


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["LQRd-v1", "ModulatedGain-v0"])
def test_an_oracles_residual_falls_with_dt(env_id):
    coarse, fine = (largest_residual(env_id, dt, horizon=0.2) for dt in (0.02, 0.005))
    assert coarse / fine == pytest.approx(4, rel=0.15)


def test_every_term_counts_in_coupled_dimensions():
    keywords = {"A": [[0, 1], [-1, 0.3]], "B": [0, 1], "Sigma": [[0.3, 0], [0.2, 0.4]], "Q": 1}
    keywords |= {"R": 0.5, "u_max": np.inf, "exp_noise": 0.5, "dt": 0.001, "integrator": "euler"}
    oracle = optimal_control(gym.make("LQRd-v1", **keywords), beta=0.4)
    states = np.random.default_rng(0).uniform(-1, 1, (20, 2))

    def residual(beta=0.4, **changes):
        env = gym.make("LQRd-v1", **keywords | changes)
        return np.abs(value_residual(env, oracle.value, oracle.policy, states, 0.3, beta)).max()

    assert residual() < 0.005
    for change in (
        {"beta": 0.3},
        {"exp_noise": 0},
        {"Sigma": 0},
        {"A": 0},
        {"B": [0, 2]},
        {"R": 0},
    ):
        assert residual(**change) > 0.05
    with pytest.raises(ValueError, match="wiener"):
        residual(exploration="wiener")
