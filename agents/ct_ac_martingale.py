"""An actor-critic with a true policy gradient, for any control-affine SDE with white exploration.

The gradient of J needs h' dv/ds, the value's slope along each action. That takes no model: it is
the covariation of the exploration noise b with the increments e of the value's martingale.

    e_k    = reward_k + (dr/da)_k.b_k dt + exp(-beta dt) v_{k+1} - v_k,         v(., T) = 0
    A_k    = sum_{j >= k} exp(-(beta + lambda) (t_j - t_k)) e_j
    grad J = E sum_k exp(-beta t_k) grad pi(s_k, t_k)' b_k A_k dt / exp_noise^2

Each update plays a batch of episodes, fits the critic to v + A, and moves the actor along its
natural gradient. The step is a fraction of each action's own size, so no setting depends on the
units of the reward, the state or the action. It shrinks while the gradient is mostly noise, and is
taken back if it does harm. Where the env explores too little, the agent adds a dither to b.
docs/ct_ac_martingale.md has the derivation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import ct_core
from ct_core.nets import Weights, least_squares, ratio
from ct_theory import quadrature
from custom_envs import Traits

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

RESTART_FACTOR = 100  # the critic starts afresh when the rewards have shrunk so many times
FEWEST_FOR_WEIGHTS = 16  # episodes in a batch; fewer cannot give each step a weight of its own
MEMORY = 0.75  # the share of the recent steps that is still recent after an update
FASTEST = 1.5  # the pace, which multiplies the step
SLOWEST_AFTER_A_GAIN = 0.7
DITHER = 0.2  # the most noise over an episode, as a share of the action
CALM = 0.08  # advantages below this share of the return leave room for more noise
UNKNOWN = -1e38  # a return that any other beats

WHAT_TO_TRY = (
    "Its gradient was mostly noise: no batch did clearly better than the first. If control can "
    "help at all, give it more --episodes or more --exploration-noise."
)
AFTER_SETBACKS = (
    "Its steps kept making the system run away, and were taken back. Try a smaller "
    "--learning-rate, a shorter --horizon or a tighter --u-max."
)
AFTER_A_GAIN = (
    "It improved in training, and so probably fails in rare states, or after T if the problem is "
    "continuing. Try a larger --batch-size, a wider start (x0_std) or a longer --horizon."
)


@dataclass
class Args(ct_core.CommonArgs):
    """Train the martingale actor-critic with linearized wide networks.

    Defaults: episodes = 800 (d + 2), and learning rate = 2.3 / sqrt(updates), at most 0.5. That
    is the first step's share of the action's size; it falls linearly to 0.
    """

    needs_exploration_noise: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    batch_size: int | None = None
    """episodes per seed for each update; None means episodes / 400, from 4 (or 16) to 64"""
    momentum: float | None = None
    """the share of the last gradient that is kept; None means 1 - batch size / 8, at least 0"""
    trace_decay: float | None = None
    """lambda T: at 0 the gradient is unbiased; more leans on the critic; None means 3 or 5"""
    damping: float = 0.1
    """mu over the curvature along the gradient; more is nearer to a plain gradient step"""
    actor_iterations: int = 5
    """conjugate-gradient steps for the actor's direction"""
    critic_iterations: int | None = None
    """conjugate-gradient steps for the critic's fit; None means between 8 and 20"""
    critic_step: float = 0.5
    """the share of the way to each batch's fit that the critic moves"""
    fit_points: int = 1024
    """the most points of a batch that the conjugate-gradient steps visit"""
    infinite_width: bool = False
    """train the limit of infinite width, in place of a network of --width units"""
    nodes: int = 8192
    """with --infinite-width: the quadrature nodes for each output, a power of 2"""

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
        quadrature.checked_node_count("--nodes", self.nodes)
        for name in ("momentum", "critic_step"):
            self.check_number(name, at_most=1)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        episodes = self.episodes or 800 * (sizes.state_dim + 2)
        batch_size = self.batch_size or min(max(episodes // 400, 4), 64)
        updates = math.ceil(episodes / batch_size)
        return self.filled_in(
            episodes=episodes,
            batch_size=batch_size,
            learning_rate=min(2.3 / math.sqrt(updates), 0.5),
            momentum=max(1 - batch_size / 8, 0.0),  # so that a step rests on 8 episodes or more
        )

    def for_foreign_env(self, requested: set[str]) -> Self:
        """Such an env starts at random, and a small batch cannot tell its starts from its noise."""
        usual = min(max((self.episodes or 0) // 400, FEWEST_FOR_WEIGHTS), 64)
        return super().for_foreign_env(requested).filled_in(batch_size=usual)

    def with_critic_defaults(self, state_dim: int, continuing: bool) -> Self:
        is_plain = self.episodes_per_update < FEWEST_FOR_WEIGHTS and not continuing
        # A long fit would follow the noise of many dimensions, or its own errors beyond T.
        iterations = 8 if continuing else min(max(120 // (state_dim + 2), 8), 20)
        return self.filled_in(trace_decay=5.0 if is_plain else 3.0, critic_iterations=iterations)

    def hidden_units(self, outputs: int) -> int:
        return self.nodes * outputs if self.infinite_width else self.width

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        cause = f"--nodes {self.nodes}" if self.infinite_width else f"--width {self.width}"
        d, m = sizes
        return cause, self.hidden_units(m) * (6 * d + m + 13)


def check_env(env: gym.Env[Any, Any]) -> None:
    """Raise a ValueError unless the env adds white noise to the action, and reports it."""
    traits = Traits.of(env)
    if traits.has_controlled_diffusion:
        raise ValueError("it has a controlled_diffusion, whose effect this gradient would miss")
    if traits.exploration is None:
        raise ValueError(
            "an env with an exp_noise must name its scheme in an attribute exploration"
        )
    reason = "the gradient comes from the white noise that the env adds to the action, so"
    if traits.exploration != "white":
        raise ValueError(f"{reason} exploration must be 'white', not {traits.exploration!r}")
    if traits.exp_noise is None or not np.all(traits.exp_noise > 0):
        raise ValueError(f"{reason} exp_noise (--exploration-noise) must be above 0")
    needed = ["exploration_noise"]
    if not traits.noise_precedes_clip:  # else the reward includes the cost of b
        needed.append("reward_action_gradient")
    env.reset(seed=0)
    *_, info = env.step(np.zeros_like(env.action_space.sample()))
    for key in needed:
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
    clock: Tensor  # (seeds, 1, 1): 0 for a continuing problem, in which the time does not matter

    def __init__(self, args: Args, name: str, d: int, outputs: int, seeds: Sequence[int]) -> None:
        n = args.hidden_units(outputs)
        super().__init__(n)
        if args.infinite_width:  # the limit has a quadrature's nodes in place of draws
            rule = quadrature.unit_rule(d + 2, outputs, args.nodes)
            W, C = (torch.from_numpy(x).float().repeat(len(seeds), 1, 1) for x in rule)
        else:
            W = ct_core.initial_weights(seeds, f"{name} W", lambda g: g.normal(size=(d + 2, n)))
            C = ct_core.initial_weights(
                seeds, f"{name} C", lambda g: g.uniform(-1, 1, (outputs, n))
            )
        W[:, :d] /= math.sqrt(d)
        W[:, :d, : n // 2] *= torch.logspace(-2, 0, n // 2, device="cpu")  # nearly linear in s
        self.register_buffer("first_layer", W)
        self.register_buffer("head", C)
        self.register_buffer("units", W.new_ones(len(seeds), 1, d + 2))
        self.register_buffer("clock", W.new_ones(len(seeds), 1, 1))
        self.displacement = nn.Parameter(torch.zeros_like(W))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        times = times.expand(states.shape[:-1])[..., None]
        return torch.cat([states, times * self.clock, torch.ones_like(times)], dim=-1) / self.units

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        slope = 1 - torch.tanh(x @ self.first_layer) ** 2
        return (slope * (x @ self.displacement)) @ self.head.mT / math.sqrt(self.width)


class Actor(TangentNetwork):
    """The deterministic policy pi(s, t). The env clips it and adds the exploration noise."""

    # All that an update remembers is a buffer, and so survives a resume.
    gradient_sum: Tensor  # the momentum
    recent_steps: Tensor  # their fading sum
    log_pace: Tensor  # (seeds, 1, 2): of the episodes' mean action, and of how they differ
    dither: Tensor  # (seeds, 1, m): the strength of the agent's own white noise
    last_return: Tensor  # this and the rest are (seeds, 1, 1)
    usual_error: Tensor  # the standard error of a batch's return
    return_to_beat: Tensor  # the first batch's; UNKNOWN once it is clearly beaten
    setbacks: Tensor

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__(args, "actor", *sizes, seeds)
        self.register_buffer("gradient_sum", torch.zeros_like(self.first_layer))
        self.register_buffer("recent_steps", torch.zeros_like(self.first_layer))
        self.register_buffer("log_pace", self.clock.new_zeros(len(seeds), 1, 2))
        self.register_buffer("dither", self.clock.new_zeros(len(seeds), 1, sizes.action_dim))
        self.register_buffer("last_return", torch.full_like(self.clock, UNKNOWN))
        self.register_buffer("usual_error", torch.zeros_like(self.clock))
        self.register_buffer("return_to_beat", torch.full_like(self.clock, UNKNOWN))
        self.register_buffer("setbacks", torch.zeros_like(self.clock))

    def has_gained(self) -> Tensor:
        """Whether a batch has clearly beaten the first."""
        return self.return_to_beat < UNKNOWN / 2


class Critic(TangentNetwork):
    """The value estimate v(s, t)."""

    largest_rewards: Tensor  # (seeds, 1, 1): a batch's mean abs(reward), since the last restart

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__(args, "critic", sizes.state_dim, 1, seeds)
        self.register_buffer("largest_rewards", self.head.new_zeros(len(seeds), 1, 1))

    def restart_if_stale(self, rewards: Tensor) -> None:
        """Once a runaway is tamed, what is left of its huge values would swamp the new slopes."""
        size = rewards.abs().flatten(1).mean(dim=1)[:, None, None]
        stale = (size > 0) & (size * RESTART_FACTOR < self.largest_rewards)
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
    played: Tensor  # 0 after an episode that ended early
    dither: Tensor  # c, the agent's own noise, which is added before the clip
    last_states: Tensor  # (seeds, episodes, 1, d)


def rollout(envs: ct_core.EnvBatch, actor: Actor, draws: Tensor) -> Batch:
    """Play a batch. The dither comes from `draws`, standard normals in the shape of its actions."""
    dither = draws * actor.dither[:, None] / math.sqrt(envs.dt)
    states, actions, last_states = envs.play_dithered(actor, dither)
    noise = envs.info("exploration_noise")
    return Batch(
        states=states,
        actions=actions,
        rewards=envs.rewards()[..., None],
        noise=noise,
        reward_slopes=0 * noise
        if envs.noise_precedes_clip
        else envs.info("reward_action_gradient"),
        played=envs.played()[..., None],
        dither=dither,
        last_states=last_states[:, :, None],
    )


def rms(tensor: Tensor) -> Tensor:
    """Each seed's root mean square, of shape (seeds, 1, 1)."""
    return tensor.flatten(1).square().mean(dim=1).sqrt()[:, None, None]


def centred(tensor: Tensor) -> Tensor:
    """Less the mean over the episodes."""
    return tensor - tensor.mean(dim=1, keepdim=True)


def size_by_step(tensor: Tensor) -> Tensor:
    """The RMS over the episodes and the neighbouring steps, (seeds, 1, steps, size)."""
    squares = tensor.square().mean(dim=1, keepdim=True)
    padded = torch.cat([squares[:, :, :1], squares, squares[:, :, -1:]], dim=2)
    return ((padded[:, :, :-2] + 2 * squares + padded[:, :, 2:]) / 4).sqrt()


def set_units(network: TangentNetwork, batch: Batch, envs: ct_core.EnvBatch) -> None:
    """Measure time by T, and states by their RMS early on, before an unstable system runs away."""
    early = batch.states[:, :, : len(envs.times) // 4 + 2].double()
    own = early.flatten(1, 2).square().mean(dim=1, keepdim=True).sqrt()
    own += early[:, :, 0].std(dim=1, keepdim=True) / 2  # a random start has tails to cover
    # Coordinates share a unit within limits, as a velocity that starts at rest will grow.
    size = torch.where(own > 0, rms(own).clamp(own / 2, own * 6), rms(own))
    network.units[..., :-2] = torch.where(size > 0, size, 1)
    network.units[..., -2] = envs.horizon
    network.clock.fill_(not envs.continuing)


def advantages(batch: Batch, values: Tensor, dt: float, args: Args) -> Tensor:
    """A, from v at each of the batch's states. Both are (seeds, episodes, steps, 1)."""
    assert args.trace_decay is not None
    steps = values.shape[2]
    discount = math.exp(-args.beta * dt)
    cost_of_noise = (batch.reward_slopes * batch.noise).sum(dim=-1, keepdim=True) * dt
    sums = batch.rewards + cost_of_noise - values
    sums[:, :, :-1] += discount * values[:, :, 1:]
    decay = discount * math.exp(-args.trace_decay / steps)
    # Doubling: after each pass, entry k sums twice as many of the increments that follow it.
    reach = 1
    while reach < steps:
        sums[:, :, :-reach] += decay**reach * sums[:, :, reach:]
        reach *= 2
    return sums


def value_ahead(critic: Critic, batch: Batch, envs: ct_core.EnvBatch, beta: float) -> Tensor:
    """The value of what follows T in a continuing problem, discounted to the last step."""
    x = critic.inputs(batch.last_states[:, :, 0], envs.times[0])
    held = batch.rewards / (beta * envs.dt)  # the value if a step's reward went on for ever
    worst, best = held.flatten(1).aminmax(dim=1)
    value = critic.output(x).clamp(worst[:, None, None], best[:, None, None])
    # Beyond its data any value fits the critic, even one by which a runaway pays.
    seen = batch.states[:, :, : 3 * len(envs.times) // 4 + 1] / critic.units[:, None, :, :-2]
    farthest = seen.norm(dim=-1).amax((1, 2))[:, None, None]
    is_new = x[..., :-2].norm(dim=-1, keepdim=True) > farthest
    value = torch.where(is_new, held[:, :, -1], value)
    return math.exp(-beta * envs.dt) * value * ~envs.terminated[..., None]


def action_gradient(
    batch: Batch, advantage: Tensor, envs: ct_core.EnvBatch, beta: float, dither: Tensor
) -> Tensor:
    """Estimates dJ/da_k at each step, so that grad J = F' action_gradient."""
    # Less the mean of the other episodes, which know nothing of this one's noise; over N.
    surprise = centred(advantage) / (advantage.shape[1] - 1)
    weight = torch.exp(-beta * envs.times)[:, None] * envs.dt / (envs.exp_noise**2 + dither**2)
    sent = batch.actions + batch.dither  # a b that comes after the clip tells nothing beyond it
    is_felt = (sent == envs.clip(sent)) | envs.noise_precedes_clip
    return weight * surprise * (batch.noise * is_felt + batch.dither)


def adapt_dither(
    actor: Actor, batch: Batch, advantage: Tensor, envs: ct_core.EnvBatch, remaining: float
) -> None:
    """Top up the env's noise to a fading share of the action, unless the returns get noisy."""
    squares = envs.clip(batch.actions).square().mean(dim=(1, 2))[:, None]
    wanted = (DITHER * remaining) ** 2 * squares * envs.horizon
    ceiling = (wanted - envs.exp_noise**2).clamp(min=0).sqrt()
    usual_return = batch.rewards.sum(dim=2).abs().mean(dim=1, keepdim=True)
    is_calm = advantage.abs().mean(dim=(1, 2))[:, None] < CALM * usual_return
    dither = torch.where(is_calm, 1.1 * actor.dither + 0.01 * ceiling, 0.8 * actor.dither)
    actor.dither.copy_(dither.minimum(ceiling))


def take_back_harm(actor: Actor, batch: Batch, envs: ct_core.EnvBatch, beta: float) -> Batch:
    """Undo the recent steps of a seed whose return has collapsed, and blank its batch."""
    returns = (batch.rewards[..., 0] * torch.exp(-beta * envs.times)).sum(dim=2, keepdim=True)
    mean = returns.mean(dim=1, keepdim=True)
    error = returns.double().std(dim=1, keepdim=True).to(mean) / math.sqrt(returns.shape[1])
    last = actor.last_return
    usual = actor.usual_error
    lowest_harmless = last - 6 * usual - 0.2 * last.abs()
    is_last_known = last > UNKNOWN / 2
    harmed = is_last_known & ~(mean >= lowest_harmless)  # so a NaN is harm
    # Until a batch has beaten the first, the zero policy is the best that is known.
    astray = mean < actor.return_to_beat - 4 * usual.maximum(error)
    harmed |= astray
    blended = torch.where(usual > 0, usual.lerp(error, 0.2), error)
    usual.copy_(torch.where(harmed, usual, blended))
    last.copy_(torch.where(harmed, UNKNOWN, mean.clamp(min=UNKNOWN)))
    if envs.update == 0:
        actor.return_to_beat.copy_(last)
    actor.return_to_beat.masked_fill_(last - 8 * usual > actor.return_to_beat, UNKNOWN)
    if not harmed.any():
        return batch
    actor.displacement.sub_(harmed * actor.recent_steps)
    actor.displacement.masked_fill_(astray, 0)
    actor.log_pace.sub_(0.4 * harmed + 0.2 * astray)
    actor.setbacks.add_(harmed)
    actor.recent_steps.masked_fill_(harmed, 0)
    actor.gradient_sum.masked_fill_(harmed, 0)
    return Batch(*(part.masked_fill(harmed[..., None], 0) for part in batch))


def adapt_pace(actor: Actor, x: Tensor, slopes: Tensor) -> Tensor:
    """Speed up where this batch's gradient agrees with the recent steps, and else slow down."""
    moves = actor.weight_derivative(x, [actor.recent_steps]).view_as(slopes)
    parts = moves.mean(dim=1, keepdim=True), centred(moves)
    gains = torch.stack([(part * slopes).sum(dim=(2, 3)) for part in parts], -1).double()
    z = ratio(gains.sum(dim=1, keepdim=True), gains.norm(dim=1, keepdim=True)).nan_to_num()
    # Near an optimum successive gradients disagree, and a learner that has gained must not stall.
    is_slow = actor.log_pace.amax(dim=-1, keepdim=True) < math.log(SLOWEST_AFTER_A_GAIN)
    hurry = is_slow & actor.has_gained()
    actor.log_pace.add_(0.05 * (z.clamp(-3, 3) - 0.05 + hurry))
    actor.log_pace.clamp_(-7, math.log(FASTEST))
    return actor.log_pace.exp()


def whitening(x: Tensor, weights: Weights, ridge: float) -> Tensor:
    """The inverse of x'Wx, for (seeds, points, inputs). `ridge` is added to its correlations."""
    roots = Weights(*(weight.mean(dim=-1, keepdim=True).sqrt() for weight in weights))
    weighted = roots.times(x)
    moments = weighted.double().mT @ weighted.double()
    scale = ratio(1, moments.diagonal(dim1=1, dim2=2).sqrt())[..., None]
    correlations = (scale * moments * scale.mT).nan_to_num()
    identity = torch.eye(x.shape[-1], dtype=moments.dtype, device=x.device)
    inverse: Tensor = torch.linalg.inv(correlations + ridge * identity)
    return scale * inverse * scale.mT


def fit_critic(
    critic: Critic, x: Tensor, advantage: Tensor, args: Args, weights: Weights | None
) -> None:
    """Move v part of the way to the weighted least-squares fit of v + A."""
    assert args.critic_iterations is not None
    (target,) = critic.weight_gradient(x, weights.times(advantage) if weights else advantage)
    inverse = whitening(x, weights, max(ridge(args, 1), 0.01)) if weights else None
    change = least_squares(critic, x, target, 0.0, args.critic_iterations, weights, inverse)
    critic.displacement.add_(args.critic_step * change)


def step_actor(
    actor: Actor,
    x: Tensor,
    gradient: Tensor,
    change: Tensor,
    args: Args,
    scales: Weights | None,
    weights: Weights | None,
) -> None:
    """Move along (F'WF + mu)^-1 gradient, until the actions times `scales` move by `change`."""
    assert args.momentum is not None
    gradient = actor.gradient_sum.mul_(args.momentum).add_(gradient)
    gradient = ratio(gradient, gradient.abs().amax(dim=(1, 2), keepdim=True))
    inverse = whitening(x, weights, ridge(args, actor.head.shape[1])) if weights else None
    natural = least_squares(
        actor, x, gradient, args.damping, args.actor_iterations, weights, inverse
    )
    moves = actor.weight_derivative(x, [natural])
    step = ratio(change, rms(scales.times(moves) if scales else moves)) * natural
    actor.displacement.add_(step)
    actor.recent_steps.mul_(MEMORY).add_(step)


def action_size(actions: Tensor) -> Tensor:
    """Of each component at each step: half from that step, and half from the whole episode."""
    squares = size_by_step(actions).square()
    return ((squares + squares.mean(dim=2, keepdim=True)) / 2).sqrt()


def ridge(args: Args, outputs: int) -> float:
    """With more episodes and fewer outputs, a fit can trust weaker directions of the state."""
    return max((max(4, outputs**2 / 4) / args.episodes_per_update) ** 3, 1e-4)


@torch.no_grad()
def update(
    actor: Actor, critic: Critic, batch: Batch, envs: ct_core.EnvBatch, args: Args
) -> dict[str, Tensor]:
    """One step of both networks. Returns the metrics to log."""
    if envs.update == 0:  # both are still zero, so new units change neither
        set_units(actor, batch, envs)
        set_units(critic, batch, envs)
    batch = take_back_harm(actor, batch, envs, args.beta)
    critic.restart_if_stale(batch.rewards)
    _, episodes, steps, state_dim = batch.states.shape
    args = args.with_critic_defaults(state_dim, envs.continuing)
    points = batch.states.flatten(1, 2), envs.times.repeat(episodes)
    played = batch.played.flatten(1, 2)  # both networks are 0 at x = 0
    actor_x = actor.inputs(*points) * played
    critic_x = critic.inputs(*points) * played
    if envs.continuing:  # the value of what follows T joins the last reward
        batch.rewards[:, :, -1] += value_ahead(critic, batch, envs, args.beta)

    values = critic.output(critic_x).view_as(batch.rewards)
    advantage = advantages(batch, values, envs.dt, args)
    slopes = action_gradient(batch, advantage, envs, args.beta, actor.dither[:, None])
    (gradient,) = actor.weight_gradient(actor_x, slopes.flatten(1, 2))
    pace = adapt_pace(actor, actor_x, slopes)
    fastest = pace.amax(dim=-1, keepdim=True)
    assert args.learning_rate is not None
    remaining = 1 - envs.update / args.updates
    change = args.learning_rate * remaining * fastest

    # The solves visit a grid of episodes and steps, as neighbouring steps say much the same.
    count = min(episodes, max(8, args.fit_points // steps))
    stride = min(math.ceil(count * steps / args.fit_points), steps)

    def sampled(tensor: Tensor) -> Tensor:
        by_step = tensor if tensor.ndim == 4 else tensor.unflatten(1, (episodes, steps))
        return by_step[:, :count, envs.update % stride :: stride]

    # Steps with little noise get more say, or the first ones' large costs would drown them.
    largest = advantage.abs().amax(dim=(1, 2), keepdim=True)
    noise = size_by_step(ratio(centred(advantage), largest))
    noise = sampled(ratio(noise, rms(noise)[..., None]) + 0.03)
    # The gradient needs only how v differs between episodes, so its mean gets little weight.
    x = sampled(critic_x).flatten(1, 2)
    targets = sampled(advantage).flatten(1, 2)
    is_small = episodes < FEWEST_FOR_WEIGHTS
    weights = None if is_small and not envs.continuing else Weights(0.03 / noise, 1 / noise)
    fit_critic(critic, x, targets, args, weights)

    # While the policy is zero, the noise's mean over an episode gives an action its size.
    least = envs.exp_noise / math.sqrt(envs.horizon)
    clipped = envs.clip(batch.actions)
    overall = change * (rms(clipped) + (least.mean() if isinstance(least, Tensor) else least))
    x = sampled(actor_x).flatten(1, 2)
    if is_small:
        step_actor(actor, x, gradient, overall, args, scales=None, weights=None)
    else:
        size = sampled(action_size(clipped * batch.played))
        spread = sampled(action_size(centred(clipped) * batch.played))
        # Where the episodes hardly differ, a difference in their actions would be a huge gain.
        scales = Weights(1 / (size + least), 1 / (spread + 0.03 * size + least))
        reluctance = noise**0.3 / (pace / fastest).clamp(min=0.1)[:, None]
        weights = Weights(
            scales.of_mean * reluctance[..., :1], scales.of_difference * reluctance[..., 1:]
        )
        step_actor(actor, x, gradient, change, args, scales, weights)
        adapt_dither(actor, batch, advantage, envs, remaining)
    return {
        "value_error": advantage.abs(),
        "action_step": overall,
        "clipped_fraction": (clipped != batch.actions).float(),
        "pace": fastest,
        "dither": actor.dither,
    }


def dither_draws(run: ct_core.Run[Args]) -> Tensor:
    """Standard normals in the shape of a batch's actions, or zeros while there is no dither."""
    seeds, _, m = run.actor.dither.shape
    shape = run.args.episodes_per_update, len(run.envs.times), m
    return run.normal(*shape) if run.actor.dither.any() else run.envs.times.new_zeros(seeds, *shape)


def advice(actor: Actor) -> str:
    """What to try after a bad run, by what most of the seeds went through."""
    if actor.setbacks.median() >= 5:
        return AFTER_SETBACKS
    return AFTER_A_GAIN if actor.return_to_beat.median() < UNKNOWN / 2 else WHAT_TO_TRY


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=check_env) as run:
        while run.training:
            with run.next_update():
                batch = rollout(run.envs, run.actor, dither_draws(run))
                metrics = update(run.actor, run.critic, batch, run.envs, run.args)
                run.log(**metrics)
        return run.finish(if_worse_than_zero=advice(run.actor))


if __name__ == "__main__":
    ct_core.main(Args, train)
