"""Full disks, little memory, few file handles and odd names: a run works, or leaves nothing."""

import errno
import os
import resource
import subprocess
import sys

import pytest

import ct_ac_linearized
import ct_ac_martingale

SMALL = "--width", 8, "--episodes", 2, "--eval-episodes", 2
ODD = os.fsdecode(b"b\xffd[/x]\x1b[31m")


@pytest.fixture
def lowered_limit():
    """Lowers the soft limit of this process, until the test ends."""
    before = {}

    def lower(kind, value):
        before[kind] = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, before[kind][1]))

    yield lower
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


@pytest.mark.parametrize("good_writes", [0, 1, 3, 5])
def test_a_disk_that_is_full_from_the_start_gets_advice_that_is_true(
    command, monkeypatch, tmp_path, good_writes
):
    writes = iter(range(good_writes))

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    status, _, error = command(*SMALL, "--num-seeds", 2, "--runs-dir", "new/runs")
    assert (status, "--resume" in error, "same command again" in error) == (74, False, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("agent", "flags", "named"),
    [
        (ct_ac_linearized, ("--width", 200_000, "--data-dim", 1024), "--width 200000"),
        (ct_ac_martingale, ("--batch-size", 65536, "--dt", 0.001), "--batch-size"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_it_allocates(
    command, lowered_limit, tmp_path, agent, flags, named
):
    with open("/proc/self/statm") as stream:  # noqa: PTH123
        in_use = int(stream.read().split()[0]) * resource.getpagesize()
    lowered_limit(resource.RLIMIT_AS, in_use + 5 * 10**9)  # a bare process takes the sixth GB
    status, _, error = command(*flags, agent=agent)
    assert (status, error.count("\n"), named in error, "at least" in error) == (2, 1, True, True)
    assert not list(tmp_path.iterdir())


def test_memory_that_runs_out_in_the_first_update_is_bad_input(command, extended_agent, tmp_path):
    agent = extended_agent("def update(*_): return torch.empty(2**55)")
    status, _, error = command(*SMALL, agent=agent)
    assert (status, "out of memory: --width 8" in error) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_more_seeds_than_file_handles_are_refused_by_name(command, monkeypatch, tmp_path):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))  # a hard limit cannot rise
    status, _, error = command(*SMALL, "--num-seeds", 300)
    assert (status, "--num-seeds 300" in error, "ulimit -n" in error) == (2, True, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [ODD, "x" * 300, "\N{MATHEMATICAL BOLD SMALL A}" * 300])
def test_any_experiment_name_works_and_no_path_steers_the_terminal(command, tmp_path, name):
    status, out, _ = command(*SMALL, "--exp-name", name, "--runs-dir", ODD)
    assert (status, "\x1b" in out, r"b\udcffd[/x]\x1b[31m" in out) == (0, False, True)
    (folder,) = (tmp_path / ODD).iterdir()
    assert command("--resume", folder, "--exp-name", name, "--episodes", 3)[0] == 0


@pytest.mark.parametrize("flag", ["--runs-dir", "--resume", "--env-file"])
def test_a_name_too_long_for_a_file_is_refused_in_one_line(command, tmp_path, flag):
    status, _, error = command(flag, "new/" + "x" * 300)
    assert (status, error.count("\n"), flag in error) == (2, 1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_and_sweeps_import_nothing_that_windows_lacks(root):
    code = """if True:
        import builtins, sys
        def guarded(name, globals=None, *rest, original=builtins.__import__, **more):
            ours = (globals or {}).get("__name__", "").startswith(("ct_", "custom_envs"))
            assert not (ours and name in ("resource", "fcntl", "pwd", "grp", "termios"))
            return original(name, globals, *rest, **more)
        builtins.__import__ = guarded
        import ct_ac_linearized, ct_studies.sweep.command, ct_studies.command
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
