"""How good a policy is beside the optimum and the zero policy. For reports, never for learning."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from ct_core.envs import Problem, check_wrappers
from ct_core.storage import FAR_OFF, Status, Summary, blank_summary
from ct_core.support import evaluation_seed
from custom_envs import (
    DivergenceError,
    Evaluation,
    NoOracleError,
    Oracle,
    Policy,
    optimal_control,
    zero_policy_action,
)
from custom_envs.checks import Array
from custom_envs.interfaces import SameEpisodes, is_plain, plain_env
from custom_envs.oracles.referee import RARE_ESCAPES, STANDARD_ERRORS
from custom_envs.oracles.trial import rests_on_rare_episodes
from custom_envs.sde.real_plant import exceeds_risk
from custom_envs.sde.runaways import counted_episodes, runs_away

FIRST_LOOK = 32, 1000  # the least and the most episodes that are played before training
SECOND_LOOK = 1000  # the least episodes that confirm a suspicion of the oracle
MOST_COPIES = 50  # of an env that is stepped copy by copy
LEAST_HEADROOM = 0.01  # of the oracle's `reward_swing`; below it, a score magnifies trifles
FAILED = 10  # times the yardstick's cost
FLATTERING_SCORE = 0.5  # a lower one hides nothing

CONTINUING = (
    "The problem is continuing, so these returns run on for ever. The learning curve's stop at T, "
    "and cannot be compared with them."
)

FITTED = (
    "The system was fitted to a log, so these numbers are the model's, and the plant's may differ."
)

NOT_ASKED_FOR = "Returns come without a score, as --no-yardstick was given."

Yardstick = Oracle | str
"""An oracle, or a sentence on why there is none."""

# What stands in for `optimal_control`, as where the cells of a sweep share their oracles.
oracle_source = ContextVar[Callable[[Problem], Oracle] | None]("oracle_source", default=None)

Watcher = Callable[[float], None]
"""Gets the share of an evaluation that is done, before each step. It may raise to stop it."""


class _Sample(NamedTuple):
    """Episodes of up to three policies, on the same noise."""

    learned: Evaluation | None
    optimal: Evaluation | None  # None without an oracle, or if its policy does not earn it
    zero: Evaluation | None  # None if its episodes overflow


def yardstick_of(problem: Problem) -> Yardstick:
    if problem.is_foreign:
        return "There is no score, as the optimum of this env is not known."
    try:
        solve = oracle_source.get()
        return solve(problem) if solve else optimal_control(problem.env, problem.beta)
    except NoOracleError as error:
        return f"Returns come without a score, for want of an oracle: {error}."


class Scorer:
    """Scores the policies of one batch of seeds. It computes the `yardstick` unless given one.

    Attributes:
        oracle: None if there is none, or from the moment that it is shown to be unfit.
    """

    def __init__(self, problem: Problem, episodes: int, yardstick: Yardstick | None = None) -> None:
        check_wrappers(problem)
        self._problem = problem
        self._episodes = episodes
        is_long = problem.traits.continuing and problem.beta
        self._steps = math.ceil(10 / (problem.beta * problem.dt)) if is_long else problem.steps
        self._costs = problem.traits.rewards_are_costs
        self.oracle: Oracle | None = None
        self._why_no_score: str | None = None
        self._zero_return: float | None = None
        self._oracle_is_unfit = False
        self._zero_action = problem.traits.u_nominal
        if isinstance(yardstick := yardstick or yardstick_of(problem), str):
            self._why_no_score = yardstick
            if is_plain(problem.env):
                self._zero_action = zero_policy_action(plain_env(problem.env), problem.beta)
            return
        self.oracle = yardstick
        self._zero_action = self.oracle.zero_policy_action
        if self.oracle.doubt is not None:
            self._reject_oracle(self.oracle.doubt)
        else:
            self._judge_headroom(self.oracle, int(np.clip(episodes, *FIRST_LOOK)))

    @property
    def warnings(self) -> list[str]:
        """Why there will be no score, if so. A user may then want to stop the run."""
        return [] if self._why_no_score is None else [self._why_no_score]

    @property
    def notes(self) -> list[str]:
        """What holds for every seed."""
        notes = [f"{caveat}." for caveat in self._problem.caveats] + self.warnings
        if self._problem.traits.continuing:
            notes.append(CONTINUING)
        if self._problem.traits.is_logged is not None:
            notes.append(FITTED)
        if self._zero_action.any():
            action = ", ".join(f"{x:.5g}" for x in self._zero_action[:6])
            more = ", ..." * (len(self._zero_action) > 6)
            notes.append(f"The zero policy holds the action ({action}{more}).")
        if (oracle := self.oracle) is None:
            return notes
        if (in_view := oracle.whole_state_return) is not None:
            name = "optimum" if oracle.exact else "best known return"
            notes.append(f"With the whole state in view, the {name} would be {in_view:.5g}.")
        if oracle.kind == "upper_bound":
            notes.append(
                f"The yardstick is an upper bound. The optimum lies between "
                f"{oracle.bounds[0]:.5g} and {oracle.bounds[1]:.5g}, so the true score may be "
                "higher and the true cost ratio lower."
            )
        if oracle.kind == "best_known":
            notes.append(
                "The yardstick is the best known policy, on the same episodes. The optimum may be "
                "far better, and a score above 1 beats the yardstick."
            )
        elif oracle.grid_error > 2e-4 * oracle.reward_swing:
            notes.append(f"The yardstick is numerical, and may be off by {oracle.grid_error:.2g}.")
        return notes

    def running_score(self, discounted_return: float) -> float | None:
        """The score of one training episode, for the learning curve."""
        return self._score(discounted_return, self._zero_return, self._optimum)

    def running_figures(
        self, played: Evaluation, optimal: Evaluation | None
    ) -> tuple[float, float | None, float | None]:
        """The return, the score and the cost ratio, from a few episodes of it and of the oracle."""
        if self.oracle is not None and optimal is not None:
            played = _less_luck(self._like_the_yardstick(played, optimal), optimal, self.oracle)
        mean = played.mean
        if self._is_too_risky(played):
            return mean, None, None
        return mean, self.running_score(mean), self._cost_ratio(mean, self._optimum)

    def unscored(self, seed: int, status: Status, episodes: int, seconds: float) -> Summary:
        summary = blank_summary(seed, status, episodes, seconds)
        summary["optimal_return"] = self._optimum
        summary["oracle_kind"] = self.oracle.kind if self.oracle else None
        summary["oracle_exact"] = self._oracle_exact
        summary["zero_policy_action"] = self._zero_action.tolist()
        summary["notes"] = self.notes
        return summary

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """The policy's return on the noise of `seed`, estimated as for a summary."""
        played, optimal, _ = self._sample(policy, self._episodes, seed)
        assert played is not None
        return self._sharpened(self._like_the_yardstick(played, optimal), optimal)[0]

    def scored(
        self, seed: int, episodes: int, seconds: float, policy: Policy, watch: Watcher | None = None
    ) -> Summary:
        """Evaluate `policy` on this seed's fresh episodes. Raises `DivergenceError` if it does."""
        logged_shares: list[float] = []

        def watched(states: Array, time: float) -> ArrayLike:
            if (is_logged := self._problem.traits.is_logged) is not None:
                logged_shares.append(float(is_logged(states).mean()))
            return policy(states, time)

        played, optimal, zero = self._sample(watched, self._episodes, evaluation_seed(seed), watch)
        assert played is not None
        learned, remark = self._sharpened(self._like_the_yardstick(played, optimal), optimal)

        summary = self.unscored(seed, "finished", episodes, seconds)
        summary["return"] = learned.mean
        summary["return_standard_error"] = learned.standard_error
        if remark is not None:
            summary["notes"].append(f"Seed {seed}: {remark}.")
        if logged_shares:
            summary["notes"].append(
                f"Seed {seed} spends {1 - np.mean(logged_shares):.1%} of its time outside the "
                "logged states, where the model only extrapolates."
            )
        if self._is_best_known and optimal is not None:
            summary["optimal_return"] = replace(optimal, is_counted=learned.is_counted).mean
            summary["notes"] += _on_runaways(seed, learned, optimal)
        if zero is not None:
            zero = replace(zero, is_counted=learned.is_counted)
            summary["zero_policy_return"] = self._sharpened(zero, optimal)[0].mean
        if self._problem.is_foreign:
            summary["undiscounted_return"] = _undiscounted(played)
            summary["zero_policy_undiscounted"] = None if zero is None else _undiscounted(zero)
        if played.has_broken is not None:
            summary["breach_share"] = float(played.has_broken.mean())
        if self._is_too_risky(played):
            summary["notes"].append(
                f"Seed {seed} gets no score, as it breaks a limit in {summary['breach_share']:.1%} "
                f"of its episodes, and the risk is {self._problem.traits.risk:.1%}."
            )
            return summary
        optimum = summary["optimal_return"]
        summary["score"] = self._score(learned.mean, summary["zero_policy_return"], optimum)
        summary["cost_ratio"] = self._cost_ratio(learned.mean, optimum)
        is_lost = optimal is not None and runs_away(played.returns, optimal.returns).mean() > 0.5
        summary["notes"] += self._on_a_flattering_score(summary, is_lost)
        return summary

    def revised(self, summary: Summary) -> Summary:
        """`summary` without what rests on the oracle, if a later policy showed that to be unfit."""
        if not self._oracle_is_unfit:
            return summary
        result = summary.copy()
        result["optimal_return"] = result["score"] = result["cost_ratio"] = None
        result["oracle_exact"] = False
        result["oracle_kind"] = None
        result["notes"] = self.notes
        return result

    @property
    def _optimum(self) -> float | None:
        return self.oracle.expected_return if self.oracle else None

    @property
    def _is_best_known(self) -> bool:
        return self.oracle is not None and self.oracle.kind == "best_known"

    @property
    def _oracle_exact(self) -> bool | None:
        if self.oracle is None:
            return False if self._oracle_is_unfit else None
        return self.oracle.exact

    def _is_too_risky(self, played: Evaluation) -> bool:
        risk = self._problem.traits.risk
        return bool(
            risk and played.has_broken is not None and exceeds_risk(played.has_broken, risk)
        )

    def _reject_oracle(self, reason: str) -> None:
        self.oracle = None
        self._oracle_is_unfit = True
        self._why_no_score = f"There is no score, as {reason}."

    def _sample(
        self, policy: Policy | None, episodes: int, seed: int, watch: Watcher | None = None
    ) -> _Sample:
        """Play the policies, and reject the oracle if these episodes and further ones refute it."""

        def play(episodes: int, seed: int) -> _Sample:
            oracle = self.oracle
            is_earned = oracle is not None and oracle.kind != "upper_bound"
            with self._problem.envs_to_score(min(episodes, MOST_COPIES)) as envs:
                same = SameEpisodes(envs, self._problem.beta, episodes, seed)
                player = Player(same, 3 * episodes * self._steps, watch)
                return _Sample(
                    None if policy is None else player.play(policy),
                    player.try_to_play(oracle.policy) if oracle and is_earned else None,
                    player.try_to_play(lambda s, t: np.tile(self._zero_action, (len(s), 1))),
                )

        sample = play(episodes, seed)
        if self.oracle is not None and _objection(self.oracle, sample):
            # Among hundreds of seeds, one sample will object by chance.
            further = play(max(episodes, SECOND_LOOK), seed + episodes)
            if objection := _objection(self.oracle, further):
                self._reject_oracle(objection)
        return sample

    def _judge_headroom(self, oracle: Oracle, episodes: int) -> None:
        """Decide once, for all the seeds, whether control gains enough to measure a policy by."""
        _, optimal, zero = self._sample(None, episodes, seed=0)
        if self.oracle is None:
            return
        if zero is None:
            self._why_no_score = "There is no score, as the zero policy's return is not finite."
            return
        best = oracle.expected_return if optimal is None else optimal.returns
        gain = Evaluation(best - zero.returns)
        least = max(LEAST_HEADROOM * oracle.reward_swing, oracle.resolution)
        if gain.mean > max(least, 2 * gain.standard_error):
            self._zero_return = self._sharpened(zero, optimal)[0].mean
        elif gain.mean < 0 and self._is_too_risky(zero):
            self._why_no_score = (
                "There is no score, as the zero policy earns more than the yardstick by breaking "
                "the limits."
            ) + " Go by the cost ratio." * self._costs
        elif gain.mean > least and rests_on_rare_episodes(zero.returns, least):
            self._why_no_score = (
                "There is no score, as rare escapes dominate the zero policy's return."
            )
        elif self._is_best_known:
            self._why_no_score = (
                "There is no score, as the solver found no policy that is clearly better than "
                "the zero policy. There may well be one: compare the returns."
            )
        else:
            self._why_no_score = (
                "There is no score, as control barely helps: the yardstick is only "
                f"{gain.mean:.2g} +- {gain.standard_error:.2g} above the zero policy's return, and "
                "a score would divide by that."
            ) + " Go by the cost ratio." * self._costs

    def _like_the_yardstick(self, played: Evaluation, optimal: Evaluation | None) -> Evaluation:
        """`played` without the rare runaways that a best known yardstick leaves out too."""
        if self.oracle is None or optimal is None or not self._is_best_known:
            return played
        is_counted = counted_episodes(played.returns, optimal.returns, self.oracle.runaway_share)
        return played if is_counted.all() else replace(played, is_counted=is_counted)

    def _sharpened(
        self, plain: Evaluation, optimal: Evaluation | None
    ) -> tuple[Evaluation, str | None]:
        """`_less_luck` where that is more precise, and the reason if it had to be refused."""
        if self.oracle is None or optimal is None or not self.oracle.exact:
            return plain, None
        corrected = _less_luck(plain, optimal, self.oracle)
        if not corrected.standard_error < plain.standard_error:
            return plain, None
        if abs(corrected.mean - plain.mean) > _noise(plain) or (self._costs and corrected.mean > 0):
            return plain, (
                "the return is the plain mean of its episodes, as the estimate that draws on the "
                f"oracle, {corrected.mean:.5g}, disagrees with it"
            )
        return corrected, None

    def _score(self, earned: float, zero: float | None, optimum: float | None) -> float | None:
        """(J - J_zero) / (J_optimal - J_zero)."""
        if optimum is None or zero is None or self._why_no_score is not None:
            return None
        return (earned - zero) / (optimum - zero) if optimum > zero else None

    def _cost_ratio(self, earned: float, optimum: float | None) -> float | None:
        """J / J_optimal, if both are costs."""
        if self.oracle is None or optimum is None or not self._costs:
            return None
        are_costs = max(earned, optimum, self.oracle.expected_return + self.oracle.resolution) < 0
        return earned / optimum if are_costs else None

    def _on_a_flattering_score(self, summary: Summary, is_lost: bool) -> list[str]:
        """Where the zero policy is very bad, a policy that is far from the optimum scores well.

        One that `is_lost` in most episodes has failed, even if rare runaways burden the yardstick.
        """
        earned, optimum, score = summary["return"], summary["optimal_return"], summary["score"]
        if self.oracle is None or earned is None or optimum is None or score is None:
            return []
        if (times := summary["cost_ratio"]) is not None:
            gap = f"its cost is {times:,.1f} times the yardstick's"
        else:
            # Rewards of both signs may sum to about 0, and the swing is then their size.
            size = max(abs(optimum), self.oracle.reward_swing)
            times = 1 + (optimum - earned) / size if size > self.oracle.resolution else 1
            gap = f"its return is {earned:.3g}, and the yardstick's {optimum:.3g}"
        if (times < FAR_OFF and not is_lost) or score < FLATTERING_SCORE:
            return []
        verdict = "has failed" if times >= FAILED or is_lost else "is far from the optimum"
        if self.oracle.kind == "upper_bound":
            verdict = "may be far from the optimum"
        return [
            f"Seed {summary['seed']} {verdict}: {gap}. Its score of {score:.3f} shows only that "
            "the zero policy is worse still."
        ]


