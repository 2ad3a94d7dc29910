import csv
import shutil

import pytest

SMALL = "--width", 8, "--episodes", 8, "--horizon", 0.1, "--eval-episodes", 4


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(
        "ct_studies.sweep.running.run_on_pool", lambda jobs, *_: [(job, job()) for job in jobs]
    )


def read(file):
    with file.open() as stream:
        return list(csv.DictReader(stream))


@pytest.mark.slow
def test_one_sweep_and_one_plot_show_our_agents_a_peer_and_a_copy(ticks, tmp_path, agent_file):
    shutil.copy(agent_file, tmp_path / "mine.py")
    agents = "ct_ac_martingale", "ct_q_learning", "ppo", "mine.py"
    flags = "--gradient-steps", 1, "--damping", 0.1, 0.2, "--num-envs", 4, "--out", "s"
    assert ticks("sweep", "--agent", *agents, *SMALL, *flags)[0] == 0
    cells = [(row["agent"], row["damping"]) for row in read(tmp_path / "s" / "cells.csv")]
    assert cells == [
        (agents[0], "0.1"),
        (agents[0], "0.2"),
        (agents[1], ""),
        ("ppo", ""),
        ("mine", ""),
    ]

    (log := tmp_path / "s" / "tb" / "PPO_1").mkdir(parents=True)
    (log / "events.out.tfevents.1").touch()
    for x in ("cpu-seconds", "step"):
        status, out, _ = ticks("plot", "s", "--metric", "score", "--x", x, "--out", "figure")
        assert (status, out.count("Left out"), "Left out s/tb: " in out) == (0, 1, True)
    last = {row["group"]: row["step"] for row in read(tmp_path / "figure.csv")}
    assert (len(last), set(last.values())) == (5, {"40.0"})
    assert "agent = ppo" in last


def test_a_flag_that_no_agent_has_and_two_agents_of_one_name_are_refused(
    ticks, tmp_path, agent_file
):
    assert "--dampin" in ticks("sweep", "--agent", "ct_ac_martingale", "sac", "--dampin", 1)[2]
    shutil.copy(agent_file, tmp_path)
    assert "rename" in ticks("sweep", "--agent", "ct_ac_linearized", agent_file.name)[2]


def test_an_edited_agent_is_refused_unless_it_never_trained_or_that_is_allowed(
    ticks, tmp_path, agent_file
):
    file, source = tmp_path / "mine.py", agent_file.read_text()
    sweep = "sweep", "--agent", file, *SMALL, "--out", "s"
    file.write_text(source + "del td_error")
    assert ticks(*sweep)[0] == 1
    file.write_text(source)
    assert ticks(*sweep)[0] == 0
    file.write_text(source + "WHY_IT_FAILS = ''")
    for more in (("--seed", 2), ("--dry-run",)):
        status, _, error = ticks(*sweep, *more)
        assert (status, "mine.py has changed" in error) == (2, True)
    assert len(list(tmp_path.glob("s/*__*"))) == 1
    assert ticks(*sweep, "--allow-changes")[0] == ticks(*sweep)[0] == 0


def test_an_edited_env_file_is_announced_and_gets_runs_of_its_own(ticks, tmp_path):
    for gain in (1, 2):
        (tmp_path / "plant.json").write_text(f'{{"B": {gain}}}')
        status, out, _ = ticks("sweep", *SMALL, "--env-file", "plant.json", "--out", "s")
        assert (status, "plant.json has changed" in out) == (0, gain == 2)
    assert len(list(tmp_path.glob("s/*__*"))) == 2
