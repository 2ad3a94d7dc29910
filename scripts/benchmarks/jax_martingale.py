"""The martingale agent in JAX, env included, for the benchmark.

It follows ct_ac_martingale.py step by step, for one seed and in float32. Each slope is computed
once in an update, and kept. It checks nothing, and serves only `LQRd-v1` and the pendulum, with a
fixed start and with batches that `fit_points` covers whole.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import ct_ac_martingale as agent
from benchmarks.jax_twin import JaxTwin, product
from ct_ac_martingale import UNKNOWN
from ct_core.envs import make_problem
from custom_envs import LQRdEnv

State = dict[str, Array]  # the actor's buffers by their names, and the critic's after "critic_"
Weights = tuple[Array, Array]  # of each step's mean, and of each episode's difference from it


class Jacobian(NamedTuple):
    """F at a batch's points. Values are (steps, episodes, size): the order of the rollout."""

    x: Array  # (steps, episodes, inputs)
    slopes: Array  # (steps x episodes, n)
    head: Array  # (outputs, n), over sqrt(n)

    def times(self, direction: Array) -> Array:
        x = self.x.reshape(len(self.slopes), -1)
        if len(self.head) == 1:
            outputs = (x * (self.slopes @ (direction * self.head).T)).sum(1)
        else:
            outputs = (product(x, direction) * self.slopes) @ self.head.T
        return outputs.reshape(*self.x.shape[:2], -1)

    def transposed_times(self, values: Array) -> Array:
        x, values = (array.reshape(len(self.slopes), -1) for array in (self.x, values))
        if len(self.head) == 1:
            return (x * values).T @ self.slopes * self.head
        return x.T @ (product(values, self.head) * self.slopes)


