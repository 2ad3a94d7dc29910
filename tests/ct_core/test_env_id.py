"""--env-id path/to/file.py:Id."""

import gymnasium as gym
import pytest

from ct_core import load_run, load_runs

QUICK = ("--width", 8, "--episodes", 2, "--eval-episodes", 2)
SOURCE = """
import gymnasium as gym
from beside_{name} import POLE
gym.register("Mine-v0", "custom_envs:LQRdEnv", kwargs=dict(A=POLE, dt=0.25))
"""


@pytest.fixture
def plant(tmp_path):
    def write(name, pole):
        (folder := tmp_path / "my plants é").mkdir(exist_ok=True)
        (folder / f"beside_{name}.py").write_text(f"POLE = {pole}")
        (folder / f"{name}.py").write_text(SOURCE.format(name=name), "utf-8-sig", newline="\r\n")
        return f"my plants é/{name}.py"

    yield write
    gym.registry.pop("Mine-v0", None)


def test_two_files_may_register_one_id_and_be_resumed_from_elsewhere(
    plant, command, tmp_path, monkeypatch
):
    slow, quick = plant("slow", -1), plant("quick", -2)
    for number, env_id in enumerate([f"{slow}:Mine-v0", f"{quick}:Mine", f"{slow}:Mine-v0"]):
        assert command(*QUICK, "--env-id", env_id, "--runs-dir", f"runs/{number}")[0] == 0
    runs = load_runs(tmp_path / "runs")
    monkeypatch.chdir("runs")
    assert [run.make_env().unwrapped.A.item() for run in runs] == [-1, -2, -1]
    status, *_ = command("--resume", runs[0].folder, "--episodes", 3)
    assert (status, load_run(runs[0].folder).summary["episodes"]) == (0, 3)


@pytest.mark.parametrize(
    ("text", "env_id", "cause"),
    [
        ("", "gone.py:Mine-v0", "cannot read gone.py"),
        ("", "own.py", "as in own.py:Name-v0"),
        ("", "own.py:Mine-v0", "Mine"),
        (
            "import gymnasium\ngymnasium.register('Mine-v0', 'a:b')",
            "own.py:Main-v0",
            "registers Mine-v0, and no Main-v0",
        ),
        ("x = 1\nx / 0", "own.py:Mine-v0", "ZeroDivisionError in line 2"),
        ("def (", "own.py:Mine-v0", "SyntaxError"),
    ],
)
def test_a_bad_file_gets_one_line(plant, command, tmp_path, text, env_id, cause):
    (tmp_path / "own.py").write_text(text)
    status, _, error = command(*QUICK, "--env-id", env_id)
    assert (status, error.count("\n")) == (2, 1)
    assert cause in error


def test_loading_a_policy_does_not_run_the_envs_file(plant, command, tmp_path):
    command(*QUICK, "--env-id", f"{(file := plant('trap', -1))}:Mine-v0")
    (tmp_path / file).write_text("raise SystemExit('it ran')")
    (run,) = load_runs("runs")
    assert run.policy([[1.0]], 0).shape == (1, 1)
