"""A control-affine SDE: its coefficients, its integrators, and batches of its paths."""

from custom_envs.sde.coefficients import CoefficientError, check_shapes, evaluate, guarded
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
)
from custom_envs.sde.lockstep import AffineSteps, Lockstep
from custom_envs.sde.paths import ALL, Paths, as_action
from custom_envs.sde.step_choice import choose_step
from custom_envs.sde.system import (
    DYNAMICS,
    FIXED_SETTINGS,
    FUNCTIONS,
    ControlAffineSystem,
    DivergenceError,
    Exploration,
    Integrator,
    ProblemWarning,
    Step,
    constant,
    default_discount_rate,
    episode_steps,
    matvec,
    resolving_to,
    time_constant,
)

__all__ = [
    "ALL",
    "DYNAMICS",
    "FIXED_SETTINGS",
    "FUNCTIONS",
    "LARGEST_OBSERVATION",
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
    "as_action",
    "check_shapes",
    "choose_step",
    "clipped",
    "constant",
    "default_discount_rate",
    "episode_steps",
    "evaluate",
    "exploration_noise",
    "guarded",
    "matvec",
    "mean_step",
    "merged_diffusion",
    "next_states",
    "noisy_step",
    "resolving_to",
    "substep",
    "time_constant",
]
