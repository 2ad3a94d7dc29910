"""`CSTR-v0`: hold a chemical reactor at a temperature from which it would run away."""

from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

RATE_FACTOR = 7.2e10  # 1/min
ACTIVATION_TEMPERATURE = 8750.0  # K
FEED = np.array([1.0, 350.0])  # mol/l and K; the tank's contents are replaced once a minute
HEAT_OF_REACTION = 209.2  # K for each mol/l
COOLING_RATE = 2.092  # 1/min
DIFFUSION = np.array([0.005, 0.3])
OPERATING_POINT = np.array([0.5, 350.0])
NOMINAL_COOLANT = 300.0  # K


class CSTREnv(ControlAffineEnv):
    """The continuously stirred tank reactor of Henson and Seborg, in mol/l, kelvin and minutes.

        c' = 1 - c - k c,      T' = 350 - T + 209.2 k c + 2.092 (a - T)
        k = 7.2e10 exp(-8750 / T)

    The operating point (0.5, 350) is unstable. The coolant's range is narrow, so a rare episode
    runs away under any policy.

    ## Spaces
    The observation is the concentration c and the temperature T. The action is the coolant's
    temperature, from 295 to 305.

    ## Reward
    -(100 (c - 0.5)^2 + (T - 350)^2 + 0.1 (a - 300)^2) dt, and no terminal reward.

    ## Start and end
    s0 is Gaussian around the operating point. An episode terminates after two minutes.

    ## Arguments
    Those of `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim = 2
    action_dim = 1
    rewards_are_costs = True
    defaults = dict(
        dt=0.04,
        T=2.0,
        x0_mean=(0.5, 350.0),
        x0_std=(0.01, 0.7),
        u_min=295.0,
        u_max=305.0,
        u_nominal=NOMINAL_COOLANT,
        exp_noise=0.2,
        state_names=("concentration (mol/l)", "temperature (K)"),
        action_names=("coolant (K)",),
    )

    def drift(self, state: Array) -> Array:
        concentration, temperature = state.T
        reaction = RATE_FACTOR * np.exp(-ACTIVATION_TEMPERATURE / temperature) * concentration
        heating = HEAT_OF_REACTION * reaction - COOLING_RATE * temperature
        return np.asarray(FEED - state + np.column_stack([-reaction, heating]))

    def control_matrix(self, state: Array) -> Array:
        return constant(np.array([[0.0], [COOLING_RATE]]), state)

    def diffusion(self, state: Array) -> Array:
        return constant(DIFFUSION, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        concentration, temperature = (state - OPERATING_POINT).T
        coolant = action[:, 0] - NOMINAL_COOLANT
        return np.asarray(-(100 * concentration**2 + temperature**2 + 0.1 * coolant**2))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -0.2 * (action - NOMINAL_COOLANT)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, CSTREnv)