class JaxMartingale(JaxTwin):
    """The seeds in `args`, from the agent's own initial weights."""

    args: agent.Args

    def __init__(self, args: agent.Args, vmap: bool = True) -> None:
        problem = make_problem(args)
        args = problem.settled(args)
        (d, m), self.vmap = problem.sizes, vmap
        self.args = args = args.with_defaults(problem.sizes).with_critic_defaults(d, False)
        if args.episodes_per_update * problem.steps > args.fit_points:
            raise ValueError("the twin fits at all the points of a batch: raise fit_points")
        self._env: Any = problem.env.unwrapped
        self._times = jnp.arange(problem.steps)[:, None, None] * problem.dt
        self.draws = problem.steps, args.episodes_per_update, 2 * m + d
        seeds, state = range(args.seed, args.seed + args.num_seeds), {}
        for prefix, network in (("", agent.Actor), ("critic_", agent.Critic)):
            for name, tensor in network(args, problem.sizes, seeds).state_dict().items():
                state[prefix + name] = jnp.array(tensor.numpy())
        self.frozen = {
            prefix + name: state.pop(prefix + name) / scale
            for prefix in ("", "critic_")
            for name, scale in (("first_layer", 1), ("head", math.sqrt(args.width)))
        }
        self.displacements = state | {"update": jnp.zeros(len(seeds))}

    def episode(self, frozen: State, displacements: State, normals: Array) -> tuple[State, Array]:
        """`normals` are (steps, episodes, 2 m + d): the exploration, sigma's, and the dither."""
        env, args, s = self._env, self.args, dict(displacements)
        (steps, episodes, _), m, dt = normals.shape, env.action_dim, env.dt
        horizon, discounts = steps * dt, jnp.exp(-args.beta * self._times)
        noise = normals[..., :m] * (env.exp_noise / math.sqrt(dt))
        dither = normals[..., -m:] * s["dither"] / math.sqrt(dt)
        states, actions, slopes = self._rollout(frozen, s, noise, normals[..., m:-m], dither)
        sent = actions + dither
        rewards, reward_slopes = self._rewards(states, self._clip(sent))
        returns = (rewards * discounts).sum(0)
        metrics = jnp.stack([returns.mean(), rewards.sum(0).mean()])

        is_first = s["update"] == 0
        s["units"] = jnp.where(is_first, _units(states, horizon), s["units"])
        harmed = _take_back_harm(s, returns, is_first)
        states, actions, rewards, noise, reward_slopes, dither, sent = (
            jnp.where(harmed, 0, part)
            for part in (states, actions, rewards, noise, reward_slopes, dither, sent)
        )
        size, largest = abs(rewards).mean(), s["critic_largest_rewards"]
        stale = (size > 0) & (size * agent.RESTART_FACTOR < largest)
        s["critic_displacement"] = jnp.where(stale, 0, s["critic_displacement"])
        s["critic_largest_rewards"] = jnp.where(stale, size, jnp.maximum(size, largest))

        x = self._inputs(states, self._times, s["units"]) * ~harmed
        points = x.reshape(steps * episodes, -1)
        critic = Jacobian(x, _slopes(points, frozen["critic_first_layer"]), frozen["critic_head"])
        slopes = lax.cond(  # the first rollout had other units
            is_first, lambda: _slopes(points, frozen["first_layer"]), lambda: slopes
        )
        actor = Jacobian(x, slopes, frozen["head"])

        values = critic.times(s["critic_displacement"])
        increments = rewards + (reward_slopes * noise).sum(-1, keepdims=True) * dt - values
        increments = increments.at[:-1].add(math.exp(-args.beta * dt) * values[1:])
        decay = math.exp(-args.beta * dt - float(args.trace_decay or 0) / steps)
        lags = jnp.arange(steps) - jnp.arange(steps)[:, None]
        advantage = (jnp.triu(decay ** abs(lags)) @ increments[..., 0])[..., None]

        weight = discounts * dt / (env.exp_noise**2 + s["dither"] ** 2) / (episodes - 1)
        gains = weight * _centred(advantage) * (noise * (sent == self._clip(sent)) + dither)
        pace = _adapt_pace(s, actor.times(s["recent_steps"]), gains)
        remaining = 1 - s["update"] / args.updates
        change = float(args.learning_rate or 0) * remaining * pace.max()

        unrest = _size_by_step(_ratio(_centred(advantage), abs(advantage).max()))
        unrest = _ratio(unrest, _rms(unrest)) + 0.03
        is_small = episodes < agent.FEWEST_FOR_WEIGHTS
        weights = None if is_small else (0.03 / unrest, 1 / unrest)
        target = critic.transposed_times(_weighed(weights, advantage))
        iterations, ridge = int(args.critic_iterations or 0), max(agent.ridge(args, 1), 0.01)
        fit = _least_squares(critic, target, 0.0, iterations, weights, ridge)
        s["critic_displacement"] += args.critic_step * fit

        clipped, least = self._clip(actions), env.exp_noise / math.sqrt(horizon)
        scales = None
        if is_small:
            change *= _rms(clipped) + least
        else:
            usual, spread = _action_size(clipped), _action_size(_centred(clipped))
            scales = 1 / (usual + least), 1 / (spread + 0.03 * usual + least)
            reluctance = unrest**0.3 / jnp.maximum(pace / pace.max(), 0.1)
            weights = scales[0] * reluctance[..., :1], scales[1] * reluctance[..., 1:]
            wanted = (agent.DITHER * remaining) ** 2 * (clipped**2).mean((0, 1)) * horizon
            ceiling = jnp.sqrt(jnp.maximum(wanted - env.exp_noise**2, 0))
            is_calm = abs(advantage).mean() < agent.CALM * abs(rewards.sum(0)).mean()
            louder = jnp.where(is_calm, 1.1 * s["dither"] + 0.01 * ceiling, 0.8 * s["dither"])
            s["dither"] = jnp.minimum(louder, ceiling)
        s["gradient_sum"] = (args.momentum or 0) * s["gradient_sum"] + actor.transposed_times(gains)
        gradient, ridge = (
            _ratio(s["gradient_sum"], abs(s["gradient_sum"]).max()),
            agent.ridge(args, m),
        )
        natural = _least_squares(
            actor, gradient, args.damping, args.actor_iterations, weights, ridge
        )
        step = _ratio(change, _rms(_weighed(scales, actor.times(natural)))) * natural
        s["displacement"] += step
        s["recent_steps"] = agent.MEMORY * s["recent_steps"] + step
        return s | {"update": s["update"] + 1}, metrics

    def _rollout(
        self, frozen: State, s: State, noise: Array, normals: Array, dither: Array
    ) -> tuple[Array, Array, Array]:
        """The states, the actions, and the actor's slopes."""
        env, dt = self._env, self._env.dt
        move: Callable[[Array, Array, Array], Array]
        if isinstance(env, LQRdEnv):
            A, B, Sigma = (jnp.float32(matrix.T) for matrix in (env.A, env.B, env.Sigma))
            kicks = math.sqrt(dt) * product(normals, Sigma)

            def move(state: Array, control: Array, kick: Array) -> Array:
                return jnp.asarray(state + (product(state, A) + product(control, B)) * dt + kick)
        else:
            kicks = math.sqrt(dt) * env.Sigma * normals[..., 1]

            def move(state: Array, control: Array, kick: Array) -> Array:
                theta, omega = state.T
                push = env.gravity * jnp.sin(theta) - env.friction * omega + control[:, 0]
                theta += omega * dt
                theta -= 2 * math.pi * jnp.ceil(theta / (2 * math.pi) - 0.5)
                return jnp.column_stack([theta, omega + push * dt + kick])

        def step(state: Array, given: Any) -> tuple[Array, Any]:
            time, own_noise, b, kick = given
            x = self._inputs(state, time, s["units"])
            slopes = _slopes(x, frozen["first_layer"])
            action = Jacobian(x[None], slopes, frozen["head"]).times(s["displacement"])[0]
            return move(state, self._clip(action + own_noise) + b, kick), (state, action, slopes)

        start = jnp.tile(jnp.float32(env.x0_mean), (noise.shape[1], 1))
        states, actions, slopes = lax.scan(step, start, (self._times, dither, noise, kicks))[1]
        return states, actions, slopes.reshape(-1, slopes.shape[-1])

    def _rewards(self, states: Array, actions: Array) -> tuple[Array, Array]:
        """Each step's reward, and dr/da."""
        if not isinstance(env := self._env, LQRdEnv):
            return jnp.cos(states[..., :1]) * env.dt, 0 * actions
        of_state, of_action = (
            product(states, jnp.float32(env.Q)),
            product(actions, jnp.float32(env.R)),
        )
        costs = (states * of_state).sum(-1) + (actions * of_action).sum(-1)
        return -costs[..., None] * env.dt, -2 * of_action

    def _clip(self, actions: Array) -> Array:
        return jnp.clip(actions, self._env.u_min, self._env.u_max)

    def _inputs(self, states: Array, times: Array, units: Array) -> Array:
        ones = jnp.ones_like(states[..., :1])
        return jnp.concatenate([states, times * ones, ones], -1) / units


