"""--keep-best: a run hands back the best policy that it met, by its own episodes alone.

The episodes that score a policy during training nominate one. It may owe that to their luck, so at
the end it plays fresh ones against the last policy and the nominal action.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ct_core.envs import Problem
from ct_core.nets import Held, as_function
from ct_core.record.seed_log import SeedLog
from ct_core.record.trainee import Trainee
from ct_core.scoring import Player, Watcher
from ct_core.storage import Checkpoint, restore
from ct_core.support import stream_seed
from custom_envs import Evaluation, Policy
from custom_envs.interfaces import SameEpisodes, is_plain

FINAL_EPISODES = 400
FINAL_EPISODES_IF_SLOW = 8  # for an env that is stepped copy by copy
# A rival must lead by so many standard errors, or by this share of the return. A rare runaway is
# never a significant loss, but a large one.
CLEAR_ERRORS = 2
CLEAR_SHARE = 0.01


class Choice(NamedTuple):
    """A policy, and unless it is the last, what the checkpoint and the report say of it."""

    policy: Policy | None
    stored: dict[str, Any] | None = None
    name: str = ""


class Keeper:
    def __init__(self, agent: str, problem: Problem, trainee: Trainee) -> None:
        self._agent = agent
        self._problem = problem
        self._trainee = trainee

    def meet(self, log: SeedLog, earned: float) -> None:
        """The seed's present policy has `earned` this, on the same episodes as the earlier ones."""
        if earned > log.best.get("return", -math.inf):
            stored = self._trainee.actor_alone(log, self._agent, self._problem.sizes, "--keep-best")
            if stored is not None:
                log.best |= {"return": earned, "episodes": log.episodes, "checkpoint": stored}
        log.best["met_at"] = log.episodes

    @np.errstate(all="ignore")
    def choose(self, log: SeedLog, last: Policy | None, watch: Watcher) -> Choice:
        """`last` is None after a divergence. `watch` is called at each step, and may raise."""
        problem = self._problem
        count = FINAL_EPISODES if is_plain(problem.env) else FINAL_EPISODES_IF_SLOW
        with problem.envs_to_score(count) as envs:
            episodes = SameEpisodes(envs, problem.beta, count, stream_seed(log.seed, "choice"))
            player = Player(episodes, 3 * count * problem.steps, watch)
            choice = Choice(last)
            ours = None if last is None else player.try_to_play(last)
            for rival in self._rivals(log, has_last=last is not None):
                assert rival.policy is not None
                theirs = player.try_to_play(rival.policy)
                if theirs is not None and (ours is None or _is_clearly_more(theirs, ours)):
                    choice = rival
                    ours = theirs
        return choice

    def _rivals(self, log: SeedLog, has_last: bool) -> list[Choice]:
        action = self._problem.traits.u_nominal.tolist()
        name = "the nominal action, as nothing that it learned did better"
        rivals = [Choice(self._as_policy(Held(action)), {"action": action}, name)]
        stored = log.best.get("checkpoint")
        if stored is not None and not (has_last and stored["update"] == log.update):
            name = f"the one that it had at episode {log.best['episodes']:,}"
            rivals.insert(0, Choice(self._policy_in(log, stored), stored, name))
        return rivals

    def _policy_in(self, log: SeedLog, stored: Checkpoint) -> Policy:
        """It leaves the loop's own actor as it is."""
        actor = self._trainee.spare_actor(log)
        restore(stored, {"actor": actor}, log.folder.path)
        return self._as_policy(actor)

    def _as_policy(self, actor: nn.Module) -> Policy:
        d, m = self._problem.sizes
        return as_function(actor, d, torch.device("cpu"), m)


def _is_clearly_more(theirs: Evaluation, ours: Evaluation) -> bool:
    lead = Evaluation(theirs.returns - ours.returns)
    return bool(lead.mean > min(CLEAR_ERRORS * lead.standard_error, CLEAR_SHARE * abs(ours.mean)))