def _on_runaways(seed: int, learned: Evaluation, optimal: Evaluation) -> list[str]:
    ours, theirs = (runs_away(own.returns, optimal.returns).mean() for own in (learned, optimal))
    if not ours and not theirs:
        return []
    outcome = "They count in every return."
    if learned.is_counted is not None:
        outcome = (
            "Those episodes are left out of every return, as rare runaways. With them it earns "
            f"{learned.returns.mean():.3g}, and the yardstick {optimal.returns.mean():.3g}."
        )
    return [
        f"Seed {seed} does over ten times as badly as the yardstick's usual episode in {ours:.1%} "
        f"of its episodes, and the yardstick itself in {theirs:.1%}. {outcome}"
    ]


def _less_luck(played: Evaluation, optimal: Evaluation, oracle: Oracle) -> Evaluation:
    """`played` with the control variate, from the oracle's `optimal` episodes on the same noise.

    What an episode's noise adds to the oracle's known return has mean zero, and a good policy
    shares nearly all of it.
    """
    luck = optimal.returns - oracle.expected_return
    if oracle.runaway_share:  # that return is the mean of the other episodes
        luck[runs_away(optimal.returns, optimal.returns)] = 0
    return replace(played, luck=luck, luck_error=oracle.grid_error)


class Player:
    """Plays policies on the same episodes, and tells a watcher what share of `steps` is done."""

    def __init__(self, episodes: SameEpisodes, steps: int, watch: Watcher | None) -> None:
        self._episodes = episodes
        self._watch = watch
        self._done = 0
        self._total = steps

    def play(self, policy: Policy) -> Evaluation:
        def watched(state: Array, time: float) -> ArrayLike:
            if self._watch is not None:
                self._watch(min(self._done / self._total, 1))
            self._done += len(state)
            return policy(state, time)

        result = self._episodes.evaluate(watched)
        with np.errstate(over="ignore", invalid="ignore"):
            if not math.isfinite(result.returns.var()):
                raise DivergenceError("the return is not finite")
        return result

    def try_to_play(self, policy: Policy) -> Evaluation | None:
        try:
            return self.play(policy)
        except DivergenceError:
            return None


