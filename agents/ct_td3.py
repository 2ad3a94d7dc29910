"""TD3 (Fujimoto, van Hoof and Meger, 2018), with its settings in the plant's own time.

A setting that counts steps means something else at every dt. So the first episodes measure the
response time tau, in which random actions make the state forget itself. The discount, the
look-ahead and the memory of the noise are multiples of it. With n steps of look-ahead,

    y = sum_{j < n} gamma^j reward_{k+j} + gamma^n min_i Q'_i(s_{k+n}, pi(s_{k+n}) + noise)

is the target of both outputs of the critic Q(s_k, a_k), where Q' is a slow copy of Q. The actor
climbs Q(s, pi(s)), and the policy that is stored is a slow average of that actor.

Nothing depends on the budget, so a run may be stopped at any time. docs/ct_td3.md has the details.
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

import ct_core
from ct_core.envs import finite_bounds

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

STRETCH = 20.0  # the farthest action, over the push that matters if it is held for a whole episode
LARGEST_INPUT = 8.0  # in standard deviations
RANDOM_RESPONSES = 400  # the actions are random for so many response times,
MOST_RANDOM_EPISODES = 40  # or for so many episodes if that is sooner
SETTLED_NOISE = 0.5  # the share of the first noise that is left in the end
LONGEST_LOOK = 0.05  # as a share of an episode: the stored actions are not the policy's
VALUE_UNIT = 2.0  # in RMS sums of the rewards over one look-ahead
TARGET_NOISE = 0.15  # on the target's action, so that the actor cannot exploit a spike of Q
TARGET_SHARE = 0.02  # of the way to Q that Q' moves, at each step of the actor
ACTOR_EVERY = 2  # steps of the critic for each of the actor
SATURATION_COST = 1e-3  # on the actor's outputs before the tanh, whose slope would else vanish
AVERAGED_SHARE = 0.03  # of all its steps so far, over which the stored policy averages the actor
HALVING_STEPS = 30_000  # after so many of Adam's steps, the learning rate has halved
STEPS_PER_DRAW = 8  # Adam's steps whose targets are computed at once
ADAM_BETAS = 0.9, 0.99
MAX_BUFFER_VALUES = 2**26
WHAT_TO_TRY = "Try more --episodes, a longer --foresight, or bounds nearer to the useful actions."


@dataclass
class Args(ct_core.CommonArgs):
    """Train TD3, with settings in units of the plant's response time, for 400 episodes."""

    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 96
    """the units in each of the two hidden layers"""
    learning_rate: float | None = 2e-3
    """Adam's first step"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    batch_size: int = 4
    """episodes per seed for each update, which are played side by side"""
    minibatch: int = 256
    """stored steps for each of Adam's"""
    replay_ratio: float = 0.3
    """Adam's steps for each step of the env"""
    response_time: float | None = None
    """tau, in the env's unit of time; None measures it"""
    foresight: float = 60.0
    """the time in which the discount falls by the factor e, over tau; --beta may make it shorter"""
    look_ahead: float = 3.0
    """the time over which a target sums real rewards, over tau"""
    noise_memory: float = 0.6
    """the correlation time of the noise, over tau"""
    noise: float = 0.3
    """the first spread of the noise, as a share of each action's half range"""
    probes: int | None = None
    """the first updates, which find the useful actions; None means 6, or 0 for another library"""
    action_limit: float = 10.0
    """without probes: the bound on an action that the env leaves unbounded"""
    use_time: bool | None = None
    """give the networks the time; None means yes, unless the env is another library's"""

    @property
    def episodes_per_update(self) -> int:
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        self.check_integer("batch_size", 2, 2**16)  # a probe compares two episodes
        self.check_integer("minibatch", 1, 2**16)
        self.check_integer("probes", 0, 1000)
        self.check_number("replay_ratio", positive=True, at_most=100)
        for name in ("response_time", "foresight", "look_ahead", "noise_memory", "action_limit"):
            self.check_number(name, positive=True)
        self.check_number("noise")
        if self.cuda or self.learning_rate is None:
            raise ValueError("this agent needs a --learning-rate, and does not take --cuda")

    def for_foreign_env(self, requested: set[str]) -> Self:
        """By Gymnasium's custom the bounds are the useful actions, and a time limit is no end."""
        return super().for_foreign_env(requested).filled_in(probes=0, use_time=False)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return self.filled_in(episodes=400, probes=6, use_time=True)

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", 10 * self.width * (self.width + 2 * sum(sizes))


