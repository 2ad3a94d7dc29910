"""The order of the three moves. Each proposes controllers, and fresh paths decide among them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import CoefficientError, Simulator, UnboundedError, features
from custom_envs.sde.real_plant import InView
from custom_envs.sde.runaways import usual_size
from custom_envs.solver import changes, newton, values
from custom_envs.solver.constant import best_constant
from custom_envs.solver.imitation import imitate
from custom_envs.solver.policy import Controller
from custom_envs.solver.testbed import Budget, Testbed
from custom_envs.solver.trials import CLEARLY, lead_of, race, tempered

WORK = 16.0  # at effort 1
PLAN_SHARE, NEWTON_SHARE, SWEEP_SHARE, TRIAL_SHARE = 0.2, 0.15, 0.35, 0.015  # of that, at most
TEACHER_SHARE, IMITATION_SHARE, PUPIL_SHARE = 0.5, 0.1, 0.4  # likewise, where the state is hidden
MAX_EFFORT = 1000
SUPPORTED = features.OF_PLAIN_NOISE | features.OF_REAL_PLANTS
SUPPORTED |= {features.CONTROLLED_DIFFUSION, features.MERGED, features.WIENER}
MAX_SIZE = 300  # d + m
MAX_ENTRIES = 2**22  # steps (d + m)^2, on the finest clock
FINE_STEPS, COARSE_STEPS = 10_000, 100
TIME_CONSTANTS = 4  # for which a continuing problem is played, within 1 to 10 times T
MOST_STARTS, SWEEPS = 16, 4
HOPELESS = 1.0  # times the usual return's size
UNEXPLAINED = 0.05  # beyond this, the paths' derivatives disagree enough to try a sweep
EXAGGERATIONS = np.array([1e3, 1e6, 1e9])


def check_solvable(simulator: Simulator) -> None:
    """Raise a ValueError that says why the solver does not take a problem."""
    features.refuse_unsupported(simulator.features, SUPPORTED, "solve")
    _check_size(simulator)


def _check_size(simulator: Simulator) -> None:
    size = simulator.state_size + simulator.system.action_dim
    if size > MAX_SIZE:
        raise ValueError(f"the solver takes up to {MAX_SIZE} states and actions in all, not {size}")
    if not simulator.takes_any_clock and simulator.system.steps * size**2 > MAX_ENTRIES:
        raise ValueError(f"for this kind of problem, steps (d + m)^2 may be up to {MAX_ENTRIES:,}")


@np.errstate(all="ignore")
def make_testbed(
    simulator: Simulator,
    beta: float,
    effort: float,
    rng: np.random.Generator,
    report: Callable[[float], None] | None = None,
) -> Testbed:
    """The problem on the finest clock that the solver affords. `report` gets the share done."""
    _check_size(simulator)
    system = simulator.system
    duration = system.steps * system.dt
    if system.continuing:
        duration = min(max(TIME_CONSTANTS / beta, duration), 10 * duration)
    budget = Budget(WORK * effort)
    if report is not None:
        budget.on_spending = lambda _: report(min(budget.spent / budget.total, 1))
    whole = Testbed(simulator, beta, duration, budget, rng)
    steps = round(np.clip(effort, 0.1, 1) * FINE_STEPS)
    return whole.on_clock(min(steps, MAX_ENTRIES // whole.size**2))


@np.errstate(all="ignore")
def zero_action(testbed: Testbed) -> Array:
    """The nominal action, or the best constant one if the nominal had to be guessed."""
    if testbed.simulator.system.nominal_is_guessed:
        with contextlib.suppress(CoefficientError):
            return best_constant(_coarse(testbed))
    return np.array(testbed.simulator.system.u_nominal)


@np.errstate(all="ignore")
def best_controller(
    testbed: Testbed, zero: Controller, known: Sequence[Controller] = ()
) -> Controller:
    """The best of the zero policy, the `known` controllers and what the moves make of them.

    If a function of the problem fails so that no move gets anywhere, that error is raised.
    """
    if testbed.simulator.features & features.HIDING:
        return _from_observations(testbed, zero, known)
    work = testbed.budget.total
    coarse = _coarse(testbed)
    zero_return = coarse.compare([zero], 16, record=False).returns.mean()
    winner = partial(race, testbed, work=TRIAL_SHARE * work)
    failures: list[ValueError] = []

    @contextlib.contextmanager
    def unless_it_fails() -> Iterator[None]:
        """A move goes where no episode does, and a user's function need not exist there."""
        try:
            yield
        except (CoefficientError, np.linalg.LinAlgError) as error:
            failures.append(error)

    starts = coarse.paths_within(PLAN_SHARE * work / 20 / coarse.size, 2, MOST_STARTS)
    found = []
    with unless_it_fails():
        found = changes.plan(coarse, [zero, *known], starts, PLAN_SHARE * work)
    best = winner([zero, *known, *found])
    if coarse is not testbed or not found:
        with unless_it_fails():
            best = winner([best, *changes.plan(testbed, [best], 0, PLAN_SHARE * work / 2)])
    with unless_it_fails():
        _check_bounded(coarse, best)

    unexplained = math.inf
    with unless_it_fails():
        best, unexplained = newton.improve(testbed, best, zero_return, NEWTON_SHARE * work)
    system = testbed.simulator.system
    has_no_plan = system.continuing and not system.is_linear  # its policy cannot follow one
    if unexplained > UNEXPLAINED or system.has_exits or has_no_plan:
        with unless_it_fails():
            best = winner([best, *_sweeps(coarse, best)])
    if best is zero and failures and isinstance(failures[0], CoefficientError):
        raise failures[0]
    return best


