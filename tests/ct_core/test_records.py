"""Stored results never mix two problems, run a stranger's code, or pass for whole when damaged."""

import csv
import importlib
import json
import pickle
import random
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
import ct_theory
from ct_core import BadInputError, load_run, load_runs
from ct_studies.plots.groups import arrange

QUICK = ("--width", 8, "--episodes", 2, "--eval-episodes", 2)
PLANT = """
import pathlib
import gymnasium as gym
from weights_{name} import Q
pathlib.Path("it-ran").touch()
gym.register("P-v0", "custom_envs:LQRdEnv", kwargs=dict(Q=Q, Qf=1, dt=0.25, u_max=float("inf")))
"""


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def plant(tmp_path):
    """plant.py, and the file from which it imports its Q."""
    weights = tmp_path / f"weights_{tmp_path.name}.py"
    weights.write_text("Q = 1")
    (tmp_path / "plant.py").write_text(PLANT.format(name=tmp_path.name))
    yield tmp_path / "plant.py", weights
    gym.registry.pop("P-v0", None)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(("which", "old", "new"), [(0, "Qf=1", "Qf=9"), (1, "1", "9")])
def test_a_changed_problem_never_continues_an_old_curve(plant, command, ticks, which, old, new):
    named = "--env-id", "plant.py:P-v0"
    command(*QUICK, *named)
    (run,) = load_runs("runs")
    before = contents(run.folder)
    edit(plant[which], old, new)

    for status, _, error in (
        command("--resume", run.folder, "--episodes", 4),
        ticks("evaluate", run.folder),
        ticks("plot", run.folder, "--figure", "trajectories"),
        ticks("export", run.folder),
    ):
        assert (status, "has changed since" in error) == (2, True)
    with pytest.raises(BadInputError, match="has changed since"):
        run.evaluate()

    assert ticks("evaluate", run.folder, "--episodes", 2, *named)[0] == 0
    assert run.evaluate(env_id=named[1], episodes=2).mean < run.summary["return"]
    status, out, _ = command("--resume", run.folder, *named)
    assert (status, "a new run begins" in out, contents(run.folder)) == (0, True, before)
    assert len(arrange(load_runs("runs"), (), ())[""]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("words", [("export", "--out", "a.pt2"), ("plot", "--figure", "policy")])
def test_each_command_takes_the_advice_that_it_gives_after_an_edit(plant, command, ticks, words):
    command(*QUICK, "--env-id", "plant.py:P-v0")
    edit(plant[0], "import pathlib", "import pathlib  # a remark")
    status, _, error = ticks(words[0], "runs", *words[1:])
    assert (status, "--env-id plant.py:P-v0" in error) == (2, True)
    assert ticks(words[0], "runs", *words[1:], "--env-id", "plant.py:P-v0")[0] == 0


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("import {0}", {"{0}.py": "import {0}_inner", "{0}_inner.py": ""}),
        (
            "from {0}.a import x",
            {"{0}/__init__.py": "", "{0}/a.py": "from .b import x", "{0}/b.py": "x = 1"},
        ),
        ("from {0} import a", {"{0}/a.py": ""}),
        ("def later():\n    import {0}", {"{0}.py": ""}),
        ("__import__('{0}' + '_x')", {"{0}_x.py": ""}),
    ],
)
def test_an_edited_helper_does_not_run_until_it_is_trusted(
    plant, command, ticks, tmp_path, line, files
):
    name = f"helper_{tmp_path.name}"
    for path, text in files.items():
        (last := tmp_path / path.format(name)).parent.mkdir(exist_ok=True)
        last.write_text(text.format(name))
    edit(plant[0], "import pathlib", f"import pathlib\n{line.format(name)}")
    assert command(*QUICK, "--env-id", "plant.py:P-v0")[0] == 0
    last.write_text(f"{last.read_text()}\nopen('edit-ran', 'w').close()")

    status, _, error = ticks("evaluate", "runs", "--episodes", 2)
    assert (status, str(last) in error, (tmp_path / "edit-ran").exists()) == (2, True, False)
    assert f"ticks trust {plant[0]}" in error
    assert str(last) in ticks("trust", plant[0])[1]
    assert ticks("evaluate", "runs", "--episodes", 2)[0] == 0