def _objection(oracle: Oracle, sample: _Sample) -> str | None:
    """How `sample` contradicts `oracle`: a rival beats it, or its own episodes miss its optimum."""
    if oracle.kind == "best_known":
        return None
    optimum = oracle.expected_return
    slack = oracle.resolution
    optimal = sample.optimal
    wrong = f"the oracle was wrong: its optimum is {optimum:.5g}, and"
    for name, rival in (("the learned policy", sample.learned), ("the zero policy", sample.zero)):
        if rival is not None:
            # On the same noise a small lead shows, which the rival's own spread would hide.
            lead = Evaluation(rival.returns - (optimum if optimal is None else optimal.returns))
            if max(lead.mean - _noise(lead), rival.mean - optimum - _noise(rival)) > slack:
                return f"{wrong} {name} earns {rival.mean:.5g} +- {rival.standard_error:.2g}"
    if optimal is None:
        return None
    if len(optimal.returns) >= FIRST_LOOK[0] and rests_on_rare_episodes(optimal.returns, slack):
        return f"{RARE_ESCAPES}: two of its own episodes outweigh all the others"
    if abs(optimal.mean - optimum) > _noise(optimal) + slack:
        return f"{wrong} its own policy earns {optimal.mean:.5g} +- {optimal.standard_error:.2g}"
    return None


def _undiscounted(episodes: Evaluation) -> float:
    assert episodes.sums is not None
    return float(episodes.sums.mean())


def _noise(sample: Evaluation) -> float:
    """How far a mean may stray by chance: four standard errors, and more for a small sample."""
    return float(stdtrit(len(sample.returns) - 1, ndtr(STANDARD_ERRORS))) * sample.standard_error