def _from_observations(
    testbed: Testbed, zero: Controller, known: Sequence[Controller]
) -> Controller:
    """Plans and sweeps need the whole state, so they make a teacher, unless a policy is known."""
    work = testbed.budget.total
    if not known:
        view = testbed.transformed(InView, TEACHER_SHARE)
        held = zero.weights[0, zero.basis.one]
        teacher = best_controller(view, Controller.holding(view.basis, held))
        known = imitate(testbed, view.state_size, teacher, IMITATION_SHARE * work)
    best = race(testbed, [zero, *known], TRIAL_SHARE * work)
    zero_return = testbed.compare([zero], 16, record=False).returns.mean()
    return newton.improve(testbed, best, zero_return, PUPIL_SHARE * work).controller


def _sweeps(testbed: Testbed, best: Controller) -> list[Controller]:
    """Each sweeps around the last, for as long as that gains, unless it is hopelessly behind."""
    swept = [best]
    while len(swept) <= SWEEPS:
        work = min(SWEEP_SHARE * testbed.budget.total, testbed.budget.left)
        if (controller := values.sweep(testbed, swept[-1], work)) is None:
            break
        swept.append(controller)
        returns = tempered(testbed.compare([best, *swept[-2:]], 256, record=False).returns)
        (over_best, over_last), (_, error) = lead_of(returns[2] - returns[:2])
        if over_best < -HOPELESS * usual_size(returns[0]) or (len(swept) > 2 and over_last < error):
            break
    return swept[1:]


def _coarse(testbed: Testbed) -> Testbed:
    """For the moves that need many passes. Another clock is not worth a small saving."""
    is_worth_it = testbed.simulator.takes_any_clock and testbed.steps > 1.6 * COARSE_STEPS
    return testbed.on_clock(COARSE_STEPS) if is_worth_it else testbed


def _check_bounded(testbed: Testbed, controller: Controller) -> None:
    """Raise if the controller's actions earn ever more as they are made ever larger."""
    if np.isfinite(testbed.high - testbed.low).all():
        return
    nominal = testbed.simulator.system.u_nominal
    pushes = testbed.compare([controller], 2, loudness=0).actions - nominal
    pushes /= np.abs(pushes / testbed.sizes[testbed.state_size :]).max() or 1
    larger = nominal + EXAGGERATIONS[:, None, None] * pushes.repeat(8, axis=2)
    returns = testbed.play(lambda _, step: larger[step], 16, len(EXAGGERATIONS)).returns
    (first, second), (_, error) = lead_of(np.diff(returns, axis=0))
    if second - CLEARLY * error > first / 2 > 1e-6 * abs(returns[0].mean()):
        raise UnboundedError("the return is unbounded: larger actions earn ever more")
