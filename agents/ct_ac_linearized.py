"""Algorithm 1 of "From Ticks to Flows", as printed, with the linearized networks of its section 5.

After each episode, with r_k the reward rate at t_k = k dt:

    delta_k = dv/dt(s_k, t_k) + r_k - beta v(s_k, t_k)
    critic += eta alpha_critic sum_k exp(-beta t_k) grad v(s_k, t_k) delta_k dt
    actor  += eta alpha_actor  sum_k exp(-beta t_k) grad pi(s_k)     delta_k dt

Use it to study the paper, not to solve a new problem, because the printed rule fails in three ways:

- It is not a policy gradient. The actor's update holds neither the control matrix nor the
  exploration noise, and as delta < 0 it lowers the action wherever the state has been. That is
  right for s0 = +1 and B = +1. With either sign flipped it drives the state away.
- It never stops pushing, so the return falls again if training goes on too long.
- Its critic does not learn the value, and hardly affects the actor.

docs/ct_ac_linearized.md has the measurements, and ct_ac_gradient.py is this file repaired.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

import ct_core
from custom_envs.sde.features import CONTROLLED_DIFFUSION, MERGED, OF_PLAIN_NOISE, WIENER

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "erf": torch.erf}

WHY_IT_FAILS = (
    "Algorithm 1 is not a policy gradient: it lowers the action wherever the state has been, "
    "whatever that does to the return. This helps only where a lower action is better, as with "
    "B > 0 and a positive start, and only until it overshoots. Many dimensions also need a large "
    "--width. To solve the problem, use ct_ac_martingale.py."
)


@dataclass
class Args(ct_core.CommonArgs):
    """Train the paper's Algorithm 1 with linearized wide networks.

    Defaults: eta = 1 / sqrt(width), episodes = 20 sqrt(width), and both alphas = 0.5 / d^2.
    """

    supports = OF_PLAIN_NOISE | {CONTROLLED_DIFFUSION, MERGED, WIENER}

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    alpha_actor: float | None = None
    """the actor's step is eta * alpha_actor; None means 0.5 / d^2"""
    alpha_critic: float | None = None
    """the critic's step is eta * alpha_critic; None means 0.5 / d^2"""
    activation: Literal["tanh", "relu", "erf"] = field(default="tanh", kw_only=True)
    """phi; only tanh runs on the fused backend"""
    network: Literal["linearized", "canonical"] = "linearized"
    """equation 7, or the two-layer network of equation 6 that it expands (torch backend only)"""
    scaling: Literal["section5", "listing2"] = "section5"
    """how the weights are drawn; with Listing 2's, learning is about width times slower"""
    time_derivative: Literal["partial", "path"] = "partial"
    """dv/dt at a fixed state, or along the path as (v_{k+1} - v_k) / dt"""

    def validate(self) -> None:
        super().validate()
        self.check_number("alpha_actor")
        self.check_number("alpha_critic")

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return self.filled_in(
            learning_rate=1 / math.sqrt(self.width),
            # Curves of all widths coincide in gradient time, eta * updates. This fixes its end.
            episodes=math.ceil(20 * math.sqrt(self.width)),
            # A step moves the action by kernel * delta, and each of the two grows as d.
            alpha_actor=0.5 / sizes.state_dim**2,
            alpha_critic=0.5 / sizes.state_dim**2,
        )


class TwoLayerNetwork(ct_core.Network):
    """f(x) = n^(-1/2) sum_k C_k [phi(W_k.x) + (D_k.x) phi'(W_k.x)], for each seed (equation 7).

    W and C are frozen. D is the first layer's displacement from W, stored apart because W + D would
    lose small steps in float32.
    """

    first_layer: Tensor  # W, (seeds, inputs, n)
    head: Tensor  # C, (seeds, outputs, n)

    def __init__(self, args: Args, first_layer: Tensor, head: Tensor) -> None:
        super().__init__(args.width)
        self.activation = ACTIVATIONS[args.activation]
        self.linearized = args.network == "linearized"
        self.register_buffer("first_layer", first_layer)
        self.register_buffer("head", head)
        self.displacement = nn.Parameter(torch.zeros_like(first_layer))

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        initial = x @ self.first_layer
        change = x @ self.displacement
        if self.linearized:
            hidden, slope = ct_core.value_and_slope(self.activation, initial)
            hidden = hidden + slope * change
        else:
            hidden = self.activation(initial + change)
        output = hidden @ self.head.mT / math.sqrt(self.width)
        return output