class Actor(nn.Module):
    """u = tanh(layers(x)), with x: the state and the time. At u = 0 the action is nominal."""

    periods: Tensor  # of each coordinate of the state: inf unless it is an angle
    mean: Tensor  # this and the next are those of the stored states
    deviation: Tensor
    clock: Tensor  # 1 / T, or 0 if the time is ignored
    nominal: Tensor
    reach: Tensor  # (2, m): from there down to the action at u = -1, and up to that at u = 1

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__()
        d, m = sizes
        self.layers = nn.Sequential(
            nn.Linear(2 * d + 1, args.width),
            nn.ReLU(),
            nn.Linear(args.width, args.width),
            nn.ReLU(),
            nn.Linear(args.width, m),
        )
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)
        self.units = ct_core.Units(sizes)  # for the probes
        self.register_buffer("periods", torch.full((d,), math.inf))
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("deviation", torch.ones(d))
        self.register_buffer("clock", torch.zeros(()))
        self.register_buffer("nominal", torch.zeros(m))
        self.register_buffer("reach", torch.ones(2, m))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        """An angle becomes its sine and its cosine. `times` is (..., 1)."""
        scaled = ((states - self.mean) / self.deviation).clamp(-LARGEST_INPUT, LARGEST_INPUT)
        phases = 2 * math.pi * states / self.periods
        is_angle = self.periods < math.inf
        clock = (self.clock * times).clamp(max=1)
        parts = torch.where(is_angle, phases.sin(), scaled), phases.cos() * is_angle, 2 * clock
        return torch.cat(parts, dim=-1)

    def plant_actions(self, u: Tensor) -> Tensor:
        below, above = self.reach
        return self.nominal + u * torch.where(u < 0, below, above)

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return self.plant_actions(self.layers(self.inputs(states, times[:, None])).tanh())


class Critic(nn.Module):
    """Two estimates of Q(x, u), for an action u between -1 and 1, on shared hidden layers."""

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * sizes.state_dim + 1 + sizes.action_dim, args.width),
            nn.LayerNorm(args.width),  # which bounds Q far from the data
            nn.ReLU(),
            nn.Linear(args.width, args.width),
            nn.LayerNorm(args.width),
            nn.ReLU(),
            nn.Linear(args.width, 2),
        )

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        values: Tensor = self.layers(torch.cat([x, u], dim=-1))
        return values


NETWORKS = {"actor": Actor, "q": Critic}


class Episodes(NamedTuple):
    """One seed's episodes of an update."""

    states: Tensor  # (episodes, steps + 1, d); after its end, an episode stays in its last state
    actions: Tensor  # u, (episodes, steps, m)
    rewards: Tensor  # (episodes, steps), and 0 after the end
    lengths: Tensor  # (episodes,)
    terminated: Tensor  # (episodes,): no value follows


class Transitions(NamedTuple):
    """From a step to the end of its look-ahead. Each part is (steps, size)."""

    states: Tensor
    times: Tensor
    actions: Tensor
    rewards: Tensor  # their discounted sum
    later_states: Tensor
    later_times: Tensor
    discounts: Tensor  # on the value of the later state


