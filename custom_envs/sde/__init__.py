"""A control-affine SDE as a frozen problem, its simulator, and batches of its paths."""

from custom_envs.sde import features
from custom_envs.sde.coefficients import Checked, guarded
from custom_envs.sde.definition import DYNAMICS, FUNCTIONS, SystemDefinition
from custom_envs.sde.episode import LARGEST_OBSERVATION
from custom_envs.sde.errors import CoefficientError, DivergenceError, ProblemWarning, UnboundedError
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.features import HIDING, MEMORY, OF_REAL_PLANTS, refuse_unsupported
from custom_envs.sde.integrators import (
    mean_step,
    merged_diffusion,
    next_states,
    substep,
    unit_responses,
)
from custom_envs.sde.lockstep import AffineSteps, Lockstep
from custom_envs.sde.paths import ALL, Paths, as_action
from custom_envs.sde.plant import default_nominal_action
from custom_envs.sde.real_plant import Limits, Memory, RateLimit, Sensors, Transformer
from custom_envs.sde.rows import constant, matvec
from custom_envs.sde.scales import Scales, in_own_units
from custom_envs.sde.settings import OPERATING_POINT, SETTINGS, read_only
from custom_envs.sde.simulation import at_the_end
from custom_envs.sde.simulator import Simulator, Transform, names_of
from custom_envs.sde.step_choice import with_a_fixed_step
from custom_envs.sde.stepping import Exploration, Integrator, Step, episode_steps, time_constant
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.task import default_discount_rate
from custom_envs.sde.times import Time, later, takes_time