class Actor(TwoLayerNetwork):
    """The deterministic policy pi(s). The env clips the action and adds the exploration noise."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d, m = sizes
        n = args.width
        W = ct_core.initial_weights(seeds, "actor W", lambda rng: rng.normal(size=(d, n)))
        C = ct_core.initial_weights(seeds, "actor C", lambda rng: rng.uniform(-1, 1, (m, n)))
        if args.scaling == "section5":
            super().__init__(args, W / math.sqrt(d), C)
        else:
            super().__init__(args, W / d, C / math.sqrt(n))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        return states


class Critic(TwoLayerNetwork):
    """The value estimate v(s, t)."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d = sizes.state_dim
        n = args.width
        W = ct_core.initial_weights(seeds, "critic W", lambda rng: rng.normal(size=(d + 1, n)))
        if args.scaling == "section5":
            C = ct_core.initial_weights(seeds, "critic C", lambda rng: rng.uniform(-1, 1, (1, n)))
            super().__init__(args, W / math.sqrt(d), C)
        else:
            C = ct_core.initial_weights(seeds, "critic C", lambda rng: rng.normal(size=(1, n)))
            super().__init__(args, W / (d + 1), C / math.sqrt(n))

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        clock = times.expand(states.shape[:-1])[..., None]
        return torch.cat([states, clock], dim=-1)

    def value_and_rate(self, states: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """v and its partial derivative dv/dt, each (seeds, steps)."""
        # x is affine in t, so dx/dt is the change of x from t = 0 to t = 1.
        origin = states.new_zeros(1, 2, states.shape[-1])
        start, end = self.inputs(origin, times.new_tensor([0, 1]))[0]
        value, rate = self.output_and_derivative(self.inputs(states, times), end - start)
        return value[..., 0], rate[..., 0]


NETWORKS = {"actor": Actor, "critic": Critic}
FLOW = "printed"  # the rule that predicts a run: change it if you change the update


class Episode(NamedTuple):
    """One episode of each seed."""

    states: Tensor  # (seeds, steps, d), each before its step
    reward_rates: Tensor  # (seeds, steps); the last one includes the terminal reward / dt
    played: Tensor  # (seeds, steps): 0 after an episode that ended early
    times: Tensor  # (steps,)
    dt: float


def rollout(envs: ct_core.EnvBatch, actor: Actor) -> Episode:
    """Lines 3 to 8 of Algorithm 1. The env clips each action, and adds the exploration noise."""
    states = envs.play(actor)  # (seeds, 1, steps, d)
    reward_rates = envs.rewards() / envs.dt
    return Episode(states[:, 0], reward_rates[:, 0], envs.played()[:, 0], envs.times, envs.dt)


def td_error(critic: Critic, episode: Episode, args: Args) -> Tensor:
    """delta = dv/dt + r - beta v (line 10), of shape (seeds, steps)."""
    value, value_rate = critic.value_and_rate(episode.states, episode.times)
    if args.time_derivative == "path":
        after_the_end = torch.zeros_like(value[:, :1])  # v(., T) = 0, as in Lemma 4.2
        value_rate = (value * episode.played).diff(dim=1, append=after_the_end) / episode.dt
    return (value_rate + episode.reward_rates - args.beta * value) * episode.played


@torch.no_grad()
def update(actor: Actor, critic: Critic, episode: Episode, args: Args) -> Tensor:
    """One plain SGD step of both networks along equation 5 (lines 10 to 12). Returns delta."""
    delta = td_error(critic, episode, args)
    integrand = torch.exp(-args.beta * episode.times) * delta * episode.dt
    for network, alpha in ((critic, args.alpha_critic), (actor, args.alpha_actor)):
        assert args.learning_rate is not None
        assert alpha is not None
        # One coefficient for all outputs: the actor's gradient is summed over its components.
        coefficients = args.learning_rate * alpha * integrand[..., None]
        network.ascend(network.inputs(episode.states, episode.times), coefficients)
    return delta


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    with ct_core.Run(args, AGENT, networks=NETWORKS) as run:
        while run.training:
            with run.next_update():
                episode = rollout(run.envs, run.actor)
                delta = update(run.actor, run.critic, episode, run.args)
                run.log(td_error=delta.abs())
        return run.finish(if_worse_than_zero=WHY_IT_FAILS)


if __name__ == "__main__":
    ct_core.main(Args, train)
