"""Stable-Baselines3's PPO. docs/peers.md has the search that its defaults come from."""

from dataclasses import dataclass
from typing import Any, Literal

from stable_baselines3.ppo import PPO, MlpPolicy
from torch import nn

import ct_core
from ct_peers import training
from ct_peers.flags import PeerArgs
from ct_peers.interface import Actor

AGENT = "ppo"
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


@dataclass
class Args(PeerArgs):
    """Train Stable-Baselines3's PPO. The default is 1,000 episodes."""

    exp_name: str = AGENT
    """the name of this experiment, used in the names of its run folders"""
    num_envs: int = 32
    """copies of the env that step together"""
    rollout_steps: int = 64
    """the steps of each copy between two updates"""
    n_epochs: int = 10
    """passes over the steps of an update"""
    gae_lambda: float = 0.95
    """the share of an advantage that each further step keeps"""
    clip_range: float = 0.2
    """how far the ratio of two policies may leave 1"""
    ent_coef: float = 0.0
    """the weight of the entropy in the loss"""
    vf_coef: float = 0.5
    """the weight of the value's error in the loss"""
    max_grad_norm: float = 0.5
    """a longer gradient is shortened to this"""
    activation: Literal["tanh", "relu"] = "tanh"
    """that of the hidden layers"""
    ortho_init: bool = True
    """begin with orthogonal weights"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("rollout_steps", 2, 2**22 // self.num_envs)
        self.check_integer("n_epochs", 1, 1000)
        self.check_number("gae_lambda", at_most=1)
        for name in ("clip_range", "ent_coef", "vf_coef", "max_grad_norm"):
            self.check_number(name)

    @property
    def policy_keywords(self) -> dict[str, Any]:
        return {
            "net_arch": [self.width] * 2,
            "activation_fn": ACTIVATIONS[self.activation],
            "ortho_init": self.ortho_init,
            "log_std_init": self.log_std_init,
        }


def make_model(args: Args, envs: Any, **common: Any) -> PPO:
    return PPO(
        MlpPolicy,
        envs,
        n_steps=args.rollout_steps,
        batch_size=min(args.minibatch, args.rollout_steps * args.num_envs),
        n_epochs=args.n_epochs,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_range,
        ent_coef=args.ent_coef,
        vf_coef=args.vf_coef,
        max_grad_norm=args.max_grad_norm,
        **common,
    )


def make_actor(args: Args, sizes: ct_core.Sizes) -> Actor:
    return Actor.of_class(MlpPolicy, args, sizes)


NETWORKS = {"actor": make_actor}


def train(args: Args) -> list[ct_core.Result]:
    """Train `args.num_seeds` seeds, one after the other. Returns each one's result."""
    return training.train(args, AGENT, make_model)


if __name__ == "__main__":
    ct_core.main(Args, train)
