"""`learning_flow`: check the problem, find where its states go, and solve the equations there."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ct_theory.activations import ActivationName
from ct_theory.flow.equations import Equations, Kernel, Problem, WideLimit
from ct_theory.flow.grid import Grid, finenesses
from ct_theory.flow.paths import Paths
from ct_theory.flow.rules import Rule, RuleName, plain_gradient
from ct_theory.flow.self_check import SelfCheckError, check
from ct_theory.flow.solution import Flow
from ct_theory.flow.starts import drawn_start
from ct_theory.kernels import tangent_kernel
from custom_envs import DivergenceError, checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv, supported_system
from custom_envs.sde import LARGEST_OBSERVATION, ControlAffineSystem, features

MAX_DIMENSION = 64  # of the state and of the action
MAX_STEPS = 10_000  # of an episode
MAX_PATH_VALUES = 2**25  # paths x steps x (normals + d + m)
MAX_GRADIENT_TIMES = 10**7
MAX_SOLVER_STEPS = 2000
MAX_STARTS = 10_000

# The nodes in each pass. The first pass is rough, and only shows where the states go.
NODES_ON_A_LINE = 48, 96, 96, 96, 192, 192
NODES_IN_SPACE = 64, 128, 256, 512, 1024
ROUGH_TOLERANCE = 1e-2  # relative, of a step of the solver
TOLERANCE = 3e-4
FIRST_STEP = 1e-3  # as a share of the last gradient time
INTERPOLATION_TOLERANCE = 0.02  # the policy's relative RMS error on the visited states
SCOUTS = 128  # paths that show those states
MOMENTS = 8  # gradient times at which they are played
CHECKED_STATES = 32  # at each of those
FOR_RESULTS = 8  # the returns and the laws rest on so many times the paths
CHECK_PATHS = 2048  # against which a grid is checked

_OF_EVERY_RULE = frozenset({features.TIMED_REWARDS, features.TIMED_DYNAMICS, features.MERGED})
SUPPORTED = {
    # The policy jumps where an angle wraps, and a path's derivative would miss that.
    "gradient": _OF_EVERY_RULE,
    "printed": _OF_EVERY_RULE | {features.ANGLES, features.CONTROLLED_DIFFUSION},
}


def learning_flow(
    env: AnyEnv,
    *,
    rule: Rule,
    alpha: float,
    gradient_times: ArrayLike,
    start: Callable[[Array], ArrayLike] | None = None,
    kernel: Kernel | None = None,
    activation: ActivationName = "tanh",
    depth: int = 1,
    alpha_critic: float | None = None,
    critic_start: Callable[[Array], ArrayLike] | None = None,
    critic_kernel: Kernel | None = None,
    beta: float | None = None,
    paths: int = 512,
    flags: Mapping[str, Any] | None = None,
    starts: int = 0,
) -> Flow:
    """How a wide network learns on `env`, in the limit of a small learning rate eta.

    Args:
        env: A system of the family.
        rule: "printed" for Algorithm 1, "gradient" for the true policy gradient, or a function
            from a `Now` to d pi / d tau at its states.
        alpha: The actor's step is eta alpha.
        gradient_times: The values of eta x updates at which the returns are wanted.
        start: The first policy, from (N, d) states to (N, m) actions. By default it is zero.
        kernel: The actor's tangent kernel, from (N, d) and (M, d) states to (N, M), or to
            (N, M, m, m) for each pair of actions. By default it is that of infinite width.
        activation: Of the infinitely wide networks whose kernels are the defaults.
        depth: Their number of hidden layers.
        alpha_critic: The step of Algorithm 1's critic. By default it is `alpha`.
        critic_start: That critic's first function, of (N, d + 1) inputs (s, t). By default zero.
        critic_kernel: Its kernel, of such inputs.
        beta: The discount rate. By default it is the env's.
        paths: A power of 2: the noise paths that stand in for the law of two or more states.
        flags: What a function as the `rule` finds in `now.flags`.
        starts: How many more flows to solve, each from a random start of such a wide network.
            `Flow.band` is their spread.

    Raises:
        ValueError: For a problem that it does not cover, or if played episodes contradict the
            flow. The message names the cause.
        DivergenceError: If the episodes overflow along the flow.
    """
    system = _covered_system(env, "gradient" if callable(rule) else rule, paths)
    times = _checked_times(gradient_times)
    checks.integer("starts", starts, 0, MAX_STARTS)
    limit = partial(
        tangent_kernel, weight_variance=1 / system.state_dim, activation=activation, depth=depth
    )
    actor = WideLimit("", system.action_dim, start, kernel or limit, checks.number("alpha", alpha))
    critic = None
    if rule == "printed":
        step = alpha if alpha_critic is None else checks.number("alpha_critic", alpha_critic)
        critic = WideLimit("critic_", 1, critic_start, critic_kernel or limit, step)
    beta = system.beta if beta is None else checks.number("beta", beta)
    function = rule if callable(rule) else plain_gradient
    problem = Problem(system, beta, actor, critic, function, flags or {})
    flow = _refined(problem, times, paths)
    rng = np.random.default_rng(0)
    d = system.state_dim
    draw = partial(drawn_start, rng, weight_variance=1 / d, activation=activation, depth=depth)
    for _ in range(starts):
        drawn = problem._replace(actor=actor._replace(first_function=draw(d, system.action_dim)))
        if critic is not None:
            drawn = drawn._replace(critic=critic._replace(first_function=draw(d + 1, 1)))
        flow.returns_of_starts.append(_refined(drawn, times, paths).returns)
    return flow


def _refined(problem: Problem, times: Array, paths: int) -> Flow:
    """On the coarsest grid that passes the flow's own check."""
    *coarser, finest = finenesses(problem.system) if _has_a_grid(problem.system) else [1]
    for fineness in coarser:
        with contextlib.suppress(SelfCheckError):
            return _solve(problem, times, paths, fineness)
    return _solve(problem, times, paths, finest)


