"""Algorithm 1 of "From Ticks to Flows", repaired: plain SGD on the true policy gradient.

The env adds white noise b to each action. How the rewards that follow vary with b tells how they
depend on the action, with no model. After a batch of episodes, with G_k the reward to go from t_k:

    A_k     = G_k - v(s_k, t_k)
    critic += eta alpha_critic E sum_k exp(-beta t_k) grad v(s_k, t_k) A_k dt
    actor  += eta alpha_actor  E sum_k exp(-beta t_k) grad pi(s_k)' w_k dt
    w_k     = (dr/da)_k + A_k b_k / exp_noise^2,        and 0 where the action is clipped

The mean of w is dr/da + h' dv/ds for the policy's true value, whatever the critic. So the actor's
mean step is eta alpha_actor grad J, and `ct_theory.learning_flow` predicts the whole run.

There are no safeguards, and so the step must suit the problem's units: docs/ct_ac_gradient.md says
how to choose it.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

import ct_core
from ct_core.envs import check_white_noise
from ct_theory import Now
from custom_envs.sde.features import OF_PLAIN_NOISE

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "erf": torch.erf}
KERNEL_EVERY = 20  # updates from one measurement of the actor's kernel to the next
KERNEL_POINTS = 8  # states of an episode on which it is measured

WHAT_TO_TRY = (
    "Its steps are proportional to the rewards and to the states, and may be too long for this "
    "problem. Try a smaller --alpha-actor or a larger --batch-size. ct_ac_martingale.py finds its "
    "step itself."
)


@dataclass
class Args(ct_core.CommonArgs):
    """Train a policy gradient by plain SGD, with wide networks and a critic as the baseline.

    Defaults: eta = 1 / sqrt(width), 100 sqrt(width) updates, and both alphas = 1 / d.
    """

    supports = OF_PLAIN_NOISE
    needs_exploration_noise: ClassVar[bool] = True

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    batch_size: int = 8
    """episodes per seed for each update"""
    alpha_actor: float | None = None
    """the actor's step is eta * alpha_actor; None means 1 / d"""
    alpha_critic: float | None = None
    """the critic's step is eta * alpha_critic; None means 1 / d"""
    activation: Literal["tanh", "relu", "erf"] = "tanh"
    """phi; only one linearized tanh layer runs on the fused backend"""
    depth: int = 1
    """the number of hidden layers, each of --width units"""
    network: Literal["linearized", "canonical"] = "linearized"
    """the first-order expansion in the weights, or the real network"""
    scaling: Literal["ntk", "mean-field"] = "ntk"
    """a wide real network keeps its first kernel under ntk, and learns features under mean-field"""

    @property
    def episodes_per_update(self) -> int:
        return self.batch_size

    def validate(self) -> None:
        super().validate()
        self.check_integer("batch_size", 1, 2**16)
        self.check_integer("depth", 1, 64)
        self.check_number("alpha_actor")
        self.check_number("alpha_critic")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return self.filled_in(
            learning_rate=1 / math.sqrt(self.width),
            # Curves of all widths coincide in gradient time, eta * updates. This fixes its end.
            episodes=math.ceil(100 * math.sqrt(self.width)) * self.batch_size,
            # A step moves a function by kernel * signal, and the kernel grows as d.
            alpha_actor=1 / sizes.state_dim,
            alpha_critic=1 / sizes.state_dim,
        )

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        cause, of_one_layer = super().weights_per_seed(sizes)
        inner = 4 * (self.depth - 1) * self.width**2  # W and D of both networks
        return f"{cause} at --depth {self.depth}", of_one_layer + inner


class InnerLayer(nn.Module):
    """A hidden layer after the first: W ~ N(0, 1) and its displacement D, each (seeds, n, n)."""

    weights: Tensor

    def __init__(self, name: str, n: int, seeds: Sequence[int]) -> None:
        super().__init__()
        W = ct_core.initial_weights(seeds, name, lambda rng: rng.normal(size=(n, n)))
        self.register_buffer("weights", W)
        self.displacement = nn.Parameter(torch.zeros_like(W))


