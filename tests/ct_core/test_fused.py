import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ct_ac_linearized
import ct_ac_martingale
from ct_ac_linearized import Actor, Args
from ct_core import Sizes
from ct_core.nets import Weights, least_squares
from ct_core.nets.fused import threads, tiles
from ct_core.nets.fused.codegen import Floats, Index, kernel, span
from ct_core.nets.fused.layer import FusedLayer
from ct_core.nets.fused.layer_check import difference_from_kernels
from ct_core.support import thread_limit


def test_the_rational_tanh_is_within_its_stated_error():
    @kernel
    def apply(size: int, _: Index, points: Floats, values: Floats, slopes: Floats):
        for k in span(size, tiles.UNITS):
            values[k] = tiles.tanh(points.load(tiles.UNITS, k))
            slopes[k] = tiles.tanh_slope(points.load(tiles.UNITS, k))

    half = np.concat([np.linspace(0, 12, 2**20 + 16), np.geomspace(1e-30, 3e38, 10_000)])
    points = np.concat([half, -half]).astype(np.float32)
    values, slopes, exact = points.copy(), points.copy(), np.tanh(points.astype(np.float64))
    apply(len(points))(*(torch.from_numpy(array[None]) for array in (points, values, slopes)))
    assert np.abs(slopes - (1 - exact**2)).max() < 7e-7
    assert (np.abs(values - exact) <= 7e-7 * np.abs(exact)).all()
    assert np.abs(values).max() == 1
    assert (np.abs(values[np.abs(points) > 7.6]) == 1).all()  # so that tanh' is exactly 0 there


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ct_ac_linearized, ct_ac_martingale], ids=["eq. 7", "tangent"])
@given(
    shape=st.sampled_from([(1, 1), (2, 1), (2, 2), (1, 3), (5, 1), (8, 8), (19, 11)]),
    width=st.sampled_from([1, 17, 512, 2100]),
    points=st.sampled_from([1, 8, 19, 67]),
    seeds=st.integers(1, 3),
    scale=st.sampled_from([0.0, 1e-3, 1.0, 50.0]),
)
def test_the_kernels_match_autograd_in_float64(agent, shape, width, points, seeds, scale):
    torch.manual_seed(0)
    network = agent.Actor(agent.Args(width=width), Sizes(*shape), range(seeds))
    network.displacement.data.normal_()
    inputs, along = network.first_layer.shape[1], torch.randn_like(network.displacement)
    x, direction = scale * torch.randn(seeds, points, inputs), torch.randn(inputs)
    coefficients = torch.randn(seeds, points, shape[1])
    fused = FusedLayer(network)
    actual = [
        fused.output(x),
        *fused.output_and_derivative(x, direction),
        fused.weight_gradient(x, coefficients),
        fused.weight_derivative(x, along),
    ]

    network.double()
    output, rate = torch.autograd.functional.jvp(
        network, x.double(), direction.expand_as(x).double()
    )
    (gradient,) = torch.autograd.grad(network(x.double()), network.displacement, coefficients)
    network.displacement.data += along  # the layer is affine in D
    change = network(x.double()) - output
    tolerance = 2e-5 * inputs * (1 + scale) ** 1.5
    for result, expected in zip(actual, [output, output, rate, gradient, change], strict=True):
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "width", "episodes", "steps", "is_weighted"),
    [((1, 1), 5, 4, 9, False), ((7, 1), 70, 70, 3, True), ((3, 2), 64, 6, 23, True)],
)
def test_the_solver_matches_the_loop_in_float64(shape, width, episodes, steps, is_weighted):
    torch.manual_seed(0)
    network = ct_ac_martingale.Actor(ct_ac_martingale.Args(width=width), Sizes(*shape), [1, 2])
    x = torch.randn(2, episodes * steps, shape[0] + 2)
    (target,) = network.weight_gradient(x, torch.randn(2, episodes * steps, shape[1]))
    weights = Weights(*(0.5 + torch.rand(2, 2, 1, steps, shape[1]))) if is_weighted else None
    large_batch = ct_ac_martingale.Args(batch_size=64)
    inverse = weights and ct_ac_martingale.whitening(x, weights, large_batch, 1, least_ridge=0.1)
    size = target.abs().amax(dim=(1, 2), keepdim=True)
    fused = FusedLayer(network).least_squares(x, target / size, 0.1, 4, weights, inverse) * size

    weights = weights and Weights(*(weight.double() for weight in weights))
    expected = least_squares(
        network.double(), x.double(), target.double(), 0.1, 4, weights, inverse
    )
    assert (fused - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.parametrize(("shape", "width"), [((5, 1), 17), ((2, 7), 1000), ((9, 6), 4100)])
def test_one_point_has_the_output_of_torch(shape, width):
    network, x = Actor(Args(width=width), Sizes(*shape), [0, 1]), torch.randn(2, 1, shape[0])
    network.displacement.data.normal_()
    torch.testing.assert_close(FusedLayer(network).output(x), network(x).detach())


@pytest.mark.parametrize("width", [3, 100])
@pytest.mark.parametrize("is_fused", [False, True])
def test_ascend_adds_the_gradient_to_the_weights(width, is_fused):
    network, x = Actor(Args(width=width), Sizes(2, 2), [0, 1]), torch.randn(2, 9, 2)
    network.displacement.data.normal_()
    (gradient,) = torch.autograd.grad(network(x), network.displacement, x.flip(1))
    expected = network.displacement.detach() + gradient
    network.fused = FusedLayer(network) if is_fused else None
    network.ascend(x, x.flip(1))
    torch.testing.assert_close(network.displacement.detach(), expected)


def test_a_seeds_result_depends_on_neither_its_neighbours_nor_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "MIN_WORK", 1)
    batch, alone = (Actor(Args(width=777), Sizes(2, 2), seeds) for seeds in ([4, 5, 6], [6]))
    x = torch.randn(3, 9, 2)
    with thread_limit(2):
        together = FusedLayer(batch).output(x)[2:], FusedLayer(batch).weight_gradient(x, x)[2:]
    with thread_limit(1):
        apart = FusedLayer(alone).output(x[2:]), FusedLayer(alone).weight_gradient(x[2:], x[2:])
    assert all(map(torch.equal, together, apart))


