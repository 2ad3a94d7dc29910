import math
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import special, stats

import ct_theory
from ct_studies.theory_checks.kernel_accuracy import KERNELS, errors_on_random_pairs, rule_error
from ct_theory import LinearizedNetwork, gaussian_rule, nngp_kernel, tangent_kernel

# x, y, weight variance, coordinate; then N, dN, K and dK by adaptive quadrature, good to 1e-10.
REFERENCE = [
    (([1], [1], 1.0), 0, [0.131431496799, 0.06059922938, 0.154800967483, 0.095368875854]),
    (([0.3], [-1.2], 1.0), 0, [-0.060743467581, -0.179225092441, -0.062922471495, -0.198603719221]),
    (([10], [7], 1.0), 0, [0.300821559514, 0.00109707261, 1.442727103392, 0.052029359864]),
    (
        ([1, -0.5], [0.3, 0.8], 0.5),
        0,
        [-0.008904128514, 0.030271137784, -0.017820511787, 0.060668415102],
    ),
    (
        ([1, 0.2], [0.5, 0.8], 1.0),
        -1,
        [0.08501654059, 0.098997703814, 0.090446234123, 0.119111191877],
    ),
    (
        ([1, -0.5, 0.2], [0.3, 0.8, 0.9], 0.5),
        -1,
        [0.005950724525, 0.066500498972, 0.011904947849, 0.133118275643],
    ),
]


@pytest.mark.parametrize(("pair", "coordinate", "expected"), REFERENCE)
def test_reference_values(pair, coordinate, expected):
    x, y, variance = pair
    arguments = [x], [y], variance
    actual = [
        nngp_kernel(*arguments),
        ct_theory.nngp_kernel_derivative(*arguments, coordinate),
        tangent_kernel(*arguments),
        ct_theory.tangent_kernel_derivative(*arguments, coordinate),
    ]
    assert np.ravel(actual) == pytest.approx(expected, rel=0, abs=1e-9)


@pytest.mark.slow
def test_random_pairs_of_norm_up_to_100_against_adaptive_quadrature():
    assert errors_on_random_pairs(8, seed=1).max() < 1e-8


def test_at_zero_the_network_is_linear():
    # tanh(W.x) ~ W.x, and by Stein's lemma both slopes are w y / 3 E tanh'(W.y).
    u = np.linspace(-10, 10, 2001)
    mean_slope = np.trapezoid(np.exp(-(u**2) / 2) / np.cosh(2.5 * u) ** 2, u) / math.sqrt(2 * np.pi)
    values = [kernel([[0, 0]], [[3, 4], [0, 0]], 0.25) for kernel in KERNELS.values()]
    expected = [0, 0, 0, 0, 0.25 * mean_slope, 0, mean_slope, 0]
    assert np.ravel(values) == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("size", [1e8, 1e12, 1e38])
@pytest.mark.parametrize("d", [1, 3])
def test_very_large_parallel_inputs(size, d):
    # Each unit is a sign, and tanh'^2 a spike of area 4/3: K = |x| 4 / (9 sqrt(2 pi)).
    direction = np.array([0.6, 0.0, -0.8]) if d == 3 else np.ones(1)
    x, signs = size * direction[None], np.array([1, -1])
    N, K, dN, dK = (kernel(x, signs[:, None] * x, 1.0)[0] for kernel in KERNELS.values())
    per_length = signs * 4 / (9 * math.sqrt(2 * np.pi))
    assert pytest.approx(signs / 3) == N
    assert pytest.approx(size * per_length) == K
    assert dN == pytest.approx(0, abs=1e-12)
    assert dK == pytest.approx(direction[0] * per_length / 2)  # x and y share the growth


def test_very_large_inputs_at_an_angle():
    # Signs of two normals with correlation cos(1): the arcsine law, and their density at (0, 0).
    x, y = [[1e20, 0]], [[1e9 * math.cos(1), 1e9 * math.sin(1)]]
    assert nngp_kernel(x, y, 1.0).item() == pytest.approx((1 - 2 / np.pi) / 3)
    assert tangent_kernel(x, y, 1.0).item() == pytest.approx(2 / (3 * np.pi * math.tan(1)))


