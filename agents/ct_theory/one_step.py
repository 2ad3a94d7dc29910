"""Theorem 6.1, corrected: what one gradient step of Algorithm 1 does to a scalar env's episode.

The step adds sum_l grad f(x_l) w_l to each network, with w_l = eta alpha exp(-beta t_l) delta_l dt.
On the old path, that moves the functions a = pi, a' = d pi/ds, v and v' = dv/dt by

    P_k = sum_l K(s_k, s_l) w_l      P'_k = sum_l dK/ds(s_k, s_l) w_l      and V_k, V'_k likewise.

The new action moves the state by Ds, which carries each of the four along its slope in s:

    Da = P + a' Ds      Da' = P' + a'' Ds      Dv = V + (dv/ds) Ds      Dv' = V' + (dv'/ds) Ds
"""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ct_theory import closure
from ct_theory.episodes import Episode, scalar_system
from ct_theory.kernels import tangent_kernel, tangent_kernel_derivative
from ct_theory.networks import LinearizedNetwork
from ct_theory.quadrature import gaussian_rule
from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv
from custom_envs.sde import merged_diffusion

MAX_STEPS = 4096  # the kernels are (steps, steps)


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


class OneStepLaw:
    """The change from `episode` to the next one, to first order in the step.

    Args:
        env: Any env of the family with one state and one action.
        actor: The network that played `episode`.
        critic: The network that judged it.
        episode: From `play`.
        learning_rate: Like `alpha_actor`, `alpha_critic` and `beta`, as Algorithm 1's flag.
        kernel: The infinitely wide network's, or the two networks' own.
    """

    def __init__(
        self,
        env: AnyEnv,
        actor: LinearizedNetwork,
        critic: LinearizedNetwork,
        episode: Episode,
        *,
        learning_rate: float,
        alpha_actor: float = 0.5,
        alpha_critic: float = 0.5,
        beta: float = 0.1,
        kernel: Literal["limit", "own"] = "limit",
    ) -> None:
        self._system = system = scalar_system(env)
        if system.steps > MAX_STEPS:
            raise ValueError(f"T / dt = {system.steps:,} steps, above the limit of {MAX_STEPS:,}")
        if any(np.shape(column) != (system.steps,) for column in episode):
            raise ValueError(f"the episode must have the env's {system.steps} steps")
        if (len(actor.first_layer), len(critic.first_layer)) != (1, 2):
            raise ValueError("the actor must read s, and the critic (s, t)")
        if kernel not in ("limit", "own"):
            raise ValueError(f"kernel must be 'limit' or 'own', got {kernel!r}")
        self._actor, self._critic, self._episode, self._kernel = actor, critic, episode, kernel
        self._s, self._x = episode.states[:, None], np.column_stack([episode.states, episode.times])
        self._eta = checks.number("learning_rate", learning_rate)
        self._alpha_actor = checks.number("alpha_actor", alpha_actor)
        self._alpha_critic = checks.number("alpha_critic", alpha_critic)
        self._beta = checks.number("beta", beta)

    @cached_property
    def variables(self) -> Variables:
        """The five variables on the old episode."""
        return _observe(self._actor, self._critic, self._x)

    def same_noise(self) -> Variables:
        """The changes if the next episode has the same start and noise: a path.

        Ds_{k+1} = (m_k + d kick_k/ds) Ds_k + h c_k P_k dt, from Ds_0 = 0.
        """
        return self._changes(self._response(self._multipliers() + self._kick_slopes()))

    def fresh_noise(self) -> Moments:
        """The mean and variance of the changes over the next episode's start and noise.

        The step moves each function by its kernel sum at every state, not only on the old path.
        The next episode's state is taken to be Gaussian at each time.
        """
        actor = self._stepped(self._actor, self._s, self._alpha_actor)
        critic = self._stepped(self._critic, self._x, self._alpha_critic)
        states = closure.state_nodes(self._system, actor)
        s = self._system.wrap(states.reshape(-1, 1).copy())
        x = np.column_stack([s, self._episode.times.repeat(states.shape[1])])
        new = np.array([states.ravel(), *_observe(actor, critic, x)[1:]]).reshape(5, *states.shape)
        mean = new @ closure.WEIGHTS
        variance = (new - mean[..., None]) ** 2 @ closure.WEIGHTS
        return Moments(Variables(*mean - self.variables), Variables(*variance))

    def fresh_noise_linearized(self) -> Moments:
        """`fresh_noise` in the theorem's form: linear around the old path, so for small noise."""
        mean, variance = self._state_moments()
        return Moments(self._changes(mean), self._variances(mean, variance))

    def _stepped(self, network: LinearizedNetwork, x: Array, alpha: float) -> LinearizedNetwork:
        """network + sum_l K(., x_l) w_l. The limit's K is that of a quadrature rule's units."""
        if self._kernel == "own":
            return network.stepped(x, alpha * self._weights)
        nodes, weights = gaussian_rule(x.shape[1])
        limit = LinearizedNetwork(nodes, 0 * nodes, 0 * weights, np.sqrt(weights / 3))
        return network + limit.stepped(x, alpha * self._weights)

    def _changes(self, state_change: Array) -> Variables:
        others = self._direct_changes() + self._slopes * state_change
        return Variables(state_change, *others)

    def _variances(self, state_mean: Array, state_variance: Array) -> Variables:
        return Variables(state_variance, *self._slopes**2 * state_variance)

    def _state_moments(self) -> tuple[Array, Array]:
        """M_{k+1} = m_k M_k + h c_k P_k dt - kick_k, and S_{k+1} = m_k^2 S_k + Var kick."""
        system, m = self._system, self._multipliers()
        start = system.x0_mean[0] - self._episode.states[0]
        mean = self._response(m) + _propagate(m, -self._kicks(self._s), start)
        return mean, _propagate(m**2, self._added_variances(mean, m), system.x0_std[0] ** 2)

    def _response(self, multipliers: Array) -> Array:
        """The part of Ds that the step causes."""
        push = self._gain(self._s) * self._unclipped * self._system.dt
        by_source = _propagate(multipliers, push[:, None] * self._state_kernel())  # the paper's Z
        return np.asarray((by_source * self._state_weights()).sum(axis=1))

    def _state_kernel(self) -> Array:
        return self._actor_kernels[0]

    def _state_weights(self) -> Array:
        return self._alpha_actor * self._weights

    def _direct_changes(self) -> Array:
        """P, P', V and V', of shape (4, steps)."""
        alphas = np.repeat([self._alpha_actor, self._alpha_critic], 2)[:, None]
        return np.asarray(alphas * [matrix @ self._weights for matrix in self._four_kernels()])

    def _four_kernels(self) -> list[Array]:
        return [*self._actor_kernels, *self._critic_kernels]

    def _multipliers(self) -> Array:
        """m_k = 1 + (g' + h' clip(a_k) + h c_k a'_k) dt."""
        drift_slope = central_slope(lambda s: self._system.drift(s)[:, 0], self._s)
        control_slope = central_slope(self._gain, self._s) * self._applied_actions
        feedback = self._gain(self._s) * self._unclipped * self.variables.action_slope
        return np.asarray(1 + (drift_slope + control_slope + feedback) * self._system.dt)

    def _kicks(self, s: Array) -> Array:
        """What the old episode's noise would add to each step from `s`: h b dt + sigma dw."""
        explored = self._gain(s) * self._episode.exploration_noise * self._system.dt
        diffused: Array = self._diffusion(s) * self._episode.normals * self._system.dt**0.5
        return explored + diffused

    def _kick_slopes(self) -> Array:
        return central_slope(self._kicks, self._s)

    def _added_variances(self, state_mean: Array, multipliers: Array) -> Array:
        """What each step's fresh noise adds to the variance, on the new mean path."""
        system, s = self._system, self._s + state_mean[:, None]
        explored, added = system.exp_noise * self._gain(s), self._diffusion(s) ** 2 * system.dt
        if system.exploration == "white":
            added += explored**2 * system.dt
        elif system.exploration == "wiener":  # b = exp_noise W(t), which the state remembers
            push, times = explored * system.dt, self._episode.times
            covariance = _propagate(multipliers, push * times)  # of s and W(t)
            added += push * (push * times + 2 * multipliers * covariance)
        return added

    def _gain(self, s: Array) -> Array:
        return self._system.control_matrix(s)[:, 0, 0]

    def _diffusion(self, s: Array) -> Array:
        system = self._system
        if system.exploration != "merged":
            return system.diffusion_matrix(s)[:, 0, 0]
        merged = merged_diffusion(
            system.control_matrix(s), system.diffusion_matrix(s), system.exp_noise
        )
        return merged[:, 0, 0]

    @property
    def _applied_actions(self) -> Array:
        return self.variables.action.clip(self._system.u_min, self._system.u_max)

    @property
    def _unclipped(self) -> Array:
        """c_k."""
        action, system = self.variables.action, self._system
        return np.where((system.u_min < action) & (action < system.u_max), 1.0, 0.0)

    @cached_property
    def _td_errors(self) -> Array:
        old = self.variables
        return old.value_rate + self._episode.reward_rates - self._beta * old.value

    @cached_property
    def _weights(self) -> Array:
        """w_l without its alpha."""
        discounts = np.exp(-self._beta * self._episode.times)
        return self._eta * discounts * self._td_errors * self._system.dt

    @cached_property
    def _slopes(self) -> Array:
        """The derivatives in s of a, a', v and v', of shape (4, steps)."""
        curvature = self._actor.derivative(self._s, 0, 0)
        of_critic = self._critic.derivative(self._x, 0), self._critic.derivative(self._x, 0, 1)
        return np.array([self.variables.action_slope, curvature, *of_critic])

    @cached_property
    def _actor_kernels(self) -> tuple[Array, Array]:
        return self._kernels(self._actor, self._s)

    @cached_property
    def _critic_kernels(self) -> tuple[Array, Array]:
        return self._kernels(self._critic, self._x)

    def _kernels(self, network: LinearizedNetwork, x: Array) -> tuple[Array, Array]:
        """K on the old path, and its derivative in the last input: s, or the critic's t."""
        if self._kernel == "own":
            return network.tangent_kernel(x, x), network.tangent_kernel_derivative(x, x, -1)
        return tangent_kernel(x, x, 1.0), tangent_kernel_derivative(x, x, 1.0, -1)


def _observe(actor: LinearizedNetwork, critic: LinearizedNetwork, x: Array) -> Variables:
    s = x[:, :1]
    return Variables(s[:, 0], actor(s), actor.derivative(s, 0), critic(x), critic.derivative(x, 1))


def _propagate(multipliers: Array, inputs: Array, start: float = 0.0) -> Array:
    """y_{k+1} = multipliers_k y_k + inputs_k, from y_0 = `start`, along the first axis."""
    y = np.full_like(inputs, start)
    for k in range(len(y) - 1):
        y[k + 1] = multipliers[k] * y[k] + inputs[k]
    return y


def central_slope(function: Callable[[Array], Array], s: Array) -> Array:
    """A coefficient's derivative by central differences: a user's system gives no formula."""
    offset = 1e-5 * (1 + np.abs(s))
    return np.asarray((function(s + offset) - function(s - offset)) / (2 * offset[:, 0]))
