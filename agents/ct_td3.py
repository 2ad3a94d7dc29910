"""TD3 (Fujimoto, van Hoof and Meger, 2018), with its settings in the plant's own time.

A setting that counts steps means something else at every dt. So the first episodes measure the
response time tau, in which random actions make the state forget itself. From it follow the
discount, the look-ahead, the time for which the noise is held, and its memory. With
n steps of look-ahead, the target of the critic Q(s_k, a_k) is

    y = sum_{j < n} gamma^j reward_{k+j} + gamma^n Q'(s_{k+n}, pi(s_{k+n}) + noise)

where Q' is a slow copy of Q. The actor climbs Q(s, pi(s)), and the policy that is stored is a slow
average of that actor. Layer normalisation takes the place of TD3's second critic.

No step depends on the budget, so a run may be stopped at any time. docs/ct_td3.md has the details.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

import ct_core
from ct_core.envs import action_landmarks
from ct_core.nets import Backprop, Features, PlainArgs, ReplayBuffer, plant_actions

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

LARGEST_INPUT = 8.0  # in standard deviations
ACTIVITY_SAMPLE = 2000  # stored steps that show how often an input is 0
# Playing
RANDOM_RESPONSES = 400  # the actions are random for so many response times,
MOST_RANDOM_EPISODES = 40  # or for so many episodes if that is sooner
SETTLED_NOISE = 0.5  # the share of the first noise that is left in the end
BOLD_SHARE = 0.125  # of the later episodes, which are as noisy as the first and find rare rewards
LONGEST_LOOK = 0.05  # as a share of an episode: the stored actions are not the policy's
NOISES_PER_LOOK = 3  # with more, each one matters too little for the critic to tell how
# Learning
FORESEEN_RESPONSES = 75  # on a foreign env the foresight is so many response times,
FORESEEN_LIVES = 8  # or so many episodes of random actions: with more, it learns only not to fall
VALUE_UNIT = 2.0  # in RMS sums of the rewards over one look-ahead
TARGET_NOISE = 0.15  # on the target's action, so that the actor cannot exploit a spike of Q
STEPS_PER_DRAW = 8  # Adam's steps whose targets are computed at once
TARGET_SHARE = 0.12  # of the way to Q that Q' moves, after each draw
ACTOR_EVERY = 2  # steps of the critic for each of the actor
SATURATION_COST = 1e-3  # on the actor's outputs before the tanh, whose slope would else vanish
TIMID_COST = 0.0375  # is added for each output at first, and has fallen to a quarter after
TIMID_STEPS = 5000  # so many of Adam's steps
AVERAGED_SHARE = 0.03  # of all its steps so far, over which the stored policy averages the actor
HALVING_STEPS = 30_000  # after so many of Adam's steps, the learning rate has halved

WHAT_TO_TRY = "Try more --episodes, a longer --foresight, or bounds nearer to the useful actions."


@dataclass
class Args(PlainArgs):
    """Train TD3, with settings in units of the plant's response time, for 400 episodes."""

    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    keep_best: bool = field(default=True, kw_only=True)
    """hand back the best policy that the run met, by its own episodes, in place of the last"""
    width: int = 160
    """the units in each of the two hidden layers"""
    learning_rate: float | None = 6e-4
    """Adam's first step"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    batch_size: int = 4
    """episodes per seed for each update, which are played side by side"""
    minibatch: int = 128
    """stored steps for each of Adam's"""
    replay_ratio: float = 0.2
    """Adam's steps for each step of the env"""
    response_time: float | None = None
    """tau, in the env's unit of time; None measures it"""
    foresight: float | None = None
    """1 / the discount rate, over tau; None chooses it on a foreign env, and else follows --beta"""
    look_ahead: float = 3.0
    """the time over which a target sums real rewards, over tau"""
    noise_memory: float = 0.6
    """the correlation time of the noise, over tau"""
    noise: float = 0.25
    """the first spread of the noise, as a share of each action's half range"""

    @property
    def episodes_per_update(self) -> int:
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        self.check_integer("batch_size", 2, 2**16)  # a probe compares two episodes
        self.check_integer("minibatch", 1, 2**16)
        self.check_number("replay_ratio", positive=True, at_most=100)
        for name in ("response_time", "look_ahead", "noise_memory"):
            self.check_number(name, positive=True)
        self.check_number("foresight", positive=True, finite=False)
        self.check_number("noise")
        if self.cuda or self.learning_rate is None:
            raise ValueError("this agent needs a --learning-rate, and does not take --cuda")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return PlainArgs.with_defaults(self.filled_in(episodes=400), sizes)

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        return f"--width {self.width}", 10 * self.width * (self.width + 2 * sum(sizes))


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """The norms keep the outputs bounded far from the data."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LayerNorm(width, elementwise_affine=False),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.LayerNorm(width, elementwise_affine=False),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


class Actor(nn.Module):
    """u = tanh(layers(x)), with x: the standardised features. At u = 0 the action is nominal."""

    mean: Tensor  # this and the next are those of the stored features
    deviation: Tensor
    landmarks: Tensor  # (3, m): the actions at u = -1, 0 and 1

    def __init__(self, args: Args, sizes: ct_core.Sizes) -> None:
        super().__init__()
        self.features = Features(args, sizes)
        self.layers = network(self.features.count, args.width, sizes.action_dim)
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)
        self.units = ct_core.Units(sizes)  # which the probes set
        self.register_buffer("mean", torch.zeros(self.features.count))
        self.register_buffer("deviation", torch.ones(self.features.count))
        self.register_buffer("landmarks", torch.zeros(3, sizes.action_dim))

    def standardised(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.deviation).clamp_(-LARGEST_INPUT, LARGEST_INPUT)

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        features = self.features(states, self.units.scaled_times(times[:, None]))
        return plant_actions(self.layers(self.standardised(features)).tanh(), self.landmarks)


def make_critic(args: Args, sizes: ct_core.Sizes) -> nn.Sequential:
    """Q(x, u)."""
    return network(Features(args, sizes).count + sizes.action_dim, args.width, 1)


NETWORKS = {"actor": Actor, "q": make_critic}


class Episodes(NamedTuple):
    """One seed's episodes of an update."""

    features: Tensor  # (episodes, steps + 1, size); after its end, an episode keeps its last state
    actions: Tensor  # u, (episodes, steps, m)
    rewards: Tensor  # (episodes, steps), and 0 after the end
    lengths: Tensor  # (episodes,)
    terminated: Tensor  # (episodes,): no value follows