def _solve(problem: Problem, gradient_times: Array, paths: int, fineness: int) -> Flow:
    """Each pass puts its nodes where the last one's states went, until they serve its own."""
    system, beta, actor, *_ = problem
    has_a_grid = _has_a_grid(system)
    scouts = Paths(system, beta, SCOUTS)
    played = Paths(system, beta, _check_paths(system) if has_a_grid else FOR_RESULTS * paths)
    end = gradient_times.max() or 1.0
    visited = _stretched(_finite_states(scouts.play(actor.start)[0]))
    for number, node_count in enumerate(NODES_ON_A_LINE if has_a_grid else NODES_IN_SPACE):
        is_rough = number == 0
        if has_a_grid:
            episodes: Grid | Paths = Grid(system, beta, visited, fineness)
        else:
            episodes = scouts if is_rough else Paths(system, beta, paths)
        equations = Equations(problem, episodes, visited, node_count)
        for_results = episodes if has_a_grid else played
        check(problem, for_results, played, equations.policy(equations.start), 0)
        path = _integrate(equations, end, ROUGH_TOLERANCE if is_rough else TOLERANCE)
        visited, error = _survey(equations, path, scouts)
        if not is_rough and error <= INTERPOLATION_TOLERANCE and episodes.covers(visited):
            if path.t_max < end:
                raise DivergenceError(
                    f"the flow's episodes overflow at the gradient time {path.t_max:.4g}"
                )
            check(problem, for_results, played, equations.policy(path(end)), end)
            return Flow(equations, path, for_results, gradient_times)
    raise ValueError(
        f"the flow's states spread too far, up to {np.abs(visited).max():.3g}, for {node_count} "
        f"nodes: the policy between them is off by {error:.1%}. Try an earlier last gradient time"
    )