def test_a_matrix_is_its_entries_and_needs_little_memory_beside_it():
    x, y = np.split(np.random.default_rng(0).normal(size=(330, 5)).astype(np.float32), [130])
    tracemalloc.start()
    matrix = tangent_kernel(x, y, 0.2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * matrix.nbytes  # all 529 pairs of scales at once would be 529 times
    assert (matrix.shape, matrix.dtype) == ((130, 200), np.float64)
    rows, columns = [0, 127, 129], [3, 128, 199]
    assert matrix[np.ix_(rows, columns)] == pytest.approx(tangent_kernel(x[rows], y[columns], 0.2))
    assert nngp_kernel(x[:0], y, 1).shape == (0, 200)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1.0], [[1.0]], 1), "shapes"),
        (([[1.0, 2.0]], [[1.0]], 1), "shapes"),
        (([[np.nan]], [[1.0]], 1), "x must be finite"),
        (([[1.0]], [[1e60]], 1), "at most"),
        (([[1.0]], [[1.0]], 0), "weight_variance"),
        (([[1.0]], [[1.0]], 1, 1), "coordinate"),
        ((np.ones((20_000, 1)), np.ones((20_000, 1)), 1), "limit"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ct_theory.tangent_kernel_derivative(*arguments)


def test_a_networks_derivatives_and_own_kernels_against_autograd():
    rng = np.random.default_rng(0)
    W, D, C, x, y = (rng.normal(size=s) for s in ((2, 9), (2, 9), 9, (1, 2), (1, 2)))
    network = LinearizedNetwork.from_weights(W, C, D)
    W, D, C, point, other = (torch.tensor(a, requires_grad=True) for a in (W, D, C, x[0], y[0]))

    def f(x):
        return C @ (torch.tanh(x @ W) + (x @ D) / torch.cosh(x @ W) ** 2) / 3

    def grad(output, variable):
        return torch.autograd.grad(output, variable, create_graph=True)[0]

    N = (C**2 * torch.tanh(point @ W) * torch.tanh(other @ W)).mean()
    K = (grad(f(point), D) * grad(f(other), D)).sum()
    slopes = grad(f(point), point)
    for actual, expected in [
        (network(x), f(point)),
        (network.derivative(x, 1), slopes[1]),
        (network.derivative(x, 0, 0), grad(slopes[0], point)[0]),
        (network.derivative(x, 0, 1), grad(slopes[0], point)[1]),
        (network.nngp_kernel(x, y), N),
        (network.nngp_kernel_derivative(x, y, 1), grad(N, point)[1]),
        (network.tangent_kernel(x, y), K),
        (network.tangent_kernel_derivative(x, y, -1), grad(K, point)[1]),
        (network.stepped(y, np.array([0.3]))(x), f(point) + 0.3 * K),
    ]:
        assert actual.item() == pytest.approx(expected.item(), rel=1e-12)
    with pytest.raises(ValueError, match=r"shape \(N, 2\)"):
        network([[1.0]])


def test_a_wide_networks_kernels_are_near_the_limits():
    rng, n = np.random.default_rng(0), 2**17
    network = LinearizedNetwork.from_weights(rng.normal(size=(4, n)) / 2, rng.uniform(-1, 1, n))
    x = rng.normal(size=(5, 4))
    assert network.nngp_kernel(x, x) == pytest.approx(nngp_kernel(x, x, 0.25), abs=0.002)
    assert network.tangent_kernel(x, x) == pytest.approx(tangent_kernel(x, x, 0.25), abs=0.01)


@pytest.mark.parametrize(
    ("d", "norm", "critic", "bound"),
    [(1, 100, False, 1e-10), (1, 10, True, 1e-4), (2, 1.4, True, 2e-3), (32, 5.7, False, 0.03)],
)
def test_the_quadrature_rule_gives_the_kernel(d, norm, critic, bound):
    assert rule_error(d, norm, critic) < bound


@pytest.mark.parametrize("inputs", [1, 2, 3])
@pytest.mark.parametrize("count", [16, 32, 2048])
def test_a_rule_has_the_nodes_that_were_asked_for(inputs, count):
    nodes, weights = gaussian_rule(inputs, count)
    assert nodes.shape == (inputs, count)
    assert weights.sum() == pytest.approx(1)
    assert nodes**2 @ weights == pytest.approx(1, abs=0.3 if count < 64 else 0.01)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("activation", ["relu", "erf", "tanh"])
def test_deep_kernels_against_sums_over_each_layers_normals(activation, depth):
    phi, slope = {
        "relu": (lambda u: u.clip(min=0), lambda u: u > 0),
        "erf": (special.erf, lambda u: 2 / np.pi**0.5 * np.exp(-(u**2))),
        "tanh": (np.tanh, lambda u: np.cosh(u) ** -2.0),
    }[activation]
    x = np.random.default_rng(depth).normal(size=(2, 3))
    normals = special.ndtri(stats.qmc.Sobol(2, rng=0).random(2**16)).T
    N, K = 0.7 * x @ x.T, x @ x.T
    for _ in range(depth):
        u = np.linalg.cholesky(N) @ normals
        N = phi(u) @ phi(u).T / u.shape[1]
        K = N + K * (slope(u)[:, None] * slope(u)).mean(axis=-1)
    settings = {"weight_variance": 0.7, "activation": activation, "depth": depth}
    assert ct_theory.nngp_kernel(x, x, **settings) == pytest.approx(N / 3, rel=2e-3, abs=1e-5)
    frozen_head = (K - N) / 3
    assert ct_theory.tangent_kernel(x, x, **settings) == pytest.approx(frozen_head, 2e-3, 1e-5)