class Transitions(NamedTuple):
    """From a step to the end of its look-ahead. Each part is (steps, size)."""

    features: Tensor
    actions: Tensor
    rewards: Tensor  # their discounted sum
    later_features: Tensor
    discounts: Tensor  # on the value of the later state


def response_steps(episodes: Episodes) -> float:
    """tau / dt: the lag at which the states' mean autocorrelation has fallen to a half.

    For a standardised coordinate, that is where its mean squared change reaches 1.
    """
    signals = episodes.features[..., :-1].double()  # without the time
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


def transitions(episodes: Episodes, hold: int, steps_ahead: int, discount: float) -> Transitions:
    """Each step at which the noise was drawn, with the rewards of the `steps_ahead` from there."""
    count, steps = episodes.rewards.shape
    windows = pad(episodes.rewards, (0, steps_ahead - 1)).unfold(1, steps_ahead, 1)
    sums = windows @ discount ** torch.arange(steps_ahead)
    now = torch.arange(steps).expand(count, steps)
    lengths = episodes.lengths[:, None]
    later = (now + steps_ahead).minimum(lengths)
    is_final = (later == lengths) & episodes.terminated[:, None]
    by_episode = Transitions(
        features=episodes.features[:, :-1],
        actions=episodes.actions,
        rewards=sums[..., None],
        later_features=episodes.features[torch.arange(count)[:, None], later],
        discounts=(discount ** (later - now) * ~is_final)[..., None],
    )
    is_drawn = (now < lengths) & (now % hold == 0)
    return Transitions(*(part[is_drawn] for part in by_episode))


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


class ValueScale(NamedTuple):
    """Q = level + unit * the critic's output. A long foresight makes the level far the larger."""

    level: float
    unit: float


