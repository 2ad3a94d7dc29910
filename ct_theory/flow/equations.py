"""The flow as an ordinary differential equation, for the functions' values at a few nodes.

With rho the state's law under the present policy, a function f with the kernel K moves as

    d f(x) / d tau = alpha sum_k exp(-beta t_k) dt int K(x, s) w(s, t_k) rho(s, t_k) ds

For the gradient rule w = dr/da + h' dv/ds, with the policy's true value. For the printed rule w is
delta = dv/dt + r - beta v, with the critic's v, and the critic moves in the same way.

Interpolating K(x, .) puts that integral on the nodes, so f = start + sum_j K(., node_j) weight_j.
Any other rule may move the policy in any way. What that sum cannot explain is then a spline.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ct_theory.flow.grid import Grid
from ct_theory.flow.interpolation import Nodes, Spline
from ct_theory.flow.law import Slab
from ct_theory.flow.paths import Paths
from ct_theory.flow.rules import Now, Signal
from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem

Kernel = Callable[[Array, Array], ArrayLike]

NEGLIGIBLE_ACTION = 1e-4  # as a share of the exploration noise
CRITIC_SHARE = 3  # the critic has so many times fewer nodes in the state, as it has some in t too


class WideLimit(NamedTuple):
    """What a wide network is to the flow: its first function, its kernel and its step."""

    role: str  # the prefix of its keywords
    outputs: int
    first_function: Callable[[Array], ArrayLike] | None
    kernel: Kernel
    alpha: float

    def start(self, x: Array) -> Array:
        """(N, outputs)."""
        shape = len(x), self.outputs
        if self.first_function is None:
            return np.zeros(shape)
        values = checks.real_array(f"what {self.role}start returns", self.first_function(x))
        if values.shape != shape and not (self.outputs == 1 and values.shape == shape[:1]):
            raise ValueError(f"{self.role}start must give shape {shape} here, got {values.shape}")
        return values.reshape(shape)

    def gram(self, x: Array, y: Array) -> Array:
        """(N, M), or (N, M, outputs, outputs)."""
        gram = checks.real_array(f"what {self.role}kernel returns", self.kernel(x, y))
        shapes = (len(x), len(y)), (len(x), len(y), self.outputs, self.outputs)
        if gram.shape not in shapes:
            raise ValueError(
                f"{self.role}kernel must give shape {shapes[0]} or {shapes[1]} here, got "
                f"{gram.shape}"
            )
        return gram

    def moved(self, x: Array, nodes: Array, weights: Array) -> Array:
        """The function at x, once the (M, outputs) `weights` have gathered on the `nodes`."""
        return self.start(x) + kernel_sum(self.gram(x, nodes), weights)


def kernel_sum(gram: Array, weights: Array) -> Array:
    if gram.ndim == 2:
        return gram @ weights
    return np.asarray(np.tensordot(gram, weights, ((1, 3), (0, 1))), float)


class Problem(NamedTuple):
    """Only the printed rule has a `critic`, which moves with the actor, and so has no `rule`."""

    system: ControlAffineSystem
    beta: float
    actor: WideLimit
    critic: WideLimit | None
    rule: Callable[[Now], ArrayLike]
    flags: Mapping[str, Any]

    @property
    def times(self) -> Array:
        return self.system.dt * np.arange(self.system.steps, dtype=float)

    def occupancy(self, slab: Slab) -> Array:
        """exp(-beta t) rho dt, of shape (k, N)."""
        discounts = np.exp(-self.beta * self.times[slab.steps])
        return np.asarray(discounts[:, None] * slab.masses * self.system.dt)

    def expected_return(self, slabs: list[Slab]) -> float:
        return float(sum(np.vdot(self.occupancy(slab), slab.reward_rates) for slab in slabs))


class Equations:
    """The unknowns are the actor's and the critic's values at the nodes, and then their weights.

    No rate depends on the weights. They only give the functions away from the nodes. Under a
    `rule` they gather the plain gradient, and show whether the nodes resolve such a function.
    """

    def __init__(
        self, problem: Problem, episodes: Grid | Paths, visited: Array, node_count: int
    ) -> None:
        self.problem = problem
        self.episodes = episodes
        self.nodes = Nodes(visited, node_count)
        self._limits = [problem.actor]
        self._points = [self.nodes.points]
        if problem.critic is not None:
            self._critic_nodes = _CriticNodes(problem, visited, node_count // CRITIC_SHARE)
            self._limits.append(problem.critic)
            self._points.append(self._critic_nodes.points)
        pairs = list(zip(self._limits, self._points, strict=True))
        self._grams = [limit.gram(points, points) for limit, points in pairs]
        self._starts = [limit.start(points) for limit, points in pairs]
        self.start = _joined([*self._starts, *map(np.zeros_like, self._starts)])

    def rates(self, _gradient_time: float, unknowns: Array) -> Array:
        """NaN if an episode overflows, which makes the solver take a shorter step."""
        try:
            slabs = self.episodes.slabs(self.policy(unknowns), self.problem.critic is None)
        except FloatingPointError:
            return np.full_like(unknowns, np.nan)
        if self.problem.critic is None:
            pushes = [self._push(slabs, lambda slab: slab.known_slopes)]
        else:
            pushes = self._printed_rule(slabs, critic_values=self._parts(unknowns)[1])
        of_weights = [own.alpha * push for own, push in zip(self._limits, pushes, strict=True)]
        of_values = list(map(kernel_sum, self._grams, of_weights))
        if self.problem.critic is None:
            of_values = [self._by_the_rule(slabs, unknowns, gradient=of_values[0])]
        return _joined([*of_values, *of_weights])

    def _push(self, slabs: list[Slab], signal_of: Callable[[Slab], Array]) -> Array:
        """The weights on the nodes that stand for a (k, N, m) signal on each slab."""
        moments: Any = 0.0
        for slab in slabs:
            signal = np.einsum("kn,knm->nm", self.problem.occupancy(slab), signal_of(slab))
            moments += self.nodes.basis(slab.states).T @ signal
        return self.nodes.shared_out(moments)

    def _by_the_rule(self, slabs: list[Slab], unknowns: Array, gradient: Array) -> Array:
        policy = self.policy(unknowns)

        def signal_on(signal: Signal, slab: Slab) -> Array:
            steps, count, m = slab.known_slopes.shape
            values = signal(
                np.tile(slab.states, (steps, 1)),
                self.problem.times[slab.steps].repeat(count),
                np.tile(policy(slab.states), (steps, 1)),
                slab.known_slopes.reshape(-1, m).copy(),
            )
            return _of_shape("a signal", values, (steps * count, m)).reshape(steps, count, m)

        def through_kernel(signal: Signal) -> Array:
            push = self._push(slabs, lambda slab: signal_on(signal, slab))
            return kernel_sum(self._grams[0], self.problem.actor.alpha * push)

        now = Now(
            states=self.nodes.points.copy(),
            actions=self._parts(unknowns)[0].copy(),
            first_actions=self._starts[0].copy(),
            gradient=gradient,
            through_kernel=through_kernel,
            between=lambda values: self._spline(np.reshape(values, gradient.shape)),
            flags=self.problem.flags,
        )
        return _of_shape("the rule", self.problem.rule(now), gradient.shape)

    def _printed_rule(self, slabs: list[Slab], critic_values: Array) -> list[Array]:
        critic = self._critic_nodes
        coefficients = critic.coefficients(critic_values)
        of_actor: Any = 0.0
        of_critic: Any = 0.0
        for slab in slabs:
            basis = critic.in_state.basis(slab.states)
            by_moment = (basis @ coefficients).T
            value = critic.in_time[slab.steps] @ by_moment
            value_rate = critic.rate_in_time[slab.steps] @ by_moment
            delta = value_rate + slab.reward_rates - self.problem.beta * value
            signal = self.problem.occupancy(slab) * delta
            of_actor += self.nodes.basis(slab.states).T @ signal.sum(axis=0)
            of_critic += basis.T @ (signal.T @ critic.in_time[slab.steps])
        # Algorithm 1 sums its gradient over the actions, so each gets the same push.
        for_each_action = np.outer(of_actor, np.ones(self.problem.actor.outputs))
        on_critic = critic.in_state.shared_out(of_critic)
        return [self.nodes.shared_out(for_each_action), on_critic.reshape(-1, 1)]

    def policy(self, unknowns: Array) -> Spline:
        """Quick, and accurate among the nodes."""
        return self._spline(self._parts(unknowns)[0])

    def exact(self, limit: WideLimit, x: Array, unknowns: Array) -> Array:
        """The actor or the critic at any inputs."""
        index = self._limits.index(limit)
        parts = self._parts(unknowns)
        weights = parts[len(self._limits) + index]
        if self.problem.critic is not None:
            return limit.moved(x, self._points[index], weights)
        change = parts[0] - self._starts[0]
        by_gradient = kernel_sum(self._grams[0], weights)
        # The least-squares share, which is 1 for the plain gradient and leaves no rest.
        share = np.vdot(change, by_gradient) / (np.vdot(by_gradient, by_gradient) or 1)
        rest = self._spline(change - share * by_gradient)
        return limit.moved(x, self.nodes.points, share * weights) + rest(x)

    def expansion_and_its_spline(self, states: Array, unknowns: Array) -> tuple[Array, Array]:
        """The actor's kernel expansion at `states`, and what interpolation makes of it there."""
        weights = self._parts(unknowns)[len(self._limits)]
        at_the_nodes = self._starts[0] + kernel_sum(self._grams[0], weights)
        expansion = self.problem.actor.moved(states, self.nodes.points, weights)
        return expansion, self._spline(at_the_nodes)(states)

    def _spline(self, values: Array) -> Spline:
        return Spline(self.nodes, self.nodes.coefficients(values))

    def sizes(self, first_change: Array) -> Array:
        """What counts as large in each unknown. Nothing does in a weight."""
        changes = self._parts(first_change)
        of_values = [
            np.full(start.shape, max(np.abs(start).mean(), np.abs(change).mean()) or 1)
            for start, change in zip(self._starts, changes, strict=False)
        ]
        # Where nothing is to be learned, the change is rounding, which no step could follow.
        of_values[0] = np.maximum(of_values[0], NEGLIGIBLE_ACTION * self.problem.system.exp_noise)
        return _joined([*of_values, *(np.full(start.shape, np.inf) for start in self._starts)])

    def _parts(self, unknowns: Array) -> list[Array]:
        shapes = [start.shape for start in self._starts] * 2
        parts = np.split(unknowns, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


class _CriticNodes:
    """Each of some states at each of a few moments, with a cubic spline in the time."""

    def __init__(self, problem: Problem, visited: Array, count: int) -> None:
        self.in_state = Nodes(visited, count)
        # A unit tanh(w t) changes on the scale of t itself, but no faster than near t = 1.
        end = math.asinh(problem.system.steps * problem.system.dt)
        moments = np.sinh(np.linspace(0, end, 5 + math.ceil(2 * end)))
        spline = scipy.interpolate.CubicSpline(moments, np.eye(len(moments)))
        self.in_time: Array = spline(problem.times)  # (steps, moments)
        self.rate_in_time: Array = spline(problem.times, 1)
        states = self.in_state.points
        self.points = np.column_stack(
            [states.repeat(len(moments), axis=0), np.tile(moments, len(states))]
        )

    def coefficients(self, values: Array) -> Array:
        """(terms, moments), from the values at `points`."""
        return self.in_state.coefficients(values.reshape(len(self.in_state.points), -1))


def _of_shape(source: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, float)
    if array.shape != shape:
        raise ValueError(f"{source} must give shape {shape} here, got {array.shape}")
    return array


def _joined(parts: list[Array]) -> Array:
    return np.concat([part.ravel() for part in parts])
