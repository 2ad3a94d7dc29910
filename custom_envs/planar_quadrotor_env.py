"""`PlanarQuadrotor-v0`: fly to the origin, and hover there."""

from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

MASS = 0.5  # kg
INERTIA = 0.004  # kg m^2
ARM = 0.2  # m
GRAVITY = 9.81  # m/s^2
HOVERING_THRUST = MASS * GRAVITY / 2  # N, of each rotor
DIFFUSION = np.array([0, 0, 0, 0.05, 0.05, 0.05])
STATE_WEIGHTS = np.array([1, 1, 1, 0.1, 0.1, 0.01])


class PlanarQuadrotorEnv(ControlAffineEnv):
    """A rigid body with two rotors in a vertical plane, in metres, radians, newtons and seconds.

        m x'' = -(a1 + a2) sin(tilt),      m y'' = (a1 + a2) cos(tilt) - m g,
        I tilt'' = arm (a1 - a2)

    These are Newton's laws, with the mass, inertia and arm of a small hobby drone.

    ## Spaces
    The observation is (x, y, tilt) and their three rates. The action is the thrusts of the right
    and the left rotor, from 0 to 10.

    ## Reward
    -(x^2 + y^2 + tilt^2 + 0.1 (x'^2 + y'^2) + 0.01 tilt'^2 + 0.1 |a - m g / 2|^2) dt, and no
    terminal reward.

    ## Start and end
    Level and at rest at (1, -0.5). An episode terminates after two seconds.

    ## Arguments
    Those of `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim = 6
    action_dim = 2
    rewards_are_costs = True
    picture = "quadrotor"
    defaults = dict(
        dt=0.04,
        T=2.0,
        x0_mean=(1.0, -0.5, 0.0, 0.0, 0.0, 0.0),
        x0_std=0.0,
        u_min=0.0,
        u_max=10.0,
        u_nominal=HOVERING_THRUST,
        exp_noise=0.01,
        state_names=("x (m)", "y (m)", "tilt (rad)", "x' (m/s)", "y' (m/s)", "tilt' (rad/s)"),
        action_names=("right thrust (N)", "left thrust (N)"),
    )

    def drift(self, state: Array) -> Array:
        accelerations = constant(np.array([0, -GRAVITY, 0]), state)
        return np.hstack([state[:, 3:], accelerations])

    def control_matrix(self, state: Array) -> Array:
        tilt = state[:, 2:3]
        gain = np.zeros((len(state), 6, 2))
        gain[:, 3] = -np.sin(tilt) / MASS
        gain[:, 4] = np.cos(tilt) / MASS
        gain[:, 5] = ARM / INERTIA, -ARM / INERTIA
        return gain

    def diffusion(self, state: Array) -> Array:
        return constant(DIFFUSION, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        of_thrusts = np.square(action - HOVERING_THRUST).sum(axis=1)
        return np.asarray(-(np.vecdot(state**2, STATE_WEIGHTS) + 0.1 * of_thrusts))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -0.2 * (action - HOVERING_THRUST)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, PlanarQuadrotorEnv)
