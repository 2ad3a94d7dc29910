import numpy as np
import pytest

import ct_theory
from ct_ac_linearized import Args
from ct_studies.theory_checks.many_dimensions import PROBLEMS, errors, second_step
from ct_theory import MultivariateOneStepLaw

COUPLED = PROBLEMS["coupled, d = 4, m = 2"]["env_kwargs"]


@pytest.mark.parametrize(
    "flags",
    [
        {"env_kwargs": COUPLED, "u_max": 0.25},  # which clips some of the actions
        {"env_id": "StochasticPendulum-v0"},
        {"env_id": "ConverseHJB-v0", "env_kwargs": {"exploration": "merged"}},  # h varies
        {"env_id": "ModulatedGain-v0"},
    ],
)
def test_with_its_own_kernel_the_law_is_the_derivative_of_a_real_step(flags):
    step = second_step(Args(integrator="euler", width=32, learning_rate=1e-7, horizon=0.6, **flags))
    assert (
        errors(step.law(MultivariateOneStepLaw, kernel="own").same_noise(), step.same_noise).max()
        < 1e-4
    )


def test_the_limits_kernel_predicts_a_wide_network():
    step = second_step(
        Args(integrator="euler", width=2**14, learning_rate=1e-4, env_kwargs=COUPLED, dt=0.1)
    )
    assert errors(step.law(MultivariateOneStepLaw).same_noise(), step.same_noise).max() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("exploration", ["white", "wiener"])
def test_with_small_fresh_noise_it_matches_monte_carlo(exploration):
    keywords = COUPLED | {"Sigma": 0.003, "x0_std": 0.001, "exploration": exploration}
    flags = {"env_kwargs": keywords, "exploration_noise": 0.01, "dt": 0.2}
    step = second_step(Args(integrator="euler", width=16, learning_rate=2e-4, **flags))
    predicted, sampled = (
        step.law(MultivariateOneStepLaw, kernel="own").fresh_noise(),
        step.fresh_noise(5000),
    )
    assert errors(predicted.mean, sampled.mean).max() < 0.1
    assert errors(predicted.variance, sampled.variance).max() < 0.25


def test_the_hessian_has_the_scalar_derivatives():
    rng = np.random.default_rng(0)
    W, D, x = rng.normal(size=(3, 9)), rng.normal(size=(3, 9)), rng.normal(size=(4, 3))
    network = ct_theory.LinearizedNetwork.from_weights(W, rng.normal(size=9), D)
    gradient, hessian = network.gradient_and_hessian(x)
    for i, j in np.ndindex(3, 3):
        np.testing.assert_allclose(gradient[:, i], network.derivative(x, i))
        np.testing.assert_allclose(hessian[:, i, j], network.derivative(x, i, j))
