import pytest

import ct_ac_martingale
import ct_ac_model_based
from ct_studies.theory_checks import kernel_accuracy, small_ticks
from ct_studies.theory_checks.findings import Rate


@pytest.mark.parametrize(("noise", "order"), [("additive noise", 1), ("multiplicative noise", 0.5)])
def test_the_strong_order_on_one_brownian_path(noise, order):
    steps = [2**-5, 2**-6, 2**-7]
    errors = small_ticks.strong_errors(noise, 200, finest=2**-11, coarse=steps)
    assert Rate(steps, errors.mean(axis=0)).slope == pytest.approx(order, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("d", [8, 32])
def test_the_limits_kernel_is_accurate_on_the_states_of_a_run(d):
    _, errors = kernel_accuracy.errors_along_a_run(data_dim=d, episodes=2, dt=0.1)
    assert errors.max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "flags"),
    [(ct_ac_martingale, {"width": 128, "episodes": 480}), (ct_ac_model_based, {"episodes": 3})],
)
@pytest.mark.parametrize("dt", [0.05, 0.005])
def test_an_agent_keeps_its_score_at_a_tenth_of_the_step(agent, flags, dt, tmp_path):
    problem = {"integrator": "euler", "dt": dt, "noise_dt": 0.001}
    (run,) = agent.train(agent.Args(runs_dir=tmp_path, eval_episodes=200, **problem, **flags))
    assert run.summary["score"] > 0.98
