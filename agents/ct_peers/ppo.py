"""Stable-Baselines3's PPO, with the settings that RL Baselines3 Zoo publishes for Pendulum-v1.

The discount is the problem's own, gamma = exp(-beta dt), unless --gamma replaces it.
"""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.ppo import PPO, MlpPolicy

import ct_core
from ct_peers import training

AGENT = "ppo"


@dataclass
class Args(training.PeerArgs):
    """Train Stable-Baselines3's PPO. The default is 1,000 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    width: int = 64
    """the units in each of the two hidden layers"""
    num_envs: int = 4
    """copies of the env that step together"""
    rollout_steps: int = 1024
    """the steps of each copy between two updates"""
    sde: bool = True
    """explore by state-dependent noise, drawn anew every 4 steps"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("rollout_steps", 2, 2**22 // self.num_envs)


def make_model(args: Args, envs: Any, **common: Any) -> PPO:
    assert args.learning_rate is not None
    return PPO(
        MlpPolicy,
        envs,
        args.learning_rate,
        args.rollout_steps,
        use_sde=args.sde,
        sde_sample_freq=4,
        policy_kwargs={"net_arch": [args.width] * 2},
        **common,
    )


def make_actor(args: Args, sizes: ct_core.Sizes) -> training.Actor:
    policy = MlpPolicy(*training.spaces(sizes), lambda _: 0, [args.width] * 2, use_sde=args.sde)
    return training.Actor(policy, sizes)


NETWORKS = {"actor": make_actor}


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, one after the other. Returns each one's result."""
    return training.train(args, AGENT, make_model)


if __name__ == "__main__":
    ct_core.main(Args, train)
