"""A slow yardstick is computed on another core, or not at all."""

import os
import signal
import time

import numpy as np
import pytest

import ct_core
import custom_envs
from ct_core.support import can_fork

SMALL = {"env_id": "ModulatedGain-v0", "horizon": 0.1, "episodes": 6}


@pytest.fixture(autouse=True)
def two_cores(runs_share_oracles, monkeypatch):
    monkeypatch.setattr("ct_core.record.judge.available_cores", lambda: 2)


def test_no_yardstick_computes_none_and_a_resume_may_add_it(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ct_core.scoring.optimal_control", None)
        status, out, _ = command("--width", 32, "--episodes", 3, "--no-yardstick")
    (run,) = ct_core.load_runs("runs")
    assert (status, run.summary["score"], "--no-yardstick" in out) == (0, None, True)
    assert run.summary["zero_policy_return"] < run.summary["return"]
    assert command("--resume", run.folder, "--yardstick")[0] == 0
    assert 0 < ct_core.load_run(run.folder).summary["score"] < 1


@pytest.mark.slow
def test_a_late_yardstick_leaves_the_same_files(train, tmp_path, monkeypatch, read_events):
    assert can_fork()
    (first,) = train(**SMALL, threads=1)
    has_trained = tmp_path / "trained"
    parent = os.getpid()

    def late(env, beta):
        assert os.getpid() != parent
        while not has_trained.exists():
            time.sleep(0.01)
        return custom_envs.optimal_control(env, beta)

    monkeypatch.setattr("ct_core.scoring.optimal_control", late)
    with ct_core.observing(lambda run: run.episodes == 6 and has_trained.touch()):
        (second,) = train(**SMALL, runs_dir=tmp_path / "second")
    assert second.summary | {"train_seconds": 0} == first.summary | {"train_seconds": 0}
    for column in ("update", "return", "score", "cost_ratio"):
        np.testing.assert_equal(second.scores[column], first.scores[column])
    for tag in ("eval/score", "charts/score", "charts/optimal_return"):
        ours, theirs = (read_events(run.folder).Scalars(tag) for run in (first, second))
        assert [(x.step, x.value) for x in ours] == [(x.step, x.value) for x in theirs]


def test_an_interrupt_does_not_wait_for_it(train, tmp_path, monkeypatch):
    monkeypatch.setattr("ct_core.scoring.optimal_control", lambda *_: time.sleep(1000))

    def interrupt(run):
        if run.episodes == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), ct_core.observing(interrupt):
        train(**SMALL)
    (run,) = ct_core.load_runs(tmp_path / "runs")
    assert (run.status, run.summary["episodes"]) == ("interrupted", 2)


def test_if_the_other_process_dies_the_run_computes_it(train, monkeypatch):
    parent = os.getpid()

    def dying(*_):
        if os.getpid() != parent:
            os._exit(1)
        raise custom_envs.NoOracleError("the first process has tried")

    monkeypatch.setattr("ct_core.scoring.optimal_control", dying)
    (run,) = train(**SMALL)
    assert "the first process has tried" in " ".join(run.summary["notes"])
