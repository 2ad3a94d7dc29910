"""SB3-Contrib's CrossQ (Bhatt and others, 2024), the peer that needs the fewest episodes.

docs/peers.md has the search that its defaults come from.
"""

from dataclasses import dataclass
from typing import Any

from sb3_contrib.crossq import CrossQ, MlpPolicy

import ct_core
from ct_peers import training
from ct_peers.flags import OffPolicyArgs
from ct_peers.interface import Actor

AGENT = "crossq"


@dataclass
class Args(OffPolicyArgs):
    """Train SB3-Contrib's CrossQ. The default is 1,000 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    num_envs: int = 4
    """copies of the env that step together"""
    policy_delay: int = 3
    """the critics' steps for each of the actor"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("policy_delay", 1, 1000)


def make_model(args: Args, envs: Any, **common: Any) -> CrossQ:
    return CrossQ(MlpPolicy, envs, policy_delay=args.policy_delay, **args.model_keywords, **common)


def make_actor(args: Args, sizes: ct_core.Sizes) -> Actor:
    return Actor.of_class(MlpPolicy, args, sizes)


NETWORKS = {"actor": make_actor}


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, one after the other. Returns each one's result."""
    return training.train(args, AGENT, make_model)


if __name__ == "__main__":
    ct_core.main(Args, train)
