"""The score of each seed's policy while it trains, from a few episodes that are always the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ct_core.envs import GymLockstep, Problem, lockstep_for, values_per_episode
from ct_core.flags import CommonArgs
from ct_core.record.scoring import Scorer
from ct_core.record.seed_log import SeedLog
from ct_core.support import stream_seed
from custom_envs import DivergenceError
from custom_envs.checks import Array
from custom_envs.interfaces import is_plain
from custom_envs.sde import Lockstep

Policies = Callable[[Array, float], Array]
"""The policies of several seeds: (seeds, N, d) states at one time -> (seeds, N, m) actions."""

GROWTH, FEWEST_SCORES = 1.25, 20
EPISODES, EPISODES_IF_SLOW = 16, 4  # the second is for an env that is stepped copy by copy
# A large batch gets fewer episodes for each seed, so that its memory and time hardly grow.
USUAL_VALUES, USUAL_EPISODES = 2**23, 400


class Progress:
    """Plays all the seeds of a batch at once. It shares no noise with training."""

    def __init__(self, problem: Problem, args: CommonArgs, scorer: Scorer) -> None:
        self._problem = replace(problem, added_noise=0.0) if problem.is_foreign else problem
        self._scorer, self._budget = scorer, args.episodes or math.inf
        self._discounts = np.exp(-args.beta * problem.dt * np.arange(problem.steps))
        room = min(USUAL_VALUES // values_per_episode(problem), USUAL_EPISODES)
        room = max(room // args.num_seeds, 1)
        usual = min(EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW, room)
        self._episodes = usual if args.score_episodes is None else args.score_episodes
        self._seeds: list[int] = []
        self._envs: Lockstep | GymLockstep | None = None

    def is_due(self, log: SeedLog) -> bool:
        """A continuing problem never is, as its return takes episodes many times as long."""
        gap = min((GROWTH - 1) * log.scored_at, self._budget / FEWEST_SCORES)
        is_wanted = self._episodes > 0 and not self._problem.continuing
        return is_wanted and log.summary is None and log.episodes >= log.scored_at + max(gap, 1)

    def measure(
        self, seeds: list[int], policies: Policies
    ) -> Sequence[tuple[float | None, float | None]]:
        """Each seed's return and score. They are -inf if its episodes overflow."""
        if seeds != self._seeds:
            self._prepare(seeds)
        if (returns := self._returns(policies)) is None:
            return [(None, None)] * len(seeds)
        return [(J, self._scorer.running_score(J)) for J in (returns - self._luck).tolist()]

    def close(self) -> None:
        if isinstance(self._envs, GymLockstep):
            self._envs.close()

    def _prepare(self, seeds: list[int]) -> None:
        self.close()
        self._seeds, self._envs = seeds, lockstep_for(self._problem, len(seeds) * self._episodes)
        firsts = (stream_seed(seed, "progress") for seed in seeds)
        self._envs.reset([first + i for first in firsts for i in range(self._episodes)])
        # What this noise adds to the yardstick's own return, a good policy gets too.
        self._luck = np.zeros(len(seeds))
        if (oracle := self._scorer.oracle) is not None and oracle.kind != "upper_bound":
            earned = self._returns(lambda s, t: oracle.policy(s.reshape(-1, s.shape[-1]), t))
            if earned is not None and np.isfinite(earned).all():
                self._luck = earned - oracle.expected_return

    @np.errstate(all="ignore")
    def _returns(self, policies: Policies) -> Array | None:
        """Seeds that overflow sit out with no action. None if that overflows too."""
        envs, shape = self._envs, (len(self._seeds), self._episodes, -1)
        assert envs is not None
        failed = np.zeros(len(self._seeds), bool)
        while True:
            try:
                states = envs.rewind()
                for step in range(self._problem.steps):
                    seen = states.astype(np.float32).astype(np.float64).reshape(shape)
                    actions = np.array(policies(seen, step * self._problem.dt)).reshape(shape)
                    actions[failed] = 0
                    states = envs.advance(actions.reshape(len(states), -1))
                    if envs.may_end_early and (envs.terminated | envs.truncated).all():
                        break
                rewards = envs.outcomes(0)[0]
            except DivergenceError as error:
                if failed[seeds := np.array(error.copies, int) // self._episodes].all():
                    return None
                failed[seeds] = True
            else:
                by_episode = np.ascontiguousarray(rewards.T) * self._discounts[: len(rewards)]
                return np.where(failed, -np.inf, by_episode.reshape(shape).sum(axis=2).mean(axis=1))
