from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import command as benchmark
from benchmarks import (
    env_suites,
    floor,
    measurement,
    speed_suites,
    whole_commands,
)
from benchmarks.baseline import Baseline
from ct_ac_linearized import Args
from ct_core.support.seeding import episode_seed


@pytest.mark.parametrize("d", [1, 2])
def test_the_baseline_does_the_agents_work(train, read_metrics, read_weights, tmp_path, d):
    folder = train(data_dim=d, episodes=6)[0].folder
    weights, baseline = read_weights(folder), Baseline(Args(width=64, data_dim=d), tmp_path / "log")
    networks = {"actor": baseline.actor, "critic": baseline.critic}
    for role, network in networks.items():
        network.frozen.weight.copy_(weights[f"{role}.first_layer"][0].T)
        network.head.weight.copy_(weights[f"{role}.head"][0])

    returns = [baseline.train_episode(episode_seed(1, update, 0)) for update in range(6)]
    baseline.writer.close()
    assert returns == pytest.approx([row["episodic_return"] for row in read_metrics(folder)], 1e-4)
    for role, network in networks.items():
        expected = weights[f"{role}.displacement"][0].T
        torch.testing.assert_close(network.displacement.weight.data, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("d", [1, 5])
@pytest.mark.slow
def test_the_jax_peer_does_the_agents_work(train, small_args, read_metrics, read_weights, d):
    import jax

    from benchmarks.jax_peer import JaxPeer

    folder, peer = train(data_dim=d, episodes=6)[0].folder, JaxPeer(small_args(data_dim=d))
    frozen, displacements = jax.tree.map(lambda x: x[0], (peer.frozen, peer.displacements))
    episode = jax.jit(peer.episode)
    for update, row in enumerate(read_metrics(folder)):
        normals = np.random.default_rng(episode_seed(1, update, 0)).standard_normal(d + 100 * d)
        displacements, metrics = episode(frozen, displacements, normals[d:].reshape(50, -1))
        assert metrics.tolist() == pytest.approx(list(row.values())[3:], rel=1e-4)
    for role, displacement in zip(("actor", "critic"), displacements, strict=True):
        expected = read_weights(folder)[f"{role}.displacement"][0].numpy()
        assert np.asarray(displacement) == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_the_jax_peers_timed_loop_learns_the_agents_curve(
    train, small_args, read_metrics, tmp_path
):
    from benchmarks.jax_peer import JaxPeer

    flags = {"num_seeds": 2, "episodes": 60, "dt": 0.05}
    JaxPeer(small_args(**flags)).time_training(tmp_path)
    for seed, result in enumerate(train(**flags)):
        returns = np.loadtxt(tmp_path / f"{seed}/metrics.csv", delimiter=",")[:, 0]
        expected = [row["discounted_return"] for row in read_metrics(result.folder)]
        assert returns[20:].mean() == pytest.approx(np.mean(expected[20:]), rel=0.05)  # other noise


@pytest.mark.slow
def test_a_whole_command_is_timed_here_and_in_another_checkout(monkeypatch, capsys, agent_file):
    command = whole_commands.Command("ct_ac_linearized", "--width 8 --episodes 2", True)
    monkeypatch.setitem(whole_commands.COMMANDS, "tiny", command)
    root = agent_file.parent.parent
    benchmark.Benchmark(("commands",), problems=("tiny",), repeats=1, against=root).run()
    _, *cells = table_rows(capsys.readouterr().out)[-1]
    seconds, megabytes, score, other_seconds, _, other_score, speed_up, _ = map(float, cells)
    assert (score, megabytes > 50) == (other_score, True)
    assert speed_up == pytest.approx(other_seconds / seconds, abs=0.06)


@pytest.mark.slow
def test_a_measurement_reports_its_own_process():
    args = Args(width=16, episodes=5, num_seeds=2, eval_episodes=2)
    result = measurement.measure(args)
    seconds = result.summaries[0]["train_seconds"]
    assert result.milliseconds == pytest.approx(1000 * seconds / 10)
    assert result.megabytes > 50  # torch alone is larger; a wrong unit would be off by 1,000


def table_rows(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.slow
def test_the_env_suites_print_what_they_measured(monkeypatch, capsys):
    monkeypatch.setattr(env_suites, "BUILT_IN_SYSTEMS", ["DoubleWell-v0"])
    benchmark.Benchmark(("envs", "oracles"), num_envs=4, repeats=2).run()
    speeds, oracle = (row for row in table_rows(capsys.readouterr().out) if "Well" in row[0])
    native, sync, ratio = (float(cell.replace(",", "")) for cell in speeds[1:])
    assert ratio == pytest.approx(native / sync, abs=0.06)
    assert oracle[2] == "-2.1151"


@pytest.mark.slow
def test_the_agent_suites_print_what_they_measured(monkeypatch, capsys):
    def measure_in_this_process(args, baseline=False):
        return measurement._measure_here(replace(args, episodes=1, eval_episodes=2), baseline)

    monkeypatch.setattr(speed_suites, "measure", measure_in_this_process)
    monkeypatch.setattr(speed_suites, "in_fresh_process", lambda _: floor.Rates(1e6, 1e4))
    jax_times = {(1, True): 700.0, (2, True): 400.0, (1, False): 500.0}
    quicker_jax = {("2", "1"): 500.0, ("2", "2"): 400.0, ("1", "1"): 700.0}  # by seeds and threads
    monkeypatch.setattr(
        speed_suites,
        "measure_jax",
        lambda args, vmap: measurement.Measurement(jax_times[args.threads, vmap], 1.0, []),
    )
    threads = torch.get_num_threads()
    suites = ("speed", "scaling", "infinite", "memory")
    benchmark.Benchmark(suites, width=4, num_seeds=2, repeats=1).run()
    torch.set_num_threads(threads)

    rows = table_rows(capsys.readouterr().out)
    baseline, *others = (row for row in rows if row[0] == "1")
    assert [row[1] for row in others[:5]] == ["fused", "fused", "fused", "torch", "JAX, vmap"]
    assert float(others[-1][4]) == 50 * 4 * (2 + 21 / 100)  # the floor: 2 tanh, 21 multiply-adds
    for row in others:
        assert float(row[5]) == pytest.approx(float(baseline[4]) / float(row[4]), 0.02, 0.06)
    for row in others[:-1]:
        assert float(row[6]) == pytest.approx(quicker_jax[row[2], row[3]] / float(row[4]), 0.02)
    by_name = {row[0]: row for row in rows}
    assert {"10 x width", "10 x seeds", "10 x steps", "50", "500", "5,000"} < by_name.keys()


@pytest.mark.slow
def test_the_overhead_is_the_ratio_of_the_two_times(monkeypatch):
    monkeypatch.setattr(env_suites, "FOREIGN_ENVS", ["Pendulum-v1"])
    _, (_, _, bare, ours, added), _ = env_suites.overhead(1)
    assert float(added[:-1]) / 100 == pytest.approx(float(ours) / float(bare) - 1, abs=0.03)
