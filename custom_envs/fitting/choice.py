"""Which model a log supports: how many hidden states, which dead time, and how nonlinear.

A richer model is taken only if it is clearly likelier, and runs freely better on held-out parts.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting import estimator
from custom_envs.fitting.estimator import Estimate, estimated
from custom_envs.fitting.evidence import STEPS_PER_TERM
from custom_envs.fitting.first_guess import (
    first_guess,
    guessed_delay,
    with_a_lag,
    with_hidden_states_at_rest,
)
from custom_envs.fitting.form import Form
from custom_envs.fitting.free_runs import Runs, held_out_runs
from custom_envs.fitting.kalman import Models
from custom_envs.fitting.log import Log
from custom_envs.fitting.signs import EXACT, Signs, news_of, signs_of
from custom_envs.fitting.windows import FOLDS, MOST_ROWS, Windows, usual

MOST_HIDDEN = 6
DEGREES = (2, 0), (2, 1), (3, 0), (3, 2), (5, 0), (5, 2)  # of the drift, and of the gain
MOST_TERMS = 320
PATIENCE = 2  # richer models in a row that do not pay, after which no more are tried
WINDOW = 100  # rows
LONGEST_RUN, SHORT_RUN, FEWEST_RUN = 300, 10, 4
WARM_UP = 3  # rows for each hidden state, which a free run is shown first
GROWTH = 2  # an unstable plant runs for so many time constants, as its errors grow by e in each
WEIGHT_PRICE, LEAST_EVIDENCE = 1.5, 4  # in log-likelihood, for each further weight and in all
LEAST_GAIN = 0.02  # of the held-out squared error
SURE_GAIN = 0.25  # likewise, for a model that is no likelier
LEAST_REFINEMENT = 0.1  # likewise, for fitting the free runs themselves
STEADY = 0.5  # the folds' mean gain, over the spread of their gains
STRAYING = 4  # times a sensor's variance: free runs with less are as good as they can be
ROWS_PER_MOVE = 15  # a log with more, while a reading moves by half its spread, is thinned
FEWEST_THINNED = 500


class Candidate(NamedTuple):
    estimate: Estimate  # which is the likeliest of its form
    final: Estimate  # the same, or one that was fitted to its free runs
    runs: Runs
    errors: Array  # for each fold: of its short and its long runs together
    signs: Signs = Signs()

    @property
    def is_refined(self) -> bool:
        return self.final is not self.estimate

    @property
    def error(self) -> float:
        return float(np.nanmean(self.errors))


class Chooser:
    """`hidden` and `delay` are the user's, or None. `form` is linear, in the named states alone."""

    def __init__(
        self, log: Log, form: Form, actions: int, hidden: int | None, delay: float | None
    ) -> None:
        self._log = log
        self._form = form
        self._actions = actions
        self._hidden = hidden
        self._delay = delay
        self._stride = _stride(log, form)
        self.windows = Windows.of(log, WINDOW, self._stride).at_most()
        self._run_length = 0  # the first model settles this and the next
        self._may_refine = True  # by free runs, which is in vain if the plant's noise rules them
        self._news = news_of(log, form, actions, from_readings=False)
        # The lags of hidden states look like a dead time, so the guess may be too long.
        longest = guessed_delay(form, self.windows, actions) if delay is None else 0.0
        self._first_delays = sorted({0.0, longest / 2, longest}) if delay is None else [delay]

    def plainest(self) -> Candidate:
        return self._linear(self._hidden or 0, None)

    def best(self) -> tuple[Candidate, Candidate]:
        """The best linear model, and the best of all."""
        plainest = best = last = self.plainest()
        # A hidden state can stand in for a bend, so it must explain more than a bend would.
        model = plainest.estimate.model
        of_a_bend = max((self._promise(model, form) for form in self._forms(model)), default=0)
        while self._hidden is None and (hidden := last.estimate.model.hidden + 1) <= MOST_HIDDEN:
            # Likewise a dead time can stand in for a lag.
            patience = int(best.estimate.model.delay[0] > self.windows.usual_interval)
            patience = patience if best.signs.is_complete else PATIENCE
            if hidden > best.estimate.model.hidden + patience or not self._has_room(hidden):
                break
            last = self._linear(hidden, last.estimate.model)
            if plainest.estimate.loss - last.estimate.loss > of_a_bend:
                best = _better(best, last)
        linear = self._with_least_delay(best)
        return linear, self._without_bias(self._nonlinear(linear))

    def _without_bias(self, found: Candidate) -> Candidate:
        """A controller may have seen more than the log shows. Its actions then betray the state.

        So what is new in each action becomes a further input, which takes that part and is dropped.
        """
        model = found.final.model
        form = model.form
        if not (found.signs.has_feedback and form.is_linear and estimator.is_small(model)):
            return found
        log = self._log
        news = news_of(log, self._form, self._actions, from_readings=True)
        wider = replace(
            form,
            action_centre=np.pad(form.action_centre, (0, self._actions)),
            action_size=np.pad(form.action_size, (0, self._actions), constant_values=1),
        )
        weights = np.pad(model.weights, ((0, 0), (0, self._actions), (0, 0)))
        windows = replace(self.windows, log=replace(log, actions=np.hstack([log.actions, news])))
        moves_delay = bool(model.delay[0]) and self._delay is None
        own = estimated(replace(model, form=wider, weights=weights), windows, moves_delay)
        if found.final.loss - own.loss < _price(model, own.model):
            return found
        single, folds = (replace(x, form=form, weights=x.weights[:, : form.count]) for x in own[:2])
        return self._run(found.estimate, Estimate(single, folds, own.loss))

    def _has_room(self, hidden: int) -> bool:
        n = len(self._form.centre) + hidden
        terms = self._form.count + hidden
        has_rows = STEPS_PER_TERM * terms * n / len(self._form.centre) <= self.windows.is_real.sum()
        is_long = self.windows.usual_length > 2 * WARM_UP * hidden
        return bool(has_rows and is_long and terms * n <= estimator.MOST_WEIGHTS[0])

    def _linear(self, hidden: int, smaller: Models | None) -> Candidate:
        is_free = self._delay is None
        guesses = [
            first_guess(self._form, self.windows, self._actions, hidden, x)
            for x in self._first_delays
        ]
        guesses += [with_a_lag(smaller, self.windows.usual_interval)] if smaller else []
        if len(guesses) > 1:
            briefly = [estimated(own, self.windows, is_free, iterations=3) for own in guesses]
            guesses = [min(briefly, key=lambda own: own.loss).model]
        estimate = estimated(guesses[0], self.windows, is_free)
        if hidden:
            model = with_hidden_states_at_rest(estimate.model, self.windows)
            estimate = estimated(model, self.windows, is_free, iterations=2)
        return self._judged(estimate, is_free)

    def _with_least_delay(self, found: Candidate) -> Candidate:
        """Without a dead time, unless that pays or was given."""
        model = found.estimate.model
        if self._delay is not None or not (model.delay[0] or found.final.model.delay[0]):
            return found
        prompt = estimated(replace(model, delay=np.zeros(1)), self.windows, moves_delay=False)
        return _better(self._judged(prompt, moves_delay=False), found)

    def _forms(self, model: Models) -> list[Form]:
        room = min(MOST_TERMS, self.windows.is_real.sum() // STEPS_PER_TERM)
        forms = (replace(model.form, drift_degree=x, gain_degree=y) for x, y in DEGREES)
        return [form for form in forms if form.count <= room]

    def _promise(self, plain: Models, form: Form) -> float:
        """The log-likelihood that a richer form should gain, beyond its price."""
        model = _in_form(plain, form)
        return estimator.regressed(model, self.windows)[1] - _price(plain, model)

    def _nonlinear(self, best: Candidate) -> Candidate:
        failures = 0
        most_promised = 0.0
        for form in self._forms(best.estimate.model) if best.error > 2 * EXACT**2 else ():
            plain = best.estimate.model
            form = replace(form, gain_degree=max(form.gain_degree, plain.form.gain_degree))
            promised = self._promise(plain, form)
            model = _in_form(plain, form)
            if promised > (2 * most_promised if failures >= PATIENCE else 0):
                own = self._judged(estimated(model, self.windows, False), moves_delay=False)
            elif best.is_refined and estimator.is_small(model) and failures < PATIENCE:
                own = self._for_free_runs(_in_form(best.final.model, form), moves_delay=False)
            else:
                continue
            most_promised = max(promised, most_promised)
            failures = 0 if own.error < (1 - LEAST_REFINEMENT) * best.error else failures + 1
            if _better(best, own) is own:
                best, most_promised = own, 0.0
        return best

    def _judged(self, estimate: Estimate, moves_delay: bool) -> Candidate:
        model = estimate.model
        signs = signs_of(model, self.windows, self._news)
        if is_first := not self._run_length:
            growth = model.form.rates(model.weights[0]).real.max() * self.windows.usual_interval
            length = np.clip(GROWTH / max(growth, 1e-9), FEWEST_RUN, LONGEST_RUN)
            self._run_length = int(min(length, 3 * SHORT_RUN) if signs.has_feedback else length)

        found = self._run(estimate, estimate)
        strays = (found.runs.squares > STRAYING * np.square(model.noise[0]) + EXACT**2).any()
        # Under feedback the actions tell of the noise, and a free run would learn the controller.
        if strays and not signs.has_feedback and estimator.is_small(model) and self._may_refine:
            own = self._for_free_runs(model, moves_delay)
            self._may_refine = own.error < found.error or not is_first
            if _pays(found, own, LEAST_REFINEMENT):
                return own._replace(estimate=estimate)
        return found._replace(signs=signs)

    def _for_free_runs(self, model: Models, moves_delay: bool) -> Candidate:
        length = min(self._run_length, LONGEST_RUN if model.form.is_linear else LONGEST_RUN // 2)
        long = Windows.of(self._log, length + WARM_UP, self._stride).at_most()
        calm = estimator.for_free_runs(model, long, moves_delay)
        noisy = estimator.noise_of(calm.model.with_noise_of(model), self.windows)
        return self._run(noisy, noisy._replace(without_folds=calm.without_folds))

    def _run(self, estimate: Estimate, final: Estimate) -> Candidate:
        hidden = MOST_HIDDEN // 2 if self._hidden is None else self._hidden
        room = min(self.windows.usual_length, len(self._log.states) // (FOLDS * self._stride))
        shown = int(np.clip(room // 4, 1, 1 + WARM_UP * hidden))

        def runs_of(length: int) -> Runs:
            windows = Windows.of(self._log, shown + length, self._stride, by_fold=True)
            return held_out_runs(final, windows.at_most(), shown)

        short = runs_of(min(SHORT_RUN, self._run_length))
        long = runs_of(self._run_length)
        errors = (short.by_fold * long.by_fold**2) ** (1 / 3) + EXACT**2
        return Candidate(estimate, final, long, errors)


def _price(plain: Models, rich: Models) -> float:
    """The log-likelihood that the richer one must gain."""
    further = rich.form.count - plain.form.count + rich.hidden - plain.hidden
    return LEAST_EVIDENCE + WEIGHT_PRICE * further * plain.log_noise.size


def _better(plain: Candidate, rich: Candidate) -> Candidate:
    price = _price(plain.estimate.model, rich.estimate.model)
    is_likelier = plain.estimate.loss - rich.estimate.loss > price
    return rich if _pays(plain, rich, LEAST_GAIN if is_likelier else SURE_GAIN) else plain


def _pays(plain: Candidate, rich: Candidate, share: float) -> bool:
    """By this share of the error, and not by the luck of a fold or two."""
    gains = (plain.errors - rich.errors) / (plain.errors + rich.errors + plain.error)
    is_steady = np.nanmean(gains) > STEADY * np.nanstd(gains)
    return bool(rich.error < (1 - share) * plain.error and is_steady)


def _in_form(model: Models, form: Form) -> Models:
    """The same single model, in a form with further terms."""
    old, n = model.form, len(form.centre)
    m = len(form.action_centre)
    weights = np.zeros((form.count, n))
    ends = [replace(own, gain_degree=0).count for own in (old, form)]
    weights[: ends[0]] = model.weights[0, : ends[0]]
    each = (old.count - ends[0]) // m
    weights[ends[1] :].reshape(m, -1, n)[:, :each] = model.weights[0, ends[0] :].reshape(m, each, n)
    return replace(model, form=form, weights=weights[None])


def _stride(log: Log, form: Form) -> int:
    usual_length = usual(np.diff(log.stretches)[:, 0])
    most = min(len(log.states) / FEWEST_THINNED, usual_length / (2 * SHORT_RUN))

    def moves(lag: int) -> Array:
        changes = log.states[lag:] - log.states[:-lag]
        some = changes[:: 1 + len(changes) // MOST_ROWS] / form.size
        return np.asarray(np.nanmean(np.square(some), axis=0))

    stride = 1
    while 2 * stride <= most and (moves(2 * stride * ROWS_PER_MOVE) - moves(1)).max() < 0.25:
        stride *= 2
    return stride
