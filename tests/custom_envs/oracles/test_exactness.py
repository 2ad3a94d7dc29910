"""`exact=True` is true: the oracle's policy earns its optimum, and no other policy beats it."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from custom_envs import (
    DivergenceError,
    Evaluation,
    LQRdEnv,
    NoOracleError,
    ProblemWarning,
    evaluate_policy,
    optimal_control,
)

DOUBLE_INTEGRATOR = {"A": [[0, 1], [0, 0]], "B": [0, 1], "u_max": np.inf, "integrator": "euler"}


@pytest.mark.slow
def test_an_optimum_that_rare_escapes_dominate_is_not_exact():
    oracle = optimal_control(LQRdEnv(A=5, u_max=5, x0_mean=0, Sigma=0.4, T=5, R=1, dt=0.05))
    assert not oracle.exact
    assert "rare escapes dominate" in oracle.doubt


@pytest.mark.parametrize("T", [1.6, 2, 6])
def test_an_optimum_beyond_float32_is_not_exact(T):
    oracle = optimal_control(LQRdEnv(Q=[[100, -10], [-10, 1]], R=0, T=T, **DOUBLE_INTEGRATOR))
    assert not oracle.exact
    assert "float32" in oracle.doubt


@pytest.mark.parametrize("gap", [1e-3, 1e-7, 1e-10])
def test_a_nearly_singular_control_matrix_still_reaches_the_origin_in_one_step(gap):
    # The first step costs |s0|^2 dt, and each later one the variance of one step's noise.
    variance = (2 * 0.1**2 + 4 * 0.05**2) * 0.02
    expected = -0.02 * (2 + variance * np.exp(-0.002 * np.arange(1, 50)).sum())
    env = LQRdEnv(B=[[1, 1], [1, 1 + gap]], Q=1, x0_mean=[1, -1], u_max=np.inf)
    oracle = optimal_control(env)
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(expected, rel=1e-4)


def test_a_control_matrix_that_is_singular_but_for_rounding_is_taken_as_singular():
    B = np.outer([0.1, 0.7], [0.3, 0.9])
    both = optimal_control(LQRdEnv(B=B, u_max=np.inf, exp_noise=0))
    one = optimal_control(LQRdEnv(B=B[:, 0], u_max=np.inf, exp_noise=0))
    assert both.exact
    assert both.expected_return == pytest.approx(one.expected_return, rel=1e-9)


def test_a_cost_typed_to_three_digits_is_taken_silently():
    with warnings.catch_warnings(action="error"):
        env = LQRdEnv(Q=[[0.333, 0.471], [0.471, 0.666]], R=1, **DOUBLE_INTEGRATOR)
    assert env.rewards_are_costs
    assert optimal_control(env).expected_return == pytest.approx(-2.021574, abs=1e-6)


def test_an_indefinite_cost_warns_and_is_solved():
    with pytest.warns(ProblemWarning, match="Q is indefinite.*no cost ratio"):
        env = LQRdEnv(Q=[[1, 1.1], [1.1, 1]], R=1, **DOUBLE_INTEGRATOR)
    oracle = optimal_control(env)
    assert (oracle.exact, env.rewards_are_costs) == (True, False)
    assert oracle.expected_return == pytest.approx(-3.866629, abs=1e-6)


@pytest.mark.filterwarnings("ignore::custom_envs.ProblemWarning")
def test_an_indefinite_cost_that_the_actions_can_exploit_has_no_optimum():
    with pytest.raises(NoOracleError, match="unbounded"):
        optimal_control(LQRdEnv(Q=[[1, 3], [3, 1]], u_max=np.inf))


def test_an_indefinite_cost_against_a_direct_optimisation():
    keywords = {"Q": [[1, 3], [3, 1]], "R": 1, "Sigma": 0, "exp_noise": 0, "dt": 0.1}
    with pytest.warns(ProblemWarning):
        env = LQRdEnv(**DOUBLE_INTEGRATOR | keywords)

    def cost(actions):
        env.reset()
        return -sum(env.step([action])[1] for action in actions)

    best = minimize(cost, np.zeros(10))
    assert optimal_control(env, beta=0).expected_return == pytest.approx(-best.fun, rel=1e-6)


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_patched_drift_gets_no_riccati_oracle(where, monkeypatch):
    if where == "class":
        monkeypatch.setattr(LQRdEnv, "drift", lambda self, state: np.sin(state))
    env = LQRdEnv(state_dim=3, dt=0.25, integrator="euler")
    if where == "instance":
        env.drift = np.sin
    assert optimal_control(env).kind == "best_known"


def rivals(oracle, env):
    """Policies near the oracle's, and one that ignores it."""
    yield lambda s, t: np.zeros((len(s), env.action_dim))
    for factor in (0.9, 1.1):
        yield lambda s, t, factor=factor: factor * oracle.policy(s, t)
    yield lambda s, t: oracle.policy(s, t / 2)
    yield lambda s, t: oracle.policy(s + env.x0_mean / 20, t)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::custom_envs.ProblemWarning")
@settings(max_examples=40)
@given(data=st.data())
def test_an_exact_oracle_is_earned_by_its_policy_and_beaten_by_no_other(linear_problems, data):
    env = LQRdEnv(**data.draw(linear_problems))
    try:
        oracle = optimal_control(env)
    except NoOracleError:
        return
    if not oracle.exact:
        assert oracle.doubt or np.isfinite(env.u_max)
        return
    own = evaluate_policy(env, oracle.policy, episodes=500, seed=1)
    slack = 3 * oracle.grid_error + 1e-4 * abs(oracle.expected_return)
    assert abs(own.mean - oracle.expected_return) <= 5 * own.standard_error + slack
    for rival in rivals(oracle, env):
        try:
            lead = Evaluation(
                evaluate_policy(env, rival, episodes=500, seed=1).returns - own.returns
            )
        except DivergenceError:
            continue
        assert lead.mean <= 5 * lead.standard_error + slack
