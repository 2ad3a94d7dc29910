"""Theorem 6.1, corrected and for any dimension: what one step of Algorithm 1 does to an episode.

The step adds sum_l grad f(x_l) w_l to each network, with w_l = eta alpha exp(-beta t_l) delta_l dt.
On the old path, that moves the functions a = pi, a' = d pi/ds, v and v' = dv/dt by

    P_k = sum_l K(s_k, s_l) w_l      P'_k = sum_l dK/ds(s_k, s_l) w_l      and V_k, V'_k likewise.

The new action moves the state by Ds, which carries each of the four along its slope in s. With C_k
the diagonal matrix that is 1 for each unclipped action, and J_k the Jacobian in s of the env's
step, with its input and its noise held:

    Ds_{k+1} = (J_k + h C_k a'_k dt) Ds_k + h C_k P_k dt
    Da = P + a' Ds      Da' = P' + a'' Ds      Dv = V + (dv/ds) Ds      Dv' = V' + (dv'/ds) Ds
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ct_theory.episodes import Episode, euler_system
from ct_theory.kernels import tangent_kernel, tangent_kernel_derivative
from ct_theory.networks import LinearizedNetwork, tanh_derivative
from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv
from custom_envs.sde import next_states

MAX_STEPS = 4096  # the kernels are (steps, steps)
MAX_CURVATURES = 2**26  # steps x m x d^2


class Variables(NamedTuple):
    """The theorem's five variables, or their changes, at the start of each step of an episode."""

    state: Array  # s
    action: Array  # a, before the clip
    action_slope: Array  # a' = d pi/ds
    value: Array  # v
    value_rate: Array  # v' = dv/dt at a fixed state


class Moments(NamedTuple):
    mean: Variables
    variance: Variables


