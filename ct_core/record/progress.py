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
from custom_envs import DivergenceError, Evaluation, Oracle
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

    def __init__(self, problem: Problem, args: CommonArgs) -> None:
        self._problem = problem
        self._budget = args.episodes or math.inf
        self._keeps_best = args.keep_best
        room = USUAL_VALUES // problem.values_per_episode
        if not args.keep_best:  # or a seed's choice would depend on the seeds beside it
            room = min(room, USUAL_EPISODES)
        room = max(room // args.num_seeds, 1)
        usual = min(EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW, room)
        self._episodes = usual if args.score_episodes is None else args.score_episodes
        self._seeds: list[int] = []
        self._optimal: Sequence[Evaluation | None] | None = None  # once it has been needed
        self._envs = contextlib.ExitStack()
        self.close = self._envs.close

    def is_due(self, log: SeedLog) -> bool:
        """A continuing problem's episodes stop at T, so they give no score, but only a nominee."""
        last = max(log.scored_at, log.best.get("met_at", 0))
        gap = min((GROWTH - 1) * last, self._budget / FEWEST_SCORES)
        is_wanted = self._episodes > 0 and (self._keeps_best or not self._problem.traits.continuing)
        return is_wanted and log.summary is None and log.episodes >= last + max(gap, 1)

    def play(self, seeds: list[int], policies: Policies) -> list[Evaluation] | None:
        """Each seed's returns, which are -inf if its episodes overflow."""
        self._prepare(seeds)
        return self._play(policies)

    def figures(
        self, seeds: list[int], played: list[Evaluation], scorer: Scorer
    ) -> list[tuple[float | None, ...]]:
        """Each seed's return, score and cost ratio, from what it has `played`."""
        self._prepare(seeds)
        if self._optimal is None:
            self._optimal = self._of_the_oracle(scorer.oracle) or [None] * len(seeds)
        return [scorer.running_figures(*pair) for pair in zip(played, self._optimal, strict=True)]

    def _prepare(self, seeds: list[int]) -> None:
        if seeds == self._seeds:
            return
        self.close()
        self._seeds = seeds
        firsts = (stream_seed(seed, "progress") for seed in seeds)
        noises = [first + i for first in firsts for i in range(self._episodes)]
        envs = self._envs.enter_context(self._problem.envs_to_score(len(noises)))
        self._replay = replay_of(envs, noises)
        self._optimal = None

    def _of_the_oracle(self, oracle: Oracle | None) -> list[Evaluation] | None:
        if oracle is None or oracle.kind == "upper_bound":
            return None
        played = self._play(lambda s, t: oracle.policy(s.reshape(-1, s.shape[-1]), t))
        return played if played and all(math.isfinite(own.mean) for own in played) else None

    @np.errstate(all="ignore")
    def _play(self, policies: Policies) -> list[Evaluation] | None:
        """Seeds that overflow sit out with no action. None if that overflows too."""
        shape = len(self._seeds), self._episodes
        failed = np.zeros(len(self._seeds), bool)
        problem = self._problem
        limited_steps = problem.steps if problem.traits.risk else 0

        def policy(states: Array, time: float) -> Array:
            actions = np.array(policies(states.reshape(*shape, -1), time)).reshape(*shape, -1)
            actions[failed] = 0
            return actions.reshape(len(states), -1)

        while True:
            try:
                played = evaluation_of(self._replay, policy, problem.beta, None, limited_steps)
            except DivergenceError as error:
                seeds = np.array(error.copies, int) // self._episodes
                if failed[seeds].all():
                    return None
                failed[seeds] = True
            else:
                returns = np.where(failed[:, None], -np.inf, played.returns.reshape(shape))
                if played.has_broken is None:
                    return [Evaluation(own) for own in returns]
                pairs = zip(returns, played.has_broken.reshape(shape), strict=True)
                return [Evaluation(own, has_broken=broken) for own, broken in pairs]
