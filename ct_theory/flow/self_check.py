"""Set a solved flow against episodes of its own policies."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ct_theory.flow.equations import Problem
from ct_theory.flow.grid import Grid
from ct_theory.flow.interpolation import Chart, Spline
from ct_theory.flow.paths import Paths
from custom_envs.checks import Array

STANDARD_ERRORS = 4
# Besides those. Each is a share of the episodes' mean absolute return, or change of the return.
RETURN_TOLERANCE = 0.01
SLOPE_TOLERANCE = 0.05
FINER_GRID_TOLERANCE = 0.005
PATH_TOLERANCE = 0.25  # of the changes path by path, which show even a few jumps
# The exploration noise makes J smooth over shifts of the action up to exp_noise / sqrt(T).
PROBE_SIZE = 0.05
ROUNDING = 1e-10  # of a return


class SelfCheckError(ValueError):
    """A finer grid may mend it."""


def check(
    problem: Problem, episodes: Grid | Paths, played: Paths, policy: Spline, gradient_time: float
) -> None:
    """Raises a SelfCheckError if the flow's `episodes` disagree with those that are `played`."""
    cause = "must be continuous" if episodes is played else "may be too sharp for its grid"
    with contextlib.suppress(FloatingPointError):  # the flow's own returns show an overflow
        for fault in _faults(problem, episodes, played, policy):
            raise SelfCheckError(
                f"the flow fails its own check at the gradient time {gradient_time:.4g}: {fault}. "
                f"The rewards and the dynamics {cause}"
            )


def _faults(
    problem: Problem, episodes: Grid | Paths, played: Paths, policy: Spline
) -> Iterator[str]:
    if isinstance(episodes, Grid):
        returns = played.returns(policy)
        claimed = problem.expected_return(episodes.slabs(policy, with_slopes=False))
        if _differs(claimed, returns, RETURN_TOLERANCE):
            yield f"its return is {claimed:.4g}, but its episodes earn {returns.mean():.4g}"
        finer = problem.expected_return(episodes.finer().slabs(policy, with_slopes=False))
        if abs(finer - claimed) > FINER_GRID_TOLERANCE * np.abs(returns).mean():
            yield f"its return is {claimed:.4g}, but {finer:.4g} on a finer grid"
    if problem.critic is None:
        yield from _slope_faults(problem, episodes, played, policy)


def _slope_faults(
    problem: Problem, episodes: Grid | Paths, played: Paths, policy: Spline
) -> Iterator[str]:
    """The policy is moved along a probe: a flow that misses a slope would not move by itself."""
    slabs = episodes.slabs(policy, with_slopes=True)
    probe = partial(_probe, problem, Chart.around(policy.nodes.points))
    gains: Any = 0.0  # at each point of the grid, or on each path
    for slab in slabs:
        shifts = probe(slab.states, policy(slab.states))
        gains += np.einsum("kn,knm,nm->n", problem.occupancy(slab), slab.known_slopes, shifts)

    def moved(sign: int) -> Callable[[Array], Array]:
        def moved_policy(states: Array) -> Array:
            actions = policy(states)
            return actions + sign * probe(states, actions)

        return moved_policy

    raised, lowered = played.returns(moved(+1)), played.returns(moved(-1))
    changes = (raised - lowered) / 2
    if max(abs(gains.sum()), np.abs(changes).mean()) <= ROUNDING * np.abs(raised).mean():
        return
    is_off = _differs(gains.sum(), changes, SLOPE_TOLERANCE)
    if episodes is played:
        of_pairs = len(changes) * gains.reshape(2, -1).sum(axis=0)
        is_off |= np.abs(changes - of_pairs).sum() > PATH_TOLERANCE * np.abs(changes).sum()
    if is_off:
        yield (
            f"by its slopes a small change of the policy earns {gains.sum():.3g}, but in its "
            f"episodes it earns {changes.mean():.3g}"
        )


def _probe(problem: Problem, chart: Chart, states: Array, actions: Array) -> Array:
    """A small shift of the actions. It is neither even nor odd, so no symmetry hides a slope."""
    system = problem.system
    mixing = np.random.default_rng(0).standard_normal((system.state_dim, system.action_dim))
    directions = 1 + np.tanh(3 * chart.scaled(states) @ (mixing / np.linalg.norm(mixing, axis=0)))
    shifts = PROBE_SIZE * system.exp_noise / math.sqrt(system.steps * system.dt) * directions / 2
    is_free = True
    for shifted in (actions - shifts, actions + shifts):
        is_free &= system.clipped(shifted) == shifted
    return np.asarray(shifts * is_free)


def _differs(claimed: float, samples: Array, tolerance: float) -> bool:
    error = samples.std() / math.sqrt(len(samples))
    allowed = STANDARD_ERRORS * error + tolerance * np.abs(samples).mean()
    return bool(abs(samples.mean() - claimed) > allowed)
