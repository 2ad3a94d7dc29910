"""A control-affine SDE: its coefficients, its integrators, and batches of its paths."""

from custom_envs.sde.coefficients import (
    CoefficientError,
    check_shapes,
    check_times,
    evaluate,
    guarded,
)
from custom_envs.sde.episode import LARGEST_OBSERVATION
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.integrators import (
    clipped,
    exploration_noise,
    mean_step,
    merged_diffusion,
    next_states,
    noisy_step,
    substep,
    unit_responses,
)
from custom_envs.sde.lockstep import AffineSteps, Lockstep
from custom_envs.sde.paths import ALL, Paths, as_action
from custom_envs.sde.step_choice import choose_step
from custom_envs.sde.system import (
    DYNAMICS,
    FIXED_SETTINGS,
    FUNCTIONS,
    OPERATING_POINT,
    ControlAffineSystem,
    DivergenceError,
    Exploration,
    Integrator,
    ProblemWarning,
    Step,
    constant,
    default_discount_rate,
    default_nominal_action,
    episode_steps,
    matvec,
    resolving_to,
    time_constant,
)
from custom_envs.sde.times import Time, later, takes_time
from custom_envs.sde.units import Units, in_own_units

__all__ = [
    "ALL",
    "DYNAMICS",
    "FIXED_SETTINGS",
    "FUNCTIONS",
    "LARGEST_OBSERVATION",
    "OPERATING_POINT",
    "AffineSteps",
    "CoefficientError",
    "ControlAffineSystem",
    "DivergenceError",
    "Exploration",
    "Integrator",
    "LinearDynamics",
    "Lockstep",
    "Paths",
    "ProblemWarning",
    "Step",
    "Time",
    "Units",
    "as_action",
    "check_shapes",
    "check_times",
    "choose_step",
    "clipped",
    "constant",
    "default_discount_rate",
    "default_nominal_action",
    "episode_steps",
    "evaluate",
    "exploration_noise",
    "guarded",
    "in_own_units",
    "later",
    "matvec",
    "mean_step",
    "merged_diffusion",
    "next_states",
    "noisy_step",
    "resolving_to",
    "substep",
    "takes_time",
    "time_constant",
    "unit_responses",
]
