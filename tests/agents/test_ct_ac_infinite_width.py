import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import ct_ac_infinite_width as agent
import ct_ac_linearized
import ct_ac_martingale
import ct_core
import ct_theory
from ct_core import Sizes
from ct_core.nets.fused.layer import layer_for
from ct_core.storage import import_agent
from ct_studies.theory_checks.curves import coupled_curves, gaps
from ct_studies.theory_checks.findings import Rate


@pytest.fixture
def train_limit(tmp_path):
    small = {"eval_episodes": 2, "runs_dir": tmp_path / "limit"}
    return lambda **flags: agent.train(agent.Args(**small | flags))


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize(("d", "m", "tolerance"), [(1, 1, 2e-4), (2, 3, 3e-3), (6, 2, 2e-2)])
def test_an_update_adds_the_kernel_sum_to_each_output(backend, d, m, tolerance):
    args = agent.Args(learning_rate=3.0, alpha_actor=0.7, alpha_critic=1.9, beta=0.8)
    actor, critic = (kind(args, Sizes(d, m), [1]) for kind in (agent.Actor, agent.Critic))
    torch.manual_seed(0)
    times = torch.arange(9) / 10
    episode = agent.Episode(torch.randn(1, 9, d), torch.randn(1, 9), torch.ones(1, 9), times, 0.1)
    probes, before = torch.randn(1, 9, d), {}
    for network in (actor, critic):
        network.fused = layer_for(network) if backend == "fused" else None
        before[network] = network.output(network.inputs(probes, times))

    (delta,) = agent.update(actor, critic, episode, args)

    for network, alpha in ((actor, 0.7), (critic, 1.9)):
        x, visited = (network.inputs(states, times) for states in (probes, episode.states))
        weights = 3.0 * alpha * torch.exp(-0.8 * times) * delta * 0.1
        expected = ct_theory.tangent_kernel(x[0], visited[0], 1 / d) @ weights.numpy()
        for change in (network.output(x) - before[network])[0].numpy().T:
            assert change == pytest.approx(expected, abs=tolerance * np.abs(expected).max())


def test_the_initial_functions_are_independent_draws_of_the_gaussian_process():
    x = torch.tensor([[0.3, 0], [1, -1], [-4, 2]])
    actor = agent.Actor(agent.Args(nodes=256), Sizes(2, 2), range(3000))
    outputs = actor.output(x.expand(3000, 3, 2)).mT.reshape(3000, 6).numpy()
    expected = np.kron(np.eye(2), ct_theory.nngp_kernel(x, x, 1 / 2))
    assert outputs.T @ outputs / 3000 == pytest.approx(expected, abs=0.02)


def test_its_defaults_are_the_finite_agents():
    limit, finite = (
        m.Args(width=400).with_defaults(Sizes(3, 2)) for m in (agent, ct_ac_linearized)
    )
    for name in ("learning_rate", "episodes", "alpha_actor", "alpha_critic", "time_derivative"):
        assert getattr(limit, name) == getattr(finite, name)


@pytest.mark.slow
def test_a_coupled_networks_curve_approaches_the_limits():
    widths = [16, 2**14]
    args = ct_ac_linearized.Args(num_seeds=12, learning_rate=1 / 16, episodes=12, dt=0.05)
    errors = [gaps(*coupled_curves(replace(args, width=n))).mean(axis=1) for n in widths]
    rate = Rate(widths, np.transpose(errors))
    assert -0.65 < rate.slope < -0.35
    assert rate.typical[-1] < 0.01  # 0.5% at four times the width


@pytest.mark.slow
def test_the_mean_curves_and_critics_agree_from_independent_starts(
    train, train_limit, read_metrics
):
    flags = {"width": 1024, "num_seeds": 12, "episodes": 48, "dt": 0.05, "eval_episodes": 2}
    ends = []
    for results in (train(**flags), train_limit(**flags)):
        returns = [read_metrics(result.folder)[-1]["discounted_return"] for result in results]
        values = [ct_core.load_critic(result.folder)([[1.0]], 0.5) for result in results]
        ends.append([np.mean(returns), np.mean(values)])
    assert ends[0][0] > -100  # from the zero policy's -308
    assert ends[1] == pytest.approx(ends[0], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"data_dim": 3, "action_dim": 2, "time_derivative": "path"}])
def test_the_backends_agree_and_nothing_grows(train_limit, read_weights, flags):
    with torch.device("meta"):  # so a tensor without an explicit device would fail
        plain, fused, brief = (
            read_weights(train_limit(backend=backend, episodes=count, nodes=64, **flags)[0].folder)
            for backend, count in (("torch", 5), ("fused", 5), ("fused", 1))
        )
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=1e-5)
    assert [x.shape for x in fused.values()] == [x.shape for x in brief.values()]