class TD3:
    """One seed's networks and replay buffer."""

    COUNTS = "tau_steps", "life_steps", "hold", "episodes", "steps"

    def __init__(self, networks: dict[str, Any]) -> None:
        self.policy: Actor = networks["actor"]
        self.actor = Backprop(copy.deepcopy(self.policy.layers))
        self.average = Backprop(self.policy.layers)  # of the recent actors
        self.target = Backprop(copy.deepcopy(networks["q"]))
        self.critic = Backprop(networks["q"])
        inputs = self.policy.features.count
        self.sizes = inputs, self.policy.landmarks.shape[1], 1, inputs, 1  # of `Transitions`
        self.buffer = ReplayBuffer(sum(self.sizes))
        self.tau_steps = 0.0  # tau / dt, once it is known
        self.life_steps = 0.0  # the mean length of the first, random episodes
        self.hold = 1  # the steps for which the noise is held
        self.episodes = 0  # those that were stored
        self.steps = 0  # of the critic's Adam

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("actor", "critic", "target", "buffer")}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {name: getattr(self, name) for name in self.COUNTS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        for name in self.COUNTS:
            setattr(self, name, state[name])

    @property
    def slowing(self) -> float:
        """The factor on the learning rate."""
        return 1 / (1 + self.steps / HALVING_STEPS)

    @property
    def saturation_cost(self) -> float:
        """A young critic is nearly linear in u, and would send the actor to a corner for good."""
        return (
            SATURATION_COST / self.policy.landmarks.shape[1]
            + TIMID_COST / (1 + self.steps / TIMID_STEPS) ** 2
        )

    @property
    def is_warming_up(self) -> bool:
        """Whether it still plays random actions, and does not learn."""
        is_short = len(self.buffer) * self.hold <= RANDOM_RESPONSES * self.tau_steps
        return is_short and self.episodes < MOST_RANDOM_EPISODES and not self.steps

    def exploration(self, envs: ct_core.EnvBatch, args: Args, generator: Generator) -> Tensor:
        """The noise on u, (draws, episodes, m). It is white until tau is known."""
        shape = math.ceil(len(envs.times) / self.hold), envs.copies, len(envs.u_nominal)
        settling = SETTLED_NOISE + (1 - SETTLED_NOISE) * self.slowing
        spread = 1.0 if self.is_warming_up else args.noise * settling
        memory = args.noise_memory * self.tau_steps / self.hold
        is_bold = torch.rand(envs.copies, 1, generator=generator) < BOLD_SHARE
        return torch.where(is_bold, 1.0, spread) * coloured_noise(shape, memory, generator)

    def choose(self, states: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        """The actor's u with its noise, for (episodes, d) states and (episodes, 1) scaled times."""
        x = self.policy.standardised(self.policy.features(states, times))
        return (self.actor(x).tanh() + noise).clamp(-1, 1)

    def foresight_steps(self, envs: ct_core.EnvBatch, args: Args) -> float:
        """The steps in which the discount falls by the factor e, unless beta makes it sooner."""
        if args.foresight is not None:
            return args.foresight * self.tau_steps
        if not envs.is_foreign:
            return math.inf
        by_responses = FORESEEN_RESPONSES * self.tau_steps
        by_lives = FORESEEN_LIVES * self.life_steps
        return min(by_responses, by_lives, len(envs.times))

    def store(self, episodes: Episodes, envs: ct_core.EnvBatch, args: Args) -> None:
        if not self.tau_steps:
            given = args.response_time and args.response_time / envs.dt
            self.tau_steps = given or response_steps(episodes)
            self.life_steps = episodes.lengths.double().mean().item()
        steps = len(envs.times)
        look = math.ceil(min(args.look_ahead * self.tau_steps, LONGEST_LOOK * steps))
        hold = max(round(look / NOISES_PER_LOOK), 1)
        steps_ahead = hold * round(look / hold)
        rate = max(1 / self.foresight_steps(envs, args), args.beta * envs.dt)
        new = transitions(episodes, self.hold, steps_ahead, math.exp(-rate))
        self.buffer.add(torch.cat(new, dim=1))
        self.episodes += len(episodes.lengths)
        self.hold = hold

    def standardise(self, generator: Generator) -> ValueScale:
        """Set the inputs' units from the buffer, and find those of Q.

        An input that is mostly 0, such as a contact force, would become a rare and huge spike. So
        each is scaled down by the cube of the share of the steps in which it is not 0.
        """
        mean = Transitions(*self.buffer.mean.split(self.sizes))
        deviation = Transitions(*self.buffer.deviation.split(self.sizes))
        self.policy.mean.copy_(mean.features)
        sample = self.buffer.sample(ACTIVITY_SAMPLE, generator)[:, : self.sizes[0]]
        sizes = deviation.features / (sample != 0).float().mean(dim=0) ** 3
        self.policy.deviation.copy_(sizes.where(sizes > 0, math.inf))
        fading = 1 - mean.discounts.item()
        level = mean.rewards.item() / fading if fading > 0 else 0.0  # the best constant Q
        unit = VALUE_UNIT * mean.rewards.hypot(deviation.rewards).item()
        return ValueScale(level, unit or 1.0)

    def draw(self, size: int, scale: ValueScale, generator: Generator) -> tuple[Tensor, ...]:
        """The inputs x, those of the critic, and the targets y, of so many stored steps."""
        drawn = Transitions(*self.buffer.sample(size, generator).split(self.sizes, dim=1))
        later = self.policy.standardised(drawn.later_features)
        noise = TARGET_NOISE * torch.randn(drawn.actions.shape, generator=generator)
        actions = (self.actor(later).tanh() + noise).clamp(-1, 1)
        values = self.target(torch.cat([later, actions], dim=1))
        x = self.policy.standardised(drawn.features)
        surpluses = drawn.rewards - (1 - drawn.discounts) * scale.level
        targets = surpluses / scale.unit + drawn.discounts * values
        return x, torch.cat([x, drawn.actions], dim=1), targets

    def step_critic(self, inputs: Tensor, targets: Tensor, learning_rate: float) -> Tensor:
        """Descend the sum of (Q - y)^2 / 2. Returns Q - y."""
        errors = self.critic(inputs) - targets
        self.critic.adam_step(errors, learning_rate)
        return errors

    def step_actor(self, x: Tensor, learning_rate: float) -> None:
        """With u = tanh(z), descend the sum of saturation_cost |z|^2 - Q(x, u)."""
        z = self.actor(x)
        u = z.tanh()
        m = u.shape[1]
        values = self.critic(torch.cat([x, u], dim=1))
        dq_du = self.critic.input_slopes(torch.ones_like(values))[:, -m:]
        self.actor.adam_step(2 * self.saturation_cost * z - dq_du * (1 - u * u), learning_rate)

    @torch.inference_mode()
    def update(self, played_steps: int, args: Args, generator: Generator) -> float:
        """Adam's steps of one update. Returns the critic's mean squared error."""
        assert args.learning_rate is not None
        if self.is_warming_up:
            return 0.0
        scale = self.standardise(generator)
        losses = []
        for _ in range(math.ceil(args.replay_ratio * played_steps / STEPS_PER_DRAW)):
            learning_rate = args.learning_rate * self.slowing
            drawn = self.draw(STEPS_PER_DRAW * args.minibatch, scale, generator)
            for x, inputs, y in zip(*(part.split(args.minibatch) for part in drawn), strict=True):
                errors = self.step_critic(inputs, y, learning_rate)
                self.steps += 1
                if self.steps % ACTOR_EVERY == 0:
                    self.step_actor(x, learning_rate)
            losses.append(errors.square().mean().item())
            self.target.weights.lerp_(self.critic.weights, TARGET_SHARE)
            share = STEPS_PER_DRAW / (AVERAGED_SHARE * self.steps)
            self.average.weights.lerp_(self.actor.weights, min(share, 1))
        return sum(losses) / len(losses)


@torch.inference_mode()
def rollout(run: ct_core.Run[Args], learners: list[TD3]) -> list[Episodes]:
    """Play a batch of episodes for each seed, with the actor and its noise."""
    envs = run.envs
    each = zip(learners, run.generators, strict=True)
    noises = [own.exploration(envs, run.args, generator) for own, generator in each]
    policy = learners[0].policy  # the seeds have the same features and the same clock
    clock = policy.units.scaled_times(envs.dt * torch.arange(len(envs.times) + 1))
    times = clock[None, :, None].expand(envs.copies, -1, 1)

    states = [envs.reset()]
    actions = torch.zeros(len(learners), envs.copies, len(envs.times), len(envs.u_nominal))
    sent = torch.zeros_like(actions[:, :, 0])
    for step in range(len(envs.times)):
        for seed, own in enumerate(learners):
            u = own.choose(states[-1][seed], times[:, step], noises[seed][step // own.hold])
            actions[seed, :, step] = u
            sent[seed] = plant_actions(u, own.policy.landmarks)
        states.append(envs.advance(sent))
        if envs.ended:
            break
    seen = times[:, : len(states)].expand(len(learners), -1, -1, -1)
    by_seed = Episodes(
        features=policy.features(torch.stack(states, dim=2), seen),
        actions=actions[:, :, : len(states) - 1],
        rewards=envs.rewards(),
        lengths=envs.played().sum(dim=2).long(),
        terminated=envs.terminated,
    )
    return [Episodes(*parts) for parts in zip(*by_seed, strict=True)]


def describe_plant(actors: Iterable[Actor], envs: ct_core.EnvBatch, args: Args) -> None:
    """Tell each seed's actor of the time, and of the actions that it may take."""
    for actor in actors:
        actor.units.duration.fill_(envs.horizon)
        actor.units.latest.fill_(envs.horizon if args.use_time and not envs.continuing else 0)
        actor.landmarks.copy_(action_landmarks(envs, actor.units.push, args))


def learn(run: ct_core.Run[Args]) -> None:
    """Train the seeds of `run`, which share their env steps."""
    args = run.args
    assert args.probes is not None
    learners = run.keep("learner", TD3)
    while run.training:
        with run.next_update():
            if run.envs.update < args.probes:
                ct_core.probe(run.networks, run.envs, run.generators, args.probes)
                describe_plant(run.actor, run.envs, args)
                continue
            if run.envs.update == 0:
                describe_plant(run.actor, run.envs, args)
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
