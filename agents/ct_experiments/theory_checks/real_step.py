"""One gradient step of real networks, by the agent's own code, for the law to be judged against."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

import ct_ac_linearized as agent
import ct_theory
from ct_core import EnvBatch
from ct_core.envs import Problem, make_problem
from ct_core.nets.fused import FusedLayer
from ct_core.support import evaluation_seed
from ct_theory import Episode, LinearizedNetwork, Moments, OneStepLaw, Variables
from custom_envs import ControlAffineVectorEnv
from custom_envs.checks import Array
from custom_envs.interfaces import plain_system

# Networks of every width train with one eta, so that the wide ones need no more episodes.
TRAINING_RATE = 1 / 8
_CPU = torch.device("cpu")


class RealStep:
    """One seed's networks, an episode of theirs, and the step of size `args.learning_rate`."""

    def __init__(
        self, args: agent.Args, problem: Problem, actor: agent.Actor, critic: agent.Critic
    ) -> None:
        self.args, self._problem = args, problem
        self._networks = actor.double(), critic.double()
        self._noise = evaluation_seed(args.seed)
        self.episode = self._play(actor)

    @classmethod
    def after_training(cls, args: agent.Args, gradient_time: float) -> list[Self]:
        """One for each of the seeds in `args`."""
        problem = make_problem(args)
        args = problem.settled(args).with_defaults(problem.sizes)
        seeds = range(args.seed, args.seed + args.num_seeds)
        actor, critic = (
            agent.Actor(args, problem.sizes, seeds),
            agent.Critic(args, problem.sizes, seeds),
        )
        actor.fused, critic.fused = FusedLayer(actor), FusedLayer(critic)
        envs, training = (
            EnvBatch(problem, seeds, 1, _CPU),
            replace(args, learning_rate=TRAINING_RATE),
        )
        for update in range(round(gradient_time / TRAINING_RATE)):
            envs.update = update
            agent.update(actor, critic, agent.rollout(envs, actor), training)

        steps = []
        for index, seed in enumerate(seeds):
            pair = (
                agent.Actor(args, problem.sizes, [seed]),
                agent.Critic(args, problem.sizes, [seed]),
            )
            for single, batch in zip(pair, (actor, critic), strict=True):
                single.load_seed(batch.seed_state(index))
            steps.append(cls(replace(args, seed=seed, num_seeds=1), problem, *pair))
        return steps

    def with_rate(self, learning_rate: float) -> Self:
        return type(self)(
            replace(self.args, learning_rate=learning_rate), self._problem, *self._networks
        )

    def law(self, kind: type[OneStepLaw] = OneStepLaw, **options: Any) -> OneStepLaw:
        actor, critic = (LinearizedNetwork.from_checkpoint(n.state_dict()) for n in self._networks)
        names = ("learning_rate", "alpha_actor", "alpha_critic", "beta")
        flags = {name: getattr(self.args, name) for name in names}
        return kind(self._problem.env, actor, critic, self.episode, **flags, **options)

    @cached_property
    def same_noise(self) -> Variables:
        """The five changes, when the same noise is played again after the step."""
        new_states = torch.from_numpy(self._play(self._stepped[0]).states)
        return Variables(*self._observe(*self._stepped, new_states[None])[:, 0] - self._old)

    def fresh_noise(self, episodes: int) -> Moments:
        """Their sample moments over fresh episodes. Here float32 is precise enough."""
        actor, critic = copy.deepcopy(self._stepped)
        actor, critic = actor.float(), critic.float()
        actor.fused, critic.fused = FusedLayer(actor), FusedLayer(critic)
        envs = ControlAffineVectorEnv(plain_system(self._problem.env), episodes)
        states = [torch.from_numpy(envs.reset(seed=self._noise + 1)[0])]
        for _ in range(self._problem.steps - 1):
            states.append(torch.from_numpy(envs.step(actor.output(states[-1][None])[0].numpy())[0]))
        changes = self._observe(actor, critic, torch.cat(states, dim=1)) - self._old[:, None]
        return Moments(Variables(*changes.mean(axis=1)), Variables(*changes.var(axis=1, ddof=1)))

    @cached_property
    def _stepped(self) -> tuple[agent.Actor, agent.Critic]:
        actor, critic = copy.deepcopy(self._networks)
        times, states, reward_rates, *_ = map(torch.from_numpy, self.episode)
        played = agent.Episode(states[None, :, None], reward_rates[None], times, self._problem.dt)
        agent.update(actor, critic, played, self.args)
        return actor, critic

    @cached_property
    def _old(self) -> Array:
        return self._observe(*self._networks, torch.from_numpy(self.episode.states)[None])[:, 0]

    def _play(self, actor: agent.Actor) -> Episode:
        def policy(state: Array) -> Array:
            return actor.output(torch.from_numpy(state)[None])[0, :, 0].numpy()

        return ct_theory.play(self._problem.env, policy, self._noise)

    def _observe(self, actor: agent.Actor, critic: agent.Critic, paths: torch.Tensor) -> Array:
        """The five variables on (episodes, steps) paths, as (5, episodes, steps)."""
        states = paths.reshape(1, -1, 1)
        times = torch.from_numpy(self.episode.times).to(paths).repeat(len(paths))
        of_actor = actor.output_and_derivative(states, states.new_ones(1))
        variables = states, *of_actor, *critic.value_and_rate(states, times)
        return np.array([x.reshape(paths.shape).numpy() for x in variables], np.float64)
