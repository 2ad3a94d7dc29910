"""The kernels as other CPUs get them. LLVM compiles vectors of any length for this one."""

import importlib
import subprocess
import sys

import pytest
import torch

import ct_ac_linearized
import ct_ac_martingale
from ct_core import EnvBatch, Sizes
from ct_core.envs import make_problem
from ct_core.nets import Weights, fused, least_squares
from ct_core.nets.fused import cpu, layer

CPUS = {"SSE": (4, 16), "NEON": (4, 32), "AVX2": (8, 16), "AVX-512": (16, 32)}


@pytest.fixture(scope="module", params=CPUS)
def layer_for(request):
    """That of the kernels' modules, imported afresh for this CPU's registers."""
    with pytest.MonkeyPatch.context() as patch:
        lanes, registers = CPUS[request.param]
        patch.setattr(cpu, "LANES", lanes)
        patch.setattr(cpu, "REGISTERS", registers)
        for name in ("tiles", "jacobians", "one_point", "kernels", "solver", "layer"):
            patch.delitem(sys.modules, f"{fused.__name__}.{name}")
            patch.delattr(fused, name)
        module = importlib.import_module(layer.__name__)
        assert 2 * lanes == module.UNITS
        yield module.layer_for


@pytest.mark.parametrize(("sizes", "width", "points"), [((1, 1), 37, 1), ((6, 5), 70, 67)])
def test_the_layer_and_its_derivatives(layer_for, sizes, width, points):
    torch.manual_seed(0)
    network = ct_ac_linearized.Actor(ct_ac_linearized.Args(width=width), Sizes(*sizes), [1, 2])
    network.displacement.data.normal_()
    x, direction = torch.randn(2, points, sizes[0]), torch.randn(sizes[0])
    coefficients = torch.randn(2, points, sizes[1])

    def results():
        derivatives = network.output_and_derivative(x, direction)
        outputs = network.output(x), network.output(x[:, :1])
        return *outputs, *derivatives, *network.weight_gradient(x, coefficients)

    by_autograd = results()
    network.fused = layer_for(network)
    torch.testing.assert_close(results(), by_autograd, rtol=1e-4, atol=1e-4)
    assert network.fused is not None


@pytest.mark.parametrize("sizes", [(5, 1), (3, 2)])
def test_an_episode_and_a_fit(layer_for, sizes):
    torch.manual_seed(0)
    args = ct_ac_martingale.Args(width=45, data_dim=sizes[0], action_dim=sizes[1], dt=0.2)
    actor = ct_ac_martingale.Actor(args, Sizes(*sizes), [1, 2])
    actor.displacement.data.normal_()
    envs = EnvBatch(make_problem(args), [1, 2], 6, torch.device("cpu"))
    dither, x = torch.randn(2, 6, 5, sizes[1]), torch.randn(2, 30, sizes[0] + 2)
    (target,) = actor.weight_gradient(x, torch.randn(2, 30, sizes[1]))
    weights = Weights(*(0.5 + torch.rand(2, 2, 1, 5, sizes[1])))

    def results():
        envs.update = 0
        return *envs.play_dithered(actor, dither), least_squares(actor, x, target, 0.1, 3, weights)

    by_torch = results()
    actor.fused = layer_for(actor)
    torch.testing.assert_close(results(), by_torch, rtol=1e-3, atol=1e-3)
    assert actor.fused is not None


@pytest.mark.slow
def test_llvm_is_loaded_only_for_a_kernel(tmp_path):
    code = """
import sys, ct_ac_linearized as fused, ct_q_learning as plain, ct_studies.plots.command
flags = dict(episodes=2, eval_episodes=2, dt=0.25, width=8)
plain.train(plain.Args(**flags, gradient_steps=1))
fused.train(fused.Args(**flags, backend="torch"))
assert "llvmlite" not in sys.modules
fused.train(fused.Args(**flags))
assert "llvmlite" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
