"""The score of each seed's policy while it trains, from a few episodes that are always the same."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from ct_core.envs import Problem
from ct_core.flags import CommonArgs
from ct_core.record.seed_log import SeedLog
from ct_core.scoring import Scorer
from ct_core.support import stream_seed
from custom_envs import DivergenceError, Evaluation
from custom_envs.checks import Array
from custom_envs.interfaces import evaluation_of, is_plain, replay_of

Policies = Callable[[Array, float], Array]
"""The policies of several seeds: (seeds, N, d) states at one time -> (seeds, N, m) actions."""

GROWTH = 1.25  # of a seed's episodes, from one score to the next
FEWEST_SCORES = 20
EPISODES = 16
EPISODES_IF_SLOW = 4  # for an env that is stepped copy by copy
# A large batch gets fewer episodes for each seed, so that its memory and time hardly grow.
USUAL_VALUES = 2**23
USUAL_EPISODES = 400


class Progress:
    """Plays all the seeds of a batch at once. It shares no noise with training."""

    def __init__(self, problem: Problem, args: CommonArgs, scorer: Scorer) -> None:
        self._problem = problem
        self._scorer = scorer
        self._budget = args.episodes or math.inf
        room = min(USUAL_VALUES // problem.values_per_episode, USUAL_EPISODES)
        room = max(room // args.num_seeds, 1)
        usual = min(EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW, room)
        self._episodes = usual if args.score_episodes is None else args.score_episodes
        self._seeds: list[int] = []
        self._envs = contextlib.ExitStack()
        self.close = self._envs.close

    def is_due(self, log: SeedLog) -> bool:
        """A continuing problem never is, as its return takes episodes many times as long."""
        gap = min((GROWTH - 1) * log.scored_at, self._budget / FEWEST_SCORES)
        is_wanted = self._episodes > 0 and not self._problem.traits.continuing
        return is_wanted and log.summary is None and log.episodes >= log.scored_at + max(gap, 1)

    def measure(self, seeds: list[int], policies: Policies) -> Sequence[tuple[float | None, ...]]:
        """Each seed's return, score and cost ratio. They are infinite if its episodes overflow."""
        if seeds != self._seeds:
            self._prepare(seeds)
        if (played := self._play(policies)) is None:
            return [(None, None, None)] * len(seeds)
        optimal: Sequence[Evaluation | None] = self._optimal or [None] * len(seeds)
        return [self._scorer.running_figures(*pair) for pair in zip(played, optimal, strict=True)]

    def _prepare(self, seeds: list[int]) -> None:
        self.close()
        self._seeds = seeds
        firsts = (stream_seed(seed, "progress") for seed in seeds)
        noises = [first + i for first in firsts for i in range(self._episodes)]
        envs = self._envs.enter_context(self._problem.envs_to_score(len(noises)))
        self._replay = replay_of(envs, noises)
        self._optimal: list[Evaluation] | None = None
        if (oracle := self._scorer.oracle) is not None and oracle.kind != "upper_bound":
            played = self._play(lambda s, t: oracle.policy(s.reshape(-1, s.shape[-1]), t))
            if played is not None and all(math.isfinite(own.mean) for own in played):
                self._optimal = played

    @np.errstate(all="ignore")
    def _play(self, policies: Policies) -> list[Evaluation] | None:
        """Seeds that overflow sit out with no action. None if that overflows too."""
        shape = len(self._seeds), self._episodes
        failed = np.zeros(len(self._seeds), bool)

        def policy(states: Array, time: float) -> Array:
            actions = np.array(policies(states.reshape(*shape, -1), time)).reshape(*shape, -1)
            actions[failed] = 0
            return actions.reshape(len(states), -1)

        while True:
            try:
                returns = evaluation_of(self._replay, policy, self._problem.beta).returns
            except DivergenceError as error:
                seeds = np.array(error.copies, int) // self._episodes
                if failed[seeds].all():
                    return None
                failed[seeds] = True
            else:
                by_seed = np.where(failed[:, None], -np.inf, returns.reshape(shape))
                return [Evaluation(own) for own in by_seed]