def response_steps(episodes: Episodes, periods: Tensor) -> float:
    """tau / dt: the lag at which the states' mean autocorrelation has fallen to a half.

    For a standardised coordinate, that is where its mean squared change reaches 1.
    """
    is_angle = periods < math.inf
    phases = 2 * math.pi * episodes.states.double() / periods
    signals = torch.cat([episodes.states[..., ~is_angle], phases[..., is_angle].sin()], dim=-1)
    is_seen = torch.arange(signals.shape[1]) <= episodes.lengths[:, None]
    variances = signals[is_seen].var(dim=0)
    signals = signals[..., variances > 0] / variances[variances > 0].sqrt()
    longest = int(episodes.lengths.max())  # it stands for tau if the state never forgets
    before = 0.0
    for lag in range(1, longest + 1):
        changes = (signals[:, lag:] - signals[:, :-lag])[is_seen[:, lag:]]
        change = changes.square().mean().item()
        if change >= 1:
            return lag - (change - 1) / (change - before)
        before = change
    return longest


def transitions(episodes: Episodes, steps_ahead: int, discount: float, dt: float) -> Transitions:
    """Each played step, with the rewards of `steps_ahead` steps, or of those that are left."""
    count, steps = episodes.rewards.shape
    windows = pad(episodes.rewards, (0, steps_ahead - 1)).unfold(1, steps_ahead, 1)
    sums = windows @ discount ** torch.arange(steps_ahead)
    now = torch.arange(steps).expand(count, steps)
    lengths = episodes.lengths[:, None]
    later = (now + steps_ahead).minimum(lengths)
    is_final = (later == lengths) & episodes.terminated[:, None]
    by_episode = Transitions(
        states=episodes.states[:, :-1],
        times=dt * now[..., None],
        actions=episodes.actions,
        rewards=sums[..., None],
        later_states=episodes.states[torch.arange(count)[:, None], later],
        later_times=dt * later[..., None],
        discounts=(discount ** (later - now) * ~is_final)[..., None],
    )
    return Transitions(*(part[now < lengths] for part in by_episode))


def coloured_noise(shape: tuple[int, ...], memory: float, generator: Generator) -> Tensor:
    """An Ornstein-Uhlenbeck path along the first axis, of variance 1. `memory` is in steps."""
    noise = torch.randn(shape, generator=generator)
    kept = math.exp(-1 / memory) if memory else 0.0
    noise[1:] *= math.sqrt(1 - kept**2)
    reach = 1
    while reach < len(noise):  # each pass doubles the number of earlier draws in a sum
        noise[reach:] += kept**reach * noise[:-reach]
        reach *= 2
    return noise


@torch.no_grad()
def move_towards(slow: nn.Module, fast: nn.Module, share: float) -> None:
    for own, other in zip(slow.parameters(), fast.parameters(), strict=True):
        own.lerp_(other, share)


