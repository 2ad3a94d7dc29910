import math

import numpy as np
import pytest
import sympy
from sympy.abc import sigma, t, theta, x

from ct_studies.theory_checks.findings import Rate
from ct_studies.theory_checks.orders import ORDERS, STEP_COUNTS, strong_errors
from ct_theory import ito_taylor
from ct_theory.ito_taylor import I, ScalarSDE, indices_up_to, iterated_integral

ORNSTEIN_UHLENBECK = ScalarSDE(x, -theta * x, sigma)


def brownian(paths, steps, T=1.0):
    return np.random.default_rng(0).normal(scale=(T / steps) ** 0.5, size=(paths, steps))


def test_the_sets_of_the_classical_schemes():
    euler = [(), (0,), (1,)]
    assert ito_taylor.strong_order_indices(0.5) == euler
    assert ito_taylor.strong_order_indices(1) == [*euler, (1, 1)]
    assert set(ito_taylor.strong_order_indices(1.5)) == {*indices_up_to(2), (1, 1, 1)}
    assert ito_taylor.remainder_set(euler) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert ito_taylor.remainder_set([*euler, (1, 1)])[-2:] == [(0, 1, 1), (1, 1, 1)]
    assert all(
        ito_taylor.is_hierarchical(ito_taylor.strong_order_indices(k / 2)) for k in range(1, 8)
    )
    assert ito_taylor.is_hierarchical([(), (1,), (0, 1)])
    assert not ito_taylor.is_hierarchical([(), (0,), (0, 1)])
    assert not ito_taylor.is_hierarchical([])


def test_the_coefficients_of_a_general_sde():
    b, s = sympy.Function("b")(x), sympy.Function("s")(x)
    by_hand = {
        (0, 0): b * b.diff(x) + s**2 * b.diff(x, 2) / 2,
        (0, 1): b * s.diff(x) + s**2 * s.diff(x, 2) / 2,
        (1, 0): s * b.diff(x),  # appendix C.5 prints b sigma'
        (1, 1, 1): s * (s.diff(x) ** 2 + s * s.diff(x, 2)),
    }
    for alpha, expected in by_hand.items():
        assert (ScalarSDE(x, b, s).coefficient(alpha) - expected).expand() == 0
    assert ScalarSDE(x, 0, 1, time=t).coefficient((0,), f=x**2 - t) == 0  # a martingale


def test_appendix_d():
    series = ORNSTEIN_UHLENBECK.expansion(indices_up_to(3))
    start = x * (1 - theta * I[0] + theta**2 * I[0, 0] - theta**3 * I[0, 0, 0])
    noise = sigma * (I[1] - theta * I[1, 0] + theta**2 * I[1, 0, 0])
    assert (series - start - noise).expand() == 0


def test_appendix_ds_series_and_its_derivative_converge_to_the_solution():
    T, steps, values = 0.5, 2000, {x: 1.5, theta: 0.8, sigma: 0.7}
    increments, age = brownian(5, steps, T), T - (np.arange(steps) + 0.5) * T / steps
    exact = 1.5 * math.exp(-0.8 * T) + 0.7 * increments @ np.exp(-0.8 * age)
    exact_slope = -T * 1.5 * math.exp(-0.8 * T) - 0.7 * increments @ (age * np.exp(-0.8 * age))
    for length, tolerance in ((3, 2e-2), (6, 2e-5)):
        series = ORNSTEIN_UHLENBECK.expansion(indices_up_to(length))
        for expression, expected in ((series, exact), (series.diff(theta), exact_slope)):
            actual = ito_taylor.evaluate(expression, values, increments, T / steps)
            assert actual == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("steps", [1, 7])
def test_the_integrals_obey_itos_identities_on_each_path(steps):
    increments, T = brownian(4, steps, 0.6), 0.6
    W = increments.sum(axis=1)

    def integral(*alpha):
        return iterated_integral(alpha, increments, T / steps)

    assert integral() == pytest.approx(1)
    assert integral(0, 0, 0) == pytest.approx(T**3 / 6)
    assert integral(1, 1) == pytest.approx((W**2 - T) / 2)
    assert integral(1, 1, 1) == pytest.approx((W**3 - 3 * T * W) / 6)
    assert integral(0, 1) + integral(1, 0) == pytest.approx(T * W)
    assert integral(0, 1, 1) + integral(1, 0, 1) + integral(1, 1, 0) == pytest.approx(
        T * integral(1, 1)
    )
    path = np.pad(increments.cumsum(axis=1), ((0, 0), (1, 0)))
    assert integral(1, 0) == pytest.approx(np.trapezoid(path, dx=T / steps))  # int W ds


def test_the_strong_orders_where_the_noise_depends_on_the_state():
    errors = strong_errors(crowding=1.0, paths=500, seed=0, fine_steps=2**10)
    slopes = [Rate(1 / np.array(STEP_COUNTS), row).slope for row in errors]
    assert slopes == pytest.approx(ORDERS, abs=0.1)


def test_coefficients_that_depend_on_time():
    # dX = t dW has X(1) = W(1) - int W ds, which order 1.5 holds exactly.
    increments = brownian(3, 20)
    states = ScalarSDE(x, 0, t, time=t).solve(
        indices_up_to(2), 0, increments.reshape(3, 4, 5), 0.05
    )
    assert states[:, -1] == pytest.approx(increments @ (np.arange(20) + 0.5) / 20)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: iterated_integral((0, 2), [0.1], 1), "0s and 1s"),
        (lambda: iterated_integral((1,), [], 1), "increments"),
        (lambda: iterated_integral((1,), [0.1], 0), "dt"),
        (lambda: indices_up_to(40), "length"),
        (lambda: ito_taylor.strong_order_indices(0.7), "multiple of 0.5"),
        (lambda: ScalarSDE(x, "-x", 1), "drift must be a SymPy expression"),
        (lambda: ScalarSDE("x", 0, 1), "symbols"),
        (lambda: ORNSTEIN_UHLENBECK.expansion([(1,)]), "not hierarchical"),
        (lambda: ORNSTEIN_UHLENBECK.solve(indices_up_to(1), 0, [[0.1]], 1), "sigma, theta"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
