"""The referee: it plays the offers on the same noise, and one rule gives the yardstick's kind.

exact         A claim is earned by its own policy and beaten by no other. Its error is under 1% of
              the gap to the zero policy, and under 5% of the rewards' size, which for costs is the
              cost itself.
upper_bound   A proof bounds the return, and no policy beats it.
best_known    Otherwise: what the best of the policies earns.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.offer import NoOracleError, NoReturnError, Offer
from custom_envs.oracles.oracle import Oracle, Verdict
from custom_envs.oracles.trial import BREAKS_LIMITS, Tail, Trial, play, rests_on_rare_episodes
from custom_envs.sde import UnboundedError
from custom_envs.sde.runaways import runs_away, share_left_out
from custom_envs.sde.simulation import PATHS, WHOLE_RETURN, holding, played_for

SHARE_OF_GAP, SHARE_OF_SIZE = 0.01, 0.05
STANDARD_ERRORS = 4
RARE_ESCAPES = "rare escapes dominate the optimum"

MAX_PRODUCTS = 2**29  # of matrix entries in the first sample: a large system plays fewer episodes
FEWEST_PATHS = 16
SECOND_SAMPLE = 16  # times the first, to confirm that a proof is not met, or that a rival leads
# Other samples grow until their standard error is this share of the rewards' size, within limits.
PRECISION, GROWTH, MOST_PATHS, MEASURING_SECONDS = 2e-3, 4, 2**18, 2.0
MOST_QUICK_STEPS = 2000
FINALISTS = 3  # the best of the first sample, which the second one ranks


class Referee:
    """Hears methods one after the other, and can give its decision at any time."""

    def __init__(self, meter: Meter, beta: float, zero_policy_action: Array) -> None:
        self.zero_policy_action = zero_policy_action
        self._meter, self._system, self._beta = meter, meter.system, beta
        self._simulator = meter.simulator
        self.zero = Offer("the zero policy", holding(zero_policy_action))
        self.offers = [self.zero]
        self._failures: list[str] = []
        self._trials: dict[tuple[Offer, Offer | None, int], Trial] = {}
        self._quick_trials: dict[Offer, Trial] = {}

    def hear(self, method: Callable[[], Offer]) -> None:
        """Take the offer of `method`. If it fails, the others remain."""
        try:
            with np.errstate(all="ignore"):
                self.offers.append(method())
        except NoReturnError:
            raise
        except UnboundedError as error:
            if not np.isfinite(self._system.u_max - self._system.u_min).all():
                raise NoOracleError(str(error)) from None
        except (ValueError, ArithmeticError, RuntimeError) as error:  # ours, NumPy's and SciPy's
            self._failures.append(str(error))

    def exact(self) -> Oracle | None:
        """The first claim that holds, if any. One that no sample can show has a `doubt`."""
        for offer in self.offers:
            if offer.claim is not None and offer.is_attained and (verdict := self._judge(offer)):
                return self._oracle(offer, verdict)
        return None

    def decision(self) -> Oracle:
        return self.exact() or self._upper_bound() or self._best_known()

    def ranking(self) -> list[Offer]:
        """The offers whose episodes stay finite, with the best first."""
        means = {offer: self._quick_trial(offer).plain_mean for offer in self.offers}
        return sorted((x for x in means if means[x] > -math.inf), key=lambda x: -means[x])

    def trial(self, offer: Offer, ends_like: Offer | None = None, count: int = 0) -> Trial:
        """The episodes of `offer`. A continuing problem may end in the value of `ends_like`."""
        count = count or self._first_count
        ends_like = ends_like if self._system.continuing else None
        if (key := (offer, ends_like, count)) not in self._trials:
            tail = _tail_of(ends_like)
            # The first sample chooses, and would flatter its choice. So a larger one is fresh.
            seed = int(count > self._first_count)
            self._trials[key] = play(self._meter, self._beta, offer, count, seed, tail)
        return self._trials[key]

    def measure(self, offer: Offer) -> Trial:
        """As many episodes of `offer` as can be afforded."""
        return self.trial(offer, count=self._second_count([offer], None))

    def _quick_trial(self, offer: Offer, count: int = 0) -> Trial:
        """For a comparison of policies, a very long episode is played on a coarser clock."""
        if played_for(self._system, self._beta, WHOLE_RETURN).steps <= MOST_QUICK_STEPS:
            return self.trial(offer, count=count)
        if offer not in self._quick_trials:
            self._quick_trials[offer] = play(
                self._meter, self._beta, offer, self._first_count, 0, None, MOST_QUICK_STEPS
            )
        return self._quick_trials[offer]

    @property
    def _first_count(self) -> int:
        system = self._system
        products = (
            system.steps * system.substeps * (self._simulator.state_size + system.action_dim) ** 2
        )
        limits = [offer.most_paths for offer in self.offers if offer.most_paths]
        return min(PATHS, max(FEWEST_PATHS, MAX_PRODUCTS // products), *limits)

    def _second_count(self, offers: list[Offer], ends_like: Offer | None) -> int:
        """Enough episodes to know the first offer's return well, if they are affordable."""
        count, spent = self._first_count, 0.0
        while count < MOST_PATHS:
            trials = [self.trial(offer, ends_like, count) for offer in offers]
            seconds = sum(trial.seconds for trial in trials)
            spent += seconds
            if spent + GROWTH * seconds > MEASURING_SECONDS:
                break
            margin = self._margin(offers[0], trials[0], ends_like)
            if trials[0].standard_error <= min(margin / 4, PRECISION * trials[0].size):
                break
            count *= GROWTH
        return count

    def _judge(self, offer: Offer) -> Verdict | None:
        """The verdict on a claim to be exact, or None if it does not hold."""
        assert offer.claim is not None
        own = self.trial(offer, offer)
        if offer.doubt is not None:
            return self._in_doubt(offer, own, offer.doubt)
        margin = self._margin(offer, own, offer)
        if own.mean == -math.inf or (offer.error > margin and not offer.is_bound):
            return None

        lead, rivals = self._rivals_lead(offer, 0, self.offers, margin)
        has_failed = max(_miss(offer, own), lead) > margin or self._is_rare(offer, own)
        is_behind = any(_lead(self.trial(rival, offer), own)[0] > margin for rival in rivals)
        # One sample may fail by chance, or be too small to show a miss where there is no proof.
        if has_failed or (not offer.is_bound and (is_behind or own.standard_error > margin / 2)):
            count = SECOND_SAMPLE * self._first_count
            if not (offer.is_bound or is_behind):
                count = self._second_count([offer, *rivals], offer)
            own = self.trial(offer, offer, count)
            lead, _ = self._rivals_lead(offer, count, rivals, margin)

        is_rare = self._is_rare(offer, own)
        if offer.is_bound and (is_rare or own.mean - offer.claim > own.swing + margin):
            doubt = (
                f"{RARE_ESCAPES}: the optimum is {offer.claim:.4g}, but in {len(own.returns):,} "
                f"episodes its own policy has a median of {np.median(own.returns):.4g}"
            )
            return self._in_doubt(offer, own, doubt)
        miss = _miss(offer, own)
        # No method can estimate what another step costs it: only the sample shows that.
        unseen = own.standard_error if offer.approximates_step else 0
        if is_rare or not max(offer.error, miss, lead, unseen) <= margin:
            return None
        # Where playing shows a small miss, it has measured the optimum better than the method.
        optimum = own.mean if miss > max(own.rounding, _chance(own)) else offer.claim
        error = max(offer.error, *(x for x in (miss, lead) if x > own.rounding), 0)
        return Verdict("exact", optimum, optimum, error, own.swing, 3 * error + own.rounding)

    def _rivals_lead(
        self, offer: Offer, count: int, rivals: list[Offer], margin: float
    ) -> tuple[float, list[Offer]]:
        """How far any rival is ahead of a claim beyond chance, and the rivals that might be."""
        assert offer.claim is not None
        own, leads, close = self.trial(offer, offer, count), [0.0], []
        for rival in rivals:
            if rival is not offer and (theirs := self.trial(rival, offer, count)).mean > -math.inf:
                lead, chance = _lead(theirs, own)
                leads += [lead - chance, theirs.mean - _chance(theirs) - offer.claim]
                if lead + chance > margin:
                    close.append(rival)
        return max(leads), close

    def _margin(self, offer: Offer, own: Trial, ends_like: Offer | None) -> float:
        """The largest error that an exact claim may have."""
        gains = self.trial(offer, ends_like).returns - self.trial(self.zero, ends_like).returns
        gap = max(float(np.nan_to_num(gains.mean(), nan=math.inf)), 0)
        return min(SHARE_OF_GAP * gap, SHARE_OF_SIZE * own.size) + own.rounding

    def _is_rare(self, offer: Offer, own: Trial) -> bool:
        return rests_on_rare_episodes(own.returns, 3 * offer.error + own.rounding)

    def _in_doubt(self, offer: Offer, own: Trial, doubt: str) -> Verdict:
        assert offer.claim is not None
        earned = min(own.mean, offer.claim)
        return Verdict("upper_bound", offer.claim, earned, offer.error, own.swing, 0.0, doubt)

    def _upper_bound(self) -> Oracle | None:
        """The tightest bound that no policy beats, with the best of the policies."""
        proofs = {x: x.claim for x in self.offers if x.is_bound and x.claim is not None}
        if not proofs:
            return None
        best = next(iter(self.ranking()), self.zero)
        trial = self.trial(best) if best.earned is not None else self.measure(best)
        earned = trial.mean if best.earned is None else best.earned
        for offer, bound in sorted(proofs.items(), key=lambda proof: proof[1]):
            resolution = 3 * offer.error + trial.rounding
            if not trial.mean - _chance(trial) > bound + resolution:
                verdict = Verdict(
                    "upper_bound", bound, min(earned, bound), offer.error, trial.swing, resolution
                )
                return self._oracle(replace(offer, policy=best.policy), verdict)
        return None

    def _best_known(self) -> Oracle:
        ranking = self.ranking()
        finalists = [x for x in ranking[:FINALISTS] if self._may_be_best(x, ranking[0])]
        if len(finalists) > 1:
            seconds = GROWTH * sum(self._quick_trial(offer).seconds for offer in finalists)
            count = GROWTH * self._first_count if seconds <= MEASURING_SECONDS else 0
            finalists.sort(key=lambda x: -self._quick_trial(x, count).plain_mean)
        for offer in finalists + ranking:  # a rare overflow may show only in the larger sample
            if (trial := self.measure(offer)).mean > -math.inf:
                return self._yardstick_from(offer, trial)
        failures = [trial.failure for trial in self._trials.values() if trial.failure]
        if BREAKS_LIMITS in failures:
            raise NoOracleError("no policy that was tried keeps the limits")
        reasons = "; ".join(dict.fromkeys(failures + self._failures))
        raise NoOracleError(f"no policy that was tried has a finite return: {reasons}")

    def _yardstick_from(self, offer: Offer, trial: Trial) -> Oracle:
        """`offer` as the best known, unless its own large sample prefers the zero policy."""
        lead, chance = _lead(self._quick_trial(self.zero), self._quick_trial(offer))
        if lead + chance > 0:
            idle = self.trial(self.zero, count=len(trial.returns))
            if idle.plain_mean > trial.plain_mean:
                offer, trial = self.zero, idle
        mean, error, swing = trial.mean, 2 * trial.standard_error, trial.swing
        remark = None
        if share := share_left_out(trial.returns):
            usual = trial.returns[~runs_away(trial.returns, trial.returns)]
            mean = float(usual.mean())
            error = 2 * float(usual.std(ddof=1)) / math.sqrt(len(usual))
            swing = min(swing, abs(mean) + float(usual.std()))  # most of it was the runaways'
            remark = (
                f"The yardstick leaves out {share:.2%} of its {len(trial.returns):,} episodes, as "
                f"rare runaways. With them it would be {trial.plain_mean:.3g}."
            )
        resolution = 2 * error + trial.rounding
        verdict = Verdict("best_known", mean, mean, error, swing, resolution, None, remark, share)
        return self._oracle(Offer(offer.name, offer.policy), verdict)

    def _oracle(self, offer: Offer, verdict: Verdict) -> Oracle:
        return Oracle(self._simulator, self._beta, offer, verdict, self.zero_policy_action)

    def _may_be_best(self, offer: Offer, leader: Offer) -> bool:
        ours, theirs = self._quick_trial(offer), self._quick_trial(leader)
        lead, chance = _lead(ours, theirs)
        return offer is leader or lead + chance > PRECISION * theirs.size


def _chance(trial: Trial) -> float:
    """How far a trial's mean may stray by chance."""
    return STANDARD_ERRORS * trial.standard_error


def _miss(offer: Offer, own: Trial) -> float:
    """How far the offer's policy is from earning its claim, beyond chance."""
    assert offer.claim is not None
    return abs(own.mean - offer.claim) - _chance(own)


def _lead(first: Trial, second: Trial) -> tuple[float, float]:
    """How much more `first` earns on the same noise, and how much of that may be chance."""
    leads = first.returns - second.returns
    return float(leads.mean()), STANDARD_ERRORS * float(leads.std()) / math.sqrt(len(leads))


def _tail_of(offer: Offer | None) -> Tail | None:
    if offer is None or (value := offer.value) is None:
        return None
    low, high = offer.state_range or (-math.inf, math.inf)
    return lambda state: value(np.clip(state, low, high), 0)
