"""Algorithm 1 in everyday PyTorch: what the benchmark measures the agent against.

It has the ingredients of the paper's listings: one env in `SyncVectorEnv`, `nn.Linear`, autograd
and `torch.optim.SGD`. It learns what the agent learns, and takes one batched step per episode.
"""

import math
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from ct_ac_linearized import Args
from ct_core import Sizes


class LinearizedNetwork(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, weight_std: float) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, width, bias=False).requires_grad_(False)
        self.displacement = nn.Linear(inputs, width, bias=False)
        self.head = nn.Linear(width, outputs, bias=False).requires_grad_(False)
        nn.init.normal_(self.frozen.weight, std=weight_std)
        nn.init.zeros_(self.displacement.weight)
        nn.init.uniform_(self.head.weight, -1, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.tanh(self.frozen(x))
        output: Tensor = self.head(hidden + (1 - hidden**2) * self.displacement(x))
        return output / math.sqrt(self.head.in_features)


class Baseline:
    """One seed of `LQRd-v1`, with the flags and default steps of ct_ac_linearized.py."""

    def __init__(self, args: Args, folder: Path) -> None:
        d = args.data_dim or 1
        env = gym.make("custom_envs:LQRd-v1", state_dim=d, beta=args.beta)
        args = replace(args, beta=env.get_wrapper_attr("beta"))
        self.args = args = args.with_defaults(Sizes(d, d))
        assert args.learning_rate and args.alpha_actor and args.alpha_critic  # noqa: PT018
        self.dt: float = env.get_wrapper_attr("dt")
        self.envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(env)])
        self.actor = LinearizedNetwork(d, d, args.width, weight_std=d**-0.5)
        self.critic = LinearizedNetwork(d + 1, 1, args.width, weight_std=d**-0.5)
        steps = ((self.actor, args.alpha_actor), (self.critic, args.alpha_critic))
        self.optimizer = torch.optim.SGD(
            {"params": network.displacement.parameters(), "lr": args.learning_rate * alpha}
            for network, alpha in steps
        )
        self.writer = SummaryWriter(str(folder))
        self.global_step = 0

    def train_episode(self, seed: int) -> float:
        """Play one episode, update both networks, log, and return the undiscounted return."""
        observation, info = self.envs.reset(seed=seed)
        visited, rewards = [], []
        while "episode" not in info:
            visited.append(torch.from_numpy(observation))
            with torch.no_grad():
                action = self.actor(visited[-1])
            observation, reward, _, _, info = self.envs.step(action.numpy())
            rewards.append(reward)

        states = torch.cat(visited)
        rates = torch.tensor(np.concat(rewards), dtype=torch.float32) / self.dt
        times = (torch.arange(len(states)) * self.dt).requires_grad_()
        value = self.critic(torch.cat([states, times[:, None]], dim=1))[:, 0]
        (value_rate,) = torch.autograd.grad(value.sum(), times, retain_graph=True)
        delta = value_rate + rates - self.args.beta * value
        weights = (torch.exp(-self.args.beta * times) * delta * self.dt).detach()
        self.optimizer.zero_grad()
        (-weights @ (value + self.actor(states).sum(dim=1))).backward()
        self.optimizer.step()

        self.global_step += len(states)
        episodic_return = float(info["episode"]["r"][0])
        self.writer.add_scalar("charts/episodic_return", episodic_return, self.global_step)
        return episodic_return

    def time_training(self) -> float:
        """Seconds for `args.episodes` episodes, after one that loads what torch loads lazily."""
        self.train_episode(seed=0)
        start = time.perf_counter()
        for episode in range(self.args.updates):
            self.train_episode(seed=1 + episode)
        self.writer.close()
        return time.perf_counter() - start
