"""The main job, the tutorial and the documented agents, from the wheel, in another folder."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

import ct_core


@pytest.fixture(scope="module")
def site(root, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", site, root], check=True)
    return site


@pytest.fixture
def start(site, tmp_path):
    """Starts `python` or `ticks` with the wheel's code, from `tmp_path`."""

    def start(program, *arguments):
        program = sys.executable if program == "python" else site / "bin" / program
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.Popen(
            [program, *arguments], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        )

    return start


@pytest.fixture
def shell(start):
    def run(*words):
        with start(*words) as process:
            out = process.communicate()[0]
        assert process.returncode == 0
        return out

    return run


@pytest.fixture
def follow(documented, shell, tmp_path):
    """Does what a page says: saves its files, runs its commands, then runs its other examples."""

    def follow(page):
        examples = {re.match(r"(# (\w+\.py)\n)?", x)[2]: x for x in documented(page, "python")}
        for name in examples.keys() - {None}:
            (tmp_path / name).write_text(examples[name])
        commands = [shlex.split(line) for line in "".join(documented(page, "sh")).splitlines()]
        commands += [["python", "-c", examples[None]]] if None in examples else []
        return [shell(*words) for words in commands]

    return follow


@pytest.mark.slow
def test_the_tutorial_ends_with_a_figure_with_intervals(follow, tmp_path):
    solved, learned, *_, notebook = follow("tutorial.md")
    for table, least in ((solved, 0.995), (learned, 0.98)):
        assert float(table.split("finished")[1].split()[4]) > least  # the score
    assert "Evaluation(mean=" in notebook
    for file in ("runs/noise/curves.png", "one_seed.png"):
        assert (tmp_path / file).read_bytes().startswith(b"\x89PNG")
    *_, mean, low, high, seeds, _ = (
        (tmp_path / "runs/noise/curves.csv").read_text().split()[-1].split(",")
    )
    assert float(low) < float(mean) < float(high)
    assert seeds == "10"


@pytest.mark.slow
def test_the_documented_agent_learns_and_outlasts_a_kill(follow, start, shell, tmp_path):
    follow("your_agent.md")
    assert len((tmp_path / "reinforce.py").read_text().splitlines()) < 120
    flags = "--env-id ModulatedGain-v0 --num-seeds 2 --runs-dir killed --checkpoint-seconds 0.1"
    with start("python", "reinforce.py", *flags.split()) as process:
        while process.poll() is None and not any(
            file.read_text().count("\n") > 30 for file in tmp_path.glob("killed/*/metrics.csv")
        ):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    folders = sorted(tmp_path.glob("killed/*"))
    assert all(0 < torch.load(folder / "checkpoint.pt")["update"] < 300 for folder in folders)
    shell("python", "reinforce.py", "--resume", *folders)

    for alone, folder in zip(ct_core.load_runs(tmp_path / "runs"), folders, strict=True):
        assert alone.summary["score"] > 0.95
        assert alone.state.keys() == {"actor", "critic", "optimizer"}
        torch.testing.assert_close(ct_core.load_run(folder).state, alone.state, rtol=0, atol=0)
        assert (folder / "metrics.csv").read_text() == (alone.folder / "metrics.csv").read_text()


@pytest.mark.slow
def test_the_documented_loop_is_plotted_beside_ours(follow, tmp_path):
    follow("recorder.md")
    table = (tmp_path / "runs/both/curves.csv").read_text()
    assert "agent = random_search" in table
    assert "agent = ct_ac_martingale" in table


def test_the_wheel_holds_the_packages_the_agents_and_the_command(site, shell):
    installed = {path.name for path in site.iterdir() if not path.name.endswith("dist-info")}
    assert installed - {"__pycache__"} == {
        "bin",
        "custom_envs",
        "ct_core",
        "ct_peers",
        "ct_q_learning.py",
        "ct_studies",
        "ct_td3.py",
        "ct_theory",
        "ct_ac_gradient.py",
        "ct_ac_infinite_width.py",
        "ct_ac_linearized.py",
        "ct_ac_martingale.py",
        "ct_ac_model_based.py",
    }
    assert "sweep" in shell("ticks", "--help")


@pytest.mark.slow
def test_the_installed_wheel_learns_the_papers_problem(site, shell, tmp_path, read_events):
    work, python = tmp_path, partial(shell, "python")
    python("-m", "ct_ac_linearized", "--width", "4096", "--env-id", "custom_envs:LQRd-v1")
    (folder,) = (work / "runs").iterdir()
    assert folder.name.startswith("LQRd-v1__ct_ac_linearized__1__")
    assert python("-c", "import ct_core; print(ct_core.__file__)").startswith(str(site))
    assert 1 <= json.loads((folder / "summary.json").read_text())["cost_ratio"] <= 1.05
    curve = [event.value for event in read_events(folder).Scalars("charts/episodic_return")]
    assert curve[0] < -100
    assert curve[-1] > -16

    # Each process compiles the kernels anew. A resume needs them to round alike.
    python("-m", "ct_ac_linearized", "--width", "4096", "--episodes", "50", "--runs-dir", "again")
    (again,) = work.glob("again/*/metrics.csv")
    assert (folder / "metrics.csv").read_text().startswith(again.read_text())

    code = f"import ct_core; print(ct_core.load_policy({str(folder)!r})([[1.0]], 0).item())"
    assert float(python("-c", code)) < -19  # the optimal policy saturates the clip at s = 1
