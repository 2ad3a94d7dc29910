import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import custom_envs
from ct_core import BadInputError
from ct_studies.sweep.command import Sweep

SMALL = ("--width", 32, "--dt", 0.1, "--episodes", 4, "--eval-episodes", 4, "--num-seeds", 2)

# Appended to a copy of the agent. A cell with --beta 0.5 waits for the file `go` in its third
# update.
OBSTACLES = """
def td_error(critic, episode, args, original=td_error, calls=[]):
    import os, time
    calls.append(args)
    if args.beta == 0.5 and sum(call is args for call in calls) == 3:
        Path(f"waiting-{os.getpid()}").touch()
        while not Path("go").exists():
            time.sleep(0.02)
    return original(critic, episode, args)
"""


def sweep(*words):
    return Sweep.from_command_line([str(word) for word in words])


def read(file):
    with file.open() as stream:
        return list(csv.DictReader(stream))


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch, agent_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(agent_file.read_text() + OBSTACLES)


@pytest.fixture
def in_process(monkeypatch):
    """Runs the cells here, which saves starting workers. Returns those that it ran."""
    ran = []

    def run(cells, workers, stop):
        ran.extend(cells)
        return ((cell, cell()) for cell in cells)

    monkeypatch.setattr("ct_studies.sweep.running.run_on_pool", run)
    return ran