def test_an_edit_that_changes_nothing_resumes_once_the_file_is_named(plant, command):
    command(*QUICK, "--env-id", "plant.py:P-v0")
    (run,) = load_runs("runs")
    edit(plant[0], "import pathlib", "import pathlib  # a remark")
    assert command("--resume", run.folder, "--episodes", 3, "--env-id", "plant.py:P-v0")[0] == 0
    assert command("--resume", run.folder, "--episodes", 4)[0] == 0
    assert [run.summary["episodes"] for run in load_runs("runs")] == [4]


@pytest.mark.slow
def test_a_sweep_notices_a_change_in_a_file_that_its_env_imports(plant, ticks, tmp_path):
    words = "sweep", "--env-id", "plant.py:P-v0", *QUICK[2:], "--workers", 1, "--width", 8
    assert ticks(*words)[0] == 0
    edit(plant[1], "1", "100")
    status, out, _ = ticks(*words, 16)
    assert (status, "2 cells, of which 0 are done" in out) == (0, True)
    with (tmp_path / "runs/sweep/cells.csv").open() as stream:
        assert len({row["optimum"] for row in csv.DictReader(stream)}) == 1
    edit(plant[1], "100", "1")
    assert "1 cells, of which 1 are done" in ticks(*words)[1]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["file", "module", "keyword"])
def test_a_strangers_folder_runs_no_code_until_it_is_named(plant, command, ticks, tmp_path, how):
    command(*QUICK, "--dt", 0.25)
    (folder,) = tmp_path.glob("runs/*")
    module = plant[0].rename(tmp_path / f"theirs_{how}.py").stem
    importlib.invalidate_caches()
    name = f"{module}.py" if how == "file" else module
    theirs = {"env_id": f"{name}:P-v0"}
    if how == "keyword":
        theirs = {"env_id": "MixedCopies-v0", "env_kwargs": {"system": f"{name}:P-v0", "copies": 1}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | theirs))

    for status, _, error in (
        ticks("evaluate", folder),
        ticks("plot", folder, "--figure", "policy"),
        command("--resume", folder),
        command("--init-from", folder, agent=importlib.import_module("ct_ac_infinite_width")),
    ):
        assert (status, "never named" in error) == (2, True)
    with pytest.raises(BadInputError, match="never named"):
        load_run(folder).make_env()
    assert ticks("plot", folder)[0] == 0  # its curves need no env
    assert not (tmp_path / "it-ran").exists()

    assert ticks("trust", name)[0] == 0
    assert ticks("evaluate", folder, "--episodes", 2)[0] == 0
    assert (tmp_path / "it-ran").exists()
    sys.modules.pop(module, None)


@pytest.mark.slow
def test_trust_outlasts_the_process_that_named_the_file(plant, start_process, ticks):
    assert start_process(*QUICK, "--env-id", "plant.py:P-v0").wait(120) == 0
    assert ticks("evaluate", "runs", "--episodes", 2)[0] == 0


def test_a_loop_over_seeds_that_is_resumed_goes_on_to_the_later_ones(tmp_path):
    def train(args, stop_at=None):
        for single in args.each_seed():
            with ct_core.Recorder(single, "mine") as recorder:
                while recorder.training:
                    if (recorder.args.seed, recorder.update) == stop_at:
                        raise KeyboardInterrupt
                    recorder.log([recorder.rng.random()])

    flags = {"num_seeds": 3, "episodes": 4, "dt": 0.5, "u_max": np.inf}
    train(ct_core.CommonArgs(runs_dir=tmp_path / "whole", **flags))
    with pytest.raises(KeyboardInterrupt):
        train(ct_core.CommonArgs(runs_dir=tmp_path / "runs", **flags), stop_at=(2, 2))
    for _ in range(2):  # the second time, there is no seed left to begin
        train(ct_core.CommonArgs(resume=[load_runs(tmp_path / "runs")[1].folder]))
    resumed, whole = (
        [run.curves["episodic_return"].tolist() for run in load_runs(tmp_path / name)]
        for name in ("runs", "whole")
    )
    assert resumed == whole