def test_an_edit_to_the_initial_function_takes_effect(root, tmp_path, command):
    source = (root / "agents/ct_ac_infinite_width.py").read_text()
    (copy := tmp_path / "copy.py").write_text(
        source.replace("initial = torch.tanh", "initial = torch.sin")
    )
    status, _, error = command("--backend", "fused", agent=import_agent(copy))
    assert (status, "not the linearized tanh layer" in error) == (2, True)


@pytest.mark.slow
def test_init_from_takes_the_functions_and_flags_and_then_stands_alone(
    train, train_limit, read_metrics, read_weights
):
    flags = {"seed": 7, "num_seeds": 2, "env_kwargs": {"A": 1}, "data_dim": 2, "beta": 0.3}
    sources = [result.folder for result in train(width=100, **flags)]
    coupled = train_limit(init_from=sources[::-1], nodes=64)
    longer = train_limit(init_from=sources, nodes=64, episodes=6)
    for source, result in zip(sources, coupled, strict=True):
        real, predicted = read_metrics(source), read_metrics(result.folder)
        assert len(predicted) == len(real)
        assert predicted[0] == pytest.approx(real[0], rel=1e-5)  # the TD error too
        shutil.rmtree(source)

    agent.train(agent.Args(resume=[result.folder for result in coupled], episodes=6))
    for resumed, whole in zip(coupled, longer, strict=True):
        assert read_metrics(resumed.folder) == read_metrics(whole.folder)
        torch.testing.assert_close(
            read_weights(resumed.folder), read_weights(whole.folder), rtol=0, atol=0
        )
    stored, states = torch.load(resumed.folder / "checkpoint.pt"), [[0.5, -2.0]]
    second_action = ct_theory.LinearizedNetwork.from_checkpoint(stored["actor"], output=1)(states)
    assert ct_core.load_policy(resumed.folder)(states, 0)[:, 1] == pytest.approx(
        second_action, rel=1e-4
    )


def test_one_folder_serves_many_seeds_and_given_flags_win(train, train_limit, read_weights):
    source = train(network="canonical")[0].folder
    results = train_limit(init_from=str(source), num_seeds=2, width=4)
    for result in results:
        config = json.loads((result.folder / "config.json").read_text())
        assert (config["learning_rate"], config["episodes"]) == (0.5, 40)
        initial = read_weights(result.folder)["critic.initial_head"]
        assert torch.equal(initial, read_weights(source)["critic.head"])
    assert [result.summary["seed"] for result in results] == [1, 2]


def test_a_flag_that_is_given_at_its_default_wins_too(train, train_limit):
    (result,) = train_limit(init_from=[train(beta=0.3)[0].folder], beta=0.1)
    assert json.loads((result.folder / "config.json").read_text())["beta"] == 0.1


@pytest.mark.slow
def test_a_run_that_cannot_be_coupled_is_refused_by_name(
    train, train_limit, command, extended_agent, small_args, tmp_path
):
    first, _, third = (result.folder for result in train(num_seeds=3))
    sine = extended_agent("ACTIVATIONS['tanh'] = torch.sin")
    martingale = ct_ac_martingale.Args(
        width=8, episodes=4, eval_episodes=2, runs_dir=tmp_path / "m"
    )
    for flags, cause in [
        ([], "at least one"),
        ([tmp_path / "missing"], "missing"),
        ([first, "--data-dim", 2], "its (d, m) is (1, 1)"),
        ([first, third], "consecutive seeds"),
        ([first, train(seed=2, width=8)[0].folder], "the same flags"),
        ([train(seed=2)[0].folder, first, "--seed", 5], "sets --seed"),
        ([train(scaling="listing2")[0].folder], "listing2"),
        ([sine.train(sine.Args(**vars(small_args())))[0].folder], "not a finite tanh network"),
        ([ct_ac_martingale.train(martingale)[0].folder], "not a finite tanh network"),
        ([train_limit(episodes=1)[0].folder], "not a finite tanh network"),
        ([first, "--nodes", 100], "--nodes must be a power of 2"),
        ([first, "--nodes", 2**20, "--num-seeds", 4000], "--nodes 1048576 with --num-seeds 4000"),
    ]:
        status, _, error = command("--runs-dir", "refused", "--init-from", *flags, agent=agent)
        assert (status, error.count("\n")) == (2, 1)
        assert cause in error
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("module", [ct_ac_linearized, ct_ac_martingale, agent])
def test_each_agent_knows_its_size_before_it_allocates(module):
    args, sizes = module.Args(width=4096), Sizes(5, 3)
    networks = [kind(args, sizes, [1]) for kind in (module.Actor, module.Critic)]
    count = sum(x.numel() for network in networks for x in network.state_dict().values())
    assert args.weights_per_seed(sizes)[1] == pytest.approx(count, rel=0.01)
