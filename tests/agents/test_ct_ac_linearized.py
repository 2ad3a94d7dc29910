import math

import numpy as np
import pytest
import torch

import ct_core
from ct_ac_linearized import Actor, Args, Critic, Episode, update
from ct_core.nets.fused.layer import FusedLayer

BACKENDS = ["torch", "fused"]


def networks(args, d, m, seeds=(1, 2), backend="torch"):
    """An actor and a critic as if trained: with a displacement that is not zero."""
    torch.manual_seed(0)
    pair = [cls(args, ct_core.Sizes(d, m), seeds) for cls in (Actor, Critic)]
    for network in pair:
        network.displacement.data.normal_()
        network.fused = FusedLayer(network) if backend == "fused" else None
    return pair


def equation_6(first_layer, head, x):
    """The canonical network of one seed, in float64."""
    return torch.tanh(x.double() @ first_layer) @ head.double().T / math.sqrt(head.shape[1])


def equation_7(network, seed, displacement, x):
    """The first-order Taylor expansion of equation 6 in its first layer, by autograd."""
    value, change = torch.autograd.functional.jvp(
        lambda weights: equation_6(weights, network.head[seed], x),
        network.first_layer[seed].double(),
        displacement.double(),
        create_graph=True,
    )
    return value + change


def test_the_linearized_layer_is_the_taylor_expansion_of_the_canonical_one():
    linearized, _ = networks(Args(width=50), 3, 2)
    canonical, _ = networks(Args(width=50, network="canonical"), 3, 2)
    linearized, canonical = linearized.double(), canonical.double()
    x, direction = torch.randn(2, 7, 3).double(), linearized.displacement.detach().clone()
    for seed in (0, 1):
        moved = canonical.first_layer[seed] + direction[seed]
        exact = equation_6(moved, canonical.head[seed], x[seed])
        torch.testing.assert_close(canonical(x)[seed], exact)
        expansion = equation_7(linearized, seed, direction[seed], x[seed])
        torch.testing.assert_close(linearized(x)[seed], expansion)

    gaps = []
    for size in (1e-2, 1e-3):
        linearized.displacement.data = canonical.displacement.data = size * direction
        gaps.append((linearized.output(x) - canonical.output(x)).abs().max())
    assert gaps[0] / gaps[1] == pytest.approx(100, rel=0.05)  # the remainder is of second order


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("time_derivative", ["partial", "path"])
@pytest.mark.parametrize(("d", "m"), [(1, 1), (9, 3)])
def test_one_update_of_each_network_is_equation_5(backend, time_derivative, d, m):
    eta, alphas, beta, dt, steps = 3.0, {"actor": 0.7, "critic": 1.9}, 0.8, 0.1, 11
    args = Args(width=40, beta=beta, learning_rate=eta, time_derivative=time_derivative)
    args.alpha_actor, args.alpha_critic = alphas.values()
    actor, critic = networks(args, d, m, backend=backend)
    # Rewards of the critic's own size, so that no term of delta hides behind another.
    episode = Episode(
        torch.randn(2, steps, d),
        torch.randn(2, steps),
        torch.ones(2, steps),
        torch.arange(steps) * dt,
        dt,
    )
    before = {"actor": actor.displacement.detach(), "critic": critic.displacement.detach()}
    before = {role: displacement.clone() for role, displacement in before.items()}

    deltas = update(actor, critic, episode, args)

    for seed in (0, 1):
        theta, phi = (before[role][seed].double().requires_grad_() for role in ("actor", "critic"))

        def value(step, t, seed=seed, phi=phi):
            x = torch.cat([episode.states[seed, step].double(), t.reshape(1)])
            return equation_7(critic, seed, phi, x).sum()

        change = {"actor": 0, "critic": 0}
        for step in range(steps):
            t = torch.tensor(step * dt, dtype=torch.float64, requires_grad=True)
            v = value(step, t)
            rate, grad_v = torch.autograd.grad(v, (t, phi))
            if time_derivative == "path":
                rate = ((value(step + 1, t + dt) if step + 1 < steps else 0) - v) / dt
            delta = (rate + episode.reward_rates[seed, step] - beta * v).item()
            assert deltas[seed, step].item() == pytest.approx(delta, abs=1e-4)
            action = equation_7(actor, seed, theta, episode.states[seed, step])
            (grad_pi,) = torch.autograd.grad(action.sum(), theta)
            for role, gradient in (("actor", grad_pi), ("critic", grad_v)):
                change[role] += math.exp(-beta * step * dt) * gradient * delta * dt

        for role, network in (("actor", actor), ("critic", critic)):
            actual = (network.displacement.detach() - before[role])[seed].double()
            expected = eta * alphas[role] * change[role]
            assert (actual - expected).abs().max() < 3e-4 * expected.abs().max()


