"""Lemma 4.2: a policy's value solves L v + r - beta v = 0, with L the generator of equation 4."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ct_theory.episodes import euler_system
from custom_envs import Policy, checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv
from custom_envs.sde import merged_diffusion


def value_residual(
    env: AnyEnv,
    value: Callable[[Array, float], Array],
    policy: Policy,
    s: ArrayLike,
    t: float,
    beta: float = 0.1,
    spacing: float = 1e-2,
) -> Array:
    """The left side of Lemma 4.2 at states `s` (N, d) and time `t`, of shape (N,):

        dv/dt + (g + h pi).dv/ds + 1/2 tr[(exp_noise^2 h h' + sigma sigma') d2v/ds2] + r - beta v

    dv/dt is the difference over the env's next step, as an oracle knows its value at the steps
    alone. The derivatives in s are central differences over `spacing`.
    """
    system = euler_system(env)
    if system.exploration == "wiener":
        raise ValueError("under 'wiener' exploration the state is not Markov, and has no generator")
    s, _ = checks.states_and_times(s, t, system.state_dim)
    beta, spacing = checks.number("beta", beta), checks.number("spacing", spacing, positive=True)
    action = np.clip(policy(s, t), system.u_min, system.u_max)
    gain, here = system.control_matrix(s), value(s, t)
    velocity = system.drift(s) + np.matvec(gain, action)
    noise = merged_diffusion(gain, system.diffusion_matrix(s), system.exp_noise)

    residual = (value(s, t + system.dt) - here) / system.dt
    for i, axis in enumerate(spacing * np.eye(system.state_dim)):
        residual += velocity[:, i] * (value(s + axis, t) - value(s - axis, t)) / (2 * spacing)
        along = spacing * noise[:, :, i]
        residual += (value(s + along, t) - 2 * here + value(s - along, t)) / (2 * spacing**2)
    return residual + system.reward_rate(s, action) - beta * here
