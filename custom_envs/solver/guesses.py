"""Where plans begin: at rest, at a peak of the reward, and with random actions."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.solver.testbed import Testbed, Traces

JUMPS = 8  # of a random action in an episode
DRAWS = 4  # of random actions for each guess, which is the best of them
FREE_SIZE = 30  # of an action that costs nothing, over the push that moves the state by its size
FARTHEST = 1000  # pushes: the reach of the survey, without a clip
SURVEY_NUMBERS, PUSHES = 2**18, 32
NEAREST = 1e-3  # of that reach
SLOPE = 0.1  # of the rise to a peak: a slope leads there if a quarter of the way gains so much
HILL_REACHES = np.geomspace(1e-6, 1, 200)  # of the survey's width


def resting_at(testbed: Testbed, states: Array) -> Traces:
    """Paths that stay in these (N, D) states. No plant need do that, but a feedback can try."""
    shape = testbed.steps, len(states)
    return Traces(
        np.tile(states, (testbed.steps + 1, 1, 1)),
        np.tile(testbed.simulator.system.u_nominal, (*shape, 1)),
        np.zeros((*shape, testbed.simulator.normals_per_step)),
        np.ones((testbed.steps + 1, len(states)), bool),
        np.full(len(states), -np.inf),
    )


def action_sizes(testbed: Testbed) -> Array:
    """For each action, what costs about as much as the state does, within most of its bounds."""
    d = testbed.state_size
    nominal = testbed.simulator.system.u_nominal
    offsets = testbed.sizes[:d] * testbed.rng.standard_normal((PUSHES, d))
    states = testbed.wrapped(testbed.start + offsets)
    rewards = _resting_rewards(testbed, states) + testbed.last_rewards(states)
    stake = np.nan_to_num(np.nanmedian(np.nanmax(rewards) - rewards)) / testbed.steps

    above, below = testbed.high - nominal, nominal - testbed.low
    trial = np.minimum(FREE_SIZE * testbed.sizes[d:], 0.7 * np.maximum(above, below))
    moves = np.eye(testbed.size)[d:] * np.where(above >= below, trial, -trial)[:, None]
    rest = np.concat([testbed.start, nominal])
    near, half, far = (testbed.reward(rest + share * moves, 0) for share in (0, 0.5, 1))
    price = 2 * np.abs(near - 2 * half + far)  # of the trial action, without any linear term
    affordable = np.fmin(np.sqrt(stake / price), 1)
    return np.asarray(np.maximum(affordable * trial, np.minimum(testbed.sizes[d:], trial)))


def random_guesses(testbed: Testbed, count: int) -> Traces:
    """Iterative LQR stays in the nearest local optimum, such as a pole that hangs."""
    sizes = action_sizes(testbed) * np.geomspace(2, 0.3, count)[:, None]
    levels = testbed.rng.standard_normal((JUMPS, DRAWS, *sizes.shape))
    actions = testbed.simulator.system.u_nominal + sizes * levels
    drawn = testbed.play(lambda _, step: actions[step * JUMPS // testbed.steps], count, DRAWS, 0)
    return drawn.chosen(drawn.returns.argmax(axis=0), np.arange(count))


def goals(testbed: Testbed, visited: Array) -> Iterator[tuple[Array, Array]]:
    """Peaks of the reward to which no slope leads, from the start or from a usual `visited` state.

    Each is a hill's middle and its radius, both (D,).
    """
    points = _survey(testbed)
    for reward in (partial(_resting_rewards, testbed), testbed.last_rewards):
        heights = np.nan_to_num(reward(points), nan=-np.inf)
        peak = points[heights.argmax()]
        feet = np.array([testbed.start, visited[np.argsort(reward(visited))[len(visited) // 2]]])
        levels = reward(feet)
        rises = heights.max() - levels
        first_rises = reward(testbed.wrapped(feet + testbed.difference(peak, feet) / 4)) - levels
        is_hidden = (rises > 1e-9 * np.abs(levels)) & ~(first_rises > SLOPE * rises)
        if is_hidden.any():
            halfway = heights.max() - rises[is_hidden].max() / 2
            yield _hill(testbed, reward, peak, halfway, np.ptp(points, axis=0))


def _hill(
    testbed: Testbed, reward: Callable[[Array], Array], peak: Array, level: float, reach: Array
) -> tuple[Array, Array]:
    """Where it falls to `level`, along each axis in turn. A tilted plateau peaks at its edge."""
    middle = peak.copy()
    radius = np.empty_like(peak)
    for axis in [*range(len(peak))] * 2:
        offsets = np.outer([-1, 1], HILL_REACHES * reach[axis])
        states = np.tile(middle, (offsets.size, 1))
        states[:, axis] += offsets.ravel()
        is_off = ~(reward(testbed.wrapped(states)).reshape(offsets.shape) >= level)
        edges = offsets[[0, 1], is_off.argmax(axis=1)]
        if is_off.any(axis=1).all():
            middle[axis] += edges.mean()
            radius[axis] = np.ptp(edges) / 2
        else:  # a ridge, or the reward levels off
            radius[axis] = testbed.sizes[axis] + np.abs(edges).max()
    return middle, radius


def _resting_rewards(testbed: Testbed, states: Array) -> Array:
    """Over a whole episode in each state, at the rate of its middle."""
    actions = np.tile(testbed.simulator.system.u_nominal, (len(states), 1))
    return testbed.steps * testbed.reward(np.hstack([states, actions]), testbed.steps // 2)


def _survey(testbed: Testbed) -> Array:
    """Random states in the box that steady pushes reach. They are densest near the start."""
    d = testbed.state_size
    rng = testbed.rng
    hardest = np.minimum(FARTHEST * testbed.sizes[d:], testbed.high - testbed.low)
    pushes = rng.uniform(-hardest, hardest, (PUSHES, len(hardest)))
    pushes += testbed.simulator.system.u_nominal
    reached = testbed.play(lambda *_: pushes, PUSHES, loudness=0).states.reshape(-1, d)
    reach = np.abs(reached - testbed.start).max(axis=0) + testbed.sizes[:d]
    count = SURVEY_NUMBERS // d**2 + PUSHES
    offsets = reach * np.geomspace(NEAREST, 1, count)[:, None] * rng.uniform(-1, 1, (count, d))
    return testbed.wrapped(testbed.start + offsets)
