"""The flow that predicts a stored run, from that run's own first functions."""

from collections.abc import Callable

import torch

import ct_theory
from ct_core import Result
from ct_core.nets import as_function
from ct_theory.flow.equations import Rule
from custom_envs.checks import Array

RULES: dict[str, Rule] = {
    "ct_ac_linearized": "printed",
    "ct_ac_infinite_width": "printed",
    "ct_ac_gradient": "gradient",
}


def predicted_flow(run: Result) -> ct_theory.Flow:
    """Under the limit's kernel, at the gradient times of its snapshots.

    Raises a ValueError that says why, if no flow describes the run.
    """
    flags = run.config
    if flags["agent"] not in RULES:
        raise ValueError(f"the flow's rules are not that of {flags['agent']}")
    if flags.get("scaling") == "mean-field" and flags["network"] == "canonical":
        raise ValueError("under mean-field scaling the kernel moves at any width")
    if flags.get("scaling") == "listing2" or flags.get("time_derivative") == "path":
        raise ValueError("the flow has neither --scaling listing2 nor --time-derivative path")
    if not run.snapshots or run.snapshots[0].update:
        raise ValueError("the run has no snapshot of its first policy")
    first_policy = run.snapshots[0].policy
    problem = run.problem()

    rule = RULES[flags["agent"]]
    return ct_theory.learning_flow(
        problem.env,
        rule=rule,
        alpha=flags["alpha_actor"],
        gradient_times=[flags["learning_rate"] * snapshot.update for snapshot in run.snapshots],
        start=lambda states: first_policy(states, 0.0),
        activation=flags.get("activation", "tanh"),
        depth=flags.get("depth", 1),
        alpha_critic=flags["alpha_critic"],
        critic_start=_first_critic(run, problem.sizes.state_dim) if rule == "printed" else None,
        beta=problem.beta,
    )


def _first_critic(run: Result, state_dim: int) -> Callable[[Array], Array]:
    """Training moves only the displacements, which start at zero."""
    critic = run.network("critic")
    for displacement in critic.parameters():
        torch.nn.init.zeros_(displacement)
    value = as_function(critic, state_dim, torch.device("cpu"))
    return lambda x: value(x[:, :-1], x[:, -1])
