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
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
import tyro
from torch import Tensor, nn

import ct_core
from ct_core.envs import make_problem, stored_problem, with_a_fresh_step
from ct_core.flags import check_weight_count
from ct_core.storage import ADJUSTABLE, ROLES, Checkpoint, Networks, RunFolder, stored_args
from ct_core.support import as_bad_input, flag, say
from ct_theory import quadrature
from custom_envs.sde.features import CONTROLLED_DIFFUSION, MERGED, OF_PLAIN_NOISE, WIENER

AGENT = Path(globals().get("__file__", "notebook")).stem  # so a copy has its own name

FEWEST_TO_ALIGN = 5  # inputs; with fewer, Sobol nodes are accurate in every direction
# The flags that say where and how a run is carried out, which --init-from does not take.
NOT_TAKEN = {*ADJUSTABLE, "exp_name", "runs_dir", "resume", "env_file", "init_from"} - {"episodes"}
NOT_TAKEN |= {"env_keys", "env_fingerprint", "seed_loop"}
WHY_IT_FAILS = (
    "So would a finite network: Algorithm 1 is not a policy gradient, and lowers the action "
    "wherever the state has been. To solve the problem, use ct_ac_martingale.py."
)


@dataclass
class Args(ct_core.CommonArgs):
    """Predict Algorithm 1's learning at infinite width. Here --width only sets two defaults.

    Defaults: eta = 1 / sqrt(width), episodes = 20 sqrt(width), and both alphas = 0.5 / d^2.
    """

    supports = OF_PLAIN_NOISE | {CONTROLLED_DIFFUSION, MERGED, WIENER}

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    init_from: Annotated[list[Path] | None, tyro.conf.arg(metavar="FOLDER...")] = None
    """seed folders of ct_ac_linearized.py: start from their initial functions, and take their
    seeds and other flags wherever these are left out; one folder may serve many seeds"""
    alpha_actor: float | None = None
    """the actor's step is eta * alpha_actor; None means 0.5 / d^2"""
    alpha_critic: float | None = None
    """the critic's step is eta * alpha_critic; None means 0.5 / d^2"""
    time_derivative: Literal["partial", "path"] = "partial"
    """dv/dt at a fixed state, or along the path as (v_{k+1} - v_k) / dt"""
    nodes: int | None = None
    """quadrature nodes, a power of 2; None means 64, 1024 or 4096 for 1, 2 or more inputs"""

    def __post_init__(self) -> None:
        given: object = self.init_from
        if isinstance(given, str | PathLike):
            given = [given]
        if isinstance(given, list | tuple):
            self.init_from = [Path(str(path)) for path in given]

    def validate(self) -> None:
        super().validate()
        if self.init_from is not None and not (isinstance(self.init_from, list) and self.init_from):
            raise ValueError("--init-from needs at least one seed folder")
        self.check_number("alpha_actor")
        self.check_number("alpha_critic")
        if self.nodes is not None:
            quadrature.checked_node_count("--nodes", self.nodes)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        """Those of ct_ac_linearized.py, whose curve this one predicts."""
        return self.filled_in(
            learning_rate=1 / math.sqrt(self.width),
            episodes=math.ceil(20 * math.sqrt(self.width)),
            alpha_actor=0.5 / sizes.state_dim**2,
            alpha_critic=0.5 / sizes.state_dim**2,
        )

    def weights_per_seed(self, sizes: ct_core.Sizes) -> tuple[str, int]:
        nodes = self.nodes or quadrature.default_node_count(sizes.state_dim + 1)
        return f"--nodes {nodes}", nodes * (6 * sizes.state_dim + sizes.action_dim + 6)


def layer_of(rule: quadrature.Rule, d: int) -> tuple[Tensor, Tensor]:
    """W = omega and C = sqrt(J) c, for a rule of J standard normal nodes."""
    W = rule.nodes / math.sqrt(d)
    C = (len(rule.weights) * rule.weights / 3) ** 0.5
    return torch.from_numpy(W).float(), torch.from_numpy(C).float()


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
        count = len(rule.weights)
        super().__init__(count)
        self.outputs = outputs
        W, C = (weights.repeat(len(seeds), 1, 1) for weights in layer_of(rule, d))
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
                W[:], C[:] = layer_of(rule, states.shape[-1])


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


