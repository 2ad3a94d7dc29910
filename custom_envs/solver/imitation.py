"""The first move for a plant that hides its state: copy a teacher that sees all of it.

A regression of the teacher's action on the observation gives its mean, given what is seen. For a
linear plant that is the LQG controller, and for any other the LQG of its linearisation around the
paths. The pupil drives those paths. Under the teacher, the remembered actions would betray the
state, and the pupil would learn to read them.
"""

import math

import numpy as np

from custom_envs.checks import Array
from custom_envs.solver.newton import BUMPS, basis_along
from custom_envs.solver.policy import Basis, Controller
from custom_envs.solver.testbed import Act, Testbed

PATHS_PER_FEATURE = 20, 100  # the fewest and the most
RIDGE = 1e-7  # of a feature's variance: observations are float32, and the lags are much alike
LESSONS = 4  # for a policy that cannot tell the time
FAR = 10  # times the median distance from the middle: a path beyond it counts for less
WORK_PER_PRODUCT = 1e-10


def imitate(testbed: Testbed, in_view: int, teacher: Controller, work: float) -> list[Controller]:
    """The teacher observes the first `in_view` numbers of a state."""

    def teach(states: Array, step: int) -> Array:
        """It does not wind up beyond the clip."""
        return testbed.clipped(teacher(states[0, :, :in_view], testbed.times[step]))

    pupils = _pupils(testbed, testbed.basis, teach, work)
    if len(teacher.basis.factors):
        basis = basis_along(testbed, testbed.play(teach, 32).chosen(0), BUMPS, timed=0)
        pupils += _pupils(testbed, basis, teach, work)
    return pupils


def _pupils(testbed: Testbed, basis: Basis, teach: Act, work: float) -> list[Controller]:
    count = testbed.paths_within(work, *(each * basis.count for each in PATHS_PER_FEATURE))
    weights = np.zeros((testbed.steps, basis.count, testbed.action_dim))
    moments = np.zeros((basis.count, basis.count + testbed.action_dim))
    pupils: list[Controller] = []

    def act(states: Array, step: int) -> Array:
        """The first pupil learns each step's weights just before it takes that step."""
        phi = basis(testbed.observe(states[0]), testbed.times[step])
        own = _moments(phi, teach(states, step))
        testbed.budget.spend(phi.size * basis.count * WORK_PER_PRODUCT)
        moments[:] += testbed.discounts[step] * own
        weights[step] = pupils[-1].weights[0] if pupils else _regression(own, basis)
        return np.asarray(phi @ weights[step])

    if basis.horizon < math.inf:
        testbed.play(act, count, record=False)
        return [Controller(basis, weights)]
    for _ in range(LESSONS):
        testbed.play(act, 2 * (count // (4 * LESSONS)), record=False)
        pupils.append(Controller(basis, _regression(moments, basis)[None]))
    return pupils


def _moments(phi: Array, wanted: Array) -> Array:
    """The sums of phi phi' and phi a'. A runaway's few numbers would outweigh all the others."""
    distances = np.abs(phi - np.median(phi[:64], axis=0)).sum(axis=1, keepdims=True)
    weights = 1 / np.maximum(distances / (FAR * np.median(distances) + 1e-300), 1) ** 2
    return np.asarray(np.nan_to_num((weights * phi).T @ np.hstack([phi, wanted])))


def _regression(moments: Array, basis: Basis) -> Array:
    """A feature that hardly varies gets no weight, as the constant serves for it."""
    mean = moments[basis.one] / moments[basis.one, basis.one]
    of_features, of_actions = np.split(mean, [basis.count])
    covariances = moments / moments[basis.one, basis.one] - np.outer(of_features, mean)
    gram, sides = np.hsplit(covariances, [basis.count])
    ridge = RIDGE * np.abs(gram.diagonal()) + 1e-10 * (1 + of_features**2)
    weights = np.linalg.solve(gram + np.diag(ridge), sides)
    weights[basis.one] += of_actions - of_features @ weights
    return np.asarray(weights)
