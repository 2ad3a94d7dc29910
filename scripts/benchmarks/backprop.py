"""The solver beside backpropagation through the simulation in JAX, on `RandomSystem-v0`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam, clip_grads
from threadpoolctl import threadpool_limits

import custom_envs
from ct_studies.output import Rows
from custom_envs import Policy, RandomSystemEnv

GOAL = 1.01  # the cost ratio
HIDDEN, PATHS, RATE = 64, 64, 0.02
STEPS_PER_CHECK, MOST_CHECKS = 10, 100


def race(seeds: range) -> Rows:
    """JAX stops as soon as it is at the goal, and the solver does all of its default work."""
    yield "problem", "solver's cost ratio", "CPU s", "JAX's cost ratio", "CPU s", "ratio of times"
    times = []
    for seed in seeds:
        env = RandomSystemEnv(problem_seed=seed, units="plain")
        cost = partial(_cost, env)
        least = cost(custom_envs.optimal_control(env).policy)
        with threadpool_limits(1):
            began = time.process_time()
            solution = custom_envs.solve(env)
            seconds = time.process_time() - began
        their_cost, their_seconds = _train(env, cost, GOAL * least)
        times.append((seconds, their_seconds, seconds / their_seconds))
        ours, theirs = f"{cost(solution.policy) / least:.4f}", f"{their_cost / least:.4f}"
        yield seed, ours, seconds, theirs, *times[-1][1:]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    yield "median", "", medians[0], "", *medians[1:]


def _cost(env: RandomSystemEnv, policy: Policy) -> float:
    return -custom_envs.evaluate_policy(env, policy, episodes=200, seed=0).mean


def _action(weights: Any, s: Any, tanh: Callable[[Any], Any] = jnp.tanh) -> Any:
    linear, first, bias, second = weights
    return s @ linear + tanh(s @ first + bias) @ second


def _train(
    env: RandomSystemEnv, cost: Callable[[Policy], float], goal: float
) -> tuple[float, float]:
    """Adam on a small network. Returns its cost, and the CPU seconds with the compiling."""
    d, m = env.state_dim, env.action_dim
    began = time.process_time()
    start, update, weights_of = adam(lambda step: RATE / (1 + step / 100))
    first = np.random.default_rng(0).standard_normal((d, HIDDEN)) / np.sqrt(d)
    state = start(
        [jnp.zeros((d, m)), jnp.asarray(first), jnp.zeros(HIDDEN), jnp.zeros((HIDDEN, m))]
    )

    @jax.jit
    def improve(step: Any, state: Any) -> Any:
        gradient = jax.grad(partial(_log_cost, env))(weights_of(state), jax.random.key(step))
        gradient = jax.tree.map(jnp.nan_to_num, gradient)  # a path may overflow
        return update(step, clip_grads(gradient, 1.0), state)  # type: ignore[no-untyped-call]

    for check in range(MOST_CHECKS):
        for step in range(STEPS_PER_CHECK):
            state = improve(check * STEPS_PER_CHECK + step, state)
        weights = [np.asarray(own) for own in weights_of(state)]
        seconds = time.process_time() - began
        reached = cost(lambda s, _, weights=weights: _action(weights, s, np.tanh))  # type: ignore[misc]
        if reached <= goal:
            break
        began = time.process_time() - seconds
    return reached, seconds


def _log_cost(env: RandomSystemEnv, weights: Any, key: Any) -> Any:
    """The env's equations in plain units, again in JAX."""
    plant, root, dt, gamma = env._plant, env._to_z, env.dt, env._gamma
    d, m = env.state_dim, env.action_dim

    def step(s: Any, normals: Any) -> tuple[Any, Any]:
        z = root @ s
        terms = jnp.append(1, jnp.sin(plant.wave_vectors @ z + plant.phases))
        h = jnp.tensordot(terms, plant.gains, 1)
        g = terms @ (plant.turns @ z) - plant.damping * z + plant.kappa * h @ (z @ h / plant.R)
        unforced = z + g * dt
        best = -jnp.linalg.solve(jnp.diag(plant.R) + gamma * dt * h.T @ h, gamma * unforced @ h)
        least = best**2 @ plant.R * dt + gamma * jnp.sum((unforced + h @ best * dt) ** 2)
        exploring = gamma * jnp.sum(h**2 * env.exp_noise**2) - env._constant_cost
        a = _action(weights, s).clip(env.u_min, env.u_max)
        pushed = a + env.exp_noise / dt**0.5 * normals[:m]
        after = s + env._from_z @ (g + h @ pushed) * dt + env._sigma * dt**0.5 * normals[m:]
        return after, z @ z - least + (a**2 @ plant.R - exploring) * dt

    def episode(normals: Any) -> Any:
        last, costs = jax.lax.scan(step, env.x0_mean + env.x0_std * normals[0, m:], normals[1:])
        return gamma ** np.arange(env.steps + 1) @ jnp.append(costs, jnp.sum((root @ last) ** 2))

    return jnp.log(jax.vmap(episode)(jax.random.normal(key, (PATHS, env.steps + 1, m + d))).mean())
