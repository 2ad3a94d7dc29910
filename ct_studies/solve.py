"""The command that finds a policy from a problem's equations, and stores it as a run."""

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import tyro

import ct_core
import custom_envs
from ct_core.nets import ControllerModule
from ct_core.support import as_bad_input, flag, say
from custom_envs.interfaces import plain_env
from custom_envs.solver import MAX_EFFORT, SUPPORTED, check_solvable

NAME = "solver"
NETWORKS: dict[str, Any] = {"actor": lambda args, sizes: ControllerModule(*sizes)}
OF_LEARNERS = "episodes", "width", "learning_rate", "cuda"


@dataclass
class Args(ct_core.CommonArgs):
    """Find the best policy from an env's equations, score it, and store it as a run."""

    supports = SUPPORTED
    has_a_thread_per_seed: ClassVar[bool] = True

    exp_name: str = NAME
    """the name of this experiment, used in the names of its run folders"""
    effort: float = 1.0
    """multiplies the solver's budget of work"""
    threads: int | None = None
    """the most processes over which the seeds are spread; None means one per core"""
    episodes: tyro.conf.Suppress[int | None] = 1  # which the policy plays, for the learning curve
    width: tyro.conf.Suppress[int] = 1
    learning_rate: tyro.conf.Suppress[float | None] = None
    cuda: tyro.conf.Suppress[bool] = False

    def validate(self) -> None:
        super().validate()
        self.check_number("effort", positive=True, at_most=MAX_EFFORT)
        for name in OF_LEARNERS:
            if getattr(self, name) != getattr(type(self), name):
                raise ValueError(f"the solver takes no {flag(name)}, but only --effort")

    def run(self) -> bool:
        return all(result.status != "diverged" for result in train(self))


def solve_each(envs: list[gym.Env[Any, Any]], run: ct_core.Run[Args]) -> None:
    def show(share: float) -> None:
        if not run.training:
            raise InterruptedError
        run.show(f"{share:.0%} of the budget")

    args = run.args
    while run.training:
        with contextlib.suppress(InterruptedError), run.next_update():
            for actor, seed in zip(run.actor, run.seeds, strict=True):
                # The report says it, if the limits cannot be kept.
                ignoring = warnings.catch_warnings(
                    action="ignore", category=custom_envs.ProblemWarning
                )
                with as_bad_input(f"cannot solve {args.env_id}"), ignoring:
                    found = custom_envs.solve(
                        envs[0], args.effort, seed, beta=args.beta, progress=show
                    )
                actor.controller = found.controller
                actor.bounds = found.bounds
            run.envs.play(run.actor)


def train(args: Args) -> list[ct_core.Result]:
    """Solve the problem with each of `args.num_seeds` seeds. Returns each one's result."""
    envs: list[gym.Env[Any, Any]] = []

    def take(env: gym.Env[Any, Any]) -> None:
        check_solvable(plain_env(env).simulator)
        envs.append(env)

    with ct_core.Run(args, NAME, networks=NETWORKS, check_env=take) as run:
        run.share_out(partial(solve_each, envs))
        results = run.finish()
    if any(result.summary["oracle_kind"] == "best_known" for result in results):
        say("The solver helped to find that yardstick. To see if it can do better, raise --effort.")
    return results
