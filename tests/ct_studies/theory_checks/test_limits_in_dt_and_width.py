import numpy as np
import pytest
import torch
from scipy import stats

import ct_ac_martingale
import ct_core
from ct_studies.theory_checks import kernel_accuracy, martingale_limit, small_ticks
from ct_studies.theory_checks.findings import Rate


@pytest.mark.parametrize(("noise", "order"), [("additive noise", 1), ("multiplicative noise", 0.5)])
def test_the_strong_order_on_one_brownian_path(noise, order):
    steps = [2**-5, 2**-6, 2**-7]
    errors = small_ticks.strong_errors(noise, 200, finest=2**-11, coarse=steps)
    assert Rate(steps, errors.mean(axis=0)).slope == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("d", [8, 32])
def test_the_limits_kernel_is_accurate_on_the_states_of_a_run(d):
    _, errors = kernel_accuracy.errors_along_a_run(data_dim=d, episodes=2, dt=0.1)
    assert errors.max() < 1e-3


@pytest.mark.parametrize(("nodes", "error"), [(2**13, 0.01), (2**18, 0.003)])
def test_the_martingale_limit_has_the_kernel_of_its_mixture_and_no_cross_terms(nodes, error):
    x = np.array([[1.5, -1, 0.5, 1], [-0.3, 2, 0.1, 1]])
    count = 2**20  # units, drawn as the agent's page says; at random they would be off by 0.3%
    draws = stats.qmc.Sobol(9, seed=0).random(count).T
    W = stats.norm.ppf(draws[:4])
    W[:2] *= np.where(draws[4] < 0.5, 0.01 ** draws[5], 1) / 2**0.5
    is_sharp, sharpness = draws[6] < 0.5, 30 ** draws[7]
    W[2:, is_sharp] = np.array([sharpness, -sharpness * draws[8]])[:, is_sharp]
    slopes = (1 - np.tanh(x @ W) ** 2) * np.sqrt(np.where(is_sharp, sharpness, 1) / 3)
    expected = slopes @ slopes.T / count * (x @ x.T)
    args = ct_ac_martingale.Args(infinite_width=True, nodes=nodes)
    actor = ct_ac_martingale.Actor(args, ct_core.Sizes(2, 2), [1])
    actor.sharpen(args)
    points = torch.tensor(x, dtype=torch.float32)[None]
    gradients = [
        actor.weight_gradient(points, unit.view(1, 2, 2))[0].ravel() for unit in torch.eye(4)
    ]
    gram = (torch.stack(gradients) @ torch.stack(gradients).T).numpy()
    np.testing.assert_allclose(gram, np.kron(expected, np.eye(2)), atol=error * expected.max())


def test_a_wider_martingale_agent_begins_nearer_to_its_limit():
    flags = {"num_seeds": 3, "dt": 0.1, "backend": "torch", "critic_iterations": 2}
    limit, narrow, wide = (
        martingale_limit.first_returns(ct_ac_martingale.Args(**flags, **layer), 3)
        for layer in ({"infinite_width": True, "nodes": 2048}, {"width": 8}, {"width": 1024})
    )
    assert np.abs(wide - limit).mean() < np.abs(narrow - limit).mean() / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent", ["martingale", pytest.param("model-based", marks=pytest.mark.slow)]
)
def test_an_agent_keeps_its_score_at_a_tenth_of_the_step(agent):
    assert min(small_ticks.final_scores(agent, dt, 1)[0] for dt in (0.05, 0.005)) > 0.98
