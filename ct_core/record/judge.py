"""A run's scorer. A slow yardstick is computed on another core, while the agent trains."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial

from ct_core.envs import Problem, check_wrappers
from ct_core.flags import CommonArgs
from ct_core.scoring import NOT_ASKED_FOR, Scorer, Yardstick, oracle_source, yardstick_of
from ct_core.support import Errand, available_cores, can_fork
from custom_envs.interfaces import is_plain, plain_env
from custom_envs.optimum import has_quick_yardstick


class Judge:
    """What needs the yardstick waits for it, so a run's files do not depend on when it comes.

    Attributes:
        scorer: None until the yardstick has come.
    """

    def __init__(self, problem: Problem, args: CommonArgs, try_the_env: Callable[[], None]) -> None:
        self._make_scorer = partial(Scorer, problem, args.eval_episodes)
        self._waiting: list[Callable[[Scorer], None]] = []
        self._errand: Errand[Yardstick] | None = None
        self.scorer: Scorer | None = None
        if not args.yardstick:
            self.scorer = self._make_scorer(NOT_ASKED_FOR)
        elif _is_worth_a_core(problem, args) and can_fork(try_the_env):
            check_wrappers(problem)
            self._errand = Errand(partial(yardstick_of, problem))
        else:
            self.scorer = self._make_scorer()

    @property
    def has_news(self) -> bool:
        return self._errand is not None and self._errand.is_done()

    def when_ready(self, task: Callable[[Scorer], None]) -> None:
        if self.scorer is None:
            self._waiting.append(task)
        else:
            task(self.scorer)

    def wait(self, stop: threading.Event) -> Scorer:
        """After a request to stop, the scorer goes without a yardstick that has not come."""
        if self._errand is not None:
            yardstick: Yardstick = "The run was stopped before its yardstick was ready."
            with contextlib.suppress(InterruptedError):
                yardstick = self._errand.outcome(stop)
            self.close()
            self.scorer = self._make_scorer(yardstick)
            while self._waiting:
                self._waiting.pop(0)(self.scorer)
        assert self.scorer is not None
        return self.scorer

    def close(self) -> None:
        if self._errand is not None:
            self._errand.close()
            self._errand = None


def _is_worth_a_core(problem: Problem, args: CommonArgs) -> bool:
    """wandb takes no figure for an earlier step, and a sweep's cells share their oracles."""
    if args.track or oracle_source.get() or min(args.threads or 2, available_cores()) < 2:
        return False
    return is_plain(problem.env) and not has_quick_yardstick(plain_env(problem.env))
