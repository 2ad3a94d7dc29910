"""Algorithm 1 of "From Ticks to Flows" in the limit of infinite width: the theory's curve.

As the width n grows, a network's initial function becomes a Gaussian process, and a gradient step
sum_l grad f(x_l) w_l moves it by sum_l K(x, x_l) w_l, with a kernel that is no longer random:

    K(x, y) = (x.y) 1/3 E[tanh'(W.x) tanh'(W.y)],        W ~ N(0, I / d)

Keeping every x_l would make each episode dearer than the last. Instead the expectation is a
quadrature with nodes omega_j and weights p_j. With c_j = sqrt(p_j / 3) and z_j ~ N(0, 1):

    f(x) = sum_j c_j [z_j tanh(omega_j.x) + (theta_j.x) tanh'(omega_j.x)]

and a gradient step on theta is that kernel step. The update is that of ct_ac_linearized.py, with
its failures. docs/ct_ac_infinite_width.md shows how fast networks approach this limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

import ct_core
from ct_coupling import CoupledArgs
from ct_theory import quadrature

AGENT = Path(__file__).stem

FEWEST_TO_ALIGN = 5  # inputs; with fewer, Sobol nodes are accurate in every direction
WHY_IT_FAILS = (
    "So would a finite network: Algorithm 1 is not a policy gradient, and lowers the action "
    "wherever the state has been. To solve the problem, use ct_ac_martingale.py."
)


@dataclass
class Args(CoupledArgs):
    """Predict Algorithm 1's learning at infinite width. Here --width only sets two defaults.

    Defaults: eta = 1 / sqrt(width), episodes = 20 sqrt(width), and both alphas = 0.5 / d^2.
    """

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    alpha_actor: float | None = None
    """the actor's step is eta * alpha_actor; None means 0.5 / d^2"""
    alpha_critic: float | None = None
    """the critic's step is eta * alpha_critic; None means 0.5 / d^2"""
    time_derivative: Literal["partial", "path"] = "partial"
    """dv/dt at a fixed state, or along the path as (v_{k+1} - v_k) / dt"""
    nodes: int | None = None
    """quadrature nodes, a power of 2; None means 64, 1024 or 4096 for 1, 2 or more inputs"""

    def validate(self) -> None:
        super().validate()
        self.check_number("alpha_actor")
        self.check_number("alpha_critic")
        if self.nodes is not None:
            quadrature.checked_node_count("--nodes", self.nodes)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        rule: dict[str, Any] = {  # that of ct_ac_linearized.py, whose curve this one predicts
            "learning_rate": 1 / math.sqrt(self.width),
            "episodes": math.ceil(20 * math.sqrt(self.width)),
            "alpha_actor": 0.5 / sizes.state_dim**2,
            "alpha_critic": 0.5 / sizes.state_dim**2,
        }
        return replace(self, **{name: rule[name] for name in rule if getattr(self, name) is None})

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        nodes = self.nodes or quadrature.default_node_count(sizes.state_dim + 1)
        return f"--nodes {nodes}", nodes * (6 * sizes.state_dim + sizes.action_dim + 6)


class InfiniteNetwork(ct_core.Network):
    """The initial function plus the learned one, for each seed, each written as a network's layer:

        f(x) = n0^(-1/2) sum_k C0_k tanh(W0_k.x) + J^(-1/2) sum_j C_j (D_j.x) tanh'(W_j.x)

    So W = omega, D = theta and C = sqrt(J) c. W0 = omega and C0 = C z draw the Gaussian process,
    unless --init-from puts a finite network's W and C in their place.

    Each output has its own z. They share theta, because Algorithm 1 gives each the same step: a
    rule that does not needs a theta for each output.
    """

    includes_initial_function = False  # in the layer that trains
    initial_layer: Tensor  # W0, (seeds, inputs, n0)
    initial_head: Tensor  # C0, (seeds, outputs, n0)
    first_layer: Tensor  # W, (seeds, inputs, J)
    head: Tensor  # C, (seeds, 1, J)

    def __init__(
        self, name: str, rule: quadrature.Rule, d: int, outputs: int, seeds: Sequence[int]
    ) -> None:
        super().__init__(count := len(rule.weights))
        self.outputs = outputs
        W, C = (
            torch.tensor(array, dtype=torch.float32, device="cpu").repeat(len(seeds), 1, 1)
            for array in (rule.nodes / math.sqrt(d), (count * rule.weights / 3) ** 0.5)
        )
        z = ct_core.initial_weights(
            seeds, f"{name} z", lambda rng: rng.normal(size=(outputs, count))
        )
        self.register_buffer("initial_layer", W.clone())
        self.register_buffer("initial_head", C * z)
        self.register_buffer("first_layer", W)
        self.register_buffer("head", C)
        self.displacement = nn.Parameter(torch.zeros_like(W))

    def forward(self, x: Tensor) -> Tensor:
        """(seeds, points, inputs) -> (seeds, points, outputs)."""
        initial = torch.tanh(x @ self.initial_layer) @ self.initial_head.mT
        slope = 1 - torch.tanh(x @ self.first_layer) ** 2
        learned = (slope * (x @ self.displacement)) @ self.head.mT
        return initial / math.sqrt(self.initial_head.shape[-1]) + learned / math.sqrt(self.width)

    def align(self, states: Tensor, times: Tensor) -> None:
        """Before anything is learned, put the nodes where they serve each seed's episode best.

        No rule is accurate everywhere in many dimensions. But from a fixed start, a run's states
        stay near one line.
        """
        x = self.inputs(states, times).double().numpy(force=True)
        for W, C, points in zip(self.first_layer, self.head, x, strict=True):
            if len(W) >= FEWEST_TO_ALIGN:
                rule = quadrature.axial_rule(points, self.width)
                W.copy_(torch.from_numpy(rule.nodes / math.sqrt(states.shape[-1])))
                C.copy_(torch.from_numpy((self.width * rule.weights / 3) ** 0.5))


