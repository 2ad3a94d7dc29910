"""The law of a scalar env's state under a policy, taken to be Gaussian at every step.

Its mean and variance go through the env's nonlinear step by Gauss-Hermite quadrature.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem

_NODES, _WEIGHTS = roots_hermitenorm(15)
WEIGHTS: Array = _WEIGHTS / _WEIGHTS.sum()


def state_nodes(system: ControlAffineSystem, policy: Callable[[Array], Array]) -> Array:
    """(steps, nodes) states, with E f(s_k) ~ f(states[k]) @ WEIGHTS. They are not wrapped."""
    dt, mean, variance = system.dt, system.x0_mean[0], system.x0_std[0] ** 2
    covariance, rows = 0.0, []  # of s and the Wiener path, which only "wiener" exploration has
    for step in range(system.steps):
        rows.append(states := mean + np.sqrt(variance) * _NODES)
        s = system.wrap(states[:, None].copy())
        gain, action = (
            system.control_matrix(s)[:, 0, 0],
            policy(s).clip(system.u_min, system.u_max),
        )
        landing = states + (system.drift(s)[:, 0] + gain * action) * dt
        noise = system.diffusion_matrix(s)[:, 0, 0] ** 2 * dt
        if system.exploration == "wiener":
            # Given s, W(t) has the mean `expected` and the variance `unexplained`.
            expected = covariance / np.sqrt(variance) * _NODES if variance else 0 * _NODES
            unexplained, push = step * dt - expected**2 @ WEIGHTS, system.exp_noise * gain * dt
            landing, noise = landing + push * expected, noise + push**2 * unexplained
            covariance = (landing * expected + push * unexplained) @ WEIGHTS
        else:
            noise += (system.exp_noise * gain) ** 2 * dt
        mean = landing @ WEIGHTS
        variance = ((landing - mean) ** 2 + noise) @ WEIGHTS
    return np.array(rows)