class MultivariateOneStepLaw:
    """The change from `episode` to the next one, to first order in the step, in any dimension.

    Its `Variables` have the step first: the state is (steps, d), the action (steps, m), its slope
    (steps, m, d), and the value and its rate (steps,).

    Args:
        env: Any env of the family.
        actor: A network for each component of the action, as `LinearizedNetwork.from_checkpoint`
            gives them for `output` = 0, 1, ... They share their hidden layer.
        critic: The network that judged `episode`.
        episode: From `play`.
        learning_rate: Like `beta` and both alphas, as Algorithm 1's flag. An alpha that is None is
            that agent's default, 0.5 / d^2.
        kernel: The infinitely wide network's, or the networks' own.
    """

    def __init__(
        self,
        env: AnyEnv,
        actor: Sequence[LinearizedNetwork],
        critic: LinearizedNetwork,
        episode: Episode,
        *,
        learning_rate: float,
        alpha_actor: float | None = None,
        alpha_critic: float | None = None,
        beta: float = 0.1,
        kernel: Literal["limit", "own"] = "limit",
    ) -> None:
        self._system = system = euler_system(env)
        d = system.state_dim
        m = system.action_dim
        steps = system.steps
        if steps > MAX_STEPS or steps * m * d * d > MAX_CURVATURES:
            raise ValueError(
                f"the limits are {MAX_STEPS:,} steps and {MAX_CURVATURES:,} for steps x m x d^2"
            )
        if [np.size(column) for column in episode] != [steps * size for size in (1, d, 1, m, d)]:
            raise ValueError(f"the episode must have the env's {steps} steps, and its sizes")
        if [len(network.first_layer) for network in (*actor, critic)] != [d] * m + [d + 1]:
            raise ValueError(f"the actor must read s, as {m} networks, and the critic (s, t)")
        self.kernel = checks.choice("kernel", kernel, ("limit", "own"))
        self._actor = list(actor)
        self._critic = critic
        self._episode = episode
        self._s = episode.states.reshape(steps, d)
        self._x = np.column_stack([self._s, episode.times])
        self._noise = episode.exploration_noise.reshape(steps, m)  # b
        self._dw = system.dt**0.5 * episode.normals.reshape(steps, d)

        eta = checks.number("learning_rate", learning_rate)
        beta = checks.number("beta", beta)
        alpha_actor = checks.number(
            "alpha_actor", 0.5 / d**2 if alpha_actor is None else alpha_actor
        )
        alpha_critic = checks.number(
            "alpha_critic", 0.5 / d**2 if alpha_critic is None else alpha_critic
        )
        old = self.variables
        delta = old.value_rate + episode.reward_rates - beta * old.value
        self._discounts = np.exp(-beta * episode.times)
        self.actor_weights: Array = eta * alpha_actor * self._discounts * delta * system.dt  # w_l
        self.critic_weights: Array = eta * alpha_critic * self._discounts * delta * system.dt

    @cached_property
    def variables(self) -> Variables:
        """The five variables on the old episode."""
        actions = np.column_stack([network(self._s) for network in self._actor])
        slope, _, rate, *_ = self._derivatives
        return Variables(self._s, actions, slope, self._critic(self._x), rate)

    def same_noise(self) -> Variables:
        """The changes if the next episode has the same start and noise: a path."""
        return self._changes(self._response(self._multipliers() + self._kick_slopes()))

    def fresh_noise(self) -> Moments:
        """The mean and the variance of each change, over the next episode's start and noise.

        This is the theorem's form, which is linear around the old path and so needs small noise.
        """
        mean, covariance = self._state_moments()
        return Moments(self._changes(mean), self._variances(mean, covariance))

    def state_covariance(self) -> Array:
        """The (steps, d, d) covariance of Ds under fresh noise."""
        return self._state_moments()[1]

    def _changes(self, state_change: Array) -> Variables:
        carried = (np.einsum("k...i,ki->k...", slope, state_change) for slope in self._slopes)
        return Variables(state_change, *map(np.add, self._direct_changes, carried))

    def _variances(self, mean: Array, covariance: Array) -> Variables:
        """Of the five changes, from the moments of Ds."""
        others = (np.einsum("k...i,kij,k...j->k...", x, covariance, x) for x in self._slopes)
        return Variables(covariance.diagonal(axis1=1, axis2=2), *others)

    def _state_moments(self) -> tuple[Array, Array]:
        """The old episode's start and kicks are undone, as the new kicks have mean zero."""
        multipliers = self._multipliers()
        start = self._system.wrap(self._system.x0_mean - self._s[:1])[0]
        mean = self._response(multipliers) + propagate(multipliers, -self._kicks(), start)
        return mean, self._covariances(mean, multipliers)

    def _covariances(self, mean: Array, multipliers: Array) -> Array:
        """S_{k+1} = m_k S_k m_k' + Cov kick, with the noise of the new mean path."""
        system = self._system
        steps, d = self._s.shape
        m = system.action_dim
        s = system.wrap(self._s + mean)
        explored = system.exp_noise * system.control_matrix(s)
        diffusion = system.diffusion_matrix(s)
        # The state is extended by the exploration's Wiener path, which one scheme remembers.
        step, added = np.tile(np.eye(d + m), (2, steps, 1, 1))
        step[:, :d, :d] = multipliers
        added[:, :d, :d] = diffusion @ diffusion.mT
        if system.exploration == "wiener":
            step[:, :d, d:] = explored * system.dt
        else:
            added[:, :d, :d] += explored @ explored.mT
        covariances = [np.diag([*system.x0_std**2, *np.zeros(m)])]
        for matrix, noise in zip(step[:-1], added[:-1], strict=True):
            covariances.append(matrix @ covariances[-1] @ matrix.T + noise * system.dt)
        return np.array(covariances)[:, :d, :d]

    def _response(self, multipliers: Array) -> Array:
        """The part of Ds that the step causes."""
        pushes = np.matvec(self._gains, self._direct_changes[0])
        return propagate(multipliers, pushes, np.zeros_like(pushes[0]))

    def _multipliers(self) -> Array:
        """m_k = J_k without noise + h C_k a'_k dt."""
        calm = self._jacobians(lambda s: self._step(s, 0, 0))
        return np.asarray(calm + self._gains @ self.variables.action_slope)

    def _kicks(self, s: Array | None = None) -> Array:
        """What the old episode's noise adds to each step, from its own states or from `s`."""
        s = self._s if s is None else s
        return self._system.wrap(self._step(s, 1, 1) - self._step(s, 0, 0))

    def _kick_slopes(self) -> Array:
        return self._jacobians(self._kicks)

    def _step(self, s: Array, exploration: float, diffusion: float) -> Array:
        """The states after the old actions, with these shares of the two old noises."""
        inputs = self._applied_actions + exploration * self._noise
        return next_states(self._system, s, inputs, diffusion * self._dw)

    def _jacobians(self, function: Callable[[Array], Array]) -> Array:
        """On the old path, by central differences: a user's system gives no formula."""
        columns = []
        for unit, size in zip(np.eye(len(self._s.T)), 1e-5 * (1 + np.abs(self._s.T)), strict=True):
            offset = size[:, None] * unit
            change = self._system.wrap(function(self._s + offset) - function(self._s - offset))
            columns.append(change / (2 * size[:, None]))
        return np.stack(columns, axis=-1)

    @property
    def _applied_actions(self) -> Array:
        return self.variables.action.clip(self._system.u_min, self._system.u_max)

    @cached_property
    def _gains(self) -> Array:
        """h C dt, (steps, d, m)."""
        is_free = self.variables.action == self._applied_actions
        return np.asarray(self._system.control_matrix(self._s) * is_free[:, None] * self._system.dt)

    @cached_property
    def _derivatives(self) -> tuple[Array, ...]:
        """a', a'', v', dv/ds and dv'/ds."""
        each = zip(*(network.gradient_and_hessian(self._s) for network in self._actor), strict=True)
        gradient, hessian = self._critic.gradient_and_hessian(self._x)
        of_actor = (np.stack(parts, axis=1) for parts in each)
        return *of_actor, gradient[:, -1], gradient[:, :-1], hessian[:, -1, :-1]

    @property
    def _slopes(self) -> tuple[Array, ...]:
        """The derivatives in s of a, a', v and v', with s as the last axis."""
        slope, curvature, _, *of_critic = self._derivatives
        return slope, curvature, *of_critic

    @cached_property
    def _direct_changes(self) -> tuple[Array, ...]:
        """P, P', V and V'."""
        s = self._s
        x = self._x
        d = s.shape[1]
        if self.kernel == "limit":  # the outputs' kernels are alike, and do not mix
            each = np.ones((1, len(self._actor)))
            slopes = [
                tangent_kernel_derivative(s, s, 1 / d, i) @ self.actor_weights for i in range(d)
            ]
            return (
                (tangent_kernel(s, s, 1 / d) @ self.actor_weights)[:, None] * each,
                np.transpose(slopes)[:, None] * each[..., None],
                tangent_kernel(x, x, 1 / d) @ self.critic_weights,
                tangent_kernel_derivative(x, x, 1 / d, -1) @ self.critic_weights,
            )
        moves = _own_changes(self._actor, s, self.actor_weights)
        (critic,) = _own_changes([self._critic], x, self.critic_weights)
        slopes = [move.gradient_and_hessian(s)[0] for move in moves]
        P = np.column_stack([move(s) for move in moves])
        return P, np.stack(slopes, axis=1), critic(x), critic.derivative(x, -1)


def _own_changes(
    outputs: Sequence[LinearizedNetwork], x: Array, weights: Array
) -> list[LinearizedNetwork]:
    """What the step adds to each output of one hidden layer. The gradient is summed over them."""
    W = outputs[0].first_layer
    heads = [network.head for network in outputs]
    change = (x.T * weights) @ tanh_derivative(x @ W, 1) * np.sum(heads, axis=0)
    return [LinearizedNetwork(W, change, 0 * head, head) for head in heads]


def propagate(multipliers: Array, inputs: Array, start: Array) -> Array:
    """y_{k+1} = multipliers_k y_k + inputs_k."""
    path = [start]
    for matrix, push in zip(multipliers[:-1], inputs[:-1], strict=True):
        path.append(matrix @ path[-1] + push)
    return np.array(path)
