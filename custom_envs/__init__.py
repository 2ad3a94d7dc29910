"""Gymnasium environments for control-affine SDEs, and their optimal controls.

Importing this package registers the environments.
"""

import gymnasium as gym

from custom_envs.cart_pole_swing_up_env import CartPoleSwingUpEnv
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.control_affine_sde_env import ControlAffineSDEEnv, register_system
from custom_envs.converse_hjb_env import ConverseHJBEnv
from custom_envs.cstr_env import CSTREnv
from custom_envs.double_well_env import DoubleWellEnv
from custom_envs.env_file import read_env_file
from custom_envs.fitting import FittedSystem, UninformativeLogError, fit_system, load_fit
from custom_envs.heater_env import HeaterEnv
from custom_envs.interfaces import (
    ContinuousTime,
    ControlAffineEnv,
    ControlAffineVectorEnv,
    Evaluation,
    Policy,
    Traits,
    evaluate_on_observations,
    evaluate_policy,
)
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.merton_env import MertonEnv
from custom_envs.mixed_copies_env import MixedCopiesEnv
from custom_envs.modulated_gain_env import ModulatedGainEnv
from custom_envs.optimal_execution_env import OptimalExecutionEnv
from custom_envs.optimum import optimal_control, zero_policy_action
from custom_envs.oracles import Kind, NoOracleError, Oracle
from custom_envs.planar_quadrotor_env import PlanarQuadrotorEnv
from custom_envs.quadruple_tank_env import QuadrupleTankEnv
from custom_envs.radial_hjb_env import RadialHJBEnv
from custom_envs.random_system_env import RandomSystemEnv
from custom_envs.sde import (
    CoefficientError,
    DivergenceError,
    ProblemWarning,
    Simulator,
    Transform,
    episode_steps,
)
from custom_envs.solution import Solution, solve
from custom_envs.stochastic_pendulum_env import StochasticPendulumEnv
from custom_envs.tracking_env import TrackingEnv

__all__ = [
    "BUILT_IN_SYSTEMS",
    "CSTREnv",
    "CartPoleSwingUpEnv",
    "CoefficientError",
    "ConstantDriftEnv",
    "ContinuousTime",
    "ControlAffineEnv",
    "ControlAffineSDEEnv",
    "ControlAffineVectorEnv",
    "ConverseHJBEnv",
    "DivergenceError",
    "DoubleWellEnv",
    "Evaluation",
    "FittedSystem",
    "HeaterEnv",
    "Kind",
    "LQRdEnv",
    "MertonEnv",
    "MixedCopiesEnv",
    "ModulatedGainEnv",
    "NoOracleError",
    "OptimalExecutionEnv",
    "Oracle",
    "PlanarQuadrotorEnv",
    "Policy",
    "ProblemWarning",
    "QuadrupleTankEnv",
    "RadialHJBEnv",
    "RandomSystemEnv",
    "Simulator",
    "Solution",
    "StochasticPendulumEnv",
    "TrackingEnv",
    "Traits",
    "Transform",
    "UninformativeLogError",
    "episode_steps",
    "evaluate_on_observations",
    "evaluate_policy",
    "fit_system",
    "load_fit",
    "optimal_control",
    "read_env_file",
    "register_system",
    "solve",
    "zero_policy_action",
]

# The envs that need no keywords. The registry's tests, the benchmark and the gallery go by this.
BUILT_IN_SYSTEMS: dict[str, type[ControlAffineEnv]] = {
    "LQRd-v1": LQRdEnv,
    "ConstantDrift-v0": ConstantDriftEnv,
    "ModulatedGain-v0": ModulatedGainEnv,
    "DoubleWell-v0": DoubleWellEnv,
    "ConverseHJB-v0": ConverseHJBEnv,
    "StochasticPendulum-v0": StochasticPendulumEnv,
    "Merton-v0": MertonEnv,
    "CartPoleSwingUp-v0": CartPoleSwingUpEnv,
    "RadialHJB-v0": RadialHJBEnv,
    "MixedCopies-v0": MixedCopiesEnv,
    "CSTR-v0": CSTREnv,
    "QuadrupleTank-v0": QuadrupleTankEnv,
    "PlanarQuadrotor-v0": PlanarQuadrotorEnv,
    "OptimalExecution-v0": OptimalExecutionEnv,
    "Tracking-v0": TrackingEnv,
    "RandomSystem-v0": RandomSystemEnv,
    "Heater-v0": HeaterEnv,
}

for _id, _class in (BUILT_IN_SYSTEMS | {"ControlAffineSDE-v0": ControlAffineSDEEnv}).items():
    gym.register(
        id=_id,
        entry_point=f"{_class.__module__}:{_class.__name__}",
        vector_entry_point=f"{_class.__module__}:make_vector_env",
        nondeterministic=_class is LQRdEnv,  # as the paper registers it; a seed does fix its path
    )
