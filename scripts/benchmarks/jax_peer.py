"""Algorithm 1 in JAX, env included: the strongest peer in the benchmark.

One compiled function plays and learns from many episodes of all seeds. It is in float32 throughout,
checks nothing, and serves `LQRd-v1` alone. Its derivatives and gradients are written out by hand.
"""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import ct_ac_linearized
from ct_core.envs import make_problem
from ct_core.record import EventFile

UPDATES_PER_CALL = 50  # between two visits to the logs


class Frozen(NamedTuple):
    actor_W: Array  # (d, n)
    actor_C: Array  # (m, n), over sqrt(n)
    critic_W: Array  # (d + 1, n)
    critic_C: Array  # (n,), over sqrt(n)


Displacements = tuple[Array, Array]  # the actor's and the critic's


class JaxPeer:
    """The seeds in `args`, from the agent's own initial weights. Arrays have the seed first.

    Attributes:
        frozen, displacements: What an update only reads, and all that it changes.
        draws: The shape of the standard normals of one seed's update.
        vmap: Step the seeds together, or else one after another, which keeps a seed in cache.
    """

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

    def time_training(self, folder: Path) -> float:
        """Seconds for `args.updates` updates of each seed, with their logs, once compiled."""
        args = self.args
        calls = math.ceil(args.updates / UPDATES_PER_CALL)
        per_call = math.ceil(args.updates / calls)
        keys = jax.random.split(jax.random.key(args.seed), (calls, args.num_seeds))
        train = jax.jit(partial(self._train_seeds, per_call), donate_argnums=1)
        compiled = train.lower(self.frozen, self.displacements, keys[0]).compile()
        keys_by_call = list(keys)
        folders = [folder / str(seed) for seed in range(args.num_seeds)]
        for path in folders:
            path.mkdir()
        logs = [EventFile(path, 0, {}) for path in folders]

        start = time.perf_counter()
        for call, call_keys in enumerate(keys_by_call):
            self.displacements, metrics = compiled(self.frozen, self.displacements, call_keys)
            for path, log, rows in zip(folders, logs, np.asarray(metrics).tolist(), strict=True):
                for update, row in enumerate(rows, start=call * per_call + 1):
                    log.log(update, {"charts/episodic_return": row[1]})
                log.flush()
                with (path / "metrics.csv").open("a") as stream:
                    stream.writelines(",".join(map(str, row)) + "\n" for row in rows)
        return (time.perf_counter() - start) * args.updates / (calls * per_call)

    def _train_seeds(self, updates: int, *batch: Any) -> Any:
        def train(frozen: Any, displacements: Any, key: Array) -> Any:
            normals = jax.random.normal(key, (updates, *self.draws))
            return lax.scan(partial(self.episode, frozen), displacements, normals)

        return jax.vmap(train)(*batch) if self.vmap else lax.map(lambda one: train(*one), batch)


def product(x: Array, matrix: Array) -> Array:
    """x @ matrix. XLA fuses a few multiply-adds into the loop around them, but never a dot."""
    if len(matrix) > 4:
        return x @ matrix
    return jnp.asarray(sum(x[..., i, None] * row for i, row in enumerate(matrix)))
