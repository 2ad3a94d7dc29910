"""An actor-critic with a true policy gradient, for any control-affine SDE with white exploration.

The gradient of J needs h' dv/ds, the value's slope along each action. That takes no model: it is
the covariation of the exploration noise b with the increments e of the value's martingale.

    e_k    = reward_k + (dr/da)_k.b_k dt + exp(-beta dt) v_{k+1} - v_k,         v(., T) = 0
    A_k    = sum_{j >= k} exp(-(beta + lambda) (t_j - t_k)) e_j
    grad J = E sum_k exp(-beta t_k) grad pi(s_k, t_k)' b_k A_k dt / exp_noise^2

Each update plays a batch of episodes, fits the critic to v + A, and moves the actor along its
natural gradient. The step is a fraction of the action's own size, so no setting depends on the
units of the reward, the state or the action. docs/ct_ac_martingale.md has the derivation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import ct_core

AGENT = Path(__file__).stem

RESTART_FACTOR = 100  # the critic starts afresh when the rewards have shrunk so many times

WHAT_TO_TRY = (
    "A noisy gradient needs more --episodes or more --exploration-noise, and a system that runs "
    "away before the agent can hold it needs a shorter --horizon."
)


@dataclass
class Args(ct_core.CommonArgs):
    """Train the martingale actor-critic with linearized wide networks.

    Defaults: episodes = 800 (d + 2), and learning rate = 2.3 / sqrt(updates), at most 0.5. That
    is the first step's share of the action's size; it falls linearly to 0.
    """

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    batch_size: int | None = None
    """episodes per seed for each update; None means episodes / 400, between 4 and 64"""
    momentum: float | None = None
    """the share of the last gradient that is kept; None means 1 - batch size / 8, at least 0"""
    trace_decay: float = 5.0
    """lambda T: at 0 the gradient is unbiased; more relies on the critic, for less noise"""
    damping: float = 0.1
    """mu over the curvature along the gradient; more is nearer to a plain gradient step"""
    actor_iterations: int = 5
    """conjugate-gradient steps for the actor's direction"""
    critic_iterations: int = 20
    """conjugate-gradient steps for the critic's fit"""
    critic_step: float = 0.5
    """the share of the way to each batch's fit that the critic moves"""
    fit_points: int = 1024
    """the most points of a batch that the conjugate-gradient steps visit"""

    @property
    def episodes_per_update(self) -> int:
        assert self.batch_size is not None, "with_defaults() sets the batch size"
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        self.check_integer("batch_size", 2, 2**16)  # an episode's baseline comes from the others
        self.check_number("trace_decay")
        self.check_number("damping", positive=True)
        self.check_integer("actor_iterations", 1, 1000)
        self.check_integer("critic_iterations", 0, 1000)
        self.check_integer("fit_points", 16, 2**27)
        for name in ("momentum", "critic_step"):
            self.check_number(name, at_most=1)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        episodes = self.episodes or 800 * (sizes.state_dim + 2)
        batch_size = self.batch_size or min(max(episodes // 400, 4), 64)
        rate, momentum = self.learning_rate, self.momentum
        if rate is None:
            rate = min(2.3 / math.sqrt(math.ceil(episodes / batch_size)), 0.5)
        if momentum is None:  # so that a step rests on 8 episodes or more
            momentum = max(1 - batch_size / 8, 0.0)
        return replace(
            self, episodes=episodes, batch_size=batch_size, learning_rate=rate, momentum=momentum
        )

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", self.width * (5 * sizes.state_dim + sizes.action_dim + 11)


def check_env(env: gym.Env[Any, Any]) -> None:
    """Raise a ValueError unless the env adds white noise to the action, and reports it."""
    if not (env.has_wrapper_attr("exploration") and env.has_wrapper_attr("exp_noise")):
        raise ValueError("the env must have the attributes exploration and exp_noise")
    reason = "the gradient comes from the white noise that the env adds to the action, so"
    if (scheme := env.get_wrapper_attr("exploration")) != "white":
        raise ValueError(f"{reason} exploration must be 'white', not {scheme!r}")
    if not env.get_wrapper_attr("exp_noise") > 0:
        raise ValueError(f"{reason} exp_noise (--exploration-noise) must be above 0")
    env.reset(seed=0)
    *_, info = env.step(np.zeros_like(env.action_space.sample()))
    for key in ("exploration_noise", "reward_action_gradient"):
        if key not in info or np.shape(info[key]) != env.action_space.shape:
            raise ValueError(f"each step's info must hold {key!r}, in the shape of the action")


class TangentNetwork(ct_core.Network):
    """f(x) = n^(-1/2) sum_k C_k (D_k.x) tanh'(W_k.x), with x = (s, t, 1) / units, for each seed.

    This is equation 7 less its value at D = 0: it starts as the zero function, and is linear in D.
    Without the constant input it would be odd in x. With F the Jacobian of the outputs in D,
    `weight_derivative` multiplies by F and `weight_gradient` by F'.
    """

    includes_initial_function = False
    first_layer: Tensor  # W, (seeds, d + 2, n)
    head: Tensor  # C, (seeds, outputs, n)
    units: Tensor  # (seeds, 1, d + 2)

    def __init__(self, name: str, d: int, outputs: int, n: int, seeds: Sequence[int]) -> None:
        super().__init__(n)
        W = ct_core.initial_weights(seeds, f"{name} W", lambda rng: rng.normal(size=(d + 2, n)))
        C = ct_core.initial_weights(
            seeds, f"{name} C", lambda rng: rng.uniform(-1, 1, (outputs, n))
        )
        W[:, :d] /= math.sqrt(d)
        self.register_buffer("first_layer", W)
        self.register_buffer("head", C)
        self.register_buffer("units", W.new_ones(len(seeds), 1, d + 2))
        self.displacement = nn.Parameter(torch.zeros_like(W))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        times = times.expand(states.shape[:-1])[..., None]
        return torch.cat([states, times, torch.ones_like(times)], dim=-1) / self.units

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        slope = 1 - torch.tanh(x @ self.first_layer) ** 2
        return (slope * (x @ self.displacement)) @ self.head.mT / math.sqrt(self.width)


class Actor(TangentNetwork):
    """The deterministic policy pi(s, t). The env clips it and adds the exploration noise."""

    gradient_sum: Tensor  # a buffer, so that the momentum survives a resume

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__("actor", sizes.state_dim, sizes.action_dim, args.width, seeds)
        self.register_buffer("gradient_sum", torch.zeros_like(self.first_layer))


class Critic(TangentNetwork):
    """The value estimate v(s, t)."""

    largest_rewards: Tensor  # (seeds, 1, 1): a batch's mean abs(reward), since the last restart

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__("critic", sizes.state_dim, 1, args.width, seeds)
        self.register_buffer("largest_rewards", self.head.new_zeros(len(seeds), 1, 1))

    def restart_if_stale(self, rewards: Tensor) -> None:
        """Once a runaway is tamed, what is left of its huge values would swamp the new slopes."""
        size = rewards.abs().flatten(1).mean(dim=1)[:, None, None]
        stale = size * RESTART_FACTOR < self.largest_rewards
        self.displacement.masked_fill_(stale, 0)
        self.largest_rewards.copy_(torch.where(stale, size, size.maximum(self.largest_rewards)))


NETWORKS = {"actor": Actor, "critic": Critic}


class Batch(NamedTuple):
    """The episodes of one update. The last axis of `rewards` and of `played` has length 1."""

    states: Tensor  # (seeds, episodes, steps, d), each before its step
    actions: Tensor  # (seeds, episodes, steps, m), before the clip
    rewards: Tensor
    noise: Tensor  # b
    reward_slopes: Tensor  # dr/da
    played: Tensor | None = None  # 0 after an episode that ended early


def rollout(envs: ct_core.EnvBatch, actor: Actor) -> Batch:
    states, actions = [], []
    state = envs.reset()  # (seeds, episodes, d)
    for time in envs.times:
        states.append(state)
        actions.append(actor.output(actor.inputs(state, time)))
        state = envs.advance(actions[-1])
    noise, slopes = envs.info("exploration_noise"), envs.info("reward_action_gradient")
    rewards, played = envs.rewards()[..., None], envs.played()[..., None]
    return Batch(torch.stack(states, 2), torch.stack(actions, 2), rewards, noise, slopes, played)


def set_units(network: TangentNetwork, batch: Batch, envs: ct_core.EnvBatch) -> None:
    """Measure time by T, and states by their RMS early on, before an unstable system runs away."""
    early = batch.states[:, :, : len(envs.times) // 4 + 2].double()
    own = early.flatten(1, 2).square().mean(dim=1, keepdim=True).sqrt()
    own += early[:, :, 0].std(dim=1, keepdim=True) / 2  # a random start has tails to cover
    # Coordinates share a unit within limits, as a velocity that starts at rest will grow.
    size = torch.where(own > 0, rms(own).clamp(own / 2, own * 6), rms(own))
    network.units[..., :-2] = torch.where(size > 0, size, 1)
    network.units[..., -2] = envs.horizon


def advantages(batch: Batch, values: Tensor, dt: float, args: Args) -> Tensor:
    """A, from v at each of the batch's states. Both are (seeds, episodes, steps, 1)."""
    steps, discount = values.shape[2], math.exp(-args.beta * dt)
    cost_of_noise = (batch.reward_slopes * batch.noise).sum(dim=-1, keepdim=True) * dt
    sums = batch.rewards + cost_of_noise - values
    sums[:, :, :-1] += discount * values[:, :, 1:]
    # Doubling: after each pass, entry k sums twice as many of the increments that follow it.
    decay, reach = discount * math.exp(-args.trace_decay / steps), 1
    while reach < steps:
        sums[:, :, :-reach] += decay**reach * sums[:, :, reach:]
        reach *= 2
    return sums


def action_gradient(batch: Batch, advantage: Tensor, envs: ct_core.EnvBatch, beta: float) -> Tensor:
    """Estimates dJ/da_k at each step, so that grad J = F' action_gradient."""
    # Less the mean of the other episodes, which know nothing of this one's noise; over N.
    centred = (advantage - advantage.mean(dim=1, keepdim=True)) / (advantage.shape[1] - 1)
    weight = torch.exp(-beta * envs.times)[:, None] * envs.dt / envs.exp_noise**2
    return weight * centred * batch.noise * (batch.actions == envs.clip(batch.actions))


def rms(tensor: Tensor) -> Tensor:
    """Each seed's root mean square, of shape (seeds, 1, 1)."""
    return tensor.flatten(1).square().mean(dim=1).sqrt()[:, None, None]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=(1, 2), keepdim=True)


def ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or 0 where b = 0: a seed with nothing to learn stays where it is."""
    return torch.where(b == 0, 0, a / b)


def least_squares(
    network: TangentNetwork, x: Tensor, target: Tensor, damping: float, iterations: int
) -> Tensor:
    """Conjugate-gradient steps on (F'F + mu) solution = target, for each seed, from 0.

    mu is `damping` times the curvature along `target`, so it has no units of its own.
    """
    size = target.abs().amax(dim=(1, 2), keepdim=True)  # divided out, as squares could overflow
    residual = direction = ratio(target, size)
    solution, error = torch.zeros_like(target), dot(residual, residual)
    for iteration in range(iterations):
        outputs = network.weight_derivative(x, [direction])
        if iteration == 0:
            mu = damping * ratio(dot(outputs, outputs), error)
        image = network.weight_gradient(x, outputs)[0] + mu * direction
        length = ratio(error, dot(direction, image))
        solution, residual = solution + length * direction, residual - length * image
        error, previous = dot(residual, residual), error
        direction = residual + ratio(error, previous) * direction
    return solution * size


def fit_critic(critic: Critic, x: Tensor, advantage: Tensor, args: Args) -> None:
    """Move v part of the way to the least-squares fit of v + A."""
    (target,) = critic.weight_gradient(x, advantage)
    change = least_squares(critic, x, target, 0.0, args.critic_iterations)
    critic.displacement.add_(args.critic_step * change)


def step_actor(actor: Actor, x: Tensor, gradient: Tensor, change: Tensor, args: Args) -> None:
    """Move along (F'F + mu)^-1 gradient, so far that the actions at x move by `change` in RMS."""
    gradient = actor.gradient_sum.mul_(args.momentum or 0).add_(gradient)
    gradient = ratio(gradient, gradient.abs().amax(dim=(1, 2), keepdim=True))
    natural = least_squares(actor, x, gradient, args.damping, args.actor_iterations)
    actor.displacement.add_(ratio(change, rms(actor.weight_derivative(x, [natural]))) * natural)


@torch.no_grad()
def update(
    actor: Actor, critic: Critic, batch: Batch, envs: ct_core.EnvBatch, args: Args
) -> dict[str, Tensor]:
    """One step of both networks. Returns the metrics to log."""
    if envs.update == 0:  # both are still zero, so new units change neither
        set_units(actor, batch, envs)
        set_units(critic, batch, envs)
    critic.restart_if_stale(batch.rewards)
    _, episodes, steps, _ = batch.states.shape
    points = batch.states.flatten(1, 2), envs.times.repeat(episodes)
    actor_x, critic_x = actor.inputs(*points), critic.inputs(*points)
    if batch.played is not None:  # both networks are 0 at x = 0, so such a point counts for nothing
        actor_x, critic_x = (x * batch.played.flatten(1, 2) for x in (actor_x, critic_x))

    advantage = advantages(batch, critic.output(critic_x).view_as(batch.rewards), envs.dt, args)
    slopes = action_gradient(batch, advantage, envs, args.beta)
    (gradient,) = actor.weight_gradient(actor_x, slopes.flatten(1, 2))

    # While the policy is zero, the noise's mean over an episode gives the action a size.
    clipped = envs.clip(batch.actions)
    action_size = rms(clipped) + envs.exp_noise / math.sqrt(envs.horizon)
    assert args.learning_rate is not None
    change = args.learning_rate * (1 - envs.update / args.updates) * action_size

    # Neighbouring steps say much the same. A stride coprime to the steps still visits all times.
    stride = math.ceil(episodes * steps / args.fit_points)
    while math.gcd(stride, steps) > 1:
        stride += 1
    sample = slice(envs.update % stride, None, stride)
    fit_critic(critic, critic_x[:, sample].contiguous(), advantage.flatten(1, 2)[:, sample], args)
    step_actor(actor, actor_x[:, sample].contiguous(), gradient, change, args)
    return {
        "value_error": advantage.abs(),
        "action_step": change,
        "clipped_fraction": (clipped != batch.actions).float(),
    }


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=check_env) as run:
        while run.training:
            with run.next_update():
                batch = rollout(run.envs, run.actor)
                run.log(**update(run.actor, run.critic, batch, run.envs, run.args))
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
