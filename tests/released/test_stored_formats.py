"""What earlier releases stored still opens. Never regenerate the folders beside this file."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch

from ct_core import load_critic, load_policy, load_run
from ct_core.storage import import_agent
from ct_studies.sweep.command import Sweep
from custom_envs import load_fit

FORMAT_1 = Path(__file__).parent / "format_1"
# The flags with which each folder was trained, and its episodes.
RUNS = {
    "linearized": ({"width": 8, "data_dim": 2}, 5),
    "martingale": ({"width": 8, "batch_size": 4, "env_id": "ModulatedGain-v0"}, 12),
    "infinite_width": ({"nodes": 16}, 3),
}


@pytest.fixture(params=RUNS)
def stored(request, tmp_path):
    return Path(shutil.copytree(FORMAT_1 / request.param, tmp_path / request.param))


def test_its_networks_give_the_outputs_that_it_stored(stored):
    probe = torch.load(stored / "checkpoint.pt")["probe"]
    s, t = probe["states"][0].numpy(), probe["times"].numpy()
    assert load_policy(stored)(s, t) == pytest.approx(probe["actor"][0].numpy(), abs=1e-5)
    assert load_critic(stored)(s, t) == pytest.approx(probe["critic"][0, :, 0].numpy(), abs=1e-5)


@pytest.mark.slow
def test_it_resumes_as_the_run_that_it_was(stored, command, tmp_path, read_metrics, read_events):
    agent = importlib.import_module(f"ct_ac_{stored.name}")
    (flags, episodes), before = RUNS[stored.name], read_metrics(stored)
    assert command("--resume", stored, "--episodes", 16, agent=agent)[0] == 0
    (twin,) = agent.train(
        agent.Args(**flags, episodes=episodes, eval_episodes=4, runs_dir=tmp_path / "runs")
    )
    agent.train(agent.Args(resume=[twin.folder], episodes=16))
    rows = read_metrics(stored)
    assert (rows[: len(before)], rows[-1]["episode"]) == (before, 16)
    if stored.name == "martingale":  # its update has improved since, so only its policy carries on
        assert rows[-1]["discounted_return"] > rows[0]["discounted_return"]
    else:
        assert rows == [pytest.approx(row, 1e-3) for row in read_metrics(twin.folder)]
    assert len(read_events(stored).Scalars("charts/episodic_return")) == len(rows)


def test_a_stored_sweep_is_found_done_and_gives_the_same_table(tmp_path, capsys):
    out = Path(shutil.copytree(FORMAT_1 / "sweep", tmp_path / "sweep"))
    (out / "cells.csv").unlink()
    flags = ["--width", "8", "16", "--episodes", "3", "--eval-episodes", "4"]
    assert Sweep.from_command_line(["--out", str(out), *flags]).run()
    assert "2 cells, of which 2 are done" in capsys.readouterr().out
    table = [line.rpartition(",")[0] for line in (out / "cells.csv").read_text().splitlines()]
    assert (
        table == (FORMAT_1 / "sweep/cells.csv").read_text().splitlines()
    )  # and the yardstick's kind


FORMAT_2 = Path(__file__).parent / "format_2"
# Each was trained where today's default is another step than Euler's.
AGENTS = {
    "linearized": "ct_ac_linearized",
    "infinite_width": "ct_ac_infinite_width",
    "martingale": "ct_ac_martingale",
    "model_based": "ct_ac_model_based",
    "q_learning": "ct_q_learning",
    "model_based_angle": "ct_ac_model_based",
    "q_learning_angle": "ct_q_learning",
    "ppo": "ppo",
    "sac": "sac",
}


@pytest.mark.parametrize(
    ("name", "state", "action", "value"),
    [  # at t = 0.5, as the release that stored them computes it
        ("martingale", [-0.7], 0.48786941, -0.60172641),
        ("model_based", [-0.7], 3.32903839, -3.37369184),
        ("q_learning", [-0.7], 0.14243007, -4.86010504),
        ("model_based_angle", [2.5, -1], -5.54130398, -0.62024533),
        ("q_learning_angle", [2.5, -1], 0.44459945, -0.65250432),
    ],
)
def test_networks_from_before_units_give_what_they_gave(name, state, action, value):
    assert load_policy(FORMAT_2 / name)([state], 0.5).item() == pytest.approx(action, rel=1e-5)
    assert load_critic(FORMAT_2 / name)([state], 0.5).item() == pytest.approx(value, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "action"), [("ppo", 0.0679791), ("sac", -5.49262)])
def test_a_peer_from_before_the_probes_gives_what_it_gave(name, action):
    assert load_policy(FORMAT_2 / name)([[-0.7]], 0.1).item() == pytest.approx(action, abs=1e-5)


def test_a_peer_that_ignored_the_time_still_does_when_it_resumes(command, tmp_path):
    folder = shutil.copytree(FORMAT_2 / "ppo_foreign", tmp_path / "run")
    state = [[0.6, 0.8, -1.0]]
    assert load_policy(folder)(state, 0.1).item() == pytest.approx(-0.05861652, abs=1e-6)
    assert command("--resume", folder, "--episodes", 12, agent=import_agent("ppo"))[0] == 0
    policy = load_policy(folder)
    assert policy(state, 0.0).item() == policy(state, 0.4).item()


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_format_2_reopens_and_resumes_as_the_problem_that_it_was(name, command, tmp_path):
    run = load_run(shutil.copytree(FORMAT_2 / name, tmp_path / name))
    before, curve = run.summary, run.curves["discounted_return"].tolist()
    for env in (run.make_env().unwrapped, run.make_env(x0_mean=0.5).unwrapped):
        assert (env.integrator, env.substeps, env.beta) == ("euler", 1, 0.1)
    assert run.scores["return"][-1] == before["return"]

    flags = "--resume", run.folder, "--episodes", before["episodes"] + 4
    assert command(*flags, agent=import_agent(AGENTS[name]))[0] == 0
    after = load_run(run.folder)
    assert after.summary["optimal_return"] == pytest.approx(before["optimal_return"], rel=1e-4)
    assert after.curves["discounted_return"].tolist()[: len(curve)] == curve
    assert after.make_env().unwrapped.integrator == "euler"


def test_a_sweep_of_format_2_keeps_its_cells_apart_from_those_of_the_new_defaults(tmp_path):
    def states(name, *flags):
        words = "--out", FORMAT_2 / name, "--episodes", 3, "--eval-episodes", 4, *flags
        return [cell.state() for cell in Sweep.from_command_line(list(map(str, words))).plan()[1]]

    flags = "--width", 8, 16, "--score-episodes", 2, "--dt", 0.5, "--horizon", 20, "--u-max", "inf"
    assert states("sweep_defaults", "--width", 8) == ["done"]
    assert states("sweep", *flags) == states("sweep", *flags, "--beta", 0.1) == ["new"] * 2
    assert states("sweep", *flags, "--integrator", "euler") == ["new"] * 2
    assert states("sweep", *flags, "--beta", 0.1, "--integrator", "euler") == ["done"] * 2


FORMAT_3 = Path(__file__).parent / "format_3"
ACTIONS = {  # each folder's agent, a state, and its action at t = 0.2 as the release computed it
    "linearized": ("ct_ac_linearized", [-0.7], 6.89312077),
    "gradient": ("ct_ac_gradient", [-0.7], 0.25343511),
    "infinite_width": ("ct_ac_infinite_width", [-0.7], 0.98508680),
    "martingale": ("ct_ac_martingale", [-0.7], 0.51443428),
    "martingale_limit": ("ct_ac_martingale", [-0.7], 0.08543541),
    "model_based": ("ct_ac_model_based", [-0.7, 0.4], -1510.83419),
    "q_learning": ("ct_q_learning", [-0.7], -0.37201053),
    "td3": ("ct_td3", [-0.7], -0.55180496),
    "sac_foreign": ("sac", [-0.7, 0.4, 1.0], -0.64488184),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_format_3_gives_the_actions_that_it_gave(name):
    _, state, action = ACTIONS[name]
    assert load_policy(FORMAT_3 / name)([state], 0.2).item() == pytest.approx(action, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIONS)
def test_format_3_plots_and_resumes_as_the_problem_that_it_was(name, command, ticks, tmp_path):
    run = load_run(shutil.copytree(FORMAT_3 / name, tmp_path / name))
    before, curve = run.summary, run.curves["discounted_return"].tolist()
    assert ticks("plot", run.folder, "--figure", "trajectories")[0] == 0
    flags = "--resume", run.folder, "--episodes", before["episodes"] + 4
    assert command(*flags, agent=import_agent(ACTIONS[name][0]))[0] == 0
    after = load_run(run.folder)
    optima = [summary["optimal_return"] or 0 for summary in (before, after.summary)]
    assert optima[1] == pytest.approx(optima[0], rel=1e-4)
    assert after.curves["discounted_return"].tolist()[: len(curve)] == curve
    assert after.summary["episodes"] > before["episodes"]


def test_a_sweep_of_format_3_is_found_done():
    words = "--out", FORMAT_3 / "sweep", "--width", 8, 16, "--episodes", 3, "--eval-episodes", 4
    _, cells = Sweep.from_command_line(list(map(str, words))).plan()
    assert [cell.state() for cell in cells] == ["done"] * 2


def test_a_saved_fit_runs_as_it_ran():
    states = load_fit(FORMAT_3 / "fit.json").simulate([0, 5, 20], [80, 10, 0], [25.0])
    assert states.ravel() == pytest.approx([25, 27.547802866618678, 24.524576756879814])


@pytest.mark.slow
def test_the_martingale_limit_of_two_actions_is_a_network_that_resumes(command, tmp_path):
    folder, state = shutil.copytree(FORMAT_3 / "martingale_limit_2d", tmp_path / "run"), [-0.7, 0.4]
    run = load_run(folder)
    for policy in (run.policy, run.snapshots[-1].policy):
        assert policy([state], 0.2)[0] == pytest.approx([-0.22575803, -0.20356427], rel=1e-5)
    assert load_critic(folder)([state], 0.2) == pytest.approx([-67.96283], rel=1e-5)
    flags = "--resume", folder, "--episodes", 20
    assert command(*flags, agent=import_agent("ct_ac_martingale"))[0] == 0
    assert load_run(folder).summary["episodes"] == 20