def test_the_initial_weights_follow_section_5_or_listing_2():
    d, n = 4, 20_000
    actor, critic = networks(Args(width=n), d, 2)
    for network in (actor, critic):
        assert network.first_layer.std().item() == pytest.approx(d**-0.5, rel=0.01)
        assert network.head.abs().max().item() == pytest.approx(1, abs=1e-3)
        assert network.head.var().item() == pytest.approx(1 / 3, rel=0.02)
    assert not torch.equal(actor.first_layer[0], actor.first_layer[1])
    assert not torch.equal(actor.first_layer, critic.first_layer[:, :d])

    actor, critic = networks(Args(width=n, scaling="listing2"), d, 2)
    assert actor.first_layer.std().item() == pytest.approx(1 / d, rel=0.01)
    assert critic.first_layer.std().item() == pytest.approx(1 / (d + 1), rel=0.01)
    assert actor.head.abs().max().item() == pytest.approx(n**-0.5, rel=1e-3)  # as nn.Linear
    assert critic.head.std().item() == pytest.approx(n**-0.5, rel=0.02)


def test_the_defaults_follow_the_stated_rule_and_yield_to_flags():
    args = Args(width=400).with_defaults(ct_core.Sizes(5, 2))
    assert (args.learning_rate, args.episodes) == (1 / 20, 400)
    assert args.alpha_actor == args.alpha_critic == 0.02
    given = Args(learning_rate=3.0, episodes=7, alpha_actor=1.0, alpha_critic=0.0)
    assert given.with_defaults(ct_core.Sizes(5, 2)) == given


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{}, {"data_dim": 2}, {"data_dim": 9, "action_dim": 4, "time_derivative": "path"}]
)
def test_the_backends_agree_over_a_run(train, read_metrics, read_weights, flags):
    runs = [train(backend=name, width=700, num_seeds=2, episodes=8, **flags) for name in BACKENDS]
    for plain, fused in zip(*runs, strict=True):
        rows = zip(read_metrics(plain.folder), read_metrics(fused.folder), strict=True)
        for expected, actual in rows:
            assert actual == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(
            read_weights(fused.folder), read_weights(plain.folder), rtol=1e-3, atol=1e-5
        )
        assert fused.summary["return"] == pytest.approx(plain.summary["return"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("d", "width"), [(2, 256), (8, 1024)])
def test_figure_5_at_a_smaller_size(train, d, width):
    results = train(data_dim=d, width=width, num_seeds=3, episodes=None, eval_episodes=50)
    assert np.median([result.summary["score"] for result in results]) >= 0.98


@pytest.mark.slow
def test_curves_of_different_widths_coincide_in_gradient_time(train, read_metrics):
    def mean_return_at_gradient_time_2(width):
        results = train(width=width, num_seeds=24, episodes=2 * math.isqrt(width), eval_episodes=2)
        rows = [read_metrics(result.folder)[-1] for result in results]
        assert rows[0]["gradient_time"] == 2
        return np.mean([row["discounted_return"] for row in rows])

    narrow, wide = map(mean_return_at_gradient_time_2, (256, 4096))
    assert wide > -100  # from the zero policy's -308
    assert narrow == pytest.approx(wide, rel=0.1)


@pytest.mark.parametrize("keywords", ['{"B": -1}', '{"x0_mean": -1}'])
def test_a_run_that_ends_worse_than_the_zero_policy_says_why(command, keywords):
    status, out, _ = command("--width", 64, "--episodes", 30, "--env-kwargs", keywords)
    assert status == 0
    assert "Seed 1 ended worse than the zero policy" in out
    assert "not a policy gradient" in out


def test_listing_2_learns_width_times_more_slowly(train):
    def change_of_the_action(**flags):
        policies = [
            ct_core.load_policy(train(episodes=1, learning_rate=rate, **flags)[0].folder)
            for rate in (0.0, 0.1)
        ]
        return (policies[1]([[1.0]], 0) - policies[0]([[1.0]], 0)).item()

    # Without control, both meet the same episode. At d = 1 they differ in the actor's head alone.
    flags = {"env_kwargs": {"B": 0}, "reward_scale": 1e5}
    ratio = change_of_the_action(**flags) / change_of_the_action(scaling="listing2", **flags)
    assert ratio == pytest.approx(64, rel=1e-3)


def test_the_canonical_network_runs_on_the_torch_backend(command):
    flags = ("--network", "canonical", "--width", 64, "--episodes", 20, "--eval-episodes", 20)
    status, out, _ = command(*flags)
    assert status == 0
    assert "Using the torch backend" in out
    assert "worse than the zero policy" not in out
    status, _, error = command(*flags, "--backend", "fused")
    assert status == 2
    assert "--backend fused" in error


def test_an_edit_to_the_activation_takes_effect(extended_agent, command, tmp_path, read_weights):
    agent = extended_agent("ACTIVATIONS['tanh'] = torch.sin")
    flags = ("--width", 64, "--episodes", 5, "--eval-episodes", 2)
    assert command(*flags, "--backend", "fused", agent=agent)[0] == 2
    status, out, _ = command(*flags, agent=agent)
    assert status == 0
    assert "Using the torch backend" in out
    command(*flags, "--runs-dir", "original")
    (folder,), (original,) = (tmp_path / "runs").iterdir(), (tmp_path / "original").iterdir()

    weights = read_weights(folder)
    assert not torch.allclose(
        weights["actor.displacement"], read_weights(original)["actor.displacement"], rtol=0.01
    )
    W, D, C = (weights[f"actor.{key}"].numpy() for key in ("first_layer", "displacement", "head"))
    expected = (C * (np.sin(2 * W) + 2 * D * np.cos(2 * W))).sum() / 8
    policy = ct_core.load_policy(folder, agent_file=agent.__file__)
    assert policy([[2.0]], 0).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_edit_to_the_update_takes_effect_on_both_backends(
    edited_agent, small_args, train, read_weights, backend
):
    agent = edited_agent("episode.times), coefficients)", "episode.times), -coefficients)")
    (edited,) = agent.train(agent.Args(**vars(small_args(episodes=1, backend=backend))))
    (original,) = train(episodes=1, backend=backend)
    for key in ("actor.displacement", "critic.displacement"):
        assert torch.equal(read_weights(edited.folder)[key], -read_weights(original.folder)[key])


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_tensor_has_an_explicit_device(train, backend):
    # A tensor left to the default device would land on "meta", and could not meet the others.
    with torch.device("meta"):
        (result,) = train(backend=backend, time_derivative="path")
    (plain,) = train(backend=backend, time_derivative="path")
    assert result.summary["return"] == plain.summary["return"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(train):
    on_gpu, on_cpu = (train(cuda=cuda, num_seeds=2) for cuda in (True, False))
    for gpu, cpu in zip(on_gpu, on_cpu, strict=True):
        assert gpu.summary["return"] == pytest.approx(cpu.summary["return"], rel=1e-4)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_the_activation_flag_chooses_the_layer(train, activation):
    (run,) = train(activation=activation, alpha_actor=0.01)
    W, D, C = (run.state["actor"][key].double() for key in ("first_layer", "displacement", "head"))
    phi = getattr(torch, activation)
    hidden = phi(W) + (phi(W + 1e-6 * D) - phi(W)) / 1e-6
    assert run.policy([[1.0]], 0).item() == pytest.approx((C * hidden).sum().item() / 8, rel=1e-4)
