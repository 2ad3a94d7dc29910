"""What lies between a peer and the env. It is the same as for our own TD3."""

import math
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

import ct_core
from ct_core.nets import Features, plant_actions
from ct_core.sb3 import NativeVecEnv
from ct_peers.flags import PeerArgs
from custom_envs import ControlAffineVectorEnv, Traits
from custom_envs.interfaces import is_plain, plain_env

LARGEST_INPUT = 10.0  # VecNormalize's clip, in standard deviations
LEAST_VARIANCE = 1e-16  # its default of 1e-8 would matter in a plant's own units


def spaces(features: Features, sizes: ct_core.Sizes) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    """The features, and actions between -1 and 1."""
    seen = gym.spaces.Box(-np.inf, np.inf, (features.count,))
    return seen, gym.spaces.Box(-1.0, 1.0, (sizes.action_dim,))


class Actor(nn.Module):
    """A model's policy, from the plant's states to the plant's actions."""

    shift: Tensor
    unit: Tensor
    largest: Tensor
    landmarks: Tensor  # (3, m): the actions at the policy's outputs -1, 0 and 1

    def __init__(self, policy: BasePolicy, args: PeerArgs, sizes: ct_core.Sizes) -> None:
        super().__init__()
        self.policy = policy
        self.features = Features(args, sizes)
        self.units = ct_core.Units(sizes)  # which the probes set
        self.register_buffer("shift", torch.zeros(self.features.count))
        self.register_buffer("unit", torch.ones(self.features.count))
        self.register_buffer("largest", torch.tensor(math.inf))
        self.register_buffer("landmarks", torch.zeros(3, sizes.action_dim))

    @classmethod
    def of_class(cls, policy_class: type[Any], args: PeerArgs, sizes: ct_core.Sizes) -> Self:
        """With a new policy, into which a stored one can be loaded."""
        seen = spaces(Features(args, sizes), sizes)
        policy = policy_class(*seen, lambda _: 0, use_sde=args.sde, **args.policy_keywords)
        return cls(policy, args, sizes)

    @property
    def is_timed(self) -> bool:
        return bool(self.unit[-1] < math.inf)

    def ignore_time(self) -> None:
        self.unit[-1] = math.inf

    def copy_units(self, envs: VecEnv) -> None:
        if isinstance(envs, VecNormalize):
            was_timed = self.is_timed
            statistics: Any = envs.obs_rms
            self.shift.copy_(torch.from_numpy(statistics.mean))
            self.unit.copy_(torch.from_numpy(np.sqrt(statistics.var + envs.epsilon)))
            self.largest.fill_(LARGEST_INPUT)
            if not was_timed:
                self.ignore_time()

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        seen = (self.features(states, times[:, None]) - self.shift) / self.unit
        return plant_actions(self._mode(seen.clamp(-self.largest, self.largest)), self.landmarks)

    def _mode(self, seen: Tensor) -> Tensor:
        """The library's deterministic `predict`, but in torch alone, so that it can be exported."""
        policy: Any = self.policy
        policy.set_training_mode(False)
        if isinstance(policy, ActorCriticPolicy):
            return torch.clamp(policy.action_net(policy.mlp_extractor.forward_actor(seen)), -1, 1)
        return torch.tanh(policy.actor.mu(policy.actor.latent_pi(seen)))


class AsPeersSeeIt(VecEnvWrapper):
    """Gives the features of the state and the time, and takes actions between -1 and 1."""

    landmarks: Tensor  # this and the next are the actor's
    is_timed: bool

    def __init__(self, recorder: ct_core.Recorder[PeerArgs]) -> None:
        env = recorder.make_env()
        count = recorder.args.num_envs
        traits = Traits.of(env)
        self.sizes = ct_core.Sizes(traits.state_dim, traits.action_dim)
        self.dt = traits.dt
        self.continuing = traits.continuing
        self._features = Features(recorder.args, self.sizes)
        envs: VecEnv
        if is_plain(env):
            envs = NativeVecEnv(ControlAffineVectorEnv(plain_env(env), count))
        else:
            envs = DummyVecEnv([lambda: env] + [recorder.make_env] * (count - 1))
        super().__init__(envs, *spaces(self._features, self.sizes))

    def reset(self) -> Any:
        self._steps = np.zeros(self.num_envs)
        return self._seen(self.venv.reset(), self._steps)

    def step_async(self, actions: Any) -> None:
        u = torch.as_tensor(actions, dtype=torch.float32)
        self.venv.step_async(plant_actions(u, self.landmarks).numpy())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, ended, infos = self.venv.step_wait()
        self._steps += 1
        for row in np.flatnonzero(ended):
            last = infos[row]["terminal_observation"][None]
            infos[row]["terminal_observation"] = self._seen(last, self._steps[[row]])[0]
            self._steps[row] = 0
        return self._seen(observations, self._steps), rewards, ended, infos

    def _seen(self, observations: Any, steps: Any) -> Any:
        states = observations[:, : self.sizes.state_dim]
        times = steps[:, None] * self.dt * self.is_timed
        parts = (torch.from_numpy(part.astype(np.float32)) for part in (states, times))
        return self._features.forward(*parts).numpy()


def normalised(envs: VecEnv, gamma: float) -> VecNormalize:
    """Without the library's prior of mean 0 and variance 1, which fades slowly in other units."""
    wrapped = VecNormalize(envs, gamma=gamma, clip_obs=LARGEST_INPUT, epsilon=LEAST_VARIANCE)
    statistics: Any
    for statistics in (wrapped.obs_rms, wrapped.ret_rms):
        statistics.count = 0
    return wrapped
