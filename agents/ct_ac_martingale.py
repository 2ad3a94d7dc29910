"""An actor-critic with a true policy gradient, for any control-affine SDE with white exploration.

The gradient of J needs h' dv/ds, the value's slope along each action. That takes no model: it is
the covariation of the exploration noise b with the increments e of the value's martingale.

    e_k    = reward_k + (dr/da)_k.b_k dt + exp(-beta dt) v_{k+1} - v_k,         v(., T) = 0
    A_k    = sum_{j >= k} exp(-(beta + lambda) (t_j - t_k)) e_j
    grad J = E sum_k exp(-beta t_k) grad pi(s_k, t_k)' b_k A_k dt / exp_noise^2

The first few updates probe the plant for its units, and all that follows is in those. Each later
one plays a batch of episodes, fits the critic to v + A, and moves the actor along its natural
gradient by a share of each action's own size. The safeguards stand between the method and `update`,
and a flag turns each one off. docs/ct_ac_martingale.md has the derivation, and what each one does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

import ct_core
from ct_core.envs import check_white_noise, is_taming, runaway_excess
from ct_core.nets import Weights, least_squares, ratio
from custom_envs.sde.features import OF_PLAIN_NOISE, OF_REAL_PLANTS

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

# The networks
LEAST_STATE_WEIGHT = 0.01  # the factor on the state's weights in the most linear unit
SHARPEST_TIME_WEIGHT = 30  # such a unit responds for about a thirtieth of an episode
SHARP_EVERY = 2  # one in so many units is of that kind
# The step
FEWEST_FITTED = 8  # episodes on the grid that the fits visit
FITTED_PER_STATE = 2  # and at least so many for each coordinate of the state
FIRST_STEPS = 3  # that are always on it
STEP_SAMPLES = 48  # a size at one step is an RMS over this many values, from its neighbours too
LEAST_SHARE = 0.03  # of a usual size: no noise and no spread counts as less
MEAN_WEIGHT = 0.03  # of the episodes' mean in the critic's fit: the gradient needs only differences
NOISE_POWER = 0.3  # with which the noise at a step holds the actor back there
LEAST_RIDGE = 1e-4  # this and the next are added to the correlations of the inputs
LEAST_CRITIC_RIDGE = 0.01
RIDGE_BATCH = 4  # the batch size at which that ridge is 1, for up to four outputs
# Taking back
CLEAR_ERRORS = 6  # two returns clearly differ if they are so many standard errors apart
HARM_SHARE = 0.2  # a return has collapsed if it clearly falls by this share of itself
KEPT_SHARE = 0.5  # it is astray if it clearly keeps less than this share of the best gain
MEMORY = 0.75  # the share of the recent steps and errors that is still recent after an update
SETBACK = 0.4  # the fall of the log of the pace after harm
FORGOTTEN = 0.7  # after harm, the share of the way to the simplest actor that acts alike
UNKNOWN = -1e38  # a return that any other beats
# An unstable plant
RUNAWAY_POWER = 1.5  # a step's say falls with this power of its costs, once they have run away
# The pace, which multiplies the step
PACE_RATE = 0.05  # the change of its log for each standard error of agreement
PACE_DOUBT = 0.1  # the agreement, in standard errors, that keeps it level
SLOWEST = 1e-3
SLOWEST_AFTER_A_GAIN = 0.7
FASTEST = 1.5
LEAST_PACE_RATIO = 0.1  # of the slower of its two parts to the faster
# The dither
LEAST_NOISE = 0.07  # as a share of the push; like the next, it is the noise's mean over an episode
MOST_NOISE = 0.2  # as a share of the action
CALM = 0.08  # advantages below this share of the return leave room for more noise
NOISE_RISE = 1.1  # the factor on all the noise after a calm batch; it falls twice as fast
# The critic
TRACE_DECAY = 3.0
TRUSTED_SHARE = 0.75  # of a continuing problem's episodes: enough follows to tell their values
RESTART_FACTOR = 5  # it starts afresh when the rewards have shrunk so many times

ONE_LAYER_ONLY = (
    "the fits of this update need networks that train one tensor and are linear in it: for more "
    "layers, use or copy ct_ac_gradient.py"
)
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

    supports = OF_PLAIN_NOISE | OF_REAL_PLANTS
    needs_exploration_noise: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    keep_best: bool = field(default=True, kw_only=True)
    """hand back the best policy that the run met, by its own episodes, in place of the last"""
    batch_size: int | None = None
    """episodes per seed for each update; None means episodes / 400, from 4 (or 16) to 64"""
    momentum: float | None = None
    """the share of the last gradient that is kept; None means 1 - batch size / 8, at least 0"""
    trace_decay: float | None = None
    """lambda T: at 0 the gradient is unbiased, and more leans on the critic; None means 3"""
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
    probes: int | None = None
    """the first updates, which find the plant's units; None means updates / 10, from 1 to 6"""
    take_back: bool = True
    """undo the recent steps if the return collapses, or return to the best actor if it sinks"""
    discount_runaways: bool = True
    """if the plant is unstable, give little say to the steps at which its costs explode"""
    adapt_pace: bool = True
    """shorten the step while the gradient is mostly noise"""
    dither: bool = True
    """add noise to the action where the env's own is weak"""
    forget: bool = True
    """after harm, if actions are clipped, drop weights that matter only in unvisited states"""
    restart_critic: bool = True
    """start the critic afresh once the rewards have shrunk severalfold"""
    weigh_steps: bool = True
    """give each step of an episode its own size of action, and less say if it is noisy"""
    whiten: bool = True
    """precondition both fits by the covariance of the inputs"""

    @property
    def episodes_per_update(self) -> int:
        assert self.batch_size is not None, "with_defaults() sets the batch size"
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        self.check_integer("batch_size", 2, 2**16)  # an episode's baseline comes from the others
        self.check_integer("probes", 1, 1000)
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
        updates = math.ceil(episodes / batch_size)
        return self.filled_in(
            episodes=episodes,
            batch_size=batch_size,
            trace_decay=TRACE_DECAY,
            probes=min(max(updates // 10, 1), 6),
            learning_rate=min(2.3 / math.sqrt(updates), 0.5),
            momentum=max(1 - batch_size / 8, 0.0),  # so that a step rests on 8 episodes or more
        )

    def for_foreign_env(self, requested: set[str]) -> Self:
        """Such an env starts at random, and a small batch cannot tell its starts from its noise."""
        usual = min(max((self.episodes or 0) // 400, 16), 64)
        return super().for_foreign_env(requested).filled_in(batch_size=usual)

    def with_critic_defaults(self, state_dim: int, continuing: bool) -> Self:
        # A long fit would follow the noise of many dimensions, or its own errors beyond T.
        iterations = 8 if continuing else min(max(120 // (state_dim + 2), 8), 20)
        return self.filled_in(critic_iterations=iterations)

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        d, m = sizes
        return f"--width {self.width}", self.width * (7 * d + m + 15)


class TangentNetwork(ct_core.Network):
    """f(x) = n^(-1/2) sum_k C_k (D_k.x) tanh'(W_k.x), with x = (s, t, 1) in `units`, for each seed.

    This is equation 7 less its value at D = 0: it starts as the zero function, and is linear in D.
    Without the constant input it would be odd in x. With F the Jacobian of the outputs in D,
    `weight_derivative` multiplies by F and `weight_gradient` by F'.
    """

    includes_initial_function = False
    first_layer: Tensor  # W, (seeds, d + 2, n)
    head: Tensor  # C, (seeds, outputs, n)

    def __init__(
        self, args: Args, name: str, sizes: ct_core.Sizes, outputs: int, seeds: Sequence[int]
    ) -> None:
        d = sizes.state_dim
        n = args.width
        super().__init__(n)
        W = ct_core.initial_weights(seeds, f"{name} W", lambda g: g.normal(size=(d + 2, n)))
        C = ct_core.initial_weights(seeds, f"{name} C", lambda g: g.uniform(-1, 1, (outputs, n)))
        W[:, :d] /= math.sqrt(d)
        fading = torch.logspace(math.log10(LEAST_STATE_WEIGHT), 0, n // 2, device="cpu")
        W[:, :d, : n // 2] *= fading  # so that half of the units are nearly linear in s
        self.register_buffer("first_layer", W)
        self.register_buffer("head", C)
        self.units = ct_core.Units(sizes, len(seeds))
        self.displacement = nn.Parameter(torch.zeros_like(W))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        times = self.units.scaled_times(times.expand(states.shape[:-1])[..., None])
        return torch.cat([self.units.scaled_states(states), times, torch.ones_like(times)], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        slope = 1 - torch.tanh(x @ self.first_layer) ** 2
        return (slope * (x @ self.displacement)) @ self.head.mT / math.sqrt(self.width)


class Actor(TangentNetwork):
    """The deterministic policy pi(s, t). The env clips it and adds the exploration noise."""

    # All that an update remembers is a buffer, and so survives a resume.
    gradient_sum: Tensor  # the momentum
    recent_steps: Tensor  # their fading sum
    best_displacement: Tensor  # which earned `best_return`; until then the zero policy
    log_pace: Tensor  # (seeds, 1, 2): of the episodes' mean action, and of how they differ
    dither: Tensor  # (seeds, 1, m): the strength of the agent's own white noise
    last_return: Tensor  # this and the rest are (seeds, 1, 1)
    usual_error: Tensor  # the standard error of a batch's return
    first_return: Tensor
    best_return: Tensor  # UNKNOWN until a batch has clearly beaten the first
    setbacks: Tensor
    is_unstable: Tensor  # the plant, by the probes

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__(args, "actor", sizes, sizes.action_dim, seeds)
        zeros = self.head.new_zeros(len(seeds), 1, 1)
        self.register_buffer("gradient_sum", torch.zeros_like(self.first_layer))
        self.register_buffer("recent_steps", torch.zeros_like(self.first_layer))
        self.register_buffer("best_displacement", torch.zeros_like(self.first_layer))
        self.register_buffer("log_pace", zeros.repeat(1, 1, 2))
        self.register_buffer("dither", zeros.repeat(1, 1, sizes.action_dim))
        self.register_buffer("last_return", zeros + UNKNOWN)
        self.register_buffer("usual_error", zeros.clone())
        self.register_buffer("first_return", zeros + UNKNOWN)
        self.register_buffer("best_return", zeros + UNKNOWN)
        self.register_buffer("setbacks", zeros.clone())
        self.register_buffer("is_unstable", zeros.bool())

    def sharpen(self) -> None:
        """Let some units respond around a time of their own, so that the policy can turn often.

        They would only add noise to a problem that does not change with the time.
        """
        is_sharp = torch.arange(self.width, device=self.head.device) % SHARP_EVERY == 1
        quantiles, centres = torch.special.ndtr(self.first_layer[:, -2:, is_sharp]).unbind(dim=1)
        sharpness = SHARPEST_TIME_WEIGHT**quantiles
        self.first_layer[:, -2, is_sharp] = sharpness
        self.first_layer[:, -1, is_sharp] = -sharpness * centres
        self.head[..., is_sharp] *= sharpness[:, None].sqrt()  # a brief unit has as much say

    def was_harmed(self) -> Tensor:
        """Whether the last batch was taken back."""
        return (self.last_return < UNKNOWN / 2) & (self.setbacks > 0)

    def has_gained(self) -> Tensor:
        """Whether a batch has clearly beaten the first."""
        return self.best_return > UNKNOWN / 2


class Critic(TangentNetwork):
    """The value estimate v(s, t)."""

    largest_rewards: Tensor  # (seeds, 1, 1): a batch's mean abs(reward), since the last restart

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        super().__init__(args, "critic", sizes, 1, seeds)
        self.register_buffer("largest_rewards", self.head.new_zeros(len(seeds), 1, 1))

    def in_plant_units(self, outputs: Tensor) -> Tensor:
        return self.units.reward * outputs


NETWORKS = {"actor": Actor, "critic": Critic}


class Batch(NamedTuple):
    """The episodes of one update. All but the states are in the networks' units.

    The last axis of `rewards` and of `played` has length 1.
    """

    states: Tensor  # (seeds, episodes, steps, d), each before its step
    actions: Tensor  # (seeds, episodes, steps, m), after the clip
    rewards: Tensor
    noise: Tensor  # b, and the dither: all the noise that reached the plant
    cost_of_noise: Tensor  # dr/da.b dt, which the env does not charge
    is_clipped: Tensor  # for each of the actor's own actions
    played: Tensor  # 0 after an episode that ended early
    last_states: Tensor  # (seeds, episodes, 1, d)


def rollout(envs: ct_core.EnvBatch, actor: Actor, draws: Tensor) -> Batch:
    """Play a batch. The dither comes from `draws`, standard normals in the shape of its actions."""
    units = actor.units
    push = units.push[:, None]
    reward_unit = units.reward[:, None]
    dither = draws * push * actor.dither[:, None] / math.sqrt(envs.dt)
    states, actions, last_states = envs.play_dithered(actor, dither)
    rewards = envs.rewards()[..., None]
    b = envs.info("exploration_noise")
    cost_of_noise = torch.zeros_like(rewards)
    if not envs.noise_precedes_clip:
        slopes = envs.info("reward_action_gradient")
        cost_of_noise = (slopes * b).sum(dim=-1, keepdim=True) * envs.dt
        sent = actions + dither
        b = b * (sent == envs.clip(sent))  # it comes after the clip, and tells nothing beyond it
    clipped = envs.clip(actions)
    return Batch(
        states=states,
        actions=(clipped - units.nominal[:, None]) / push,
        rewards=rewards / reward_unit,
        noise=(b + dither) / push,
        cost_of_noise=cost_of_noise / reward_unit,
        is_clipped=actions != clipped,
        played=envs.played()[..., None],
        last_states=last_states[:, :, None],
    )


def rms(tensor: Tensor) -> Tensor:
    """Each seed's root mean square, of shape (seeds, 1, 1)."""
    return tensor.flatten(1).square().mean(dim=1).sqrt()[:, None, None]


def centred(tensor: Tensor) -> Tensor:
    """Less the mean over the episodes."""
    return tensor - tensor.mean(dim=1, keepdim=True)


def env_noise(actor: Actor, envs: ct_core.EnvBatch) -> Tensor:
    """exp_noise in the actor's units, (seeds, 1, m)."""
    return envs.exp_noise / actor.units.push


def noise_variance(actor: Actor, envs: ct_core.EnvBatch) -> Tensor:
    """Of the env's noise and the dither together, per unit of time."""
    return env_noise(actor, envs) ** 2 + actor.dither**2


def mean_noise(actor: Actor, envs: ct_core.EnvBatch) -> Tensor:
    """The RMS of all the noise's mean over an episode."""
    return (noise_variance(actor, envs) / envs.horizon).sqrt()


def advantages(batch: Batch, values: Tensor, dt: float, args: Args) -> Tensor:
    """A, from v at each of the batch's states. Both are (seeds, episodes, steps, 1)."""
    assert args.trace_decay is not None
    steps = values.shape[2]
    discount = math.exp(-args.beta * dt)
    sums = batch.rewards + batch.cost_of_noise - values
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
    seen = batch.states[:, :, : int(TRUSTED_SHARE * len(envs.times)) + 1].flatten(1, 2)
    farthest = critic.units.scaled_states(seen).norm(dim=-1).amax(dim=1)[:, None, None]
    is_new = x[..., :-2].norm(dim=-1, keepdim=True) > farthest
    value = torch.where(is_new, held[:, :, -1], value)
    return math.exp(-beta * envs.dt) * value * ~envs.terminated[..., None]


def action_gradient(
    batch: Batch, advantage: Tensor, envs: ct_core.EnvBatch, beta: float, variance: Tensor
) -> Tensor:
    """Estimates dJ/da_k at each step, so that grad J = F' action_gradient."""
    # Less the mean of the other episodes, which know nothing of this one's noise; over N.
    surprise = centred(advantage) / (advantage.shape[1] - 1)
    weight = torch.exp(-beta * envs.times)[:, None] * envs.dt / variance[:, None]
    return weight * surprise * batch.noise


class Grid(NamedTuple):
    """The points that the fits visit. Neighbouring steps say much the same, so it skips some."""

    episodes: slice
    steps: Tensor

    @classmethod
    def of(cls, batch: Batch, update: int, points: int) -> Self:
        _, episodes, steps, d = batch.states.shape
        # A step could be huge, and yet look small, along a direction that no fitted episode spans.
        fewest = max(FEWEST_FITTED, FITTED_PER_STATE * d)
        count = min(episodes, max(fewest, points // steps))
        stride = min(math.ceil(count * steps / points), steps)
        each = torch.arange(steps, device=batch.states.device)
        # A stiff plant's fast modes show only in its first steps.
        return cls(slice(count), each[(each % stride == update % stride) | (each < FIRST_STEPS)])

    def pick(self, tensor: Tensor) -> Tensor:
        """The part of a (seeds, episodes or 1, steps, size) tensor that lies on the grid."""
        return tensor[:, self.episodes, self.steps]


def fit_critic(critic: Critic, x: Tensor, advantage: Tensor, weights: Weights, args: Args) -> None:
    """Move v part of the way to the weighted least-squares fit of v + A."""
    assert args.critic_iterations is not None
    (target,) = critic.weight_gradient(x, weights.times(advantage))
    inverse = whitening(x, weights, args, outputs=1, least_ridge=LEAST_CRITIC_RIDGE)
    change = least_squares(critic, x, target, 0.0, args.critic_iterations, weights, inverse)
    critic.displacement.add_(args.critic_step * change)


def step_actor(
    actor: Actor,
    x: Tensor,
    gradient: Tensor,
    share: Tensor,
    scales: Weights,
    weights: Weights,
    inverse: Tensor | None,
    args: Args,
) -> Tensor:
    """Move along (F'WF + mu)^-1 gradient, until the actions times `scales` have moved by `share`.

    Returns how the actions at x have changed.
    """
    assert args.momentum is not None
    gradient = actor.gradient_sum.mul_(args.momentum).add_(gradient)
    gradient = ratio(gradient, gradient.abs().amax(dim=(1, 2), keepdim=True))
    natural = least_squares(
        actor, x, gradient, args.damping, args.actor_iterations, weights, inverse
    )
    moves = actor.weight_derivative(x, [natural])
    length = ratio(share, rms(scales.times(moves)))
    actor.displacement.add_(length * natural)
    actor.recent_steps.mul_(MEMORY).add_(length * natural)
    return length * moves


class Verdict(NamedTuple):
    """On each seed's batch, as (seeds, 1, 1) booleans."""

    has_collapsed: Tensor  # it is far worse than the last
    is_astray: Tensor  # it is worse than the first, or has lost much of the best gain over that


def judge(actor: Actor, batch: Batch, envs: ct_core.EnvBatch, args: Args) -> Verdict:
    """Compare a batch's return with the earlier ones, and remember it unless it shows harm."""
    returns = (batch.rewards[..., 0] * torch.exp(-args.beta * envs.times)).sum(dim=2, keepdim=True)
    mean = returns.mean(dim=1, keepdim=True)
    error = returns.double().std(dim=1, keepdim=True).to(mean) / math.sqrt(returns.shape[1])
    last = actor.last_return
    usual = actor.usual_error
    lowest_harmless = last - CLEAR_ERRORS * usual - HARM_SHARE * last.abs()
    has_collapsed = (last > UNKNOWN / 2) & ~(mean >= lowest_harmless)  # so a NaN is harm
    gain = (actor.best_return - actor.first_return).clamp(min=0)
    expected = actor.first_return + KEPT_SHARE * gain
    is_astray = mean < expected - CLEAR_ERRORS * usual.maximum(error)

    harmed = has_collapsed | is_astray
    blended = torch.where(usual > 0, error.lerp(usual, MEMORY), error)
    usual.copy_(torch.where(harmed, usual, blended))
    last.copy_(torch.where(harmed, UNKNOWN, mean.clamp(min=UNKNOWN)))
    if envs.update == args.probes:
        actor.first_return.copy_(last)
    is_best = last > actor.best_return.maximum(actor.first_return + CLEAR_ERRORS * usual)
    actor.best_return.copy_(torch.where(is_best, last, actor.best_return))
    actor.best_displacement.copy_(torch.where(is_best, actor.displacement, actor.best_displacement))
    return Verdict(has_collapsed, is_astray)


def take_back_harm(actor: Actor, batch: Batch, verdict: Verdict) -> Batch:
    """Safeguard: undo the recent steps after a collapse, and go back to the best actor if astray.

    One step too many makes a stiff plant unstable, and a runaway's gradient does not lead back.
    So the batch of such a seed is blanked.
    """
    harmed = verdict.has_collapsed | verdict.is_astray
    if not harmed.any():
        return batch
    undone = actor.displacement - harmed * actor.recent_steps
    actor.displacement.copy_(torch.where(verdict.is_astray, actor.best_displacement, undone))
    actor.log_pace.sub_(SETBACK * harmed)
    actor.setbacks.add_(harmed)
    actor.recent_steps.masked_fill_(harmed, 0)
    actor.gradient_sum.masked_fill_(harmed, 0)
    return Batch(*(part.masked_fill(harmed[..., None], 0) for part in batch))


def discount_runaways(batch: Batch, envs: ct_core.EnvBatch, is_wild: Tensor) -> Tensor:
    """Safeguard: shrink the rewards of the steps at which an unstable plant's costs have exploded.

    Returns each step's say, (seeds, 1, steps, 1). It scales an action, and its square a reward.
    """
    excess = runaway_excess(envs)[:, None]
    say = torch.where(is_wild, excess**-RUNAWAY_POWER, 1)[..., None]
    batch.rewards.mul_(say**2)
    batch.cost_of_noise.mul_(say**2)
    return say


def adapt_pace(actor: Actor, x: Tensor, slopes: Tensor) -> None:
    """Safeguard: speed up if the gradient agrees with the recent steps, and else slow down.

    A step has a set length, so where the gradient is noise the actor would wander ever farther.
    """
    moves = actor.weight_derivative(x, [actor.recent_steps]).view_as(slopes)
    parts = moves.mean(dim=1, keepdim=True), centred(moves)
    gains = torch.stack([(part * slopes).sum(dim=(2, 3)) for part in parts], -1).double()
    agreement = ratio(gains.sum(dim=1, keepdim=True), gains.norm(dim=1, keepdim=True)).nan_to_num()
    # Near an optimum successive gradients disagree, and a learner that has gained must not stall.
    is_slow = actor.log_pace.amax(dim=-1, keepdim=True) < math.log(SLOWEST_AFTER_A_GAIN)
    hurry = is_slow & actor.has_gained()
    actor.log_pace.add_(PACE_RATE * (agreement - PACE_DOUBT + hurry))
    actor.log_pace.clamp_(math.log(SLOWEST), math.log(FASTEST))


def forget_the_unseen(
    actor: Actor, x: Tensor, is_due: Tensor, weights: Weights, inverse: Tensor | None, args: Args
) -> None:
    """Safeguard: after harm, move towards the least weights that give the same actions at x.

    The steps' noise adds up in rare states, until the actor pushes the wrong way there. No recent
    step is then to blame, and beyond the clip no gradient leads back.
    """
    if not is_due.any():
        return
    (target,) = actor.weight_gradient(x, weights.times(actor.output(x)))
    least = least_squares(actor, x, target, 0.0, args.actor_iterations, weights, inverse)
    simpler = actor.displacement.lerp(least, FORGOTTEN)
    actor.displacement.copy_(torch.where(is_due, simpler, actor.displacement))


def topped_up(actor: Actor, envs: ct_core.EnvBatch, wanted: Tensor | float) -> Tensor:
    """The dither with which `mean_noise` is at least `wanted`."""
    return (wanted**2 * envs.horizon - env_noise(actor, envs) ** 2).clamp(min=0).sqrt()


def adapt_dither(
    actor: Actor, batch: Batch, advantage: Tensor, envs: ct_core.EnvBatch, args: Args
) -> None:
    """Safeguard: top up the env's noise to a share of the action, unless the returns get noisy.

    The gradient is the effect of the noise, and a weak one drowns in the plant's own. Until the
    agent has gained, the dither stays at its least, as its cost would be taken for harm.
    """
    # Clipped actions do not count: the actor escapes a large dither by going beyond the clip.
    size = (batch.actions * ~batch.is_clipped).square().mean(dim=(1, 2))[:, None].sqrt()
    ceiling = MOST_NOISE * remaining(envs, args) * size
    usual_return = batch.rewards.sum(dim=2).abs().mean(dim=1, keepdim=True)
    is_calm = advantage.abs().mean(dim=(1, 2))[:, None] < CALM * usual_return
    factor = torch.where(is_calm & actor.has_gained(), NOISE_RISE, NOISE_RISE**-2)
    noise = factor * mean_noise(actor, envs)
    actor.dither.copy_(topped_up(actor, envs, noise.minimum(ceiling).clamp(min=LEAST_NOISE)))


def restart_critic_if_stale(critic: Critic, batch: Batch) -> None:
    """Safeguard: as the costs fall, what is left of the old values would swamp the new slopes."""
    size = batch.rewards.abs().flatten(1).mean(dim=1)[:, None, None]
    largest = critic.largest_rewards
    stale = (size > 0) & (size * RESTART_FACTOR < largest)
    critic.displacement.masked_fill_(stale, 0)
    largest.copy_(torch.where(stale, size, size.maximum(largest)))


def size_by_step(tensor: Tensor, played: Tensor, args: Args) -> Tensor:
    """Safeguard: the RMS over the episodes and the nearest steps, (seeds, 1, steps, size).

    With one size for a whole episode, its first steps' large costs and actions drown the rest.
    """
    reach = math.ceil(STEP_SAMPLES / tensor.shape[1]) // 2

    def local_mean(values: Tensor) -> Tensor:
        by_step = values.mean(dim=1, keepdim=True)
        if not args.weigh_steps:
            return by_step.mean(dim=2, keepdim=True).expand_as(by_step)
        return avg_pool2d(by_step, (2 * reach + 1, 1), 1, (reach, 0), count_include_pad=False)

    return ratio(local_mean(tensor.square() * played), local_mean(played)).sqrt()


def whitening(
    x: Tensor, weights: Weights, args: Args, outputs: int, least_ridge: float
) -> Tensor | None:
    """Safeguard: the inverse of x'Wx, as a few conjugate-gradient steps miss x's weak directions.

    With more episodes and fewer outputs, a fit can trust weaker ones, and the ridge is smaller.
    """
    if not args.whiten:
        return None
    ridge = max((max(RIDGE_BATCH, outputs**2 / 4) / args.episodes_per_update) ** 3, least_ridge)
    roots = Weights(*(weight.mean(dim=-1, keepdim=True).sqrt() for weight in weights))
    weighted = roots.times(x)
    moments = weighted.double().mT @ weighted.double()
    identity = torch.eye(x.shape[-1], dtype=moments.dtype, device=x.device)
    # The inputs are centred by the constant one, or the ridge would depend on the states' origin.
    centring = identity.repeat(len(x), 1, 1)
    centring[:, -1, :-1] = -ratio(moments[:, -1, :-1], moments[:, -1, -1:])
    moments = centring.mT @ moments @ centring
    scale = ratio(1, moments.diagonal(dim1=1, dim2=2).sqrt())[..., None]
    correlations = (scale * moments * scale.mT).nan_to_num()
    inverse: Tensor = torch.linalg.inv(correlations + ridge * identity)
    return centring @ (scale * inverse * scale.mT) @ centring.mT


def actor_whitening(
    actor: Actor, x: Tensor, weights: Weights, is_wild: Tensor, args: Args
) -> Tensor | None:
    """Not while taming: a runaway has one strong direction, and the others would get huge gains."""
    inverse = whitening(x, weights, args, outputs=actor.head.shape[1], least_ridge=LEAST_RIDGE)
    if inverse is None:
        return None
    identity = torch.eye(x.shape[-1], dtype=inverse.dtype, device=x.device)
    return torch.where(is_wild, identity, inverse)


def relative_noise(advantage: Tensor, played: Tensor, args: Args) -> Tensor:
    """How much A differs between the episodes at each step, beside the other steps."""
    largest = advantage.abs().amax(dim=(1, 2), keepdim=True)  # or the squares might overflow
    noise = size_by_step(ratio(centred(advantage), largest), played, args)
    return ratio(noise, rms(noise)[..., None]) + LEAST_SHARE


def action_scales(actor: Actor, batch: Batch, envs: ct_core.EnvBatch, args: Args) -> Weights:
    """1 over the size of the episodes' mean action at each step, and of how they differ from it."""

    def size_of(actions: Tensor) -> Tensor:
        squares = size_by_step(actions, batch.played, args).square()
        return ((squares + squares.mean(dim=2, keepdim=True)) / 2).sqrt()

    # While the policy is zero, the noise's mean over an episode gives an action its size.
    least = mean_noise(actor, envs)[:, None]
    size = size_of(batch.actions)
    # Where the episodes hardly differ, a difference in their actions would be a huge gain.
    difference = size_of(centred(batch.actions)) + LEAST_SHARE * size
    return Weights(1 / (size + least), 1 / (difference + least))


def actor_weights(scales: Weights, noise: Tensor, pace: Tensor) -> Weights:
    """W, which holds the actor back where the action is small, A is noisy or the pace is low."""
    relative_pace = (pace / pace.amax(dim=-1, keepdim=True)).clamp(min=LEAST_PACE_RATIO)
    reluctance = noise**NOISE_POWER / relative_pace[:, None]
    return Weights(scales.of_mean * reluctance[..., :1], scales.of_difference * reluctance[..., 1:])


def remaining(envs: ct_core.EnvBatch, args: Args) -> float:
    """The share of the updates that is still to come."""
    return 1 - envs.update / args.updates


@torch.no_grad()
def update(
    actor: Actor, critic: Critic, batch: Batch, envs: ct_core.EnvBatch, args: Args
) -> dict[str, Tensor]:
    """One step of both networks. Returns the metrics to log."""
    _, episodes, steps, state_dim = batch.states.shape
    args = args.with_critic_defaults(state_dim, envs.continuing)
    was_harmed = actor.was_harmed()
    verdict = judge(actor, batch, envs, args)
    if args.take_back:
        batch = take_back_harm(actor, batch, verdict)
    is_wild = actor.is_unstable & (args.discount_runaways and is_taming(envs, args.updates))
    say = discount_runaways(batch, envs, is_wild)
    if args.restart_critic:
        restart_critic_if_stale(critic, batch)

    # The advantages.
    points = batch.states.flatten(1, 2), envs.times.repeat(episodes)
    played = batch.played.flatten(1, 2)  # both networks are 0 at x = 0
    actor_x = actor.inputs(*points) * played
    critic_x = critic.inputs(*points) * played
    if envs.continuing:  # the value of what follows T joins the last reward
        batch.rewards[:, :, -1] += value_ahead(critic, batch, envs, args.beta)
    values = critic.output(critic_x).view_as(batch.rewards)
    advantage = advantages(batch, values, envs.dt, args)

    # The gradient.
    slopes = action_gradient(batch, advantage, envs, args.beta, noise_variance(actor, envs))
    (gradient,) = actor.weight_gradient(actor_x, slopes.flatten(1, 2))
    if args.adapt_pace:
        adapt_pace(actor, actor_x, slopes)

    # The critic's fit.
    grid = Grid.of(batch, envs.update, args.fit_points)
    noise = grid.pick(relative_noise(advantage, batch.played, args))
    x = grid.pick(critic_x.unflatten(1, (episodes, steps))).flatten(1, 2)
    targets = grid.pick(advantage).flatten(1, 2)
    fit_critic(critic, x, targets, Weights(MEAN_WEIGHT / noise, 1 / noise), args)

    # The actor's step.
    assert args.learning_rate is not None
    pace = actor.log_pace.exp()
    fastest = pace.amax(dim=-1, keepdim=True)
    share = args.learning_rate * remaining(envs, args) * fastest
    scales = Weights(*(grid.pick(say * own) for own in action_scales(actor, batch, envs, args)))
    x = grid.pick(actor_x.unflatten(1, (episodes, steps))).flatten(1, 2)
    weights = actor_weights(scales, noise, pace)
    inverse = actor_whitening(actor, x, weights, is_wild, args)
    moves = step_actor(actor, x, gradient, share, scales, weights, inverse, args)
    if args.forget:
        is_clipped = batch.is_clipped.flatten(1).any(dim=1)[:, None, None]
        forget_the_unseen(actor, x, was_harmed & is_clipped, weights, inverse, args)
    if args.dither:
        adapt_dither(actor, batch, advantage, envs, args)
    return {
        "value_error": advantage.abs() * critic.units.reward[:, None],
        "action_step": rms(moves * actor.units.push),
        "clipped_fraction": batch.is_clipped.float(),
        "pace": fastest,
        "dither": actor.dither * actor.units.push,
    }


def probe(run: ct_core.Run[Args]) -> None:
    """One of the first updates, which find the plant's units, and so the least useful noise."""
    assert run.args.probes is not None
    is_unstable = ct_core.probe(run.networks, run.envs, run.generators, run.args.probes)
    run.actor.is_unstable.copy_(is_unstable[:, None, None])
    if run.envs.update == 0 and run.envs.may_depend_on_time:
        run.actor.sharpen()
    if run.args.dither:
        run.actor.dither.copy_(topped_up(run.actor, run.envs, LEAST_NOISE))


def dither_draws(run: ct_core.Run[Args]) -> Tensor:
    """Standard normals in the shape of a batch's actions, or zeros while there is no dither."""
    seeds, _, m = run.actor.dither.shape
    shape = run.args.episodes_per_update, len(run.envs.times), m
    return run.normal(*shape) if run.actor.dither.any() else run.envs.times.new_zeros(seeds, *shape)


def advice(actor: Actor) -> str:
    """What to try after a bad run, by what most of the seeds went through."""
    if actor.setbacks.median() >= 5:
        return AFTER_SETBACKS
    return AFTER_A_GAIN if actor.has_gained().float().median() else WHAT_TO_TRY


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    check_env = partial(check_white_noise, may_be_silent=args.dither)
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=check_env) as run:
        assert run.args.probes is not None
        if any(len([*network.parameters()]) > 1 for network in (run.actor, run.critic)):
            raise ct_core.BadInputError(ONE_LAYER_ONLY)
        while run.training:
            with run.next_update():
                if run.envs.update < run.args.probes:
                    probe(run)
                    continue
                batch = rollout(run.envs, run.actor, dither_draws(run))
                metrics = update(run.actor, run.critic, batch, run.envs, run.args)
                run.log(**metrics)
        return run.finish(if_worse_than_zero=advice(run.actor))


if __name__ == "__main__":
    ct_core.main(Args, train)
