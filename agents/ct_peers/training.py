"""What the peers share: the env as they see it, one seed's training, and their stored policy."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

import ct_core
from ct_core.envs import finite_bounds
from ct_core.sb3 import NativeVecEnv, RecordRun
from ct_core.support import update_seed
from ct_peers.model_state import ModelState
from custom_envs import ContinuousTime, ControlAffineVectorEnv, DivergenceError, Traits
from custom_envs.interfaces import is_plain, plain_system

LARGEST_INPUT = 10.0  # VecNormalize's clip, in standard deviations


@dataclass
class PeerArgs(ct_core.CommonArgs):
    threads: int | None = 1
    """the most threads; the networks are small, so more are seldom quicker"""
    learning_rate: float | None = 1e-3
    """Adam's step"""
    num_envs: int = 1
    """copies of the env that step together"""
    gamma: float | None = None
    """the discount of one step in training; None means exp(-beta dt), which the score uses"""
    action_limit: float = 10.0
    """the bound on an action that the env leaves unbounded"""
    normalize: bool = True
    """scale the observations and the rewards by their running statistics, with VecNormalize"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("num_envs", 1, 4096)
        self.check_integer("width", 1, 8192)
        self.check_number("gamma", at_most=1)
        self.check_number("action_limit", positive=True)
        self.check_number("learning_rate", positive=True)

    def with_defaults(self, sizes: ct_core.Sizes) -> Self:
        return replace(self, episodes=self.episodes or 1000)


class Actor(nn.Module):
    """A model's policy, with what lies between it and the env: the statistics and the bounds."""

    shift: Tensor
    unit: Tensor
    largest: Tensor
    bounds: Tensor

    def __init__(self, policy: BasePolicy, sizes: ct_core.Sizes) -> None:
        super().__init__()
        self.policy = policy
        self.register_buffer("shift", torch.zeros(sizes.state_dim + 1))
        self.register_buffer("unit", torch.ones(sizes.state_dim + 1))
        self.register_buffer("largest", torch.tensor(math.inf))
        self.register_buffer("bounds", torch.zeros(2, sizes.action_dim))

    def copy_units(self, seen: "_AsPeersSeeIt", envs: VecEnv) -> None:
        self.bounds.copy_(torch.from_numpy(seen.bounds))
        if isinstance(envs, VecNormalize):
            statistics: Any = envs.obs_rms
            self.shift.copy_(torch.from_numpy(statistics.mean))
            self.unit.copy_(torch.from_numpy(np.sqrt(statistics.var + envs.epsilon)))
            self.largest.fill_(LARGEST_INPUT)
        if not seen.is_timed:
            self.unit[-1] = math.inf

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        seen = (torch.column_stack([states, times]) - self.shift) / self.unit
        actions, _ = self.policy.predict(
            seen.clamp(-self.largest, self.largest).numpy(), deterministic=True
        )
        return self.bounds[0].lerp(self.bounds[1], (torch.as_tensor(actions) + 1) / 2)


def spaces(sizes: ct_core.Sizes) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    """The state and the time, and actions between -1 and 1."""
    d, m = sizes
    return gym.spaces.Box(-np.inf, np.inf, (d + 1,)), gym.spaces.Box(-1.0, 1.0, (m,))


class _AsPeersSeeIt(VecEnvWrapper):
    """Appends the time, so that the end at T is Markov, and rescales the actions."""

    def __init__(self, recorder: ct_core.Recorder[PeerArgs]) -> None:
        env = recorder.make_env()
        count = recorder.args.num_envs
        traits = Traits.of(env)
        self.sizes = ct_core.Sizes(traits.state_dim, traits.action_dim)
        self.dt = traits.dt
        # After a truncation the peers bootstrap, and so solve a problem in which time is nothing.
        is_endless = isinstance(env, ContinuousTime) or traits.continuing
        self.is_timed = not is_endless
        assert isinstance(env.action_space, gym.spaces.Box)
        bounds = env.action_space.low, env.action_space.high
        self.bounds = finite_bounds(*bounds, recorder.args.action_limit)
        envs: VecEnv
        if is_plain(env):
            envs = NativeVecEnv(ControlAffineVectorEnv(plain_system(env), count))
        else:
            envs = DummyVecEnv([lambda: env] + [recorder.make_env] * (count - 1))
        super().__init__(envs, *spaces(self.sizes))

    def reset(self) -> Any:
        self._steps = np.zeros(self.num_envs)
        return self._timed(self.venv.reset(), self._steps)

    def step_async(self, actions: Any) -> None:
        low, high = self.bounds
        self.venv.step_async(low + (high - low) * (actions + 1) / 2)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, ended, infos = self.venv.step_wait()
        self._steps += 1
        for row in np.flatnonzero(ended):
            last = infos[row]["terminal_observation"][None]
            infos[row]["terminal_observation"] = self._timed(last, self._steps[[row]])[0]
            self._steps[row] = 0
        return self._timed(observations, self._steps), rewards, ended, infos

    def _timed(self, observations: Any, steps: Any) -> Any:
        states, times = observations[:, : self.sizes.state_dim], steps * self.dt * self.is_timed
        return np.column_stack([states, times]).astype(np.float32)


def train(
    args: PeerArgs, name: str, make_model: Callable[..., BaseAlgorithm]
) -> list[ct_core.Result]:
    """`make_model(args, envs, gamma=, seed=, device=)` gives the model of each seed in turn."""
    return [_train_one_seed(single, name, make_model) for single in args.each_seed()]


def _train_one_seed(
    args: PeerArgs, name: str, make_model: Callable[..., BaseAlgorithm]
) -> ct_core.Result:
    with (
        ct_core.Recorder(args, name) as recorder,
        contextlib.closing(seen := _AsPeersSeeIt(recorder)),
    ):
        args, device = recorder.args, "cuda" if recorder.args.cuda else "cpu"
        gamma = math.exp(-args.beta * seen.dt) if args.gamma is None else args.gamma
        envs = VecNormalize(seen, gamma=gamma, clip_obs=LARGEST_INPUT) if args.normalize else seen
        seed = update_seed(args.seed, recorder.update) % 2**31  # a resumed run gets new noise
        model = make_model(args, envs, gamma=gamma, seed=seed, device=device)
        model.set_logger(Logger(None, []))  # the default makes a temporary folder
        actor = Actor(model.policy, seen.sizes)
        actor.register_state_dict_pre_hook(lambda *_: actor.copy_units(seen, envs))  # type: ignore[no-untyped-call]
        recorder.keep("model", ModelState(model))
        recorder.keep("actor", actor)

        def policy(states: Any, time: float) -> Any:
            actor.copy_units(seen, envs)
            s = torch.tensor(states, dtype=torch.float32)
            return actor.predict(s, torch.as_tensor(time).to(s).expand(len(s))).numpy()

        try:
            if recorder.training:
                record = RecordRun(policy=policy, recorder=recorder)
                model.learn(2**62, record, reset_num_timesteps=False)
        except DivergenceError as error:
            recorder.diverge(str(error))
        return recorder.finish(policy)
