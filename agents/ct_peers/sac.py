"""Stable-Baselines3's SAC, with the settings that RL Baselines3 Zoo publishes for Pendulum-v1.

The discount is the problem's own, gamma = exp(-beta dt), unless --gamma replaces it.
"""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.sac import SAC, MlpPolicy

import ct_core
from ct_peers import training

AGENT = "sac"


@dataclass
class Args(training.PeerArgs):
    """Train Stable-Baselines3's SAC. The default is 1,000 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 256
    """the units in each of the two hidden layers"""


def make_model(args: Args, envs: Any, **common: Any) -> SAC:
    assert args.learning_rate is not None
    layers = {"net_arch": [args.width] * 2}
    return SAC(MlpPolicy, envs, args.learning_rate, policy_kwargs=layers, **common)


def make_actor(args: Args, sizes: ct_core.Sizes) -> training.Actor:
    return training.Actor(MlpPolicy(*training.spaces(sizes), lambda _: 0, [args.width] * 2), sizes)


NETWORKS = {"actor": make_actor}


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, one after the other. Returns each one's result."""
    return training.train(args, AGENT, make_model)


if __name__ == "__main__":
    ct_core.main(Args, train)