@pytest.mark.parametrize("points", [2, 3, 7, 201])
def test_one_seeds_points_are_shared_among_threads_with_the_same_result(monkeypatch, points):
    network = Actor(Args(width=777), Sizes(2, 3), [4])
    network.displacement.data.normal_()
    x = torch.randn(1, points, 2)
    whole = FusedLayer(network).output(x)
    monkeypatch.setattr(threads, "MIN_WORK", 1)
    monkeypatch.setattr(threads, "kernel_threads", lambda: 3)
    assert torch.equal(FusedLayer(network).output(x), whole)


def test_a_nan_is_never_clamped_away():
    network = Actor(Args(width=64), Sizes(1, 1), [0])
    assert FusedLayer(network).output(torch.full((1, 1, 1), torch.nan)).isnan().all()
    network.displacement.data[0, 0, 5] = torch.nan
    assert FusedLayer(network).output(torch.ones(1, 1, 1)).isnan().all()


def test_weights_that_are_replaced_or_strided_are_followed():
    network, x = Actor(Args(width=8), Sizes(2, 2), [0]), torch.ones(1, 1, 2)
    fused = FusedLayer(network)
    for replacement in (torch.ones(1, 2, 8), torch.arange(16.0).view(1, 8, 2).mT):
        network.displacement.data = replacement
        for _ in range(2):
            torch.testing.assert_close(fused.output(x), network(x).detach())
            replacement += 1


def test_inputs_of_the_wrong_shape_never_reach_the_kernels():
    with pytest.raises(ValueError, match=r"x must be \(2, points, 1\)"):
        FusedLayer(Actor(Args(width=8), Sizes(1, 1), [0, 1])).output(torch.ones(3, 4, 1))


@pytest.mark.parametrize("width", [1, 3, 4096, 70_001])
@pytest.mark.parametrize("d", [1, 32])
@pytest.mark.parametrize("scaling", ["section5", "listing2"])
def test_the_agents_own_layer_passes_the_comparison(width, d, scaling):
    network = Actor(Args(width=width, scaling=scaling), Sizes(d, d), [0])
    assert difference_from_kernels(network, (1, 1, d)) is None
    assert not network.displacement.any()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.tanh", "torch.erf"),
        ("slope * change", "0.99 * slope * change"),  # invisible while D = 0
        ("hidden + slope", "hidden.detach() + slope"),  # seen in the derivative alone
        ("slope * change", "(slope * change).detach() + 0 * change"),
        ("        return output", "        return output.clamp(-20, 20)"),
        ("        return output", "        return output + 0.01"),
        ("        return output", "        return output[..., :1]"),
        ("initial = x @", "initial = x.clamp(-10, 10) @"),
        (
            "        return output",
            "        return 1e6 * torch.tanh(output / 1e6)",
        ),  # smooth, and far off
        ("hidden = hidden + slope", "alias = hidden; alias *= 2; hidden = hidden + slope"),
        ("        return output", "        self.calls = 1\n        return output"),
        ("/ math.sqrt(self.width)\n        return output", "/ self.width\n        return output"),
        ('self.register_buffer("head", head)', "self.head = nn.Parameter(head)"),
        ("self.displacement", "self.shift"),
    ],
)
def test_an_edit_to_the_layer_is_noticed(edited_agent, old, new):
    agent = edited_agent(old, new)
    network = agent.Actor(agent.Args(width=4096), Sizes(2, 2), [0])
    assert "Actor" in difference_from_kernels(network, (1, 1, 2))
