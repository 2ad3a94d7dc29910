"""How good a policy is beside the optimum and the zero policy. For reports, never for learning."""

import contextlib
import math
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from ct_core.problem import Problem
from ct_core.seeding import evaluation_seed
from custom_envs import (
    DivergenceError,
    Evaluation,
    NoOracleError,
    Oracle,
    Policy,
    evaluate_policy,
    optimal_control,
)

Status = Literal["finished", "interrupted", "diverged"]

# summary.json. "return" is a keyword, hence the functional form.
Summary = TypedDict(
    "Summary",
    {
        "seed": int,
        "status": Status,
        "episodes": int,
        "train_seconds": float,
        "return": float | None,
        "return_standard_error": float | None,
        "optimal_return": float | None,
        "oracle_exact": bool | None,
        "zero_policy_return": float | None,
        "score": float | None,
        "cost_ratio": float | None,
    },
)


class Result(NamedTuple):
    """What became of one seed."""

    folder: Path
    summary: Summary


class Scorer:
    """Scores the policies of one batch of seeds. The oracle is computed once."""

    def __init__(self, problem: Problem, beta: float, episodes: int) -> None:
        self._problem, self._beta, self._episodes = problem, beta, episodes
        self.oracle: Oracle | None = None
        self.why_no_oracle: str | None = None
        self._zero_return: float | None = None
        try:
            self.oracle = optimal_control(problem.env, beta)
        except NoOracleError as error:
            self.why_no_oracle = str(error)
        else:
            self._zero_return = self._zero_policy_return(seed=0, luck=self._luck(seed=0))

    @property
    def grid_error_to_mention(self) -> float | None:
        """The oracle's error, if it exceeds a thousandth of the optimum."""
        oracle = self.oracle
        if oracle is None or oracle.grid_error <= 1e-3 * abs(oracle.expected_return):
            return None
        return oracle.grid_error

    def running_score(self, discounted_return: float) -> float | None:
        """The score of one training episode, for the learning curve."""
        return self._score(discounted_return, self._zero_return)

    def unscored(self, seed: int, status: Status, episodes: int, seconds: float) -> Summary:
        return {
            "seed": seed,
            "status": status,
            "episodes": episodes,
            "train_seconds": seconds,
            "return": None,
            "return_standard_error": None,
            "optimal_return": self.oracle.expected_return if self.oracle else None,
            "oracle_exact": self.oracle.exact if self.oracle else None,
            "zero_policy_return": None,
            "score": None,
            "cost_ratio": None,
        }

    def scored(self, seed: int, episodes: int, seconds: float, policy: Policy) -> Summary:
        """Evaluate `policy` on this seed's fresh episodes. Raises `DivergenceError` if it does."""
        noise = evaluation_seed(seed)
        luck = self._luck(noise)
        learned = self._evaluate(policy, noise, luck)
        summary = self.unscored(seed, "finished", episodes, seconds)
        summary["return"], summary["return_standard_error"] = learned.mean, learned.standard_error
        summary["zero_policy_return"] = self._zero_policy_return(noise, luck)
        summary["score"] = self._score(learned.mean, summary["zero_policy_return"])
        costs = getattr(self._problem.env.unwrapped, "rewards_are_costs", False)
        if self.oracle and costs and -self.oracle.expected_return > self.oracle.grid_error:
            summary["cost_ratio"] = learned.mean / self.oracle.expected_return
        return summary

    def _luck(self, seed: int) -> np.ndarray | float:
        """What each episode's noise adds to the optimal policy's return: a control variate.

        Its mean is zero, so subtracting it adds no bias, and a good policy shares nearly all of it.
        """
        if self.oracle is not None and self.oracle.exact:
            with contextlib.suppress(DivergenceError):  # then no policy has a return
                optimal = self._evaluate(self.oracle.policy, seed, 0.0)
                return optimal.returns - self.oracle.expected_return
        return 0.0

    def _evaluate(self, policy: Policy, seed: int, luck: np.ndarray | float) -> Evaluation:
        def checked(state: np.ndarray, time: float) -> np.ndarray:
            if np.isfinite(state).all() and np.isfinite(action := policy(state, time)).all():
                return np.asarray(action)
            raise DivergenceError("the state or the action is not finite")

        result = evaluate_policy(self._problem.env, checked, self._beta, self._episodes, seed)
        if not math.isfinite(result.mean):
            raise DivergenceError("the return is not finite")
        return Evaluation(result.returns - luck)

    def _zero_policy_return(self, seed: int, luck: np.ndarray | float) -> float | None:
        action_dim = self._problem.sizes.action_dim
        try:
            return self._evaluate(lambda s, t: np.zeros((len(s), action_dim)), seed, luck).mean
        except DivergenceError:
            return None

    def _score(self, discounted_return: float, zero_return: float | None) -> float | None:
        """(J - J_zero) / (J_optimal - J_zero); None where control cannot help."""
        if self.oracle is None or zero_return is None:
            return None
        headroom = self.oracle.expected_return - zero_return
        if headroom <= 1e-9 * abs(zero_return):
            return None
        return (discounted_return - zero_return) / headroom
