"""The flags that the peers share. Most have Stable-Baselines3's own names."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from ct_core import Sizes
from ct_core.nets import PlainArgs

USUAL_GAMMA = 0.99  # the library's default


@dataclass
class PeerArgs(PlainArgs):
    keep_best: bool = field(default=True, kw_only=True)
    """hand back the best policy that the run met, by its own episodes, in place of the last"""
    threads: int | None = 1
    """the most threads; the networks are small, so more are seldom quicker"""
    width: int = 64
    """the units in each of the two hidden layers"""
    learning_rate: float | None = 1e-3
    """Adam's step"""
    num_envs: int = 1
    """copies of the env that step together"""
    minibatch: int = 256
    """steps for each of Adam's"""
    gamma: float | None = None
    """the discount of one step; None means exp(-beta dt), or 0.99 on another library's env"""
    normalize: bool = True
    """scale the observations and the rewards by their running statistics, with VecNormalize"""
    sde: bool = False
    """explore by state-dependent noise"""
    sde_sample_freq: int = -1
    """the steps after which that noise is drawn anew; -1 means at each update"""
    log_std_init: float = -1.0
    """the log of the noise's first spread; SAC and CrossQ read it only with --sde"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("num_envs", 1, 4096)
        self.check_integer("width", 1, 8192)
        self.check_integer("minibatch", 2, 2**22)
        self.check_integer("sde_sample_freq", -1, 2**22)
        self.check_number("gamma", at_most=1)
        self.check_number("learning_rate", positive=True)
        if not math.isfinite(self.log_std_init):
            raise ValueError(f"--log-std-init must be finite, got {self.log_std_init}")
        if self.learning_rate is None:
            raise ValueError("--learning-rate must be a number, got None")
        if self.cuda:
            raise ValueError("the peers do not take --cuda: their small networks train on the CPU")

    def for_foreign_env(self, requested: set[str]) -> Self:
        return super().for_foreign_env(requested).filled_in(gamma=USUAL_GAMMA)

    def with_defaults(self, sizes: Sizes) -> Self:
        return PlainArgs.with_defaults(self.filled_in(episodes=1000), sizes)

    @property
    def policy_keywords(self) -> dict[str, Any]:
        """Those of the model's policy, from which a stored one is built again."""
        raise NotImplementedError


@dataclass
class OffPolicyArgs(PeerArgs):
    critic_width: int | None = None
    """the same for the critics; None means --width"""
    train_freq: int = 1
    """the steps of each copy between two updates"""
    gradient_steps: int = 1
    """Adam's steps in each update"""
    n_steps: int = 4
    """the real rewards that a target sums, before it asks the critic"""
    learning_starts: int = 100
    """the first steps, which are random"""
    buffer_size: int = 10**6
    """the most steps that are stored"""
    ent_coef: float | None = None
    """the weight of the entropy; None learns it, beginning at --first-ent-coef"""
    first_ent_coef: float = 0.05
    """where a learned weight of the entropy begins"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("critic_width", 1, 8192)
        for name in ("train_freq", "gradient_steps", "n_steps"):
            self.check_integer(name, 1, 2**16)
        self.check_integer("learning_starts", 0, 10**9)
        self.check_integer("buffer_size", self.num_envs, 10**8)
        self.check_number("ent_coef")
        self.check_number("first_ent_coef", positive=True)

    @property
    def policy_keywords(self) -> dict[str, Any]:
        layers = {"pi": [self.width] * 2, "qf": [self.critic_width or self.width] * 2}
        return {"net_arch": layers, "log_std_init": self.log_std_init, "use_expln": self.sde}

    @property
    def model_keywords(self) -> dict[str, Any]:
        return {
            "batch_size": self.minibatch,
            "train_freq": self.train_freq,
            "gradient_steps": self.gradient_steps,
            "n_steps": self.n_steps,
            "learning_starts": self.learning_starts,
            "buffer_size": self.buffer_size,
            "ent_coef": f"auto_{self.first_ent_coef}" if self.ent_coef is None else self.ent_coef,
        }