def _integrate(equations: Equations, end: float, tolerance: float) -> "scipy.integrate.OdeSolution":
    """The unknowns as a function of the gradient time, up to `end` or to an overflow."""
    first_step = FIRST_STEP * end
    first_rates = equations.rates(0, equations.start)
    if not np.isfinite(first_rates).all():
        raise DivergenceError("the first policy's episodes overflow, or the rule is not finite")
    solver = scipy.integrate.RK23(
        equations.rates,
        0,
        equations.start,
        end,
        first_step=first_step,
        rtol=tolerance,
        atol=tolerance * equations.sizes(first_step * first_rates),
    )
    times = [0.0]
    pieces = []
    with np.errstate(all="ignore"):
        while solver.status == "running" and solver.step() is None:
            times.append(solver.t)
            pieces.append(solver.dense_output())
            if len(pieces) > MAX_SOLVER_STEPS:
                raise ValueError(
                    f"the flow is too stiff: {MAX_SOLVER_STEPS:,} steps of its solver reach only "
                    f"the gradient time {solver.t:.3g}"
                )
    if not pieces:
        raise DivergenceError("the flow's episodes overflow at once")
    return scipy.integrate.OdeSolution(times, pieces)


def _survey(
    equations: Equations, path: "scipy.integrate.OdeSolution", scouts: Paths
) -> tuple[Array, float]:
    """The states along the flow, and the relative error of the interpolated policy on them."""
    rng = np.random.default_rng(0)
    moments = np.quantile(path.ts, np.linspace(0, 1, MOMENTS))  # dense where learning is quick
    visited = []
    errors = sizes = 0.0
    for unknowns in path(moments).T:
        policy = equations.policy(unknowns)
        visited.append(_finite_states(scouts.play(policy)[0]))
        sample = rng.choice(visited[-1], CHECKED_STATES)
        exact, interpolated = equations.expansion_and_its_spline(sample, unknowns)
        errors += np.sum((interpolated - exact) ** 2)
        sizes += np.sum(exact**2)
    return np.concat(visited), float(np.sqrt(errors / (sizes or 1)))


def _finite_states(states: Array) -> Array:
    states = states.reshape(-1, states.shape[-1])
    return states[(np.abs(states) <= LARGEST_OBSERVATION).all(axis=1)]


def _stretched(states: Array) -> Array:
    """A guess at where learning may take them: up to four times as far from their centre."""
    centre = np.median(states, axis=0)
    factors = np.random.default_rng(0).uniform(1, 4, (len(states), 1))
    return np.asarray(centre + factors * (states - centre))


def _has_a_grid(system: ControlAffineSystem) -> bool:
    return system.state_dim == 1 and not system.wraps


def _check_paths(system: ControlAffineSystem) -> int:
    """A power of 2."""
    most = MAX_PATH_VALUES // _values_per_path(system)
    return min(CHECK_PATHS, 1 << (most.bit_length() - 1))


def _values_per_path(system: ControlAffineSystem) -> int:
    return system.steps * (system.normals_per_step + system.state_dim + system.action_dim)


def _covered_system(env: AnyEnv, rule: RuleName, paths: int) -> ControlAffineSystem:
    checks.choice("rule", rule, get_args(RuleName))
    if checks.integer("paths", paths, 16).bit_count() != 1:
        raise ValueError(f"paths must be a power of 2, got {paths}")
    system = supported_system(env, f"learning_flow, with rule={rule!r},", SUPPORTED[rule])
    if rule == "gradient" and not np.all(system.exp_noise > 0):
        raise ValueError("learning_flow does not cover the gradient rule with an exp_noise of 0")
    if max(system.state_dim, system.action_dim) > MAX_DIMENSION or system.steps > MAX_STEPS:
        raise ValueError(
            f"learning_flow takes at most {MAX_DIMENSION} states, as many actions and "
            f"{MAX_STEPS:,} steps; the env has {system.state_dim}, {system.action_dim} and "
            f"{system.steps:,}"
        )
    values = (SCOUTS if _has_a_grid(system) else paths) * _values_per_path(system)
    if values > MAX_PATH_VALUES:
        raise ValueError(
            f"the paths would hold {values:.2g} numbers, above the limit of "
            f"{MAX_PATH_VALUES:.2g}: lower paths, or the env's T / dt"
        )
    return system


def _checked_times(gradient_times: ArrayLike) -> Array:
    times = np.atleast_1d(checks.real_array("gradient_times", gradient_times))
    if times.ndim != 1 or not 0 < len(times) <= MAX_GRADIENT_TIMES or times.min() < 0:
        raise ValueError(f"gradient_times must be 1 to {MAX_GRADIENT_TIMES:,} numbers, all >= 0")
    return times
