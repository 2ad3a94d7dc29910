import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_gradient as agent
import ct_core
from ct_theory import learning_flow

SIZES = ct_core.Sizes(3, 2)


@pytest.fixture
def train(tmp_path):
    small = {"width": 32, "episodes": 32, "dt": 0.2, "eval_episodes": 2, "score_episodes": 0}
    return lambda **flags: agent.train(agent.Args(**small | flags, runs_dir=tmp_path))


def displaced(size, **flags):
    """An actor in float64, whose displacements are the same random ones times `size`."""
    actor = agent.Actor(agent.Args(width=16, **flags), SIZES, [1, 2]).double()
    generator = torch.Generator().manual_seed(0)
    for weight in actor.parameters():
        weight.data = size * torch.randn(weight.shape, generator=generator).double()
    return actor


@pytest.mark.parametrize("scaling", ["ntk", "mean-field"])
@pytest.mark.parametrize(("activation", "depth"), [("tanh", 1), ("erf", 2), ("relu", 3)])
def test_the_linearized_network_is_the_real_ones_tangent(activation, depth, scaling):
    x = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(1)).double()
    flags = {"activation": activation, "depth": depth, "scaling": scaling}
    at_zero, above, below = (
        displaced(h, **flags, network="canonical")(x) for h in (0, 1e-7, -1e-7)
    )
    tangent = at_zero + (above - below) / 2e-7
    torch.testing.assert_close(displaced(1, **flags)(x), tangent, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_the_mean_step_is_the_flows(train):
    # A clip that binds, a cost of the action, a terminal cost and a strong discount all count.
    keywords = {"Q": 1, "R": 0.5, "Qf": 1, "x0_std": 1, "u_max": 0.4, "exp_noise": 1}
    flags = {"env_kwargs": keywords, "beta": 1.0, "learning_rate": 0.01, "snapshots": 2}
    (run,) = train(**flags, batch_size=4096, episodes=4 * 4096, alpha_actor=1)
    first, last = run.snapshots
    flow = learning_flow(
        run.make_env(),
        **{"rule": "gradient", "alpha": 1, "gradient_times": last.gradient_time},
        start=lambda s: first.policy(s, 0),
        kernel=first.tangent_kernel,
    )
    s = np.array([[0.5], [2.0]])
    predicted = flow.policy(last.gradient_time)(s) - first.policy(s, 0)
    real = last.policy(s, 0) - first.policy(s, 0)
    assert real == pytest.approx(predicted, rel=0.06)


def test_one_update_is_the_equations_of_its_docstring():
    args = agent.Args(width=8, batch_size=3, beta=0.7, learning_rate=0.1)
    args.alpha_actor, args.alpha_critic = 2, 3
    actor, critic = (network(args, SIZES, [1]).double() for network in agent.NETWORKS.values())
    generator = torch.Generator().manual_seed(0)
    s, rewards, scores, slopes, draws = (
        torch.randn(1, 3, 4, size, generator=generator).double() for size in (3, 1, 2, 2, 2)
    )
    times = 0.5 * torch.arange(4).double()
    batch = agent.Batch(
        s, rewards, scores, slopes, draws > -1, torch.ones_like(rewards), times, 0.5
    )

    A, of_critic, of_actor = torch.zeros(3, 4).double(), 0, 0
    for e, k in np.ndindex(3, 4):
        value = critic(torch.cat([s[0, e, k], times[k, None], times.new_ones(1)])[None, None])
        to_go = sum(math.exp(-0.35 * (j - k)) * rewards[0, e, j, 0] for j in range(k, 4))
        A[e, k] = to_go - value.item()
        of_critic += math.exp(-0.35 * k) * value.sum() * A[e, k].item() * 0.5 / 3
    for e, k in np.ndindex(3, 4):
        centred = A[e, k] - (A[e - 1, k] + A[e - 2, k]) / 2
        w = (slopes[0, e, k] + centred * scores[0, e, k]) * (draws[0, e, k] > -1)
        of_actor += math.exp(-0.35 * k) * actor(s[:, e, k, None])[0, 0] @ w * 0.5 / 3
    steps = torch.autograd.grad(
        0.2 * of_actor + 0.3 * of_critic, [actor.displacement, critic.displacement]
    )
    agent.update(actor, critic, batch, args)
    torch.testing.assert_close((actor.displacement.data, critic.displacement.data), steps)


def test_the_tanh_layer_runs_on_the_kernels(train):
    (fused,), (plain,) = train(backend="fused"), train(backend="torch")
    assert fused.policy([[1.0]], 0) == pytest.approx(plain.policy([[1.0]], 0), rel=1e-3)
    assert fused.curves["kernel_change"][-1] == 0


def test_the_logged_change_is_that_of_the_stored_kernels(train):
    # In one step from a fixed start, it is measured at that start.
    flags = {"network": "canonical", "depth": 2, "activation": "erf", "horizon": 0.2}
    (run,) = train(**flags, env_kwargs={"Q": 0, "Qf": 10}, snapshots=2)
    first, last = (own.tangent_kernel([[1.0]], [[1.0]]).item() for own in (run.snapshots[0], run))
    assert run.curves["kernel_change"][-1] == pytest.approx(abs(last / first - 1), rel=1e-3)
    assert last != first


def test_a_deep_run_resumes_to_the_same_bits(train, read_weights):
    flags = {"depth": 2, "activation": "relu", "network": "canonical", "alpha_actor": 0.01}
    (whole,), (half,) = train(**flags), train(**flags, episodes=16)
    agent.train(agent.Args(resume=[half.folder], episodes=32))
    weights = read_weights(half.folder), read_weights(whole.folder)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_it_trains_on_another_librarys_env(train):
    (run,) = train(env_id="Pendulum-v1", dt=None, horizon=0.5, alpha_actor=0.01)
    assert run.status == "finished"
    assert run.state["actor"]["displacement"].abs().max() > 0
    assert isinstance(run.make_env().action_space, gym.spaces.Box)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"exploration_noise": 0}, "exp_noise"),
        ({"depth": 0}, "--depth"),
        ({"depth": 3, "width": 2**15}, "--depth 3"),
        ({"activation": "gelu"}, "--activation"),
    ],
)
def test_bad_flags_are_named(train, flags, message):
    with pytest.raises(ct_core.BadInputError, match=message):
        train(**flags)
