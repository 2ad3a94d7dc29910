"""Theorem 6.1 as the paper poses it, for one state and one action."""

from typing import Any

import numpy as np

from ct_theory import closure
from ct_theory.episodes import Episode, euler_system
from ct_theory.networks import LinearizedNetwork
from ct_theory.one_step import Moments, MultivariateOneStepLaw, Variables
from ct_theory.quadrature import gaussian_rule
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv


class OneStepLaw:
    """`MultivariateOneStepLaw` for a scalar env, with the same keywords. Each variable is (steps,).

    With one state, the law under fresh noise also has a form that needs no small noise.
    """

    _LAW = MultivariateOneStepLaw

    def __init__(
        self,
        env: AnyEnv,
        actor: LinearizedNetwork,
        critic: LinearizedNetwork,
        episode: Episode,
        **keywords: Any,
    ) -> None:
        self._system = system = euler_system(env)
        if (system.state_dim, system.action_dim) != (1, 1):
            raise ValueError(
                "the one-step law is for one state and one action, but this env has "
                f"{system.state_dim} and {system.action_dim}; MultivariateOneStepLaw takes any, "
                "and ct_ac_infinite_width.py predicts whole curves"
            )
        self._law = self._LAW(env, [actor], critic, episode, **keywords)
        self._actor = actor
        self._critic = critic
        self._episode = episode

    @property
    def variables(self) -> Variables:
        """The five variables on the old episode."""
        return _flat(self._law.variables)

    def same_noise(self) -> Variables:
        """The changes if the next episode has the same start and noise: a path."""
        return _flat(self._law.same_noise())

    def fresh_noise(self) -> Moments:
        """The mean and variance of the changes over the next episode's start and noise.

        The step moves each function by its kernel sum at every state, not only on the old path.
        The next episode's state is taken to be Gaussian at each time.
        """
        old = np.column_stack([self._episode.states, self._episode.times])
        actor = self._stepped(self._actor, old[:, :1], self._law.actor_weights)
        critic = self._stepped(self._critic, old, self._law.critic_weights)
        states = closure.state_nodes(self._system, actor)
        s = self._system.wrap(states.reshape(-1, 1).copy())
        x = np.column_stack([s, self._episode.times.repeat(states.shape[1])])
        parts = states.ravel(), actor(s), actor.derivative(s, 0), critic(x), critic.derivative(x, 1)
        new = np.reshape(parts, (5, *states.shape))
        mean = new @ closure.WEIGHTS
        variance = (new - mean[..., None]) ** 2 @ closure.WEIGHTS
        return Moments(Variables(*mean - self.variables), Variables(*variance))

    def fresh_noise_linearized(self) -> Moments:
        """`fresh_noise` in the theorem's form: linear around the old path, so for small noise."""
        return Moments(*map(_flat, self._law.fresh_noise()))

    def _stepped(self, network: LinearizedNetwork, x: Array, weights: Array) -> LinearizedNetwork:
        """network + sum_l K(., x_l) w_l. The limit's K is that of a quadrature rule's units."""
        if self._law.kernel == "own":
            return network.stepped(x, weights)
        nodes, shares = gaussian_rule(x.shape[1])
        limit = LinearizedNetwork(nodes, 0 * nodes, 0 * shares, np.sqrt(shares / 3))
        return network + limit.stepped(x, weights)


def _flat(variables: Variables) -> Variables:
    return Variables(*map(np.ravel, variables))