@pytest.fixture
def start(root):
    """Starts the script in a process group of its own, which does not outlive the test."""
    started = []

    def start(*words):
        arguments = [sys.executable, root / "scripts/sweep.py", *map(str, words)]
        started.append(
            subprocess.Popen(arguments, start_new_session=True, stdout=subprocess.DEVNULL)
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.slow
def test_the_table_is_that_of_the_agents_own_runs(in_process, train, tmp_path, capsys):
    name = "=1+1 [b]"
    assert sweep(*SMALL, "--data-dim", 1, 2, "--exp-name", name, "a$b$", "x; y").run()
    rows = read(tmp_path / "runs/sweep/cells.csv")
    assert [(row["data-dim"], row["exp-name"]) for row in rows[2:4]] == [
        ("1", "x; y"),
        ("2", f"'{name}"),
    ]
    assert name in capsys.readouterr().out
    results = train(width=32, dt=0.1, episodes=4, eval_episodes=4, num_seeds=2, data_dim=2)
    returns = [result.summary["return"] for result in results]
    figures = [float(rows[-1][key]) for key in ("return", "95% low", "95% high")]
    mean, margin = sum(returns) / 2, 12.7062 * abs(returns[0] - returns[1]) / 2  # Student's
    assert figures == pytest.approx([mean, mean - margin, mean + margin], rel=1e-5)
    assert [float(row["return"]) for row in read(tmp_path / "runs/sweep/seeds.csv")[-2:]] == returns


def test_a_failed_cell_and_a_diverged_one_stop_no_other(in_process, tmp_path, capsys):
    assert not sweep(*SMALL, "--horizon", 0.01, 1, "--alpha-actor", 1e38, 0.5).run()
    rows = read(tmp_path / "runs/sweep/cells.csv")
    assert [(row["status"], row["finished"], row["diverged"]) for row in rows] == [
        *[("failed", "0", "0")] * 2,
        ("done", "0", "2"),
        ("done", "2", "0"),
    ]
    assert "shorter than one step" in capsys.readouterr().out


def test_a_grid_that_grows_keeps_its_finished_cells(in_process, tmp_path, capsys):
    sweep(*SMALL, "--data-dim", 2).run()
    (first,) = in_process
    # A later release must find this folder again.
    assert first.folder.name == "cell__7b729fe807"
    grown = (*SMALL, "--data-dim=2", "--beta", 0.1, 0.2, 0.20, "--checkpoint-seconds", 5)
    before = sorted(tmp_path.rglob("*"))
    capsys.readouterr()
    sweep(*grown, "--dry-run").run()
    listed = [
        line.split("|")[3].strip() for line in capsys.readouterr().out.splitlines() if "__" in line
    ]
    assert (listed, sorted(tmp_path.rglob("*"))) == (["done", "new"], before)
    sweep(*grown).run()
    assert [cell.flags["beta"] for cell in in_process[1:]] == [0.2]


def test_an_edited_plant_is_another_cell_and_an_edited_default_is_refused(in_process, tmp_path):
    flags = (*SMALL, "--agent", "mine.py", "--env-file", "plant.json")
    for drift in (1, 2):
        (tmp_path / "plant.json").write_text(json.dumps({"A": drift}))
        sweep(*flags).run()
    assert len({cell.folder for cell in in_process}) == 2
    agent = tmp_path / "mine.py"
    new_default = "@dataclass\nclass Args(Args): time_derivative: str = 'path'"
    agent.write_text(agent.read_text() + new_default)
    with pytest.raises(BadInputError, match="was trained with --time-derivative partial"):
        sweep(*flags).run()


def test_half_made_folders_are_made_again_but_no_learning_is_deleted(in_process, tmp_path, capsys):
    sweep(*SMALL).run()
    table = read(tmp_path / "runs/sweep/cells.csv")
    first, second = (run.folder for run in in_process[0].runs())
    (second / "config.json").unlink()
    assert not sweep(*SMALL).run()
    assert "has a config.json for 1 of its 2 seeds" in capsys.readouterr().out
    assert (second / "checkpoint.pt").exists()

    for folder in (first, second):  # as after a kill while they were being made
        for name in ("metrics.csv", "checkpoint.pt", "summary.json"):
            (folder / name).unlink()
    assert sweep(*SMALL).run()
    assert read(tmp_path / "runs/sweep/cells.csv") == table

    damaged = in_process[0].runs()[0].folder / "summary.json"
    damaged.write_text('{"format_ver')
    assert not sweep(*SMALL).run()
    assert f"cannot read {damaged}" in capsys.readouterr().out


def test_every_kind_of_flag_can_be_an_axis():
    words = ["--env-kwargs", '{"B": -1}', "{}", "--capture-video", "true", "False", "--no-track"]
    axes, cells = sweep("--agent", "ct_ac_martingale", *words, "--", "--batch-size", 4).plan()
    assert axes == ["env_kwargs", "capture_video"]
    assert len({cell.folder for cell in cells}) == 4
    expected = {"env_kwargs": {"B": -1}, "capture_video": False, "track": False, "batch_size": 4}
    assert cells[1].flags == expected | {"threads": 1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--widht", 1, 2], "--width INT"),
        (["--width", 64, 0], "--width must be"),
        (["--width", "wide"], "--width"),
        (["--width", 1, "--width", 2], "given twice"),
        (["64"], "follows no flag"),
        (["--track", "maybe"], "True and False"),
        (["--resume", "runs"], "resumes them itself"),
        (["--agent", "missing.py"], "missing.py"),
        (["--workers", 0], "--workers"),
        (
            [
                w
                for f in ["seed", "width", "episodes", "num-seeds", "threads"]
                for w in (f"--{f}", *range(1, 8))
            ],
            "limit",
        ),
        (["--slurm", "--partition", "a\nrm x"], "--partition"),
        (["--slurm", "--memory", "lots"], "--memory"),
        (["--slurm", "--out", "100%j"], "--out"),
        (["--out", "/dev/null/x"], "--out"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(words, cause, tmp_path, ticks):
    status, _, error = ticks("sweep", *words)
    assert (status, cause in error) == (2, True)
    assert not list(tmp_path.rglob("runs"))


def test_a_huge_grid_is_counted_before_it_is_parsed():
    with pytest.raises(BadInputError, match="20,001 cells"):
        sweep("--dry-run", "--seed", "junk", *range(20_000)).run()


def test_a_dry_run_flags_a_cell_that_cannot_run(capsys):
    assert sweep("--dry-run", "--dt", 1e-9, 0.02, "--width", 8, 2**24, "--data-dim", 32).run()
    out = capsys.readouterr().out
    statuses = [line.split("|")[4].strip() for line in out.splitlines() if "runs/sweep" in line]
    assert statuses == ["impossible", "impossible", "new", "impossible"]
    assert "T / dt = 1e+09 steps" in out


def test_a_value_may_begin_with_a_dash():
    (cell,) = sweep("--exp-name=-a", "--out=-b").plan()[1]
    assert (cell.flags["exp_name"], cell.folder.parent.name) == ("-a", "-b")


def test_the_table_is_followed_by_what_the_runs_have_to_say(in_process, capsys):
    sweep(*SMALL, "--env-kwargs", '{"B": 0}', '{"B": 1}').run()
    assert '--env-kwargs {"B": 0}: There is no score' in capsys.readouterr().out


@pytest.mark.slow
def test_on_the_pool_a_killed_sweep_ends_with_the_same_table(start, tmp_path, request):
    flags = (*SMALL, "--agent", "mine.py", "--checkpoint-seconds", 0, "--workers", 1)
    flags += ("--beta", 0.1, 0.5, 0.7, "--data-dim", 1, 2, "--seed", 1, 5)
    process = start(*flags)
    wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
    with pytest.raises(BadInputError, match="another sweep is using it"):
        sweep(*flags).run()
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert [cell.state() for cell in sweep(*flags).plan()[1]] == ["done"] * 4 + ["begun"] + [
        "new"
    ] * 7

    (tmp_path / "go").touch()
    request.getfixturevalue("in_process")
    assert sweep(*flags).run()
    assert sweep(*flags, "--out", "alone").run()
    assert read(tmp_path / "runs/sweep/cells.csv") == read(tmp_path / "alone/cells.csv")


def slurm_answers():
    probe = ["scontrol", "ping"]
    configured = "SLURM_CONF" in os.environ and shutil.which("scontrol")
    return configured and subprocess.run(probe, capture_output=True).returncode == 0


needs_slurm = pytest.mark.skipif(
    not slurm_answers(), reason="needs the Slurm of .ci/start-slurm, in SLURM_CONF"
)


@pytest.mark.slow
@needs_slurm
def test_on_slurm_jobs_outlive_a_kill_and_a_cancelled_one_is_reported(
    start, tmp_path, capsys, monkeypatch, request
):
    monkeypatch.setenv("SQUEUE_PARTITION", "another")  # the user's filters must hide no job
    monkeypatch.setenv("SQUEUE_STATES", "FAILED")
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    out = tmp_path / "x; touch y $(touch z)"
    flags = (*SMALL, "--agent", "mine.py", "--beta", 0.5, 0.1, "--exp-name", "x; touch y")
    on_slurm = (
        *flags,
        "--out",
        out,
        "--slurm",
        "--partition",
        "test",
        "--time",
        5,
        "--memory",
        "1G",
    )
    process = start(*on_slurm, "--workers", 1)
    wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
    process.kill()
    process.wait()

    # The first job is under way, and the second is pending. Cancel that once they are taken up.
    def cancel_and_go(text):
        assert text == "Waiting for 2 jobs that an earlier command submitted."
        pending = sweep(*on_slurm).plan()[1][1].folder / "slurm_job.txt"
        subprocess.run(["scancel", pending.read_text()], check=True)
        (tmp_path / "go").touch()

    monkeypatch.setattr("ct_studies.sweep.slurm.say", cancel_and_go)
    assert not sweep(*on_slurm).run()
    assert [row["status"] for row in read(out / "cells.csv")] == ["done", "failed"]
    assert "is CANCELLED" in capsys.readouterr().out
    (script,) = (out / "slurm").glob("*_submission.sh")
    assert {"#SBATCH --time=5", "#SBATCH --mem=1G", "#SBATCH --array=0-1%1"} < {
        *script.read_text().split("\n")
    }
    assert not {"y", "z"} & {path.name for path in tmp_path.rglob("*")}

    request.getfixturevalue("in_process")
    assert sweep(*flags, "--out", out).run()
    assert sweep(*flags, "--out", "alone").run()
    assert read(out / "cells.csv") == read(tmp_path / "alone/cells.csv")


@pytest.mark.slow
@needs_slurm
def test_scancel_leaves_a_checkpoint(start, tmp_path):
    flags = "--width", 32, "--episodes", 10**8, "--checkpoint-seconds", "inf", "--learning-rate", 0
    process = start(*flags, "--slurm", "--memory", "1G")
    wait_for(lambda: any(f.stat().st_size for f in tmp_path.rglob("metrics.csv")), process)
    (job,) = tmp_path.rglob("slurm_job.txt")
    subprocess.run(["scancel", job.read_text()], check=True)
    process.wait(timeout=120)
    (checkpoint,) = tmp_path.rglob("checkpoint.pt")
    assert torch.load(checkpoint)["update"] == len(read(checkpoint.with_name("metrics.csv"))) > 0


@pytest.mark.slow
@needs_slurm
def test_more_cells_than_an_array_holds_go_into_several(tmp_path, monkeypatch):
    arrays = []

    def cancel(text):
        if text.startswith("Submitted"):
            arrays.append(text.split())
        if len(arrays) == 2:
            subprocess.run(["scancel", *(words[-1].rstrip(".") for words in arrays)], check=True)
            raise KeyboardInterrupt

    monkeypatch.setattr("ct_studies.sweep.slurm.say", cancel)
    monkeypatch.setenv("SBATCH_BEGIN", "now+1hour")
    with pytest.raises(KeyboardInterrupt):
        sweep(*SMALL, "--seed", *range(1005), "--slurm", "--memory", "1G", "--workers", 1).run()
    assert [words[1] for words in arrays] == ["1001", "4"]
    scripts = "".join(file.read_text() for file in tmp_path.rglob("*_submission.sh"))
    assert f"--dependency=afterany:{arrays[0][-1].rstrip('.')}" in scripts


def test_a_sweep_solves_each_problem_once(in_process, monkeypatch, tmp_path):
    solved = []
    solve = lambda env, beta: solved.append(beta) or custom_envs.optimal_control(env, beta)  # noqa: E731
    monkeypatch.setattr("ct_studies.sweep.oracle_store.optimal_control", solve)
    assert sweep(
        "--width", 8, 16, "--beta", 0.1, 0.2, "--episodes", 2, "--eval-episodes", 2, "--dt", 0.25
    ).run()
    assert sorted(solved) == [0.1, 0.2]
    assert not list(tmp_path.glob("runs/sweep/*.oracles"))


def test_an_edit_to_a_file_that_the_agent_imports_is_noticed(in_process, extended_agent, tmp_path):
    (tmp_path / "my_step.py").write_text("FACTOR = 1")
    sys.path.append(str(tmp_path))
    extended_agent("import my_step")
    words = "--agent", "my_agent.py", *SMALL
    assert sweep(*words).run()
    (tmp_path / "my_step.py").write_text("FACTOR = 2")
    with pytest.raises(BadInputError, match="file beside it"):
        sweep(*words).run()
