"""The one-step law for several states and actions, against the agent's own step."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch

import ct_ac_linearized as agent
import ct_theory
from ct_core.envs import make_problem
from ct_core.support import evaluation_seed
from ct_experiments.theory_checks.findings import Finding, Plan, Rate, relative_error
from ct_experiments.theory_checks.one_step import LABELS, NAMES
from ct_theory import Episode, LinearizedNetwork, Moments, MultivariateOneStepLaw, Variables
from custom_envs.checks import Array

_COUPLED = {
    "A": [[-0.5, 1, 0, 0.3], [-1, -0.2, 0.5, 0], [0.2, 0, 0.1, 1], [0, -0.4, -1, -0.3]],
    "B": [[1, 0], [0.5, -1], [0, 0.7], [-0.3, 1]],
    "x0_mean": [1, -0.5, 0.8, 0.3],
}
PROBLEMS: dict[str, dict[str, Any]] = {
    "coupled, d = 4, m = 2": {"env_kwargs": _COUPLED, "integrator": "euler"},
    "StochasticPendulum-v0": {"env_id": "StochasticPendulum-v0", "integrator": "euler"},
}


class RealStep:
    """One seed's networks after `updates` steps in float64, their episode, and one more step."""

    def __init__(self, args: agent.Args, updates: int = 1) -> None:
        self._problem = make_problem(args)
        args = self._problem.settled(args)
        self._args = args = args.with_defaults(sizes := self._problem.sizes)
        actor, critic = (
            agent.Actor(args, sizes, [args.seed]),
            agent.Critic(args, sizes, [args.seed]),
        )
        self._networks = actor.double(), critic.double()
        for noise in range(evaluation_seed(args.seed), evaluation_seed(args.seed) + updates + 1):
            self._old, self._noise = copy.deepcopy(self._networks), noise
            self.episode = self._play(noise)
            times, states, rates, *_ = map(torch.from_numpy, self.episode)
            played = agent.Episode(
                states.reshape(1, len(times), -1), rates[None], times, self._problem.dt
            )
            agent.update(*self._networks, played, args)

    def law(self, **options: Any) -> MultivariateOneStepLaw:
        actor, critic = (network.state_dict() for network in self._old)
        outputs = [
            LinearizedNetwork.from_checkpoint(actor, j) for j in range(self._problem.sizes[1])
        ]
        names = ("learning_rate", "alpha_actor", "alpha_critic", "beta")
        flags = {name: getattr(self._args, name) for name in names} | options
        value = LinearizedNetwork.from_checkpoint(critic)
        return MultivariateOneStepLaw(self._problem.env, outputs, value, self.episode, **flags)

    def changes(self, noise: int | None = None) -> Variables:
        """The five changes, on the episode of the seed `noise`. By default it is the old one's."""
        new = self._observe(*self._networks, self._play(self._noise if noise is None else noise))
        state, *others = map(np.subtract, new, self._before)
        return Variables(self._problem.env.unwrapped.wrap(state), *others)  # type: ignore[attr-defined]

    def fresh_noise(self, episodes: int) -> Moments:
        samples = list(zip(*map(self.changes, range(episodes)), strict=True))
        means, variances = ([f(x, axis=0) for x in samples] for f in (np.mean, np.var))
        return Moments(Variables(*means), Variables(*variances))

    @cached_property
    def _before(self) -> Variables:
        return self._observe(*self._old, self.episode)

    def _play(self, noise: int) -> Episode:
        def policy(states: Array) -> Array:
            return np.asarray(self._networks[0].output(torch.from_numpy(states)[None])[0])

        return ct_theory.play(self._problem.env, policy, noise)

    def _observe(self, actor: Any, critic: Any, episode: Episode) -> Variables:
        times = torch.from_numpy(episode.times)
        states = torch.from_numpy(episode.states).reshape(1, len(times), -1)
        units = torch.eye(states.shape[-1], dtype=states.dtype)
        actions, slopes = zip(*(actor.output_and_derivative(states, u) for u in units), strict=True)
        parts = states, actions[0], torch.stack(slopes, -1), *critic.value_and_rate(states, times)
        return Variables(*(part[0].numpy() for part in parts))


def errors(predicted: Variables, real: Variables) -> Array:
    return np.array(
        [relative_error(a.ravel(), b.ravel()) for a, b in zip(predicted, real, strict=True)]
    )


def many_dimensions(plan: Plan) -> Finding:
    finding = Finding()
    rows = finding.tables["many_dimensions"] = [
        ("problem", "variable", "slope", "error at the last width", "worst seed")
    ]
    (panels,) = finding.panels("many_dimensions", 1, len(PROBLEMS), sharey=True)
    for (problem, flags), axes in zip(PROBLEMS.items(), panels, strict=True):
        measured = np.empty((len(NAMES), plan.num_seeds, len(plan.widths)))
        for seed, column in np.ndindex(measured.shape[1:]):
            width = plan.widths[column]
            rate = plan.step / math.sqrt(width)
            step = RealStep(agent.Args(seed=seed + 1, width=width, learning_rate=rate, **flags))
            measured[:, seed, column] = errors(step.law().same_noise(), step.changes())
        rates = [Rate(plan.widths, by_seed) for by_seed in measured]
        for name, label, fitted in zip(NAMES, LABELS, rates, strict=True):
            rows.append((problem, name, fitted, fitted.typical[-1], fitted.worst[-1]))
            fitted.draw(axes, label)
        axes.set(title=problem, xlabel="width n", ylabel="relative error")
        axes.legend(fontsize=7, title="slope", title_fontsize=7)
        finding.between(f"{problem}: slopes", [fitted.slope for fitted in rates], -0.65, -0.35)
        last = max(fitted.typical[-1] for fitted in rates)
        finding.at_most(f"{problem}: last errors", last, plan.bound(0.02))
    return finding