def coupled(args: Args) -> Args:
    """The flags, completed from those of the --init-from runs once these are shown to fit."""
    with as_bad_input():
        args.validate()
    if args.init_from is None or args.resume is not None:
        return args
    paths = {path.resolve(): path for path in args.init_from}.values()
    with as_bad_input("--init-from"):
        runs = {path: stored_args(Args, RunFolder(path)) for path in paths}
        runs = dict(sorted(runs.items(), key=lambda run: run[1].seed))
        taken = flags_to_take(args, runs)
    first = next(iter(runs))
    if "env_id" not in args.requested():
        stored_problem(runs[first], first).env.close()  # its code may be a stranger's
    args = replace(args, **taken, init_from=list(runs))

    problem = make_problem(with_a_fresh_step(args))
    problem.env.close()
    for path in runs:
        with as_bad_input(f"--init-from {path}"):
            stored = finite_checkpoint(RunFolder(path))
            sizes = stored["state_dim"], stored["action_dim"]
            if sizes != problem.sizes:
                raise ValueError(f"its (d, m) is {sizes}, and this env's {tuple(problem.sizes)}")
            count = sum(tensor.numel() for role in ROLES for tensor in stored[role].values())
            check_weight_count(args, "its width", count)
    shown = [name for name in taken if name not in ("env_source", "env_step")]
    if shown:
        say(f"Taking from {first}: {', '.join(flag(n.removesuffix('_keywords')) for n in shown)}.")
    return args


def flags_to_take(args: Args, runs: dict[Path, Args]) -> dict[str, Any]:
    """Those that `args` leaves out, and that the finite runs did not have at their defaults."""
    first_path = next(iter(runs))
    first = replace(runs[first_path], num_seeds=len(runs))
    requested = args.requested()
    names = [item.name for item in fields(args) if item.name not in NOT_TAKEN]
    if "width" in requested and args.width != first.width:  # then it is meant to set these
        names = [name for name in names if name not in ("learning_rate", "episodes")]
    for offset, (path, run) in enumerate(runs.items()):
        expected = replace(first, seed=first.seed + offset, num_seeds=run.num_seeds)
        if any(getattr(run, name) != getattr(expected, name) for name in names):
            raise ValueError(
                f"{first_path} and {path} are not of one batch, which has consecutive seeds and "
                "the same flags"
            )
    stored = first.requested()
    taken = {name: getattr(first, name) for name in names if name in stored - requested}
    seeds = taken.get("seed", args.seed), taken.get("num_seeds", args.num_seeds)
    if len(runs) > 1 and seeds != (first.seed, len(runs)):
        raise ValueError("with several folders, it sets --seed and --num-seeds")
    if args.env_file is not None:
        taken.pop("env_file_keywords", None)
    return taken


def finite_checkpoint(folder: RunFolder) -> Checkpoint:
    """A checkpoint of section 5's tanh networks, whichever agent file trained them."""
    stored = folder.read_checkpoint()
    flags = folder.read_json(folder.config)
    if flags.get("scaling", "section5") != "section5":
        raise ValueError(f"the limit is that of --scaling section5, not {flags['scaling']}")
    if stored["roles"] != list(ROLES):
        raise ValueError("it has no actor and critic of ct_ac_linearized.py")
    probe = stored["probe"]
    with_time = torch.cat([probe["states"], probe["times"][None, :, None]], dim=-1)
    for role, x in (("actor", probe["states"]), ("critic", with_time)):
        if not is_finite_network(stored[role], x, probe[role], flags.get("network")):
            raise ValueError(f"its {role} is not a finite tanh network of ct_ac_linearized.py")
    return stored


def is_finite_network(state: dict[str, Tensor], x: Tensor, outputs: Tensor, kind: object) -> bool:
    """Whether equation 7, or equation 6 for a canonical network, gives these outputs at x."""
    if state.keys() != {"first_layer", "head", "displacement"}:
        return False
    W, D, C = (state[name] for name in ("first_layer", "displacement", "head"))
    if W.shape[1] != x.shape[-1]:
        return False
    if kind == "canonical":
        hidden = torch.tanh(x @ (W + D))
    else:
        hidden = torch.tanh(x @ W)
        hidden = hidden + (1 - hidden**2) * (x @ D)
    error = hidden @ C.mT / math.sqrt(W.shape[2]) - outputs
    return not error.abs().max() > 1e-3 * outputs.abs().max()


def copy_initial_functions(args: Args, seed: int, networks: Networks) -> None:
    """Make one seed's `networks` start from its finite run's, if there is one."""
    if args.init_from is None:
        return
    folder = RunFolder(args.init_from[0])
    if len(args.init_from) > 1:
        first_seed = folder.read_json(folder.config)["seed"]
        folder = RunFolder(args.init_from[seed - first_seed])
    stored = folder.read_checkpoint()
    for role, network in networks.items():
        network.initial_layer.data = stored[role]["first_layer"]
        network.initial_head.data = stored[role]["head"]


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds as one batch. Returns each one's result."""
    args = coupled(args)
    with ct_core.Run(args, AGENT, networks=NETWORKS, initialise=copy_initial_functions) as run:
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
