"""Whole episodes of a policy, as the env would play them, but without its checks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from custom_envs.checks import Array
from custom_envs.sde.episode import LARGEST_OBSERVATION
from custom_envs.sde.real_plant import Limits
from custom_envs.sde.simulator import Mask, Simulator
from custom_envs.sde.stepping import time_constant
from custom_envs.sde.system import ControlAffineSystem

StepPolicy = Callable[[Array, int], Array]
"""policy(observations, step). It gets a row for every path, also for one that has ended."""

PATHS = 256
MOMENTS = 8
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
WHOLE_RETURN = 10  # time constants, after which a continuing system's rewards no longer count


class Episodes(NamedTuple):
    """A path's states are NaN after an exit or an overflow. After an overflow, so is its return."""

    returns: Array  # (N,)
    sizes: Array  # (N,): the same sums, of the rewards' absolute values
    swing: float  # how much of a return varies: sum_k gamma^k E |reward_k - the median reward|
    late_share: float  # of the discounted rewards' size, in the last tenth of the steps
    lengths: Array  # (N,): the steps that each path took
    has_broken: Mask  # (N,): a limit, up to T
    states: Array  # (steps + 1, N, d), if they were asked for
    actions: Array  # (steps, N, m), likewise

    @property
    def size(self) -> float:
        """What sets a return's rounding error. If no reward is positive, it is the mean cost."""
        return float(self.sizes.mean())

    @property
    def mean(self) -> float:
        """The mean return, or -inf if a path overflowed."""
        return float(np.nan_to_num(self.returns.mean(), nan=-np.inf, neginf=-np.inf))


@np.errstate(all="ignore")
def simulate(
    simulator: Simulator,
    beta: float,
    policy: StepPolicy,
    count: int = PATHS,
    *,
    walls: tuple[Array, Array] | None = None,
    record: bool = True,
    seed: int = 0,
    tail: Callable[[Array], Array] | None = None,
) -> Episodes:
    """`count` episodes on the noise of `seed`, within any `walls`.

    `tail` is the value of the states in which a continuing system is cut off.
    """
    system = simulator.system
    d, m, steps, dt = simulator.state_size, system.action_dim, system.steps, system.dt
    generator = np.random.default_rng(seed)
    limits = simulator.part(Limits)
    has_broken = np.zeros(count, bool)
    states = np.full(((steps + 1) * record, count, d), np.nan)
    actions = np.zeros((steps * record, count, m))
    states[:1] = state = simulator.start(
        generator.standard_normal((count, simulator.normals_per_start))
    )
    returns, sizes, last, lengths = np.zeros((4, count))
    alive = np.arange(count)
    sample = np.zeros((steps, min(count, 32)))  # of the rewards
    discounts = np.exp(-beta * dt * np.arange(steps + 1))
    for step in range(steps):
        sources = m, simulator.normals_per_step - m  # the exploration's, and the diffusion's
        normals = np.hstack([generator.standard_normal((count, k)) for k in sources])[alive]
        before = state[alive]
        action = system.clipped(policy(simulator.observe(state), step)[alive])
        time = system.time_of(step)
        reward = simulator.reward(before, action, time)
        returns[alive] += discounts[step] * reward
        sizes[alive] += discounts[step] * np.abs(reward)
        lengths[alive] += 1
        sampled = alive < sample.shape[1]
        sample[step, alive[sampled]] = reward[sampled]

        after = simulator.step(before, action, normals, time)
        if walls is not None:
            after = np.clip(after, *walls)
        if limits is not None and step < system.span:
            has_broken[alive] |= limits.are_broken(after)
        if record:
            actions[step, alive] = action
        sound = (np.abs(after) < LARGEST_OBSERVATION).all(axis=1)
        last[alive[~sound]], alive, after = np.nan, alive[sound], after[sound]
        if len(alive):
            final, is_last = np.zeros(len(alive)), np.full(len(alive), step == steps - 1)
            going = ~simulator.add_final_rewards(after, is_last, final, time)
            last[alive] = discounts[step] * final
            state = state.copy()
            state[alive], states[step + 1 : step + 2, alive] = after, after
            alive = alive[going]
        if not len(alive):
            break
    if tail is not None and len(alive):
        last[alive] = discounts[-1] * tail(state[alive])

    swing = discounts[:-1] @ np.abs(sample - np.median(sample)).mean(axis=1)
    swing += np.abs(last - np.median(last)).mean()
    by_step = discounts[:-1] * np.abs(sample).sum(axis=1)
    late_share = by_step[steps - steps // 10 :].sum() / by_step.sum()
    totals = returns + last, sizes + np.abs(last)
    return Episodes(*totals, swing, late_share, lengths, has_broken, states, actions)


def holding(action: ArrayLike) -> StepPolicy:
    """The policy that takes one (m,) action in every state."""
    return partial(_held, np.atleast_1d(action))


def _held(action: Array, state: Array, step: int) -> Array:
    return np.tile(action, (len(state), 1))


def played_for(
    system: ControlAffineSystem, beta: float, time_constants: float, most: int | None = None
) -> ControlAffineSystem:
    """`system`, but if it is continuing, for so many times 1 / beta, between T and `most` T."""
    if not system.continuing:
        return system
    steps = min(time_constants * time_constant(system, beta), (most or math.inf) * system.steps)
    longer = system.lengthened(max(system.steps, math.ceil(steps)))
    return replace(longer, terminal_reward=_nothing)


def _nothing(state: Array) -> Array:
    return np.zeros(len(state))


def moments(system: ControlAffineSystem, name: str) -> list[ControlAffineSystem]:
    """The system at enough times to show what its function `name` does over an episode."""
    if name not in system.functions_of_time:
        return [system]
    shares = np.arange(MOMENTS) * GOLDEN_RATIO % 1  # which no period divides evenly
    return [system.at(system.time_of(int(share * system.steps))) for share in shares]


def resting_rate(system: ControlAffineSystem, state: Array) -> Array:
    """r(s, u_nominal), averaged over the time."""
    action = np.tile(system.u_nominal, (len(state), 1))
    rates = [now.reward_rate(state, action) for now in moments(system, "reward_rate")]
    return np.asarray(np.mean(rates, axis=0))


def largest_gains(system: ControlAffineSystem, state: Array) -> Array:
    """The (N, d, m) sizes of h(s), at their largest over the time."""
    gains = [np.abs(now.control_matrix(state)) for now in moments(system, "control_matrix")]
    return np.asarray(np.max(gains, axis=0))


def at_the_end(system: ControlAffineSystem) -> ControlAffineSystem:
    return system.at(system.time_of(system.steps))


@np.errstate(all="ignore")
def action_sizes(system: ControlAffineSystem, distances: Array) -> Array:
    """The (m,) actions that, held over T, would move some coordinate by its `distances` entry.

    Where no distance gives an action a size, it takes the width of its clip, or else 1.
    """
    gain = largest_gains(system, system.x0_mean[None])[0] * system.T
    needed = np.where(distances[:, None] > 0, distances[:, None] / gain, np.inf).min(axis=0)
    width = np.full(system.action_dim, system.u_max - system.u_min)
    return np.where(np.isfinite(needed), needed, np.where(np.isfinite(width), width / 2, 1.0))
