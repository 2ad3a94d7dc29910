"""From flags and files to the env of a run."""

import json

import numpy as np
import pytest
from scipy.io import savemat

from ct_core import BadInputError

QUICK = ("--width", 16, "--episodes", 2, "--eval-episodes", 2)


def test_a_flag_beats_env_kwargs_which_beat_the_file(command, tmp_path):
    (tmp_path / "plant.toml").write_text("A = -1\nB = 2\ndt = 0.5\nu_max = inf")
    flags = ("--env-file", "plant.toml", "--env-kwargs", '{"B": 3, "dt": 0.25}', "--dt", 0.1)
    assert command(*QUICK, *flags)[0] == 0
    (config,) = tmp_path.glob("runs/*/config.json")
    keywords = json.loads(config.read_text())["env_keywords"]
    assert [keywords[key] for key in ("A", "B", "dt", "u_max")] == [-1, 3, 0.1, np.inf]


def test_a_resumed_run_does_not_need_its_file(train, tmp_path, read_metrics):
    keywords, file = {"A": [[0, 1], [-1, 0]], "B": [0, 1], "u_max": np.inf}, tmp_path / "plant.mat"
    savemat(file, keywords)
    folder = train(env_file=file, episodes=2)[0].folder
    savemat(file, keywords | {"B": [1, 0]})
    other = train(env_file=file, episodes=2)[0].folder
    file.unlink()

    train(resume=[folder], episodes=4)
    assert read_metrics(folder) == read_metrics(train(env_kwargs=keywords, episodes=4)[0].folder)
    train(resume=[other], episodes=4)
    with pytest.raises(BadInputError, match="differ in --env-file,"):
        train(resume=[folder, other], episodes=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ('{"sigma": 1}', "LQRd-v1 has no keyword 'sigma'; it has A B Q"),
        ('{"A": [[1, 2], [3]]}', "A is ragged"),
        ('{"A": [1, 2], "B": [1, 2, 3]}', "sizes differ: B has size 3"),
        ('{"render_mode": "human"}', "an agent trains without a render_mode"),
    ],
)
def test_a_bad_file_is_named_in_one_line(command, tmp_path, text, message):
    if text is not None:
        (tmp_path / "plant.json").write_text(text)
    status, _, error = command(*QUICK, "--env-file", "plant.json")
    assert (status, error.count("\n")) == (2, 1)
    assert error.startswith(f"error: --env-file plant.json: {message}")
    assert not (tmp_path / "runs").exists()


def test_a_flag_that_a_system_lacks_is_bad_input(command):
    status, _, error = command("--env-id", "DoubleWell-v0", "--reward-scale", 2)
    assert status == 2
    assert "--reward-scale 2.0: DoubleWell-v0 has no keyword 'Q'" in error


@pytest.mark.slow
def test_functions_train_from_python_but_resume_only_under_an_id(train):
    functions = {
        "drift": lambda s: -0.5 * s,
        "control_matrix": lambda s: np.ones((len(s), 1, 1)),
        "diffusion": lambda s: np.full((len(s), 1, 1), 0.1),
        "reward_rate": lambda s, a: -500 * s[:, 0] ** 2,
    }
    (own,), (built_in,) = train(env_id="ControlAffineSDE-v0", env_kwargs=functions), train()
    assert own.summary["score"] == pytest.approx(built_in.summary["score"], rel=1e-4)
    with pytest.raises(BadInputError, match="register_system"):
        train(resume=[own.folder], episodes=4)