class Learner:
    """One seed's networks, optimizers and replay buffer."""

    def __init__(self, networks: dict[str, Any]) -> None:
        self.policy: Actor = networks["actor"]  # the slow average of `actor`
        self.actor = copy.deepcopy(self.policy.layers)
        self.critic: Critic = networks["q"]
        self.target = copy.deepcopy(self.critic)
        self.actor_adam = torch.optim.Adam(self.actor.parameters(), betas=ADAM_BETAS, fused=True)
        self.critic_adam = torch.optim.Adam(self.critic.parameters(), betas=ADAM_BETAS, fused=True)
        self.buffer: list[Tensor] = []
        self.tau_steps = 0.0  # tau / dt, once it is known
        self.episodes = 0  # those that were stored
        self.steps = 0  # of the critic's Adam

    def _parts(self) -> dict[str, Any]:
        names = "actor", "target", "actor_adam", "critic_adam"
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        counts = [self.tau_steps, self.episodes, self.steps]
        return parts | {"buffer": self.buffer, "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.buffer = state["buffer"]
        self.tau_steps, self.episodes, self.steps = state["counts"]

    @property
    def slowing(self) -> float:
        """The factor on the learning rate."""
        return 1 / (1 + self.steps / HALVING_STEPS)

    @property
    def is_warming_up(self) -> bool:
        """Whether it still plays random actions, and does not learn."""
        if not self.buffer:
            return True
        is_short = len(self.buffer[0]) < RANDOM_RESPONSES * self.tau_steps
        return is_short and self.episodes < MOST_RANDOM_EPISODES

    def exploration(self, shape: tuple[int, ...], args: Args, generator: Generator) -> Tensor:
        """The noise on u, (steps, episodes, m). It is white until tau is known."""
        settling = SETTLED_NOISE + (1 - SETTLED_NOISE) * self.slowing
        spread = 1.0 if self.is_warming_up else args.noise * settling
        return spread * coloured_noise(shape, args.noise_memory * self.tau_steps, generator)

    def store(self, episodes: Episodes, envs: ct_core.EnvBatch, args: Args) -> None:
        if not self.buffer:
            given = args.response_time and args.response_time / envs.dt
            self.tau_steps = given or response_steps(episodes, envs.periods)
        longest = LONGEST_LOOK * len(envs.times)
        steps_ahead = math.ceil(min(args.look_ahead * self.tau_steps, longest))
        rate = max(1 / (args.foresight * self.tau_steps), args.beta * envs.dt)
        new = transitions(episodes, steps_ahead, math.exp(-rate), envs.dt)
        room = MAX_BUFFER_VALUES // sum(part.shape[1] for part in new)
        old = self.buffer or [part[:0] for part in new]
        self.buffer = [torch.cat(parts)[-room:] for parts in zip(old, new, strict=True)]
        self.episodes += len(episodes.lengths)

    def standardise(self) -> float:
        """Set the inputs' units from the buffer. Returns the unit of Q."""
        stored = Transitions(*self.buffer)
        deviation, mean = torch.std_mean(stored.states, dim=0, correction=0)
        self.policy.mean.copy_(mean)
        self.policy.deviation.copy_(torch.where(deviation > 0, deviation, 1))
        return VALUE_UNIT * stored.rewards.double().square().mean().sqrt().item() or 1.0

    @torch.no_grad()
    def draw(self, size: int, unit: float, generator: Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs, the actions and the targets y of so many stored steps."""
        rows = torch.randint(len(self.buffer[0]), (size,), generator=generator)
        drawn = Transitions(*(part.index_select(0, rows) for part in self.buffer))
        later = self.policy.inputs(drawn.later_states, drawn.later_times)
        noise = TARGET_NOISE * torch.randn(drawn.actions.shape, generator=generator)
        actions = (self.actor(later).tanh() + noise).clamp(-1, 1)
        values = self.target(later, actions).amin(dim=-1, keepdim=True)
        targets = drawn.rewards / unit + drawn.discounts * values
        return self.policy.inputs(drawn.states, drawn.times), drawn.actions, targets

    def step_critic(self, x: Tensor, u: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = (self.critic(x, u) - targets).square().mean()
        self.critic_adam.zero_grad()
        loss.backward()
        self.critic_adam.step()
        return loss.detach()

    def step_actor(self, x: Tensor) -> None:
        outputs = self.actor(x)
        loss = SATURATION_COST * outputs.square().mean() - self.critic(x, outputs.tanh()).mean()
        self.actor_adam.zero_grad()
        loss.backward(inputs=list(self.actor.parameters()))
        self.actor_adam.step()

    def update(self, played_steps: int, args: Args, generator: Generator) -> float:
        """Adam's steps of one update. Returns the critic's mean loss."""
        assert args.learning_rate is not None
        if self.is_warming_up:
            return 0.0
        unit = self.standardise()
        for adam in (self.actor_adam, self.critic_adam):
            adam.param_groups[0]["lr"] = args.learning_rate * self.slowing
        draws = math.ceil(args.replay_ratio * played_steps / STEPS_PER_DRAW)
        total_loss = torch.zeros(())
        for _ in range(draws):
            drawn = self.draw(STEPS_PER_DRAW * args.minibatch, unit, generator)
            for x, u, targets in zip(*(part.split(args.minibatch) for part in drawn), strict=True):
                total_loss += self.step_critic(x, u, targets)
                self.steps += 1
                if self.steps % ACTOR_EVERY == 0:
                    self.step_actor(x)
            move_towards(self.target, self.critic, TARGET_SHARE * STEPS_PER_DRAW / ACTOR_EVERY)
            share = STEPS_PER_DRAW / (AVERAGED_SHARE * self.steps)
            move_towards(self.policy.layers, self.actor, min(share, 1))
        return total_loss.item() / (draws * STEPS_PER_DRAW)


@torch.no_grad()
def rollout(run: ct_core.Run[Args], learners: list[Learner]) -> list[Episodes]:
    """Play a batch of episodes for each seed, with the actor and its noise."""
    envs = run.envs
    shape = len(envs.times), envs.copies, len(envs.u_nominal)
    each = zip(learners, run.generators, strict=True)
    noises = torch.stack([own.exploration(shape, run.args, g) for own, g in each], dim=1)

    states = [envs.reset()]
    actions = []
    for time, noise in zip(envs.times[:, None, None], noises, strict=True):
        times = time.expand(envs.copies, 1)
        seen = zip(learners, states[-1], strict=True)
        outputs = torch.stack([own.actor(own.policy.inputs(s, times)) for own, s in seen])
        actions.append((outputs.tanh() + noise).clamp(-1, 1))
        chosen = zip(learners, actions[-1], strict=True)
        sent = torch.stack([own.policy.plant_actions(u) for own, u in chosen])
        states.append(envs.advance(envs.clip(sent)))
        if envs.ended:
            break
    by_seed = Episodes(
        states=torch.stack(states, dim=2),
        actions=torch.stack(actions, dim=2),
        rewards=envs.rewards(),
        lengths=envs.played().sum(dim=2).long(),
        terminated=envs.terminated,
    )
    return [Episodes(*parts) for parts in zip(*by_seed, strict=True)]


def describe_plant(actor: Actor, envs: ct_core.EnvBatch, args: Args) -> None:
    """Tell the actor of the angles, the time and the actions that it may take."""
    if args.probes:
        low = envs.clip(envs.u_nominal - STRETCH * actor.units.push)
        high = envs.clip(envs.u_nominal + STRETCH * actor.units.push)
    else:
        low, high = torch.from_numpy(finite_bounds(*envs.bounds, args.action_limit))
    nominal = envs.u_nominal.clamp(low, high)
    actor.nominal.copy_(nominal)
    actor.reach.copy_(torch.stack([nominal - low, high - nominal]))
    actor.periods.copy_(envs.periods)
    actor.clock.fill_(1 / envs.horizon if args.use_time and not envs.continuing else 0)


def learn(run: ct_core.Run[Args]) -> None:
    """Train the seeds of `run`, which share their env steps."""
    args = run.args
    assert args.probes is not None
    learners = run.keep("learner", Learner)
    while run.training:
        with run.next_update():
            if run.envs.update <= args.probes:
                for actor in run.actor:
                    describe_plant(actor, run.envs, args)
            if run.envs.update < args.probes:
                ct_core.probe(run.networks, run.envs, run.generators, args.probes)
                continue
            batches = rollout(run, list(learners))
            losses = []
            for learner, episodes, generator in zip(learners, batches, run.generators, strict=True):
                learner.store(episodes, run.envs, args)
                losses.append(learner.update(int(episodes.lengths.sum()), args, generator))
            response_times = [learner.tau_steps * run.envs.dt for learner in learners]
            run.log(q_loss=torch.tensor(losses), response_time=torch.tensor(response_times))


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, spread over the cores. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS) as run:
        run.share_out(learn)
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
