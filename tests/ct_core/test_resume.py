"""Whatever stops a run, `--resume` ends where the run would have ended."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from urllib.request import urlopen

import pytest
import torch

import ct_ac_linearized
import ct_core
from ct_ac_linearized import NETWORKS
from ct_core.storage import run_folder


@pytest.fixture
def assert_same_run(read_weights, read_events):
    def check(folder, expected):
        assert (folder / "metrics.csv").read_bytes() == (expected / "metrics.csv").read_bytes()
        torch.testing.assert_close(read_weights(folder), read_weights(expected), rtol=0, atol=0)
        curves, summaries = [], []
        for path in (folder, expected):
            events = read_events(path).Scalars("charts/episodic_return")
            curves.append([(event.step, event.value) for event in events])
            summaries.append(json.loads((path / "summary.json").read_text()) | {"train_seconds": 0})
        assert curves[0] == curves[1]
        assert summaries[0] == summaries[1]

    return check


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_a_signal_loses_nothing(
    start_process, command, train, tmp_path, read_metrics, assert_same_run, name
):
    process = start_process(
        *("--width", 64, "--num-seeds", 2, "--eval-episodes", 8, "--runs-dir", "stopped"),
        *("--episodes", 10**6, "--checkpoint-seconds", 0.3),
    )
    while sum(f.stat().st_size > 1000 for f in tmp_path.glob("stopped/*/metrics.csv")) < 2:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    process.send_signal(getattr(signal, name))
    out, error = process.communicate(timeout=60)
    folders = sorted(tmp_path.glob("stopped/*"))
    played = len(read_metrics(folders[0]))

    if name != "SIGKILL":
        assert process.returncode == 130
        assert "Traceback" not in error
        assert f"--resume stopped/{folders[0].name} stopped/{folders[1].name}" in out
        summary = json.loads((folders[0] / "summary.json").read_text())
        assert (summary["status"], summary["episodes"]) == ("interrupted", played)
        assert torch.load(folders[0] / "checkpoint.pt")["update"] == played

    assert command("--resume", *folders, "--episodes", played + 15)[0] == 0
    for folder, whole in zip(folders, train(num_seeds=2, episodes=played + 15), strict=True):
        assert_same_run(folder, whole.folder)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_kill_between_two_seeds_checkpoints_and_in_mid_line(train, assert_same_run, backend):
    flags = {"num_seeds": 3, "backend": backend}
    killed, whole = train(episodes=12, **flags), train(episodes=12, **flags)
    for index, (result, update) in enumerate(zip(killed, (7, 3, None), strict=True)):
        (result.folder / "summary.json").unlink()
        if update is None:  # killed before its first checkpoint
            (result.folder / "checkpoint.pt").unlink()
            (result.folder / "metrics.csv").unlink()
            continue
        earlier = train(episodes=update, **flags)[index].folder
        shutil.copy(earlier / "checkpoint.pt", result.folder)
        for file in [result.folder / "metrics.csv", *result.folder.glob("events*")]:
            os.truncate(file, file.stat().st_size - 9)

    ct_ac_linearized.train(ct_ac_linearized.Args(resume=[result.folder for result in killed]))
    for result, expected in zip(killed, whole, strict=True):
        if backend == "fused":
            assert_same_run(result.folder, expected.folder)
        else:  # torch's products round differently as the batch changes
            resumed = json.loads((result.folder / "summary.json").read_text())
            assert resumed["return"] == pytest.approx(expected.summary["return"], rel=1e-5)


@pytest.mark.slow
def test_a_file_that_cannot_grow_loses_nothing(
    start_process, command, train, tmp_path, read_metrics, assert_same_run
):
    (whole,) = train(episodes=400)  # first, so that the kernels are cached
    process = start_process(
        *("--width", 64, "--episodes", 400, "--eval-episodes", 8, "--runs-dir", "full"),
        *("--checkpoint-seconds", 0.05),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    _, error = process.communicate(timeout=120)
    (folder,) = tmp_path.glob("full/*")
    assert process.returncode == 74
    assert "Traceback" not in error
    assert f"error: cannot write full/{folder.name}" in error.splitlines()[-1]
    rows = read_metrics(folder)
    assert rows
    assert rows == read_metrics(whole.folder)[: len(rows)]
    assert command("--resume", folder)[0] == 0
    assert_same_run(folder, whole.folder)


def test_a_full_disk_never_damages_a_checkpoint(train, monkeypatch):
    folder = run_folder.RunFolder(train()[0].folder)
    before = contents(folder.path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ct_core.StorageError, match="No space left"):
        folder.write_checkpoint({"update": 4})
    with pytest.raises(ct_core.StorageError, match="No space left"):
        run_folder.append(folder.metrics, b"4,4\n", sync=True)
    assert contents(folder.path) == before


def test_a_finished_run_is_reported_and_left_as_it_is(train, command):
    folder = train()[0].folder
    before = contents(folder)
    status, out, _ = command("--resume", folder, f"{folder}/", "--width", 64)
    assert status == 0
    assert out.count(" finished ") == 1
    assert contents(folder) == before


def test_an_extended_run_does_not_keep_its_earlier_score(train):
    folder = train()[0].folder
    args = ct_ac_linearized.Args(resume=[folder], episodes=9)
    with ct_core.Run(args, "ct_ac_linearized", networks=NETWORKS):
        summary = json.loads((folder / "summary.json").read_text())
    assert (summary["status"], summary["score"]) == ("interrupted", None)


def test_files_saved_by_a_windows_editor_resume_alike(train, command, assert_same_run):
    folder = train(u_max=float("inf"), exp_name="größe")[0].folder
    for name in ("config.json", "summary.json", "metrics.csv"):
        text = (folder / name).read_text()
        if name == "metrics.csv":  # quoted, and with empty rows
            text = "".join('"' + line.replace(",", '","') + '"\n,,\n' for line in text.split())
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert command("--resume", folder, "--episodes", 6)[0] == 0
    assert_same_run(folder, train(u_max=float("inf"), episodes=6)[0].folder)


def rewrite(name, old, new):
    def damage(folder):
        data = (folder / name).read_bytes()
        assert old in data
        (folder / name).write_bytes(data.replace(old, new))

    return damage


@pytest.mark.parametrize(
    ("damage", "flags", "cause"),
    [
        (None, ["--width", 8], "--width 8 cannot change a resumed run, which has 64"),
        (None, ["--episodes", 2], "--episodes 2"),
        (rewrite("config.json", b'version": 4', b'version": 5'), [], "format_version 5"),
        (rewrite("config.json", b"{", b"["), [], "config.json"),
        (rewrite("config.json", b'"width": 64', b'"width": "64"'), [], "config.json: --width"),
        (rewrite("config.json", b'"width": 64', b'"width": 32'), [], "differs from the stored"),
        (rewrite("config.json", b'"seed": 1,', b""), [], "it has no 'seed'"),
        (rewrite("config.json", b'"agent": "ct', b'"agent": "my'), [], "trained by my_ac"),
        (rewrite("summary.json", b'"status"', b'"state"'), [], "summary.json"),
        (rewrite("summary.json", b'_seconds": ', b'_seconds": null, "was": '), [], "train_seconds"),
        (rewrite("metrics.csv", b"episode,", b"game,"), [], "metrics.csv: its header"),
        (rewrite("metrics.csv", b"\n2,", b"\n5,"), [], "metrics.csv: row 2"),
        (lambda folder: os.truncate(folder / "metrics.csv", 90), [], "the checkpoint has 3"),
        (lambda folder: os.truncate(folder / "checkpoint.pt", 90), [], "checkpoint.pt: it is"),
        (lambda folder: (folder / "checkpoint.pt").unlink(), [], "no checkpoint.pt"),
    ],
)
def test_what_cannot_be_resumed_is_refused_untouched(train, command, damage, flags, cause):
    folder = train()[0].folder
    if damage:
        damage(folder)
    before = contents(folder)
    status, _, error = command("--resume", folder, "--episodes", 9, *flags)
    assert status == 2
    assert error.count("\n") == 1
    assert cause in error
    assert contents(folder) == before


def test_folders_of_different_runs_are_refused(train, command):
    status, _, error = command("--resume", train()[0].folder, train(beta=0.5)[0].folder)
    assert status == 2
    assert "differ in --beta" in error


def test_a_folder_in_use_is_refused(small_args, command, tmp_path):
    with ct_core.Run(small_args(), "ct_ac_linearized", networks=NETWORKS):
        status, _, error = command("--resume", *tmp_path.glob("runs/*"))
    assert status == 2
    assert "another run is using it" in error


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({"beta": 0.5}, ["--beta", 0.1]),
        ({}, ["--width=1024"]),
        ({"seed": 2}, ["--seed", 1]),
        ({"time_derivative": "path"}, ["--time_derivative", "partial"]),
        ({"env_kwargs": {"A": 1}}, ["--env-kwargs", "{}"]),
        ({"integrator": "exact"}, ["--integrator", "euler"]),
    ],
)
def test_a_flag_at_its_default_is_refused_if_the_run_has_another_value(
    train, command, stored, given
):
    status, _, error = command("--resume", train(**stored)[0].folder, *given)
    assert (status, "cannot change a resumed run" in error) == (2, True)
    assert given[0].partition("=")[0].replace("_", "-") in error


def test_a_flag_at_its_default_counts_in_python_too(train):
    folder = train(beta=0.5)[0].folder
    with pytest.raises(ct_core.BadInputError, match=r"--beta 0\.1 cannot change"):
        ct_ac_linearized.train(ct_ac_linearized.Args(resume=[folder], beta=0.1))
    copied = replace(ct_ac_linearized.Args(), resume=[folder])
    assert ct_ac_linearized.train(copied)[0].summary["status"] == "finished"


def test_a_flag_that_may_change_is_applied_even_to_a_finished_run(train, command):
    (first,) = train(backend="torch", checkpoint_seconds=5)
    folder = first.folder
    before = first.summary
    flags = "--eval-episodes", 1000, "--backend", "auto", "--dt", 0.02, "--integrator", "euler"
    assert command("--resume", folder, *flags)[0] == 0
    config = json.loads((folder / "config.json").read_text())
    assert (config["backend"], config["checkpoint_seconds"]) == ("auto", 5)
    after = json.loads((folder / "summary.json").read_text())
    assert after["return_standard_error"] < before["return_standard_error"] / 4


def test_an_env_file_that_has_changed_is_refused(train, command, tmp_path):
    (file := tmp_path / "plant.json").write_text('{"A": 1}')
    folder = train(env_file=file)[0].folder
    assert command("--resume", folder, "--env-file", file)[0] == 0
    file.write_text('{"A": 2}')
    assert "has changed since" in command("--resume", folder, "--env-file", file)[2]


@pytest.mark.slow
def test_tensorboards_default_loader_shows_each_replayed_step_once(train, read_metrics, tmp_path):
    folder = train(episodes=3)[0].folder
    shutil.copy(folder / "checkpoint.pt", tmp_path)
    train(resume=[folder], episodes=25)
    shutil.copy(tmp_path / "checkpoint.pt", folder)  # as if killed after 25 updates
    train(resume=[folder], episodes=12)

    board = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--load_fast=true"]
    board += ["--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(board, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = next(line for line in process.stderr if "http://127.0.0.1" in line)
            url = re.search(r"http://\S+", banner)[0] + "data/plugin/scalars/scalars?run=.&tag="
            time.sleep(2)  # it serves while it loads
            shown = {
                tag: [point[1] for point in json.load(urlopen(url + tag))]
                for tag in ("charts/episodic_return", "losses/td_error")
            }
        finally:
            process.terminate()
    assert shown["charts/episodic_return"] == [50 * row["update"] for row in read_metrics(folder)]
    assert shown["losses/td_error"] == shown["charts/episodic_return"]
