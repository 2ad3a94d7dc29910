"""Stable-Baselines3's SAC. docs/peers.md has the search that its defaults come from."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.sac import SAC, MlpPolicy

import ct_core
from ct_peers import training
from ct_peers.flags import OffPolicyArgs
from ct_peers.interface import Actor

AGENT = "sac"


@dataclass
class Args(OffPolicyArgs):
    """Train Stable-Baselines3's SAC. The default is 1,000 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    num_envs: int = 16
    """copies of the env that step together"""
    learning_rate: float | None = 3e-3
    """Adam's step"""
    tau: float = 0.03
    """the share of the way to the critics that their slow copies move at each step"""

    def validate(self) -> None:
        super().validate()
        self.check_number("tau", at_most=1)


def make_model(args: Args, envs: Any, **common: Any) -> SAC:
    return SAC(MlpPolicy, envs, tau=args.tau, **args.model_keywords, **common)


def make_actor(args: Args, sizes: ct_core.Sizes) -> Actor:
    return Actor.of_class(MlpPolicy, args, sizes)


NETWORKS = {"actor": make_actor}


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, one after the other. Returns each one's result."""
    return training.train(args, AGENT, make_model)


if __name__ == "__main__":
    ct_core.main(Args, train)