class WideNetwork(ct_core.Network):
    """f(x) = C.h_L / (gamma sqrt(n)), for each seed, with the hidden layers

        h_1 = phi((W_1 + gamma D_1) x)        h_l = phi((W_l + gamma D_l) h_{l-1} / sqrt(n))

    or the first-order expansion of that in D. W and the head C are frozen. D is stored apart
    because W + D would lose small steps in float32.

    gamma is 1 under NTK scaling, and sqrt(n) under mean-field scaling. The first kernel is the same
    for both, but the weights then move sqrt(n) times as far, and so change the features.
    """

    first_layer: Tensor  # W_1, (seeds, inputs, n)
    head: Tensor  # C, (seeds, outputs, n)
    inner_layers: Any  # an `InnerLayer` for each hidden layer after the first

    def __init__(
        self, args: Args, name: str, d: int, inputs: int, outputs: int, seeds: Sequence[int]
    ) -> None:
        super().__init__(args.width)
        n = args.width
        self.activation = ACTIVATIONS[args.activation]
        self.linearized = args.network == "linearized"
        self.gamma = 1.0 if args.scaling == "ntk" else math.sqrt(n)
        W = ct_core.initial_weights(seeds, f"{name} W", lambda rng: rng.normal(size=(inputs, n)))
        C = ct_core.initial_weights(
            seeds, f"{name} C", lambda rng: rng.uniform(-1, 1, (outputs, n))
        )
        self.register_buffer("first_layer", W / math.sqrt(d))
        self.register_buffer("head", C)
        self.displacement = nn.Parameter(torch.zeros_like(W))
        self.inner_layers = nn.ModuleList(
            InnerLayer(f"{name} W{layer}", n, seeds) for layer in range(2, args.depth + 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        hidden = self.expanded_features(x) if self.linearized else self.features(x)
        return hidden @ self.head.mT / (self.gamma * math.sqrt(self.width))

    def features(self, x: Tensor) -> Tensor:
        """h_L."""
        hidden = self.activation(x @ self.first_layer + self.gamma * x @ self.displacement)
        for layer in self.inner_layers:
            x = hidden / math.sqrt(self.width)
            hidden = self.activation(x @ layer.weights + self.gamma * x @ layer.displacement)
        return hidden

    def expanded_features(self, x: Tensor) -> Tensor:
        """h_L at D = 0, plus its change to first order in D."""
        hidden, slope = ct_core.value_and_slope(self.activation, x @ self.first_layer)
        change = slope * (x @ self.displacement)
        for layer in self.inner_layers:
            x = hidden / math.sqrt(self.width)
            change_of_x = change / math.sqrt(self.width)
            hidden, slope = ct_core.value_and_slope(self.activation, x @ layer.weights)
            change = slope * (x @ layer.displacement + change_of_x @ layer.weights)
        return hidden + self.gamma * change


class Actor(WideNetwork):
    """The deterministic policy pi(s). The env clips the action and adds the exploration noise."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d, m = sizes
        super().__init__(args, "actor", d, inputs=d, outputs=m, seeds=seeds)

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        return states


class Critic(WideNetwork):
    """The baseline v(s, t). Without its constant input it would be odd, and a value is not."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d = sizes.state_dim
        super().__init__(args, "critic", d, inputs=d + 2, outputs=1, seeds=seeds)

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        clock = times.expand(states.shape[:-1])[..., None]
        return torch.cat([states, clock, torch.ones_like(clock)], dim=-1)


NETWORKS = {"actor": Actor, "critic": Critic}


def plain_gradient(now: Now) -> ArrayLike:
    """d pi / d tau for a wide actor. It predicts a run, so change it if you change the update."""
    return now.gradient


FLOW = plain_gradient


class Batch(NamedTuple):
    """The episodes of one update. Each tensor but the last is (seeds, episodes, steps, size)."""

    states: Tensor  # each before its step
    rewards: Tensor  # the last one includes the terminal reward
    scores: Tensor  # b / exp_noise^2
    reward_slopes: Tensor  # dr/da
    is_free: Tensor  # whether a change of the action would reach the plant
    played: Tensor  # 0 after an episode that ended early
    times: Tensor  # (steps,)
    dt: float


def rollout(envs: ct_core.EnvBatch, actor: Actor) -> Batch:
    """Play a batch. The env clips each action, and adds the exploration noise."""
    states, actions, _ = envs.play_dithered(actor)
    scores = envs.info("exploration_noise") / envs.exp_noise**2
    if envs.noise_precedes_clip:  # the rewards are those of clip(a + b), so A b tells it all
        reward_slopes = torch.zeros_like(scores)
        is_free = torch.ones_like(scores, dtype=torch.bool)
    else:
        reward_slopes = envs.info("reward_action_gradient")
        is_free = actions == envs.clip(actions)
    rewards = envs.rewards()[..., None]
    played = envs.played()[..., None]
    return Batch(states, rewards, scores, reward_slopes, is_free, played, envs.times, envs.dt)


def inputs_of(network: WideNetwork, states: Tensor, times: Tensor) -> Tensor:
    """x at all the steps of a batch, of shape (seeds, episodes x steps, inputs)."""
    return network.inputs(states, times).flatten(1, 2)


def advantages(critic: Critic, batch: Batch, beta: float) -> Tensor:
    """exp(-beta t_k) A_k, of shape (seeds, episodes, steps, 1)."""
    discounts = torch.exp(-beta * batch.times)[:, None]
    to_go = (discounts * batch.rewards).flip(2).cumsum(dim=2).flip(2)
    values = critic.output(inputs_of(critic, batch.states, batch.times)).view_as(to_go)
    return (to_go - discounts * values) * batch.played


def less_the_others(advantage: Tensor) -> Tensor:
    """Each episode's, less the mean of the others' at the same step.

    That removes the critic's lag, which b / exp_noise^2 would magnify. It adds no bias, as the
    other episodes do not depend on this one's noise.
    """
    others = max(advantage.shape[1] - 1, 1)
    return advantage - (advantage.sum(dim=1, keepdim=True) - advantage) / others


@torch.no_grad()
def update(actor: Actor, critic: Critic, batch: Batch, args: Args) -> Tensor:
    """One plain SGD step of both networks. Returns exp(-beta t) A."""
    advantage = advantages(critic, batch, args.beta)
    discounts = torch.exp(-args.beta * batch.times)[:, None]
    slopes = discounts * batch.reward_slopes + less_the_others(advantage) * batch.scores
    for network, alpha, integrand in (
        (critic, args.alpha_critic, advantage),
        (actor, args.alpha_actor, slopes * batch.is_free),
    ):
        assert args.learning_rate is not None
        assert alpha is not None
        coefficients = args.learning_rate * alpha * integrand * batch.dt / args.batch_size
        network.ascend(inputs_of(network, batch.states, batch.times), coefficients.flatten(1, 2))
    return advantage


def tangent_kernel(actor: Actor, x: Tensor) -> Tensor:
    """K(x_i, x_j) = grad f(x_i).grad f(x_j) for the actions' sum f: (seeds, points, points)."""
    one = x.new_ones(len(x), 1, 1)
    rows = []
    for point in x.split(1, dim=1):
        gradients = actor.weight_gradient(point, one)
        rows.append(torch.cat([gradient.flatten(1) for gradient in gradients], dim=1))
    jacobian = torch.stack(rows, dim=1).double()
    return jacobian @ jacobian.mT


def kernel_change(actor: Actor, batch: Batch) -> Tensor:
    """|K - K_0| / |K_0| along the batch's first episode, for each seed."""
    if actor.linearized:
        return batch.times.new_zeros(len(batch.states))
    stride = math.ceil(len(batch.times) / KERNEL_POINTS)
    x = actor.inputs(batch.states[:, 0, ::stride], batch.times[::stride])
    expansion = copy.copy(actor)
    expansion.linearized = True  # which has the first kernel for ever
    first = tangent_kernel(expansion, x)
    change = tangent_kernel(actor, x) - first
    sizes: Tensor = torch.stack([change, first]).norm(dim=(2, 3))
    return sizes[0] / sizes[1].clamp(min=torch.finfo().tiny)  # K is 0 at s = 0


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS, check_env=check_white_noise) as run:
        while run.training:
            with run.next_update():
                batch = rollout(run.envs, run.actor)
                advantage = update(run.actor, run.critic, batch, run.args)
                run.log(advantage=advantage.abs())
                updates = run.envs.update + 1
                if updates % KERNEL_EVERY == 0 or updates == run.args.updates:
                    run.log(kernel_change=kernel_change(run.actor, batch))
        return run.finish(if_worse_than_zero=WHAT_TO_TRY)


if __name__ == "__main__":
    ct_core.main(Args, train)