class Actor(InfiniteNetwork):
    """The deterministic policy pi(s). The env clips the action and adds the exploration noise."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d, m = sizes
        super().__init__("actor", quadrature.gaussian_rule(d, args.nodes), d, m, seeds)

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        return states


class Critic(InfiniteNetwork):
    """The value estimate v(s, t)."""

    def __init__(self, args: Args, sizes: ct_core.Sizes, seeds: Sequence[int]) -> None:
        d = sizes.state_dim
        super().__init__("critic", quadrature.gaussian_rule(d + 1, args.nodes), d, 1, seeds)

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        return torch.cat([states, times.expand(states.shape[:-1])[..., None]], dim=-1)

    def value_and_rate(self, states: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """v and its partial derivative dv/dt, each (seeds, steps)."""
        # x is affine in t, so dx/dt is the change of x from t = 0 to t = 1.
        ends = self.inputs(states.new_zeros(1, 2, states.shape[-1]), times.new_tensor([0, 1]))[0]
        value, rate = self.output_and_derivative(self.inputs(states, times), ends[1] - ends[0])
        return value[..., 0], rate[..., 0]


NETWORKS = {"actor": Actor, "critic": Critic}


class Episode(NamedTuple):
    """One episode of each seed."""

    states: Tensor  # (seeds, steps, d), each before its step
    reward_rates: Tensor  # (seeds, steps); the last one includes the terminal reward / dt
    times: Tensor  # (steps,)
    dt: float
    played: Tensor | float = 1.0  # (seeds, steps): 0 after an episode that ended early


@ct_core.compiled_while_unedited
def interact(envs: ct_core.EnvBatch, actor: Actor) -> Tensor:
    """Lines 3 to 8 of Algorithm 1. The env clips each action, and adds the exploration noise."""
    states = []
    state = envs.reset()  # (seeds, 1, d)
    for time in envs.times:
        states.append(state)
        state = envs.advance(actor.output(actor.inputs(state, time)))
    return torch.stack(states, 2)


def rollout(envs: ct_core.EnvBatch, actor: Actor) -> Episode:
    states = interact(envs, actor)
    reward_rates = envs.rewards()[:, 0] / envs.dt
    return Episode(states[:, 0], reward_rates, envs.times, envs.dt, envs.played()[:, 0])


def td_error(critic: Critic, episode: Episode, args: Args) -> Tensor:
    """delta = dv/dt + r - beta v (line 10), of shape (seeds, steps)."""
    value, value_rate = critic.value_and_rate(episode.states, episode.times)
    if args.time_derivative == "path":
        after_the_end = torch.zeros_like(value[:, :1])  # v(., T) = 0, as in Lemma 4.2
        value_rate = (value * episode.played).diff(dim=1, append=after_the_end) / episode.dt
    return (value_rate + episode.reward_rates - args.beta * value) * episode.played


@torch.no_grad()
def update(actor: Actor, critic: Critic, episode: Episode, args: Args) -> Tensor:
    """f += sum_l K(., x_l) w_l for both networks: the limit of lines 10 to 12. Returns delta."""
    delta = td_error(critic, episode, args)
    integrand = torch.exp(-args.beta * episode.times) * delta * episode.dt
    for network, alpha in ((critic, args.alpha_critic), (actor, args.alpha_actor)):
        assert args.learning_rate is not None
        assert alpha is not None
        # w_l. The gradient is summed over the outputs, and so meets their shared theta in each.
        coefficients = args.learning_rate * alpha * integrand[..., None] / network.outputs
        network.ascend(network.inputs(episode.states, episode.times), coefficients)
    return delta


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    initialise = Args.copy_initial_functions
    with ct_core.Run(args.coupled(), AGENT, networks=NETWORKS, initialise=initialise) as run:
        while run.training:
            with run.next_update():
                episode = rollout(run.envs, run.actor)
                if run.envs.update == 0 and run.envs.has_fixed_start:
                    run.actor.align(episode.states, episode.times)
                    run.critic.align(episode.states, episode.times)
                delta = update(run.actor, run.critic, episode, run.args)
                run.log(td_error=delta.abs())
        return run.finish(if_worse_than_zero=WHY_IT_FAILS)


if __name__ == "__main__":
    ct_core.main(Args, train)