def test_zeroed_bytes_within_a_tensor_are_damage(train, command):
    folder = train(width=1024)[0].folder
    weights = torch.load(folder / "checkpoint.pt")["critic"]["displacement"].numpy().tobytes()
    data = (folder / "checkpoint.pt").read_bytes()
    (folder / "checkpoint.pt").write_bytes(data.replace(weights, bytes(160) + weights[160:]))
    status, _, error = command("--resume", folder, "--episodes", 9)
    assert (status, "checkpoint.pt: it is damaged" in error) == (2, True)


@pytest.mark.parametrize(
    ("delimiter", "mark", "case", "encoding"),
    [
        (",", ".", str.upper, "utf-8-sig"),
        (";", ",", str.title, "utf-8"),
        (";", ".", str, "utf-8"),
        ("\t", ".", str, "utf-16"),
    ],
)
def test_tables_that_a_spreadsheet_saved_again_give_the_same_curves(
    train, command, delimiter, mark, case, encoding
):
    (run,) = train(episodes=6)
    expected = run.series("score", "step"), run.series("td_error")
    for file in run.folder.glob("*.csv"):
        header, *rows = csv.reader(file.read_text().splitlines())
        random.Random(0).shuffle(rows)
        rows = [[cell.replace(".", mark) for cell in row] for row in rows]
        with file.open("w", encoding=encoding, newline="") as stream:
            lines = [list(map(case, header)), *rows]
            csv.writer(stream, delimiter=delimiter).writerows([*row[::-1], ""] for row in lines)
    saved = load_run(run.folder)
    np.testing.assert_equal((saved.series("score", "step"), saved.series("td_error")), expected)
    assert command("--resume", run.folder, "--episodes", 8)[0] == 0
    np.testing.assert_equal(load_run(run.folder).series("td_error")[1][:6], expected[1][1])


@pytest.mark.parametrize("lines", [0, 1])
def test_an_emptied_scores_file_is_refused(train, command, lines):
    folder = train()[0].folder
    kept = (folder / "scores.csv").read_text().splitlines(True)[:lines]
    (folder / "scores.csv").write_text("".join(kept))
    with pytest.raises(BadInputError, match=r"scores\.csv"):
        load_run(folder).series("score")
    assert command("--resume", folder, "--episodes", 9)[0] == 2


def test_whatever_can_be_kept_can_be_loaded(tmp_path):
    state = {"empty": b"", b"": [b"\xff", -(7**999)], (b"", 1): {"z": 1j}}
    with ct_core.Recorder(ct_core.CommonArgs(runs_dir=tmp_path), "mine") as recorder:
        recorder.keep("state", state)
    assert load_run(recorder.folder).state["state"] == state


@pytest.mark.parametrize("load", [ct_core.load_policy, ct_core.load_critic])
def test_a_loaded_function_pickles_without_its_folder(train, load):
    folder = train()[0].folder
    function = load(folder)
    data = pickle.dumps(function)
    shutil.rmtree(folder)
    assert pickle.loads(data)([[0.3]], 0.5) == function([[0.3]], 0.5)


@pytest.mark.parametrize("change", ["canonical", "relu"])
def test_the_theory_refuses_the_weights_of_another_network(small_args, extended_agent, change):
    agent = extended_agent("ACTIVATIONS['tanh'] = torch.relu" if change == "relu" else "")
    flags = {"network": "canonical"} if change == "canonical" else {}
    (run,) = agent.train(agent.Args(**vars(small_args(**flags))))
    for state in (torch.load(run.folder / "checkpoint.pt")["actor"], run.state["actor"]):
        with pytest.raises(ValueError, match="not of a linearized tanh network"):
            ct_theory.LinearizedNetwork.from_checkpoint(state)


def test_a_run_keeps_the_step_and_the_discount_that_it_resolved_to(train):
    (run,) = train(dt=3, horizon=150, u_max=np.inf, env_kwargs={"A": -0.02})
    keywords, env = run.config["env_keywords"], run.make_env().unwrapped
    assert (keywords["integrator"], run.config["beta"]) == ("exact", 1 / 150)
    assert (env.integrator, env.beta) == ("exact", 1 / 150)
    (run,) = train(beta=2.0)
    assert (run.make_env().unwrapped.integrator, run.make_env().unwrapped.beta) == ("euler", 2)
    assert run.make_env(A=-150).unwrapped.integrator == "exact"
