"""`Backprop`, `ReplayBuffer` and `Features`, against torch's own autograd and against loops."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

from ct_core import Sizes
from ct_core.nets import Backprop, Features, PlainArgs, ReplayBuffer, plant_actions


def random_network(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(3, 100, (2 + seed % 3,)).tolist()
    modules = [nn.Linear(*sizes[:2])]
    for inputs, outputs in itertools.pairwise(sizes[1:]):
        norm = nn.LayerNorm(inputs, elementwise_affine=False)
        modules += [[nn.ReLU()], [norm, nn.ReLU()], [nn.ReLU(), norm], [norm]][seed % 4]
        modules += [nn.Linear(inputs, outputs)]
    return nn.Sequential(*modules), sizes


@pytest.mark.parametrize("seed", range(9))
def test_backprop_follows_autograd_and_adam(seed):
    network, sizes = random_network(seed)
    reference = copy.deepcopy(network).double()
    adam = torch.optim.Adam(reference.parameters(), 0.01, betas=(0.9, 0.99))
    trained = Backprop(network)
    for _ in range(5):
        x = torch.randn(7, sizes[0], dtype=torch.float64)
        y = torch.randn(7, sizes[-1], dtype=torch.float64)
        leaf = x.clone().requires_grad_()
        adam.zero_grad()
        ((reference(leaf) - y).square().sum() / 2).backward()
        adam.step()
        errors = trained(x.float()) - y.float()
        slopes = trained.input_slopes(errors).double()
        torch.testing.assert_close(slopes, leaf.grad, rtol=0, atol=1e-4)
        trained.adam_step(errors, 0.01)
    expected = reference.float().state_dict()
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=1e-4)


def test_backprop_refuses_what_its_kernels_would_misread():
    with pytest.raises(ValueError, match="float32"):
        Backprop(nn.Sequential(nn.Linear(2, 2)).double())
    trained = Backprop(nn.Sequential(nn.Linear(2, 3), nn.ReLU()))
    trained(torch.ones(5, 2))
    with pytest.raises(ValueError, match=r"\(5, 3\)"):
        trained.adam_step(torch.ones(4, 3), 0.01)


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.LayerNorm(2), nn.Linear(2, 2, bias=False)])
def test_backprop_names_a_layer_that_it_does_not_know(layer):
    with pytest.raises(ValueError, match=type(layer).__name__):
        Backprop(nn.Sequential(nn.Linear(2, 2), layer))


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_keeps_the_latest_rows_and_the_moments_of_all(seed):
    generator = torch.Generator().manual_seed(seed)
    counts = torch.randint(1, 15, (6,), generator=generator).tolist()
    rows = torch.tensor([1e4, 0]) + torch.randn(sum(counts), 2, generator=generator)
    replay = ReplayBuffer(2, max_values=20)
    for part in rows.split(counts):
        state = copy.deepcopy(replay.state_dict())
        replay = ReplayBuffer(2, max_values=20)
        replay.load_state_dict(state)
        replay.add(part)
    assert torch.equal(replay.sample(500, generator).unique(dim=0), rows[-10:].unique(dim=0))
    expected = torch.std_mean(rows.double(), dim=0, correction=0)
    torch.testing.assert_close((replay.deviation, replay.mean), expected)


def test_a_replay_takes_the_memory_of_its_rows():
    replay = ReplayBuffer(8)
    for _ in range(30):
        replay.add(torch.ones(100, 8))
        rows = replay.state_dict()["rows"]
        assert rows.untyped_storage().nbytes() <= 1.25 * rows.nbytes


def test_an_angle_becomes_its_sine_and_its_cosine():
    features = Features(PlainArgs(angles=[[1, 360]]), Sizes(2, 1))
    found = features(torch.tensor([[7.0, 390.0]]), torch.tensor([[0.3]]))
    assert found[0].tolist() == pytest.approx([7, 0.5, math.sqrt(3) / 2, 0.3], abs=1e-6)


def test_the_outputs_span_lopsided_bounds_about_the_nominal_action():
    landmarks = torch.tensor([[290.0], [300.0], [330.0]])
    u = torch.tensor([[-1], [-0.5], [0], [0.5], [1]])
    assert plant_actions(u, landmarks).flatten().tolist() == [290, 295, 300, 315, 330]
