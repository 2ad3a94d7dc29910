import csv
import math
import os
import signal
from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ct_core
import custom_envs
from ct_core import BadInputError, CommonArgs, Recorder, load_run
from ct_core.storage import import_agent
from ct_studies.sweep.command import Sweep

QUICK = ("--eval-episodes", 4, "--dt", 0.1)


@pytest.fixture
def args(tmp_path):
    return CommonArgs(runs_dir=tmp_path, eval_episodes=4, dt=0.25, beta=0.4)


@pytest.fixture
def random_search(documented, tmp_path):
    (file := tmp_path / "random_search.py").write_text(documented("recorder.md", "python")[0])
    return import_agent(file)


def test_the_documented_loop_is_drawn_beside_our_agent(random_search, command, ticks):
    flags = (*QUICK, "--episodes", 12, "--num-seeds", 2)
    assert command(*flags, agent=random_search)[0] == command(*flags, "--width", 8)[0] == 0
    assert ticks("plot", "runs", "--out", "both")[0] == 0
    with Path("both.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if "random_search" in row["group"]]
    assert [float(row["episode"]) for row in rows] == [2, 4, 6, 8, 10, 12]
    runs = [run for run in ct_core.load_runs("runs") if run.config["agent"] == "random_search"]
    mean = np.mean([run.curves["discounted_return"] for run in runs], axis=0)
    assert [float(row["discounted_return"]) for row in rows] == pytest.approx(mean)
    assert "has no --learning-rate" in ticks("plot", "runs", "--x", "gradient-time")[2]


def test_the_documented_loop_resumes_to_the_same_bits(random_search, command, tmp_path):
    for name, episodes in (("whole", 12), ("half", 4)):
        command(
            *QUICK,
            "--episodes",
            episodes,
            "--num-seeds",
            2,
            "--runs-dir",
            name,
            agent=random_search,
        )
    halves = sorted(tmp_path.glob("half/*"))
    assert command("--resume", *halves, "--episodes", 12, agent=random_search)[0] == 0
    for whole, half in zip(ct_core.load_runs("whole"), map(load_run, halves), strict=True):
        assert whole.state["gain"] == half.state["gain"]
        np.testing.assert_equal(whole.curves, half.curves)
        assert whole.summary["return"] == half.summary["return"]


def test_a_sweep_goes_on_with_the_seeds_that_such_a_loop_has_not_begun(random_search):
    cells = Sweep.from_command_line(
        [
            "--agent",
            random_search.__file__,
            "--out",
            str(Path(random_search.__file__).parent),
            "--episodes",
            "2",
            "--num-seeds",
            "3",
            "--eval-episodes",
            "2",
        ]
    ).plan()[1]
    cells[0].prepare()
    random_search.train(random_search.Args(episodes=2, eval_episodes=2, runs_dir=cells[0].folder))
    cells[0]()
    assert [(run.args.seed, run.status) for run in cells[0].runs()] == [
        (n, "finished") for n in (1, 2, 3)
    ]


def test_rewards_become_returns_and_other_numbers_columns(args, read_events):
    with Recorder(args, "loop") as recorder:
        recorder.log([1, 2, 3, 4])
        recorder.log([np.ones(1), torch.ones(3)], loss=torch.tensor([1.0, 2.0]))
        recorder.log(loss=0.5)
        recorder.log(episodic_return=7)
    result, gamma = load_run(recorder.folder), math.exp(-0.1)
    expected = {
        "episode": [1, 3, 3, 4],
        "discounted_return": [
            np.polyval([4, 3, 2, 1], gamma),
            (2 + gamma + gamma**2) / 2,
            np.nan,
            np.nan,
        ],
        "episodic_return": [10, 2, np.nan, 7],
        "episodic_length": [4, 2, np.nan, np.nan],
        "loss": [np.nan, 1.5, 0.5, np.nan],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(result.curves[name], values)
    assert [event.step for event in read_events(result.folder).Scalars("losses/loss")] == [8, 9]
    assert (result.status, result.summary["score"]) == ("finished", None)
    assert "__loop__" in result.folder.name


def test_the_optimal_policy_scores_1(args):
    with Recorder(args, "loop") as recorder:
        result = recorder.finish(custom_envs.optimal_control(recorder.make_env(), 0.4).policy)
    assert result.summary["score"] == pytest.approx(1)
    assert result.evaluate().mean == pytest.approx(result.summary["optimal_return"], rel=0.01)


def test_a_signal_leaves_a_checkpoint_of_every_kind_of_state(args):
    def things():
        return {
            "array": np.zeros((2, 3), np.float32).T,
            "tensor": torch.zeros(2, requires_grad=True),
            "numpy": np.random.default_rng(0),
            "torch": torch.Generator(),
            "nested": {(1, 2): deque([np.float32(0)], maxlen=2)},
        }

    with Recorder(args, "loop") as recorder:
        old = {name: recorder.keep(name, thing) for name, thing in things().items()}
        old["array"][1] = old["numpy"].normal()
        old["tensor"].data.normal_(generator=old["torch"])
        old["nested"][1, 2].append(np.float32(0.1))
        os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            recorder.log([1.0])
        assert load_run(recorder.folder).status == "interrupted"

    with Recorder(CommonArgs(resume=[recorder.folder]), "loop") as recorder:
        new = {name: recorder.keep(name, thing) for name, thing in things().items()}
        assert (recorder.update, recorder.episodes, recorder.args.beta) == (1, 1, 0.4)
    assert (new["array"] == old["array"]).all()
    assert torch.equal(new["tensor"], old["tensor"])
    assert new["numpy"].normal() == old["numpy"].normal()
    assert torch.equal(new["torch"].get_state(), old["torch"].get_state())
    assert repr(new["nested"]) == repr(old["nested"])


def test_a_number_that_is_not_finite_ends_the_run(args):
    with Recorder(args, "loop") as recorder:
        recorder.log([1.0], loss=1)
        recorder.log([1.0], loss=math.nan)
        assert not recorder.training
    assert (load_run(recorder.folder).status, recorder.update) == ("diverged", 1)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ({"loss": "high"}, "cannot log loss: expected numbers"),
        ({"a,b": 1}, "would not stay a name"),
        ({"=1+1": 1}, "would not stay a name"),
        ({"update": 1}, "the run counts these"),
        ({"rewards": [1.0] * 5}, "1 to 4 rewards"),
        ({"rewards": 3.0}, "1 to 4 rewards"),
    ],
)
def test_what_cannot_be_logged_is_named(args, numbers, cause):
    with pytest.raises(BadInputError, match=cause), Recorder(args, "loop") as recorder:
        recorder.log(**numbers)


def test_it_holds_one_seed_and_must_be_opened(args):
    with pytest.raises(RuntimeError, match="with Recorder"):
        Recorder(args, "loop").log(loss=1)
    with pytest.raises(BadInputError, match="each_seed"):
        Recorder(replace(args, num_seeds=2), "loop").__enter__()
