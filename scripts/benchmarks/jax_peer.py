"""Algorithm 1 in JAX, env included: the strongest peer in the benchmark.

One compiled function plays and learns from many episodes of all seeds. It is in float32 throughout,
checks nothing, and serves `LQRd-v1` alone. Its derivatives and gradients are written out by hand.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import ct_ac_linearized
from benchmarks.jax_twin import JaxTwin, product
from ct_core.envs import make_problem


class Frozen(NamedTuple):
    actor_W: Array  # (d, n)
    actor_C: Array  # (m, n), over sqrt(n)
    critic_W: Array  # (d + 1, n)
    critic_C: Array  # (n,), over sqrt(n)


Displacements = tuple[Array, Array]  # the actor's and the critic's


class JaxPeer(JaxTwin):
    """The seeds in `args`, from the agent's own initial weights."""

    args: ct_ac_linearized.Args

    def __init__(self, args: ct_ac_linearized.Args, vmap: bool = True) -> None:
        problem = make_problem(args)
        args = problem.settled(args)
        self.args, self.vmap = args.with_defaults(problem.sizes), vmap
        self._env: Any = problem.env.unwrapped
        self.draws = problem.steps, sum(problem.sizes)
        seeds = range(args.seed, args.seed + args.num_seeds)
        actor = ct_ac_linearized.Actor(args, problem.sizes, seeds)
        critic = ct_ac_linearized.Critic(args, problem.sizes, seeds)
        scale = math.sqrt(args.width)
        tensors = (
            actor.first_layer,
            actor.head / scale,
            critic.first_layer,
            critic.head[:, 0] / scale,
        )
        self.frozen = Frozen(*(jnp.asarray(tensor.numpy()) for tensor in tensors))
        self.displacements = (
            jnp.zeros_like(self.frozen.actor_W),
            jnp.zeros_like(self.frozen.critic_W),
        )

    def episode(
        self, frozen: Frozen, displacements: Displacements, normals: Array
    ) -> tuple[Displacements, Array]:
        """One seed's update, on (steps, m + d) `normals`. Also its two returns and mean |delta|."""
        env, args, (actor_D, critic_D) = self._env, self.args, displacements
        A, B, Q, R, Sigma = (jnp.float32(x) for x in (env.A, env.B, env.Q, env.R, env.Sigma))
        dt, times = env.dt, jnp.arange(env.steps) * env.dt
        xi, z = jnp.split(normals, [env.action_dim], axis=1)
        kicks = math.sqrt(dt) * (env.exp_noise * product(xi, B.T) + product(z, Sigma.T))

        def step(s: Array, kick: Array) -> tuple[Array, tuple[Array, Array]]:
            h = jnp.tanh(product(s, frozen.actor_W))
            hidden = h + (1 - h * h) * product(s, actor_D)
            a = jnp.clip(frozen.actor_C @ hidden, -env.u_max, env.u_max)
            return s + (product(s, A.T) + product(a, B.T)) * dt + kick, (s, a)

        path: Any = lax.scan(step, jnp.asarray(env.x0_mean, jnp.float32), kicks)
        _, (states, actions) = path
        rates = -(states * product(states, Q)).sum(1) - (actions * product(actions, R)).sum(1)

        x = jnp.column_stack([states, times])
        h, v = jnp.tanh(product(x, frozen.critic_W)), product(x, critic_D)
        slope = 1 - h * h
        rate = slope * (frozen.critic_W[-1] * (1 - 2 * h * v) + critic_D[-1])
        delta = (rate - args.beta * (h + slope * v)) @ frozen.critic_C + rates
        discounts = jnp.exp(-args.beta * times) * dt
        w = (discounts * delta)[:, None] * float(args.learning_rate or 0)

        critic_D += (args.alpha_critic * w * x).T @ slope * frozen.critic_C
        slope = 1 - jnp.tanh(product(states, frozen.actor_W)) ** 2
        actor_D += (args.alpha_actor * w * states).T @ slope * frozen.actor_C.sum(0)
        return (actor_D, critic_D), jnp.stack(
            [discounts @ rates, rates.sum() * dt, abs(delta).mean()]
        )
