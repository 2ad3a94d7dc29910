"""A policy's episodes for any number of states, on a fixed set of noise paths.

The paths stand in for the law. The value's slope is the derivative of a path's own return, which
moves backwards along it.
"""

import math
from collections.abc import Callable

import numpy as np

from ct_theory.flow.interpolation import Spline
from ct_theory.flow.law import Law, Slab
from ct_theory.quadrature import sobol_normals
from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem, Simulator, at_the_end

NUDGE = 1e-4  # of a central difference, as a share of that coordinate's size


class Paths:
    """The starts are Sobol points. Each is played twice, with opposite noise."""

    def __init__(self, system: ControlAffineSystem, beta: float, count: int) -> None:
        self._system = system
        self._step = Simulator(system).step
        self._discount = math.exp(-beta * system.dt)
        pairs = count // 2
        starts = system.first_states(sobol_normals(system.state_dim, pairs).T)
        self._starts = np.concat([starts, starts])
        shape = system.steps, pairs, system.normals_per_step
        normals = np.random.default_rng(0).standard_normal(shape)
        self._normals = np.concat([normals, -normals], axis=1)
        self._masses = np.full(count, 1 / count)

    def covers(self, visited: Array) -> bool:
        """Unlike a grid, paths go anywhere."""
        return True

    @np.errstate(all="ignore")
    def play(self, policy: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The (steps + 1, N, d) states, and the (steps, N, m) actions before the clip.

        A path that has overflowed is NaN.
        """
        system = self._system
        states = [self._starts]
        actions = []
        for step, normals in enumerate(self._normals):
            state = states[-1]
            rows = np.isfinite(state).all(axis=1)
            action = np.full((len(state), system.action_dim), np.nan)
            after = np.full_like(state, np.nan)
            if rows.any():
                action[rows] = policy(state[rows])
                applied = system.clipped(action[rows])
                time = system.time_of(step)
                after[rows] = self._step(state[rows], applied, normals[rows], time)
            states.append(after)
            actions.append(action)
        return np.array(states), np.array(actions)

    @np.errstate(all="ignore")
    def returns(self, policy: Callable[[Array], Array]) -> Array:
        """The mean discounted return of each pair of paths. It raises as `slabs` does."""
        states, actions = self._play_to_the_end(policy)
        returns = sum(
            self._discount**step * self._reward_rates(step, states, actions) * self._system.dt
            for step in range(self._system.steps)
        )
        return np.asarray(np.reshape(returns, (2, -1)).mean(axis=0))

    def laws(self, policy: Spline) -> list[Law]:
        """At the start, and after each step."""
        return [Law(states, self._masses) for states in self.play(policy)[0]]

    @np.errstate(all="ignore")
    def slabs(self, policy: Spline, with_slopes: bool) -> list[Slab]:
        """Raises a FloatingPointError if a path overflows."""
        system = self._system
        states, actions = self._play_to_the_end(policy)
        terminal_reward = at_the_end(system).terminal_reward
        # The gradient of what follows a step in the next state, discounted to that step.
        ahead = _gradient(terminal_reward, states[-1]) if with_slopes else None
        slabs = []
        for step in reversed(range(system.steps)):
            state = states[step]
            action = system.clipped(actions[step])
            reward_rates = self._reward_rates(step, states, actions)
            slopes = None
            if ahead is not None:
                in_state, in_action = self._step_back(step, state, action, ahead)
                in_action *= action == actions[step]
                ahead = self._discount * (in_state + policy.pull_back(state, in_action))
                slopes = in_action[None] / system.dt
            own_step = slice(step, step + 1)
            slabs.append(Slab(own_step, state, self._masses[None], reward_rates[None], slopes))
        return slabs

    def _play_to_the_end(self, policy: Callable[[Array], Array]) -> tuple[Array, Array]:
        states, actions = self.play(policy)
        if not np.isfinite(states[-1]).all():
            raise FloatingPointError
        return states, actions

    def _reward_rates(self, step: int, states: Array, actions: Array) -> Array:
        """Of the paths that `play` gives. The last step's include the terminal reward / dt."""
        system = self._system
        now = system.at(system.time_of(step))
        rates = now.reward_rate(states[step], system.clipped(actions[step]))
        if step == system.steps - 1:
            rates = rates + at_the_end(system).terminal_reward(states[-1]) / system.dt
        return rates

    def _step_back(
        self, step: int, state: Array, action: Array, ahead: Array
    ) -> tuple[Array, Array]:
        """The gradients of r dt + ahead.s' in the state and in the action."""
        system = self._system
        time = system.time_of(step)
        now = system.at(time)

        def onward(state: Array, action: Array) -> Array:
            after = self._step(state, action, self._normals[step], time)
            return np.asarray(np.vecdot(ahead, after))

        in_state = _gradient(
            lambda s: now.reward_rate(s, action) * system.dt + onward(s, action), state
        )
        in_action = _gradient(lambda a: onward(state, a), action)
        return in_state, in_action + now.reward_action_gradient(state, action) * system.dt


def _gradient(function: Callable[[Array], Array], points: Array) -> Array:
    """Of a function from (N, k) to (N,), by central differences."""
    sizes = np.abs(points).mean(axis=0)
    nudges = NUDGE * np.where(sizes > 0, sizes, 1)
    changes = [function(points + nudge) - function(points - nudge) for nudge in np.diag(nudges)]
    return np.asarray(np.column_stack(changes) / (2 * nudges))
