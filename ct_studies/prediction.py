"""The flow that predicts a stored run, and how well it does."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import ct_theory
from ct_core import Result
from ct_core.envs import Problem
from ct_core.nets import as_function
from custom_envs.checks import Array
from custom_envs.interfaces import SameEpisodes

GAP_MOMENTS = 6  # snapshots at which a run is set against its flow
GAP_EPISODES = 256
LARGEST_GAP = 0.1  # the built-in agents' mean gaps are below half of that from width 1,024 on


def predicted_flow(run: Result) -> ct_theory.Flow:
    """From the run's own first functions, under the limit's kernel, at its snapshots' times.

    Raises a ValueError that says why, if no flow describes the run.
    """
    problem = run.problem()
    flow_of = _solver_for(run, problem)
    if not run.snapshots or run.snapshots[0].update:
        raise ValueError("the run has no snapshot of its first policy")
    first_policy = run.snapshots[0].policy
    return flow_of(
        gradient_times=[snapshot.gradient_time for snapshot in run.snapshots],
        start=lambda states: first_policy(states, 0.0),
        critic_start=_first_critic(run, problem) if run.flow_rule == "printed" else None,
    )


def predicted_band(run: Result, gradient_times: Array, starts: int) -> Array:
    """The (2, N) returns between which 90% of the seeds lie, if they train as the run did."""
    flow_of = _solver_for(run, run.problem())
    return flow_of(gradient_times=gradient_times, starts=starts).band(0.9)


def _solver_for(run: Result, problem: Problem) -> Callable[..., ct_theory.Flow]:
    flags = run.config
    if run.flow_rule is None:
        raise ValueError(f"the file of {flags['agent']} names no rule as FLOW")
    if flags.get("scaling") == "mean-field" and flags["network"] == "canonical":
        raise ValueError("under mean-field scaling the kernel moves at any width")
    if flags.get("scaling") == "listing2" or flags.get("time_derivative") == "path":
        raise ValueError("the flow has neither --scaling listing2 nor --time-derivative path")
    return partial(
        ct_theory.learning_flow,
        problem.env,
        rule=run.flow_rule,
        alpha=flags.get("alpha_actor", 1.0),
        activation=flags.get("activation", "tanh"),
        depth=flags.get("depth", 1),
        alpha_critic=flags.get("alpha_critic"),
        beta=problem.beta,
        flags=flags,
    )


def gap(run: Result, problem: Problem, flow: ct_theory.Flow) -> float:
    """The relative difference in J between the run's policies and the flow's, after the first.

    Both play the same episodes. Raises a ValueError if the run plainly does not follow the flow.
    """
    episodes = SameEpisodes(problem.env, problem.beta, GAP_EPISODES, 0)
    last = len(run.snapshots) - 1
    indices = np.unique(np.linspace(0, last, GAP_MOMENTS + 1)[1:].round().astype(int))

    def earned(policy: Callable[..., Array]) -> float:
        return float(episodes.evaluate(policy).returns.mean())

    learned = [earned(run.snapshots[index].policy) for index in indices]
    predicted = [earned(flow.policy(own)) for own in flow.gradient_times[indices]]
    size = np.abs([learned, predicted]).max(axis=0).sum()
    share = float(np.abs(np.subtract(learned, predicted)).sum() / (size or 1))
    if not share <= LARGEST_GAP:
        raise ValueError(
            f"its returns are {share:.0%} off those of its agent's FLOW. The network may be too "
            "narrow, or an edited copy trained it: give that its own FLOW, and pass --agent-file"
        )
    return share


def _first_critic(run: Result, problem: Problem) -> Callable[[Array], Array]:
    """Training moves only the displacements, which start at zero."""
    critic = run.network("critic")
    for displacement in critic.parameters():
        torch.nn.init.zeros_(displacement)
    value = as_function(critic, problem.sizes.state_dim, torch.device("cpu"))
    return lambda x: value(x[:, :-1], x[:, -1])
