"""The docs' Python examples run, and their links and flags exist."""

import math
import re
import sys
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import pytest

import ct_ac_gradient
import ct_ac_infinite_width
import ct_ac_linearized
import ct_ac_martingale
import ct_ac_model_based
import ct_q_learning
import ct_td3
import custom_envs
from benchmarks.command import Benchmark
from ct_core.storage import import_agent
from ct_peers import crossq, ppo, sac
from ct_studies import solve
from ct_studies.evaluate import Evaluate
from ct_studies.export import Export
from ct_studies.leaderboard.command import Leaderboard
from ct_studies.plots.command import Plot
from ct_studies.reproduce import Reproduce
from ct_studies.sweep.command import Sweep
from ct_studies.theory_checks.check import CheckTheory

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run_examples(tmp_path, monkeypatch, capsys):
    """Runs a page's examples, or saves those that begin with a file name. Returns the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(page, names):
        for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            if file := re.match(r"# (\w+\.py)\n", example):
                Path(file[1]).write_text(example)
            else:
                exec(example, names)
        return capsys.readouterr().out

    yield run
    gym.registry.pop("Cart-v0", None)
    sys.modules.pop("cart", None)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("oracles.md", "-13.93"),
        ("solver.md", "-7"),
        ("real_plants.md", "(26,)"),
        ("results.md", "Saved in runs/LQRd-v1"),
        ("peers.md", "Saved in runs/both/LQRd-v1__A2C"),
    ],
)
def test_the_examples_print_what_they_say(run_examples, page, printed):
    assert printed in run_examples(page, {})


def test_the_examples_of_the_theory(run_examples):
    run_examples("theory.md", names := {})
    assert names["K"].shape == (2, 1)
    assert (names["path"].state[1:] < 0).all()  # Algorithm 1 lowers the action
    assert names["sensitivity"].mean() == pytest.approx(-0.5 * math.exp(-0.4), abs=0.02)


def test_the_example_of_a_flow(run_examples):
    run_examples("flow.md", names := {})
    assert (names["flow"].returns[1:] > names["flow"].returns[:-1]).all()


@pytest.mark.slow
def test_the_way_from_a_log_to_a_controller(ticks):
    names = {}
    page = (ROOT / "docs/logs.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "sh":
            training, export = (line.split() for line in block.splitlines())
            status, out, err = ticks(*training[1:])
            assert (status, "outside the logged states" in " ".join(out.split())) == (0, True), err
            assert ticks(*export[1:])[0] == 0
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, names)
    gym.registry.pop("Rig-v0")
    assert (names["fit"].is_linear, names["fit"].hidden) == (True, 1)
    assert names["fit"].delay == pytest.approx(10, abs=2)  # a row's time
    assert names["fit"].errors.max() < 0.3
    assert names["heat"].ravel() == pytest.approx([97, 0], abs=10)


@pytest.mark.slow
def test_the_heater_of_the_page_is_the_built_in_one_and_its_file_runs(ticks, capsys):
    page = (ROOT / "docs/heater.md").read_text()
    plant, running, tuned = re.findall(r"```python\n(.*?)```", page, re.S)
    Path("heater.py").write_text(plant)
    solving = "--env-id", "heater.py:MyHeater-v0", "--effort", 0.05, "--no-yardstick"
    assert ticks("solve", *solving, "--env-kwargs", '{"state_max": null}')[0] == 0
    assert ticks("export", "runs", "--out", "heater.onnx")[0] == 0
    exec(running + tuned, names := {})
    assert names["power"].item() == pytest.approx(75)

    envs = [gym.make(env_id) for env_id in ("MyHeater-v0", "Heater-v0")]
    gym.registry.pop("MyHeater-v0")
    ours, theirs = (custom_envs.evaluate_policy(env, names["PI"](), episodes=20) for env in envs)
    assert ours.returns == pytest.approx(theirs.returns)


def test_the_table_of_the_papers_results_names_tests_that_exist():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/theory.md").read_text())
    assert len(named) > 10
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_the_edits_to_a_copied_agent_apply_and_take_effect(
    tmp_path, agent_file, command, read_metrics
):
    source, page = agent_file.read_text(), (ROOT / "docs/your_agent.md").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", page, re.S):
        old, new = (
            "".join(line[1:] for line in diff.splitlines(True) if line[0] != x) for x in "+-"
        )
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "clipped.py").write_text(source)
    flags = ("--td-clip", 2, "--width", 32, "--episodes", 2, "--eval-episodes", 2)
    assert command(*flags, agent=import_agent(tmp_path / "clipped.py"))[0] == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert [(row["td_error"], row["clipped"]) for row in read_metrics(folder)] == [(2, 1)] * 2


@pytest.mark.slow
def test_the_example_of_units(run_examples):
    run_examples("units.md", names := {})
    assert names["run"].actor[0].units.origin.tolist() == pytest.approx([10, 15, 1.8, 1.4], abs=1.5)


def test_the_example_of_an_env(run_examples):
    run_examples("environments.md", names := {})
    assert (names["reward"], names["envs"].num_envs) == (-500 * 2 * 0.02, 1024)
    run_examples("other_libraries.md", names)
    assert names["pendulum"].exp_noise == 0.2


def test_the_example_of_random_problems(run_examples):
    assert len(run_examples("family.md", {}).splitlines()) == 3


@pytest.mark.slow
def test_the_worked_example_trains_a_good_policy(run_examples):
    printed = dict(re.findall(r"(learned|optimal): (.*)", run_examples("your_system.md", {})))
    assert 0.98 < float(printed["learned"]) / float(printed["optimal"]) < 1.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub("[',]", "", h.lower().replace(" ", "-")) for h in headings]
    commands = [
        ct_ac_linearized.Args,
        ct_ac_gradient.Args,
        ct_ac_martingale.Args,
        ct_ac_infinite_width.Args,
        ct_ac_model_based.Args,
        ct_q_learning.Args,
        ct_td3.Args,
        ppo.Args,
        sac.Args,
        crossq.Args,
        solve.Args,
    ]
    commands += [Benchmark, CheckTheory, Evaluate, Export, Leaderboard, Plot, Reproduce, Sweep]
    known = {field.name.replace("_", "-") for cls in commands for field in fields(cls)}
    switches = {f.name for cls in commands for f in fields(cls) if f.default is True}
    known |= {f"no-{name.replace('_', '-')}" for name in switches}
    assert set(re.findall(r"(?<![\w-])--([a-z][\w-]*)", text)) <= known | {
        "help",
        "check",
        "logdir",
        "strict",
        "resolution",
        "td-clip",
    }
