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
from ct_core.nets.fused import attach_kernels
from ct_core.support import evaluation_seed
from ct_theory import Episode, LinearizedNetwork, Moments, OneStepLaw, Variables
from custom_envs.checks import Array
from custom_envs.interfaces import plain_env, replay_of

# Networks of every width train with one eta, so that the wide ones need no more episodes.
TRAINING_RATE = 1 / 8

Networks = tuple[agent.Actor, agent.Critic]


class RealStep:
    """One seed's networks, an episode of theirs, and the step of size `args.learning_rate`.

    Its `Variables` have the shapes of the law's: `OneStepLaw`'s if the env is scalar.
    """

    def __init__(self, args: agent.Args, problem: Problem, networks: Networks, noise: int) -> None:
        self.args = args
        self._problem = problem
        self._networks = networks[0].double(), networks[1].double()
        self._noise = noise
        self.episode = self._play(networks[0])

    @classmethod
    def after_training(cls, args: agent.Args, gradient_time: float) -> list[Self]:
        """One for each of the seeds in `args`."""
        problem = make_problem(args)
        args = problem.settled(args).with_defaults(problem.sizes)
        seeds = range(args.seed, args.seed + args.num_seeds)
        actor = agent.Actor(args, problem.sizes, seeds)
        critic = agent.Critic(args, problem.sizes, seeds)
        _attach_kernels((actor, critic), problem)
        envs = EnvBatch(problem, seeds, 1, torch.device("cpu"))
        training = replace(args, learning_rate=TRAINING_RATE)
        for update in range(round(gradient_time / TRAINING_RATE)):
            envs.update = update
            agent.update(actor, critic, agent.rollout(envs, actor), training)

        steps = []
        for index, seed in enumerate(seeds):
            own = (
                agent.Actor(args, problem.sizes, [seed]),
                agent.Critic(args, problem.sizes, [seed]),
            )
            for single, batch in zip(own, (actor, critic), strict=True):
                single.load_seed(batch.seed_state(index))
            one_seed = replace(args, seed=seed, num_seeds=1)
            steps.append(cls(one_seed, problem, own, evaluation_seed(seed)))
        return steps

    def next(self) -> Self:
        """The step after this one, on other noise."""
        return type(self)(self.args, self._problem, self._stepped, self._noise + 1)

    def with_rate(self, learning_rate: float) -> Self:
        args = replace(self.args, learning_rate=learning_rate)
        return type(self)(args, self._problem, self._networks, self._noise)

    def law(self, kind: Any = OneStepLaw, **options: Any) -> Any:
        """`kind` is any of the three classes of the law."""
        of_actor, of_critic = (network.state_dict() for network in self._networks)
        outputs = range(self._problem.sizes.action_dim)
        actors = [LinearizedNetwork.from_checkpoint(of_actor, j) for j in outputs]
        actor = actors[0] if issubclass(kind, OneStepLaw) else actors
        critic = LinearizedNetwork.from_checkpoint(of_critic)
        names = ("learning_rate", "alpha_actor", "alpha_critic", "beta")
        flags = {name: getattr(self.args, name) for name in names}
        return kind(self._problem.env, actor, critic, self.episode, **flags, **options)

    @cached_property
    def same_noise(self) -> Variables:
        """The five changes, when the same noise is played again after the step."""
        path = self._play(self._stepped[0]).states
        return Variables(*(change[0] for change in self._changes(self._stepped, path[None])))

    def fresh_noise(self, episodes: int) -> Moments:
        """Their sample moments over fresh episodes. Here float32 is precise enough."""
        actor, critic = copy.deepcopy(self._stepped)
        networks = actor.float(), critic.float()
        _attach_kernels(networks, self._problem)

        def policy(states: Array, _time: float) -> Array:
            return actor.output(torch.from_numpy(states).float()[None])[0].numpy()

        replay = replay_of(self._problem.env, range(self._noise + 1, self._noise + 1 + episodes))
        paths = np.stack([move.states for move in replay.play(policy)], axis=1)
        changes = self._changes(networks, paths.astype(np.float32))
        means = Variables(*(change.mean(axis=0) for change in changes))
        return Moments(means, Variables(*(change.var(axis=0, ddof=1) for change in changes)))

    @cached_property
    def _stepped(self) -> Networks:
        actor, critic = copy.deepcopy(self._networks)
        times, states, rates, *_ = map(torch.from_numpy, self.episode)
        states = states.reshape(1, len(times), -1)
        played = torch.ones_like(rates[None])
        episode = agent.Episode(states, rates[None], played, times, self._problem.dt)
        agent.update(actor, critic, episode, self.args)
        return actor, critic

    def _play(self, actor: agent.Actor) -> Episode:
        def policy(state: Array) -> Array:
            return actor.output(torch.from_numpy(state)[None])[0].numpy()

        return ct_theory.play(self._problem.env, policy, self._noise)

    def _changes(self, networks: Networks, paths: Array) -> list[Array]:
        """Of each variable, from the old episode to each of `paths`, with the episode first."""
        old = self._observe(self._networks, self.episode.states[None])
        changes = list(map(np.subtract, self._observe(networks, paths), old))
        d, m = self._problem.sizes
        plain_env(self._problem.env).system.wrap(changes[0].reshape(-1, d))
        return [change.reshape(len(paths), -1) for change in changes] if d == m == 1 else changes

    def _observe(self, networks: Networks, paths: Array) -> list[Array]:
        actor, critic = networks
        states = torch.from_numpy(paths).reshape(1, -1, self._problem.sizes.state_dim)
        times = torch.from_numpy(self.episode.times).to(states).repeat(len(paths))
        units = torch.eye(states.shape[-1], dtype=states.dtype)
        actions, slopes = zip(*(actor.output_and_derivative(states, u) for u in units), strict=True)
        parts = states, actions[0], torch.stack(slopes, -1), *critic.value_and_rate(states, times)
        return [part[0].unflatten(0, (len(paths), -1)).double().numpy() for part in parts]


def _attach_kernels(networks: Networks, problem: Problem) -> None:
    for role, network in zip(("actor", "critic"), networks, strict=True):
        attach_kernels(role, network, problem.sizes.state_dim)