def _slopes(x: Array, W: Array) -> Array:
    return 1 - jnp.tanh(product(x, W)) ** 2


def _units(states: Array, horizon: float) -> Array:
    own = jnp.sqrt((states[: len(states) // 4 + 2] ** 2).mean((0, 1)))
    size = jnp.where(own > 0, jnp.clip(_rms(own), own / 2, own * 6), _rms(own))
    return jnp.append(jnp.where(size > 0, size, 1), jnp.array([horizon, 1]))[None]


def _take_back_harm(s: State, returns: Array, is_first: Array) -> Array:
    mean, error = returns.mean(), returns.std(ddof=1) / math.sqrt(len(returns))
    last, usual, to_beat = s["last_return"], s["usual_error"], s["return_to_beat"]
    astray = mean < to_beat - 4 * jnp.maximum(usual, error)
    harmed = astray | (last > UNKNOWN / 2) & ~(mean >= last - 6 * usual - 0.2 * abs(last))
    blended = jnp.where(usual > 0, usual + 0.2 * (error - usual), error)
    s["usual_error"] = usual = jnp.where(harmed, usual, blended)
    s["last_return"] = last = jnp.where(harmed, UNKNOWN, jnp.maximum(mean, UNKNOWN))
    to_beat = jnp.where(is_first, last, to_beat)
    s["return_to_beat"] = jnp.where(last - 8 * usual > to_beat, UNKNOWN, to_beat)
    s["displacement"] = jnp.where(astray, 0, s["displacement"] - harmed * s["recent_steps"])
    s["log_pace"] -= 0.4 * harmed + 0.2 * astray
    s["setbacks"] += harmed
    for name in ("recent_steps", "gradient_sum"):
        s[name] = jnp.where(harmed, 0, s[name])
    return harmed


def _adapt_pace(s: State, moves: Array, gains: Array) -> Array:
    parts = moves.mean(1, keepdims=True), _centred(moves)
    by_episode = jnp.stack([(part * gains).sum((0, 2)) for part in parts], -1)
    z = jnp.nan_to_num(_ratio(by_episode.sum(0), jnp.linalg.norm(by_episode, axis=0)))
    is_slow = s["log_pace"].max() < math.log(agent.SLOWEST_AFTER_A_GAIN)
    hurry = is_slow & (s["return_to_beat"] < UNKNOWN / 2)
    log_pace = s["log_pace"] + 0.05 * (z.clip(-3, 3) - 0.05 + hurry)
    s["log_pace"] = log_pace.clip(-7, math.log(agent.FASTEST))
    return jnp.exp(s["log_pace"])


def _least_squares(
    F: Jacobian, target: Array, damping: float, count: int, weights: Weights | None, ridge: float
) -> Array:
    inverse = jnp.eye(len(target))
    if weights is not None:
        first, second = (jnp.sqrt(weight.mean(-1, keepdims=True)) for weight in weights)
        x = _weighed((first, second), F.x).reshape(len(F.slopes), -1)
        scale = _ratio(1.0, jnp.linalg.norm(x, axis=0))
        correlations = jnp.nan_to_num((x * scale).T @ (x * scale))
        inverse = scale[:, None] * jnp.linalg.inv(correlations + ridge * inverse) * scale
        inverse = _ratio(inverse, abs(inverse).max())

    def precondition(residual: Array) -> Array:
        return residual if weights is None else product(inverse, residual)

    def iterate(iteration: Array, carried: Any) -> Any:
        solution, residual, unwhitened, direction, error, mu = carried
        weighted = _weighed(weights, outputs := F.times(direction))
        mu = jnp.where(iteration == 0, damping * _ratio(jnp.vdot(outputs, weighted), error), mu)
        image = F.transposed_times(weighted) + mu * unwhitened
        length = _ratio(error, jnp.vdot(direction, image))
        solution, residual = solution + length * direction, residual - length * image
        new_error = jnp.vdot(residual, downhill := precondition(residual))
        kept = _ratio(new_error, error)
        return (
            solution,
            residual,
            residual + kept * unwhitened,
            downhill + kept * direction,
            new_error,
            mu,
        )

    residual = _ratio(target, size := abs(target).max())
    direction = precondition(residual)
    start = 0 * target, residual, residual, direction, jnp.vdot(residual, direction), 0.0
    return jnp.asarray(lax.fori_loop(0, count, iterate, start)[0] * size)


def _weighed(weights: Weights | None, values: Array) -> Array:
    if weights is None:
        return values
    return weights[0] * values.mean(1, keepdims=True) + weights[1] * _centred(values)


def _size_by_step(values: Array) -> Array:
    squares = jnp.pad((values**2).mean(1, keepdims=True), [(1, 1), (0, 0), (0, 0)], "edge")
    return jnp.sqrt((squares[:-2] + 2 * squares[1:-1] + squares[2:]) / 4)


def _action_size(actions: Array) -> Array:
    squares = _size_by_step(actions) ** 2
    return jnp.sqrt((squares + squares.mean(0)) / 2)


def _centred(values: Array) -> Array:
    return values - values.mean(1, keepdims=True)


def _rms(values: Array) -> Array:
    return jnp.sqrt((values**2).mean())


def _ratio(a: Array | float, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / b)
