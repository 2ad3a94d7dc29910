"""`Heater-v0`: hold a temperature at its setpoint, with one noisy sensor and a dead time."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

ELEMENT_LAG = 100.0  # s
SENSOR_LAG = 30.0  # s
DIFFUSION = np.array([0.05, 0.0])


class HeaterEnv(ControlAffineEnv):
    """An element H warms a sensor S, in seconds, degrees Celsius and percent:

        dH = (room - H + gain a) / 100 dt + 0.05 dw,        dS = (H - S) / 30 dt

    Each episode draws `room` from 18 to 26, `gain` from 0.5 to 0.9, and `target` from 35 to 55.
    H should stay below 58.

    ## Spaces
    The observation is S with a noise of 0.2, then `target`, and then the memory. The action is the
    power, from 0 to 100. It changes by at most 5 in a second, and arrives after 15 seconds.

    ## Reward
    -((S - target)^2 + 0.0001 a^2) dt.

    ## Start and end
    H and S are each N(35, 7^2). It is continuing, and an episode is truncated after 400 seconds.

    ## Arguments
    Those of `ControlAffineEnv`, with the class's `defaults`. `state_max=None` removes the limit.
    """

    state_dim = 2
    action_dim = 1
    rewards_are_costs = True
    defaults = dict(
        dt=5.0,
        T=400.0,
        continuing=True,
        beta=1 / 400,
        x0_mean=35.0,
        x0_std=7.0,
        u_min=0.0,
        u_max=100.0,
        u_nominal=0.0,
        exp_noise=0.0,
        state_names=("element (C)", "sensor (C)"),
        action_names=("power (%)",),
        measured=(1,),
        sensor_noise=0.2,
        delay=15.0,
        rate_limit=5.0,
        uncertain={"room": (18.0, 26.0), "gain": (0.5, 0.9)},
        setpoints={"target": (35.0, 55.0)},
        state_max=(58.0, None),
    )

    def drift(self, state: Array, room: Any = 22.0) -> Array:
        element, sensor = state.T
        return np.column_stack([(room - element) / ELEMENT_LAG, (element - sensor) / SENSOR_LAG])

    def control_matrix(self, state: Array, gain: Any = 0.7) -> Array:
        matrix = np.zeros((len(state), 2, 1))
        matrix[:, 0, 0] = gain / ELEMENT_LAG
        return matrix

    def diffusion(self, state: Array) -> Array:
        return constant(DIFFUSION, state)

    def reward_rate(self, state: Array, action: Array, target: Any = 45.0) -> Array:
        return np.asarray(-np.square(state[:, 1] - target) - 1e-4 * np.square(action[:, 0]))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2e-4 * action


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, HeaterEnv)
