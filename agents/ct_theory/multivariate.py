"""Theorem 6.1 for d states and m actions, which the paper leaves as future work.

It is the law of one_step.py with matrices. The step moves the actor by P = sum_l K(s, s_l) w_l in
each component. With C_k the diagonal matrix that is 1 for each unclipped action, a' the policy's
Jacobian, and J_k the Jacobian in s of the env's step, with its input and its noise held:

    Ds_{k+1} = (J_k + h C_k a'_k dt) Ds_k + h C_k P_k dt
    Da = P + a' Ds      Da' = P' + a'' Ds      Dv = V + (dv/ds) Ds      Dv' = V' + (dv'/ds) Ds
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from ct_theory.episodes import Episode, euler_system
from ct_theory.kernels import tangent_kernel, tangent_kernel_derivative
from ct_theory.networks import LinearizedNetwork, tanh_derivative
from ct_theory.one_step import MAX_STEPS, Moments, Variables
from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv
from custom_envs.sde import next_states

MAX_CURVATURES = 2**26  # steps x m x d^2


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
        d, m, steps = system.state_dim, system.action_dim, system.steps
        if steps > MAX_STEPS or steps * m * d * d > MAX_CURVATURES:
            raise ValueError(
                f"the limits are {MAX_STEPS:,} steps and {MAX_CURVATURES:,} for steps x m x d^2"
            )
        if [np.size(column) for column in episode] != [steps * size for size in (1, d, 1, m, d)]:
            raise ValueError(f"the episode must have the env's {steps} steps, and its sizes")
        if [len(network.first_layer) for network in (*actor, critic)] != [d] * m + [d + 1]:
            raise ValueError(f"the actor must be {m} networks of s, and the critic one of (s, t)")
        self._actor, self._critic, self._episode = list(actor), critic, episode
        self._is_limit = checks.choice("kernel", kernel, ("limit", "own")) == "limit"
        self._s = episode.states.reshape(steps, d)
        self._x = np.column_stack([self._s, episode.times])
        self._beta, eta = checks.number("beta", beta), checks.number("learning_rate", learning_rate)
        self._actor_step, self._critic_step = (
            eta * checks.number(name, 0.5 / d**2 if alpha is None else alpha)
            for name, alpha in (("alpha_actor", alpha_actor), ("alpha_critic", alpha_critic))
        )

    @cached_property
    def variables(self) -> Variables:
        """The five variables on the old episode."""
        actions = np.column_stack([network(self._s) for network in self._actor])
        slope, _, rate, *_ = self._derivatives
        return Variables(self._s, actions, slope, self._critic(self._x), rate)

    def same_noise(self) -> Variables:
        """The changes if the next episode has the same start and noise: a path."""
        multipliers = self._step_jacobians(*self._old_noise) + self._feedback
        return self._changes(_propagate(multipliers, self._pushes, np.zeros(len(self._s.T))))

    def fresh_noise(self) -> Moments:
        """The mean and the variance of each change, over the next episode's start and noise.

        This is the theorem's form, which is linear around the old path and so needs small noise.
        """
        covariance = self.state_covariance()
        variances = (np.einsum("k...i,kij,k...j->k...", x, covariance, x) for x in self._slopes)
        own = covariance.diagonal(axis1=1, axis2=2)
        return Moments(self._changes(self._mean_state_change), Variables(own, *variances))

    def state_covariance(self) -> Array:
        """The (steps, d, d) covariance of Ds under fresh noise: S' = m S m' + Cov kick."""
        system, (steps, d), m = self._system, self._s.shape, self._system.action_dim
        s = system.wrap(self._s + self._mean_state_change)
        explored, diffusion = (
            system.exp_noise * system.control_matrix(s),
            system.diffusion_matrix(s),
        )
        # The state is extended by the exploration's Wiener path, which one scheme remembers.
        step, added = np.tile(np.eye(d + m), (2, steps, 1, 1))
        step[:, :d, :d], added[:, :d, :d] = self._mean_multipliers, diffusion @ diffusion.mT
        if system.exploration == "wiener":
            step[:, :d, d:] = explored * system.dt
        else:
            added[:, :d, :d] += explored @ explored.mT
        covariances = [np.diag([*system.x0_std**2, *np.zeros(m)])]
        for matrix, noise in zip(step[:-1], added[:-1], strict=True):
            covariances.append(matrix @ covariances[-1] @ matrix.T + noise * system.dt)
        return np.array(covariances)[:, :d, :d]

    def _changes(self, state_change: Array) -> Variables:
        carried = (np.einsum("k...i,ki->k...", slope, state_change) for slope in self._slopes)
        return Variables(state_change, *map(np.add, self._direct_changes, carried))

    @cached_property
    def _mean_state_change(self) -> Array:
        """The old episode's kicks are undone, as the new ones have mean zero."""
        system, (noise, dw) = self._system, self._old_noise
        applied = self._applied_actions
        kicked = next_states(system, self._s, applied + noise, dw)
        kicks = system.wrap(kicked - next_states(system, self._s, applied, 0 * dw))
        start = system.wrap(system.x0_mean - self._s[:1])[0]
        return _propagate(self._mean_multipliers, self._pushes - kicks, start)

    @cached_property
    def _mean_multipliers(self) -> Array:
        return self._step_jacobians(*(0 * noise for noise in self._old_noise)) + self._feedback

    def _step_jacobians(self, noise: Array, dw: Array) -> Array:
        """By central differences: a user's system gives no formula."""
        system, columns = self._system, []
        for unit, size in zip(np.eye(len(self._s.T)), 1e-5 * (1 + np.abs(self._s.T)), strict=True):
            above, below = (
                next_states(system, self._s + offset, self._applied_actions + noise, dw)
                for offset in (size[:, None] * unit, -size[:, None] * unit)
            )
            columns.append(system.wrap(above - below) / (2 * size[:, None]))
        return np.stack(columns, axis=-1)

    @property
    def _old_noise(self) -> tuple[Array, Array]:
        """b and dw."""
        steps, root = len(self._s), self._system.dt**0.5
        noise, normals = self._episode.exploration_noise, self._episode.normals
        return noise.reshape(steps, -1), root * normals.reshape(steps, -1)

    @property
    def _applied_actions(self) -> Array:
        return self.variables.action.clip(self._system.u_min, self._system.u_max)

    @cached_property
    def _gains(self) -> Array:
        """h C dt, (steps, d, m)."""
        is_free = self.variables.action == self._applied_actions
        return np.asarray(self._system.control_matrix(self._s) * is_free[:, None] * self._system.dt)

    @property
    def _feedback(self) -> Array:
        return np.asarray(self._gains @ self.variables.action_slope)

    @property
    def _pushes(self) -> Array:
        return np.asarray(np.matvec(self._gains, self._direct_changes[0]))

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
        old, episode, (s, x) = self.variables, self._episode, (self._s, self._x)
        delta = old.value_rate + episode.reward_rates - self._beta * old.value
        weights = np.exp(-self._beta * episode.times) * delta * self._system.dt
        of_actor, of_critic, d = self._actor_step * weights, self._critic_step * weights, len(s.T)
        if self._is_limit:  # the outputs' kernels are alike, and do not mix
            P = tangent_kernel(s, s, 1 / d) @ of_actor
            slopes = [tangent_kernel_derivative(s, s, 1 / d, i) @ of_actor for i in range(d)]
            each = np.ones((1, len(self._actor)))
            kernels = tangent_kernel(x, x, 1 / d), tangent_kernel_derivative(x, x, 1 / d, -1)
            return (
                P[:, None] * each,
                np.transpose(slopes)[:, None] * each[..., None],
                *(K @ of_critic for K in kernels),
            )
        moves = _own_changes(self._actor, s, of_actor)
        (critic,) = _own_changes([self._critic], x, of_critic)
        slopes = [move.gradient_and_hessian(s)[0] for move in moves]
        P = np.column_stack([move(s) for move in moves])
        return P, np.stack(slopes, axis=1), critic(x), critic.derivative(x, -1)


def _own_changes(
    outputs: Sequence[LinearizedNetwork], x: Array, weights: Array
) -> list[LinearizedNetwork]:
    """What the step adds to each output of one hidden layer. The gradient is summed over them."""
    W, heads = outputs[0].first_layer, [network.head for network in outputs]
    change = (x.T * weights) @ tanh_derivative(x @ W, 1) * np.sum(heads, axis=0)
    return [LinearizedNetwork(W, change, 0 * head, head) for head in heads]


def _propagate(multipliers: Array, inputs: Array, start: Array) -> Array:
    """y_{k+1} = multipliers_k y_k + inputs_k."""
    path = [start]
    for matrix, push in zip(multipliers[:-1], inputs[:-1], strict=True):
        path.append(matrix @ path[-1] + push)
    return np.array(path)
