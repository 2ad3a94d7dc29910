"""q-learning in continuous time (Jia and Zhou, 2023), with plain networks, Adam and replay.

As dt falls, Q(s, a) collapses onto v(s). What is left is the rate q = (Q - v) / dt, whose maximum
over the actions is 0. For the optimal pair, and under any behaviour,

    e_k = reward_k + exp(-beta dt) v(s_{k+1}) - v(s_k) - q(s_k, a_k) dt

is the increment of a martingale. For an SDE that is affine in the action, in its drift and in its
diffusion, q is quadratic in it. So the policy is the peak of q, and there is no actor to train.

Each update plays a few episodes, and replays stretches of the stored ones. v moves towards a sum of
the e that follow. q is fitted to how e varies with the agent's own noise: that noise has a known
mean in each state, so an error of v, which may be far larger than q dt, cannot bias the fit.
docs/ct_q_learning.md has the details.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad, softplus

import ct_core
from ct_core.envs import finite_bounds, is_taming, runaway_excess
from ct_core.nets import ratio
from custom_envs.sde.features import (
    CONTROLLED_DIFFUSION,
    MERGED,
    OF_PLAIN_NOISE,
    OF_REAL_PLANTS,
    WIENER,
)

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

# The noise takes one of these values, a Gaussian's quantiles, so its clipped moments are exact.
LEVELS = torch.special.ndtri((torch.arange(16) + 0.5) / 16)
LAST_NOISE = 0.5  # the share of the first noise that is left at the end
RARER_BURSTS = 10  # where all of a batch has ended early, as a burst would end its episode too
# An action's unit, over the push that matters if it is held for a whole episode. An exploring
# action changes too often to have that effect.
STRETCH = 15.0
SOFT_LIMIT = 3.0  # beyond it an input grows only as a logarithm, as a runaway would swamp the rest
BUMPS = 32  # inputs that each respond around one time, so that a policy can turn often
Q_RATE = 8.0  # the unit of q is that of v times this, over the usual length of an episode
LEAST_CURVATURE = 1e-4
LAST_CAUTION = 0.15  # a curvature, in the unit of q, for one action
OFF_POLICY_DECAY = 20.0  # how much faster a trace fades where the behaviour was not the policy
GOOD_QUANTILE = 0.98  # of a draw's rewards: a step's shortfall is measured from there
RESCALING = 0.02  # the share of the way to each draw's values that the critic's scale moves
STEPS_PER_DRAW = 20  # gradient steps on one draw from the buffer
FEWEST_STRETCHES = 8  # in a draw
FEWEST_STEPS = 5  # in an episode, for q to do without the last one
ADAM_BETAS = 0.9, 0.99
MAX_BUFFER_VALUES = 2**26
WHAT_TO_TRY = "Try more --episodes or --gradient-steps, or bounds nearer to the useful actions."


@dataclass
class Args(ct_core.CommonArgs):
    """Train q-learning in continuous time. No default depends on dt; the budget's is 1,000."""

    supports = OF_PLAIN_NOISE | OF_REAL_PLANTS | {CONTROLLED_DIFFUSION, MERGED, WIENER}
    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    keep_best: bool = field(default=True, kw_only=True)
    """hand back the best policy that the run met, by its own episodes, in place of the last"""
    width: int = 64
    """the units in each of the two hidden layers"""
    learning_rate: float | None = 3e-3
    """Adam's first step, which falls linearly to 0"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    batch_size: int | None = None
    """episodes per seed for each update; None means episodes / 80, between 4 and 512"""
    gradient_steps: int | None = None
    """Adam's steps in each update; None means 4000 / updates, between 60 and 200"""
    minibatch: int | None = None
    """stored steps for each of Adam's; None means episodes / 40, between 128 and 1024"""
    replay_episodes: int | None = None
    """the buffer holds as many steps as so many whole episodes; None means episodes / 8, or 100"""
    noise: float = 0.5
    """the first spread of the noise on each action, in the action's unit"""
    burst_share: float = 0.5
    """the first share of the time that goes to bursts, in which a random action is held"""
    burst_rate: float = 20.0
    """1 / the mean length in time of a burst, times the usual length of an episode"""
    trace_decay: float = 4.5
    """the rate lambda at which later increments fade, times the usual length of an episode"""
    action_limit: float = math.inf
    """the bound on an action that the env leaves unbounded"""
    probes: int | None = None
    """the first updates, which find the plant's units; None means updates / 10, from 1 to 6"""
    caution: bool = True
    """keep the policy nearer to the recent ones than the peak of q is"""
    discount_runaways: bool = True
    """if the plant is unstable, store only the steps before its costs explode"""
    weigh_steps: bool = True
    """give a step less say if its rewards are far worse than the usual ones"""
    cap_values: bool = True
    """let no target of v exceed the best stored reward, kept up to the end"""
    cut_traces: bool = True
    """trust a stored step less where its action is far from the policy's"""

    @property
    def episodes_per_update(self) -> int:
        assert self.batch_size is not None, "with_defaults() sets the batch size"
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        for name in ("batch_size", "gradient_steps", "minibatch"):
            self.check_integer(name, 1, 2**16)
        self.check_integer("replay_episodes", 1, 10**9)
        self.check_number("burst_share", at_most=1)
        for name in ("learning_rate", "noise", "burst_rate", "trace_decay"):
            self.check_number(name, positive=True)
        self.check_number("action_limit", positive=True, finite=False)
        self.check_integer("probes", 1, 1000)
        if self.cuda or self.learning_rate is None:
            raise ValueError("this agent needs a --learning-rate, and does not take --cuda")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        episodes = self.episodes or 1000
        batch_size = self.batch_size or min(max(episodes // 80, 4), 512)
        return self.filled_in(
            episodes=episodes,
            batch_size=batch_size,
            probes=min(max(episodes // batch_size // 10, 1), 6),
            gradient_steps=min(max(4000 * batch_size // episodes, 60), 200),
            minibatch=min(max(episodes // 40, 128), 1024),
            replay_episodes=max(episodes // 8, 100),
        )

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", 8 * self.width * (self.width + 2 * sum(sizes))


def softened(x: Tensor) -> Tensor:
    return SOFT_LIMIT * (x / SOFT_LIMIT).asinh()


class Perceptron(nn.Module):
    """Two hidden layers on (s, t), in the units that the first updates find. It starts at 0."""

    frequency: Tensor  # 2 pi / period for an angle, and else 0

    def __init__(self, sizes: ct_core.Sizes, width: int, outputs: int) -> None:
        super().__init__()
        d = sizes.state_dim
        first = nn.Linear(2 * d + 1, width)
        first.weight = nn.Parameter(pad(first.weight, (0, BUMPS)))  # the bumps start unheard
        self.layers = nn.Sequential(
            first,
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, outputs),
        )
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)
        self.units = ct_core.Units(sizes)
        self.register_buffer("frequency", torch.zeros(d))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        """Each state and its square, as values are mostly bowls, or an angle's sine and cosine."""
        phases = states * self.frequency
        is_angle = self.frequency > 0
        z = self.units.scaled_states(states)
        odd = torch.where(is_angle, phases.sin(), softened(z))
        squares = z.square().clamp(max=torch.finfo(z.dtype).max)
        even = torch.where(is_angle, phases.cos(), softened(squares))
        t = self.units.scaled_times(times)
        bumps = (1 - (t * (BUMPS - 1) - torch.arange(BUMPS)).abs()).relu()
        clock = torch.cat([3 * t - 1.5, bumps], dim=-1).expand(*states.shape[:-1], -1)
        return torch.cat([odd, even, clock], dim=-1)


class Outputs(NamedTuple):
    """The actor's, at some states. All but `rest` have an entry for each action."""

    slope: Tensor
    curvature: Tensor
    rest: Tensor  # the part of e that does not depend on the noise
    anchor: Tensor  # the action of the recent policies


class Actor(Perceptron):
    """q = slope.u - curvature.u^2 / 2, less its maximum, for u: the action in `units`."""

    bounds: Tensor  # of u, (2, m)
    caution: Tensor  # the cost of (u - anchor)^2 / 2 when the peak is found
    is_unstable: Tensor  # the plant, by the probes

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__(sizes, args.width, 3 * sizes.action_dim + 1)
        self.register_buffer("bounds", torch.zeros(2, sizes.action_dim))
        self.register_buffer("caution", torch.zeros(()))
        self.register_buffer("is_unstable", torch.tensor(False))

    def forward(self, x: Tensor) -> Outputs:
        m = self.bounds.shape[1]
        slope, curvature, rest, anchor = self.layers(x).split([m, m, 1, m], dim=-1)
        return Outputs(slope, softplus(curvature) + LEAST_CURVATURE, rest, anchor)

    def peak(self, outputs: Outputs) -> Tensor:
        slope, curvature, _, anchor = outputs
        return ((slope + self.caution * anchor) / (curvature + self.caution)).clamp(*self.bounds)

    def policy(self, states: Tensor, times: Tensor) -> Tensor:
        return self.peak(self.forward(self.inputs(states, times)))

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return self.units.plant_actions(self.policy(states, times[:, None]))


class Critic(Perceptron):
    """v = mean + scale * layers(x). The scale follows the values down as the policy improves."""

    mean: Tensor
    scale: Tensor

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__(sizes, args.width, 1)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.mean.addcmul(self.scale, self.layers(x))

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return self.units.reward * self.forward(self.inputs(states, times[:, None]))

    def rescale(self, values: Tensor, share: float) -> None:
        """Move the mean and the scale towards those of `values`, and leave v as it is."""
        mean = self.mean.lerp(values.mean(), share)
        spread = values.double().std(correction=0)
        scale = self.scale.lerp(spread.float(), share) if spread > 0 else self.scale.clone()
        *_, weight, bias = self.parameters()
        if share < 1:
            weight.mul_(self.scale / scale)
            bias.copy_((bias * self.scale + self.mean - mean) / scale)
        self.mean.copy_(mean)
        self.scale.copy_(scale)


NETWORKS = {"actor": Actor, "critic": Critic}


class Steps(NamedTuple):
    """Played steps, in order. Each part is (..., size), and the last four have size 1.

    The actions and the rewards are in the networks' units.
    """

    states: Tensor
    next_states: Tensor
    actions: Tensor  # u
    surprises: Tensor  # u less its mean over the noise
    square_surprises: Tensor  # the same for u^2
    times: Tensor
    rewards: Tensor
    is_last: Tensor  # of its episode
    is_final: Tensor  # no value follows

    @property
    def aims(self) -> Tensor:
        """The mean of u over the noise."""
        return self.actions - self.surprises


def plan_exploration(
    envs: ct_core.EnvBatch, args: Args, bounds: Tensor, durations: list[float], generator: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Held actions, the bursts that take them, and the noise levels: (steps, episodes, size).

    The noise shows q, but moves the state ever less as dt falls. Held actions take it elsewhere.
    With many actions, most such places are of no use, so the bursts are rarer.
    """
    shape = len(envs.times), args.episodes_per_update, len(envs.bounds[0])
    remaining = 1 - envs.update / args.updates
    duration = durations[-1] if durations else envs.horizon
    share = args.burst_share * remaining**2 / shape[2] if durations else 1
    if min(durations, default=duration) < envs.horizon - envs.dt / 2:
        share /= RARER_BURSTS
    change_draws, burst_draws = torch.rand(2, *shape[:2], 1, generator=generator)
    changes = change_draws < args.burst_rate * envs.dt / duration
    steps = torch.arange(len(envs.times))[:, None, None]
    began = (changes * steps).cummax(dim=0).values  # the step of the last change
    uniform = torch.rand(shape, generator=generator)
    low, high = bounds.clamp(-1, 1)
    held = low.lerp(high, uniform.gather(0, began.expand(shape)))
    is_burst = burst_draws.gather(0, began) < share
    levels = LEVELS[torch.randint(len(LEVELS), shape, generator=generator)]
    return held, is_burst, levels


def runaways(run: ct_core.Run[Args]) -> Tensor:
    """Safeguard: where an unstable plant's costs have exploded, as (seeds, 1, steps) booleans.

    Those steps are not stored, and v stands in for them. Bursts then become rarer, as at an exit.
    """
    is_wild: Tensor = run.actor.is_unstable & is_taming(run.envs, run.args.updates)
    return (is_wild[:, None] & (runaway_excess(run.envs) > 1))[:, None]


def last_of(steps: Tensor) -> Tensor:
    """Of booleans that mark each episode's first steps, only the last."""
    return steps & ~pad(steps[..., 1:], (0, 1))


@torch.no_grad()
def rollout(run: ct_core.Run[Args], durations: list[list[float]]) -> list[Steps]:
    """Play a batch of episodes. Returns each seed's steps."""
    envs = run.envs
    actors = list(run.actor)
    low, high = run.actor.bounds[:, :, None].unbind(dim=1)  # (seeds, 1, m), as are the next
    nominal = torch.stack([actor.units.nominal[None] for actor in actors])
    push = torch.stack([actor.units.push[None] for actor in actors])
    each = zip(run.actor.bounds, durations, run.generators, strict=True)
    plans = [plan_exploration(envs, run.args, *own) for own in each]
    held, bursts, levels = (torch.stack(parts, dim=1) for parts in zip(*plans, strict=True))
    spread = run.args.noise * (1 - (1 - LAST_NOISE) * envs.update / run.args.updates)

    states = [envs.reset()]
    aims = []  # the actions before their noise
    actions = []
    for time, target, burst, noise in zip(envs.times, held, bursts, spread * levels, strict=True):
        peaks = [actor.policy(s, time) for actor, s in zip(actors, states[-1], strict=True)]
        aims.append(torch.where(burst, target, torch.stack(peaks)))
        actions.append((aims[-1] + noise).clamp(low, high))
        states.append(envs.advance(envs.clip(nominal + push * actions[-1])))
        if envs.ended:
            break

    s = torch.stack(states, dim=2)
    u = torch.stack(actions, dim=2)
    possible = torch.stack(aims, dim=2)[..., None] + spread * LEVELS
    possible = possible.clamp(low[:, None, ..., None], high[:, None, ..., None])
    reward_unit = torch.stack([actor.units.reward[None, None] for actor in actors])
    played = envs.played().bool()
    is_final = last_of(played) & (envs.terminated[..., None] | (not envs.continuing))
    kept = played & ~runaways(run) if run.args.discount_runaways else played
    steps = Steps(
        states=s[:, :, :-1],
        next_states=s[:, :, 1:],
        actions=u,
        surprises=u - possible.mean(-1),
        square_surprises=u**2 - (possible**2).mean(-1),
        times=envs.times[: u.shape[2]].expand_as(played)[..., None],
        rewards=envs.rewards()[..., None] / reward_unit,
        is_last=last_of(kept)[..., None].float(),
        is_final=is_final[..., None].float(),
    )
    return [Steps(*(part[i][kept[i]] for part in steps)) for i in range(len(actors))]


def fading_sums(increments: Tensor, decays: Tensor) -> Tensor:
    """x_k + decay_k (x_{k+1} + decay_{k+1} (...)) along axis 1. Each pass doubles the reach."""
    sums = increments.clone()
    decays = decays.clone()
    reach = 1
    while reach < sums.shape[1]:
        sums[:, :-reach] += decays[:, :-reach] * sums[:, reach:]
        decays[:, :-reach] = decays[:, :-reach] * decays[:, reach:]
        reach *= 2
    return sums


def caution(envs: ct_core.EnvBatch, args: Args) -> float:
    """Safeguard: where the curvature is near 0, an error of the slope puts the peak anywhere.

    A policy that jumps between the bounds misleads v, and may make the plant run away. So it stays
    near the recent policies; near a fixed action, it would never reach a large and cheap one. The
    caution falls from 1, and ends higher where the noise of many actions blurs each one's slope.
    """
    last = LAST_CAUTION * math.sqrt(len(envs.u_nominal))
    return math.pow(last, (envs.update + 1) / args.updates)


def distrust(steps: Steps, peak: Tensor) -> Tensor:
    """Safeguard: far from the policy's action q is least to be trusted, and so is that step's e.

    It multiplies lambda on the way to such a step, and divides the step's say in the fit of v.
    """
    astray = (steps.aims - peak).square().mean(-1, keepdim=True)
    return 1 + OFF_POLICY_DECAY * astray


def value_cap(steps: Steps, best_reward: Tensor, envs: ct_core.EnvBatch, discount: float) -> Tensor:
    """Safeguard: a noisy q peaks too high, but no value exceeds the best reward, kept up."""
    left = 1 / (1 - discount) if envs.continuing else (envs.horizon - steps.times) / envs.dt
    return best_reward.maximum(best_reward * left)


def step_weights(steps: Steps) -> Tensor:
    """Safeguard: the errors of a few runaways would swamp those where the policy spends its time.

    A step is judged by the reward before it. Its own depends on its noise, and would bias q.
    """
    before = steps.rewards.roll(1, dims=1)
    shortfall = (before.quantile(GOOD_QUANTILE) - before).clamp(min=0)
    weights = (1 + ratio(shortfall, shortfall.median())).reciprocal()
    return weights / weights.mean()


class Examples(NamedTuple):
    """What Adam's steps are fitted to. Each part is (steps, size)."""

    x: Tensor
    surprises: Tensor
    square_surprises: Tensor
    rates: Tensor  # e / dt + q, in the unit of q
    rate_weights: Tensor
    values: Tensor  # in the critic's scale
    value_weights: Tensor
    anchors: Tensor  # halfway from the stored aim to the present peak


class QLearner:
    """One seed's networks, optimizer and replay buffer."""

    def __init__(self, networks: dict[str, Any]) -> None:
        self.actor: Actor = networks["actor"]
        self.critic: Critic = networks["critic"]
        weights = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(weights, betas=ADAM_BETAS, fused=True)
        self.buffer: list[Tensor] = []
        self.durations: list[float] = []  # of the longest episode in each batch

    def state_dict(self) -> dict[str, Any]:
        adam = self.optimizer.state_dict()
        return {"adam": adam, "buffer": self.buffer, "durations": self.durations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["adam"])
        self.buffer = state["buffer"]
        self.durations = state["durations"]

    @torch.no_grad()
    def store(self, new: Steps, envs: ct_core.EnvBatch, args: Args) -> None:
        assert args.replay_episodes is not None
        if not self.buffer:
            decays = math.exp(-args.beta * envs.dt) * (1 - new.is_last)
            self.critic.rescale(fading_sums(new.rewards[None], decays[None]), share=1)
            self.measure_states(new.states)
            self.buffer = [part[:0] for part in new]
        room = MAX_BUFFER_VALUES // sum(part.shape[1] for part in new)
        size = min(args.replay_episodes * len(envs.times), room)
        self.buffer = [torch.cat(parts)[-size:] for parts in zip(self.buffer, new, strict=True)]
        self.durations.append(new.times.max().item() + envs.dt)

    def measure_states(self, states: Tensor) -> None:
        """The first bursts go much farther than the probes did, and so will the policy."""
        origin = states.median(dim=0).values
        size = 2 * (states - origin).abs().median(dim=0).values
        for units in (self.actor.units, self.critic.units):
            units.origin.copy_(origin)
            units.size.copy_(size.where(size > 0, units.size))

    def draw(self, envs: ct_core.EnvBatch, args: Args, generator: Generator) -> Steps:
        """Stretches of the buffer, each twice as long as it takes a trace to fade."""
        assert args.minibatch is not None
        length = round(2 * self.durations[-1] / args.trace_decay / envs.dt)
        length = min(max(length, 2), len(envs.times))
        size = len(self.buffer[0])
        count = max(STEPS_PER_DRAW * args.minibatch // length, FEWEST_STRETCHES)
        rows = torch.randint(size, (count, 1), generator=generator) + torch.arange(length)
        return Steps(*(part[rows % size] for part in self.buffer))

    @torch.no_grad()
    def targets(self, steps: Steps, envs: ct_core.EnvBatch, args: Args) -> Examples:
        critic = self.critic
        dt = envs.dt
        u = steps.actions
        discount = math.exp(-args.beta * dt)
        q_unit = critic.scale * Q_RATE / self.durations[-1]
        x = critic.inputs(steps.states, steps.times)
        values = critic(x)
        ahead = critic(critic.inputs(steps.next_states, steps.times + dt)) * (1 - steps.is_final)
        gains = steps.rewards + discount * ahead - values
        outputs = self.actor(x)
        peak = self.actor.peak(outputs)
        by_action = outputs.slope * (u - peak) - outputs.curvature / 2 * (u**2 - peak**2)
        q = q_unit * by_action.sum(dim=-1, keepdim=True)

        rate = args.trace_decay / self.durations[-1]
        cut = distrust(steps, peak) if args.cut_traces else torch.ones_like(gains)
        decays = discount * (1 - steps.is_last) * torch.exp(-rate * cut.roll(-1, dims=1) * dt)
        wanted = values + fading_sums(gains - q * dt, decays)
        if args.cap_values:
            best_reward = Steps(*self.buffer).rewards.max()
            wanted = wanted.minimum(value_cap(steps, best_reward, envs, discount))
        critic.rescale(wanted, share=RESCALING)
        # A terminal reward is no rate: divided by dt, its error would swamp all the other steps.
        counts = steps.times < envs.horizon - 1.5 * dt
        counts |= envs.continuing or len(envs.times) < FEWEST_STEPS
        weights = step_weights(steps) if args.weigh_steps else torch.ones_like(gains)
        by_stretch = Examples(
            x=x,
            surprises=steps.surprises,
            square_surprises=steps.square_surprises,
            rates=gains / dt / q_unit,
            rate_weights=counts * weights,
            values=(wanted - critic.mean) / critic.scale,
            value_weights=weights / cut,
            anchors=(steps.aims + peak) / 2,
        )
        return Examples(*(part.flatten(0, 1) for part in by_stretch))

    def losses(self, examples: Examples) -> Tensor:
        """Of q, of v and of the anchor, whose error counts as the slope that it adds."""
        slope, curvature, rest, anchor = self.actor(examples.x)
        by_action = slope * examples.surprises - curvature / 2 * examples.square_surprises
        rate_errors = examples.rates - by_action.sum(dim=-1, keepdim=True) - rest
        value_errors = self.critic.layers(examples.x) - examples.values
        anchor_errors = self.actor.caution * (anchor - examples.anchors)
        q_loss = (examples.rate_weights * rate_errors.square()).mean()
        value_loss = (examples.value_weights * value_errors.square()).mean()
        anchor_loss = (examples.rate_weights * anchor_errors.square()).mean()
        return torch.stack([q_loss, value_loss, anchor_loss])

    def update(self, envs: ct_core.EnvBatch, args: Args, generator: Generator) -> Tensor:
        """Adam's steps of one update. Returns the mean losses of q and of v."""
        assert args.learning_rate is not None
        assert args.gradient_steps is not None
        assert args.minibatch is not None
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.update / args.updates)
        self.actor.caution.fill_(caution(envs, args) if args.caution else 0)
        totals = torch.zeros(2)
        for step in range(args.gradient_steps):
            if step % STEPS_PER_DRAW == 0:
                drawn = self.targets(self.draw(envs, args, generator), envs, args)
            rows = torch.randint(len(drawn.x), (args.minibatch,), generator=generator)
            losses = self.losses(Examples(*(part[rows] for part in drawn)))
            self.optimizer.zero_grad()
            losses.sum().backward()
            self.optimizer.step()
            totals += losses[:2].detach()
        return totals / args.gradient_steps


def probe(run: ct_core.Run[Args]) -> None:
    """One of the first updates, which tell the networks about the plant's units."""
    envs = run.envs
    assert run.args.probes is not None
    is_unstable = ct_core.probe(run.networks, envs, run.generators, run.args.probes, STRETCH)
    bounds = torch.stack(envs.bounds)
    if run.args.action_limit < math.inf:
        bounds = torch.from_numpy(finite_bounds(*envs.bounds, run.args.action_limit))
    for actor, flag in zip(run.actor, is_unstable, strict=True):
        actor.bounds.copy_(actor.units.scaled_actions(bounds))
        actor.is_unstable.copy_(flag)
    for network in (*run.actor, *run.critic):
        network.frequency.copy_(2 * math.pi / envs.periods)


def learn(run: ct_core.Run[Args]) -> None:
    """Train the seeds of `run`, which share their env steps."""
    assert run.args.probes is not None
    learners = run.keep("learner", QLearner)
    while run.training:
        with run.next_update():
            if run.envs.update < run.args.probes:
                probe(run)
                continue
            batches = rollout(run, [learner.durations for learner in learners])
            losses = []
            for learner, steps, generator in zip(learners, batches, run.generators, strict=True):
                learner.store(steps, run.envs, run.args)
                losses.append(learner.update(run.envs, run.args, generator))
            q_loss, value_loss = torch.stack(losses, dim=1)
            run.log(q_loss=q_loss, value_loss=value_loss)


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, spread over the cores. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS) as run:
        run.share_out(learn)
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
