"""The solver: a good controller from a problem's simulator. `moves` has the outline."""

from custom_envs.solver.derivatives import points_of
from custom_envs.solver.moves import (
    MAX_EFFORT,
    MAX_SIZE,
    SUPPORTED,
    best_controller,
    check_solvable,
    make_testbed,
    zero_action,
)
from custom_envs.solver.newton import basis_along
from custom_envs.solver.policy import Basis, Controller
from custom_envs.solver.risks import breaches, safest_controller
from custom_envs.solver.testbed import Testbed, Traces
from custom_envs.solver.trials import lead_of, tempered
