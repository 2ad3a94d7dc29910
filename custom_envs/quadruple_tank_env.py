"""`QuadrupleTank-v0`: two pumps set the levels of four coupled water tanks."""

from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

GRAVITY = 981.0  # cm/s^2
AREAS = np.array([28.0, 32.0, 28.0, 32.0])  # cm^2
OUTLETS = np.array([0.071, 0.057, 0.071, 0.057])  # cm^2
PUMP_RATES = np.array([3.33, 3.35])  # cm^3/s for each volt
SHARES = np.array([[0.7, 0.0], [0.0, 0.6], [0.0, 0.4], [0.3, 0.0]])  # of each pump, by tank
DIFFUSION = np.full(4, 0.02)
WANTED_LEVELS = np.array([12.3, 12.8])  # cm
NOMINAL_VOLTAGE = 3.0


class QuadrupleTankEnv(ControlAffineEnv):
    """Johansson's four tanks, in centimetres, volts and seconds.

    Each tank drains at the rate outlet x sqrt(2 g level). Tank 3 drains into tank 1, and tank 4
    into tank 2. Pump 1 feeds tanks 1 and 4, and pump 2 feeds tanks 2 and 3.

    ## Spaces
    The observation is the four levels. The action is the two pumps' voltages, from 0 to 10.

    ## Reward
    -((h1 - 12.3)^2 + (h2 - 12.8)^2 + 0.1 |a - 3|^2) dt, and no terminal reward.

    ## Start and end
    s0 is Gaussian around (10, 15, 1.8, 1.4). An episode terminates after 150 seconds.

    ## Arguments
    Those of `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim = 4
    action_dim = 2
    rewards_are_costs = True
    defaults = dict(
        dt=3.0,
        T=150.0,
        x0_mean=(10.0, 15.0, 1.8, 1.4),
        x0_std=(0.5, 0.5, 0.1, 0.1),
        u_min=0.0,
        u_max=10.0,
        u_nominal=NOMINAL_VOLTAGE,
        exp_noise=0.3,
        state_names=tuple(f"level {tank} (cm)" for tank in (1, 2, 3, 4)),
        action_names=("pump 1 (V)", "pump 2 (V)"),
    )

    def drift(self, state: Array) -> Array:
        outflows = OUTLETS * np.sqrt(2 * GRAVITY * np.maximum(state, 0))  # an empty tank has none
        net_flows = -outflows
        net_flows[:, :2] += outflows[:, 2:]
        return np.asarray(net_flows / AREAS)

    def control_matrix(self, state: Array) -> Array:
        return constant(SHARES * PUMP_RATES / AREAS[:, None], state)

    def diffusion(self, state: Array) -> Array:
        return constant(DIFFUSION, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        of_levels = np.square(state[:, :2] - WANTED_LEVELS).sum(axis=1)
        of_pumps = np.square(action - NOMINAL_VOLTAGE).sum(axis=1)
        return np.asarray(-(of_levels + 0.1 * of_pumps))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -0.2 * (action - NOMINAL_VOLTAGE)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, QuadrupleTankEnv)
