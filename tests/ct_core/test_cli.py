import json
import sys
import textwrap

import gymnasium as gym
import pytest
import torch

QUICK = ("--width", 32, "--episodes", 4, "--eval-episodes", 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dt", "nan"], "--dt"),
        (["--dt", "inf"], "--dt"),
        (["--dt", "2"], "--dt 2.0: T = 1.0 is shorter than one step"),
        (["--dt", "1e-12"], "--dt 1e-12: T / dt"),
        (["--horizon", "-1"], "--horizon"),
        (["--width", "0"], "--width"),
        (["--width", "100000000000"], "--width"),
        (["--width", "10000000", "--num-seeds", "1000"], "--width 10000000 with --num-seeds 1000"),
        (["--num-seeds", "4000", "--dt", "1e-6"], "--num-seeds 4000 with 1000000 steps"),
        (["--num-seeds", "0"], "--num-seeds"),
        (["--seed", "-1"], "--seed"),
        (["--seed", str(2**32)], "--seed"),
        (["--episodes", "0"], "--episodes"),
        (["--eval-episodes", "1"], "--eval-episodes"),
        (["--data-dim", "100000"], "--data-dim"),
        (["--action-dim", "0"], "--action-dim"),
        (["--learning-rate", "inf"], "--learning-rate"),
        (["--alpha-actor", "nan"], "--alpha-actor"),
        (["--alpha-critic", "-1"], "--alpha-critic"),
        (["--beta", "-0.1"], "--beta"),
        (["--reward-scale", "-1"], "--reward-scale"),
        (["--process-noise", "nan"], "--process-noise"),
        (["--exploration-noise", "-1"], "--exploration-noise"),
        (["--u-max", "nan"], "--u-max"),
        (["--threads", "0"], "--threads"),
        (["--checkpoint-seconds", "nan"], "--checkpoint-seconds"),
        (["--backend", "fused", "--cuda"], "--cuda"),
        (["--env-kwargs", '{"b": 1}'], "--env-kwargs: LQRd-v1 has no keyword 'b'"),
        (["--env-kwargs", '{"Q": [[2, 1], [0, 2]]}'], "--env-kwargs: Q must be symmetric"),
        (["--env-kwargs", '{"A": [[1, 2], [3]]}'], "--env-kwargs: A is ragged"),
        (["--env-kwargs", '{"A": NaN}'], "--env-kwargs: A must be finite"),
        (["--env-kwargs", '{"A": [1, 2]}', "--data-dim", "3"], "--data-dim 3: sizes differ"),
        (["--env-kwargs", '{"max_episode_steps": 0}'], "max_episode_steps"),
        (["--env-id", "LQR-v1"], "--env-id LQR-v1"),
        (["--env-id", "no_such_module:LQRd-v1"], "no_such_module"),
        (["--env-id", "a:b:c"], "--env-id a:b:c"),
        (["--env-id", "CartPole-v1"], "action space must be a Box"),
        (["--env-id", "MountainCarContinuous-v0"], "no attribute dt"),
        (["--env-id", "Pendulum-v1", "--u-max", "1"], "--u-max 1.0: Pendulum-v1 has no keyword"),
        (["--runs-dir", "/dev/null/runs"], "--runs-dir /dev/null/runs"),
        (["--resume"], "--resume"),
        (["--resume", "nowhere"], "--resume nowhere"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, tmp_path, flags, cause):
    status, out, error = command(*flags)
    assert (status, out) == (2, "")
    assert error.count("\n") == 1
    assert cause in error
    assert len(error) < 250
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dt"], ["--dt"]),
        (["--dt", "quick"], ["--dt", "'quick'"]),
        (["--width", "1.5"], ["--width", "'1.5'"]),
        (["--widht", "8"], ["--widht", "--width"]),
        (["--backend", "jax"], ["--backend", "'jax'", "fused"]),
        (["--env-kwargs", "{B: -1}"], ["--env-kwargs: not valid JSON"]),
        (["--env-kwargs", "[1]"], ["--env-kwargs: expected a JSON object"]),
    ],
)
def test_a_flag_that_cannot_be_read_is_named_and_leaves_nothing(command, tmp_path, flags, words):
    status, out, error = command(*flags)
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert [word for word in words if word not in error] == []


def test_cuda_without_a_device_is_refused(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command("--cuda") == (2, "", "error: --cuda: torch finds no CUDA device\n")


def test_help_states_the_rule_for_the_defaults(command):
    status, out, _ = command("--help")
    assert status == 0
    assert "--alpha-actor" in out
    assert "1 / sqrt(width)" in out


def test_the_closing_table_and_the_progress_bar(command, tmp_path):
    status, out, error = command(*QUICK, "--num-seeds", 3)
    assert status == 0
    assert "4/4" in error
    rows = {line.split()[0]: line.split() for line in out.splitlines() if line.strip()}
    returns = []
    for file in tmp_path.glob("runs/*/summary.json"):
        summary = json.loads(file.read_text())
        keys = ("return", "optimal_return", "zero_policy_return", "score", "cost_ratio")
        shown = [float(cell) for cell in rows[str(summary["seed"])][3:]]
        assert shown == pytest.approx([summary[key] for key in keys], rel=1e-4)
        returns.append(summary["return"])
    assert float(rows["median"][3]) == pytest.approx(sorted(returns)[1], rel=1e-4)


@pytest.mark.parametrize(
    "flags", [("--u-max", "inf", "--learning-rate", 1e30), ("--alpha-critic", 1e300)]
)
def test_divergence_exits_1_and_can_be_reported_again(command, tmp_path, flags):
    status, out, error = command(*QUICK, *flags)
    assert status == 1
    assert "diverged" in out
    assert "Seed 1 diverged" in error
    assert command("--resume", *tmp_path.glob("runs/*"))[0] == 1


@pytest.fixture
def own_module(tmp_path):
    """A user's module of envs in the working directory."""
    source = """
        import gymnasium as gym
        import numpy as np
        from custom_envs import LQRdEnv

        class Cubic(LQRdEnv):
            def __init__(self, stiffness=1.0, **keywords):
                super().__init__(**keywords)
                self.stiffness = stiffness

            def drift(self, state):
                return -self.stiffness * state**3

        class Flat(LQRdEnv):
            def drift(self, state):
                return state[:, 0]

        class FromScratch(gym.Env):
            observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
            dt, T = 0.25, 1.0

            def __init__(self, length=4):
                self.length = length

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                self.steps = 0
                return np.ones(1, np.float32), {}

            def step(self, action):
                self.steps += 1
                return np.ones(1, np.float32), -1.0, self.steps == self.length, False, {}

        def doubled(**keywords):
            return gym.wrappers.TransformReward(LQRdEnv(**keywords), lambda reward: 2 * reward)

        gym.register("Cubic-v0", Cubic)
        gym.register("Flat-v0", Flat)
        gym.register("mine/FromScratch-v0", FromScratch)
        gym.register("Doubled-v0", doubled)
    """
    (tmp_path / "my_envs.py").write_text(textwrap.dedent(source))
    yield
    del sys.modules["my_envs"]
    for env_id in ("Cubic-v0", "Flat-v0", "mine/FromScratch-v0", "Doubled-v0"):
        del gym.registry[env_id]


@pytest.mark.parametrize(("exploration", "scored"), [("white", True), ("wiener", False)])
@pytest.mark.slow
def test_a_users_subclass_trains_with_or_without_a_score(
    command, own_module, tmp_path, exploration, scored
):
    flags = ("--env-id", "my_envs:Cubic-v0", "--u-max", 5)
    keywords = json.dumps({"stiffness": 2, "exploration": exploration})
    status, out, _ = command(*QUICK, *flags, "--env-kwargs", keywords)
    (folder,) = tmp_path.glob("runs/*")
    assert status == 0
    assert ("without a score" not in out) == scored
    assert (json.loads((folder / "summary.json").read_text())["score"] is not None) == scored
    keywords = json.loads((folder / "config.json").read_text())["env_keywords"]
    assert (keywords["stiffness"], keywords["u_max"], keywords["Q"][0][0]) == (2, 5, 500)


def test_a_fault_in_a_users_function_is_named_in_one_line(command, own_module):
    status, _, error = command(*QUICK, "--env-id", "my_envs:Flat-v0")
    cause = "drift must return shape (N, d) = (2, 1), got (2,)"
    assert (status, error) == (2, f"error: --env-id my_envs:Flat-v0: {cause}\n")


def test_any_gymnasium_env_with_dt_and_T_trains(command, own_module, tmp_path):
    flags = (*QUICK, "--env-id", "my_envs:mine/FromScratch-v0", "--beta", 0, "--num-seeds", 2)
    assert command(*flags)[0] == 0
    summaries = [json.loads(file.read_text()) for file in tmp_path.glob("runs/*/summary.json")]
    assert [summary["return"] for summary in summaries] == [-4, -4]
    status, _, error = command(*flags, "--env-kwargs", '{"length": 5}')
    assert status == 2
    assert "goes on beyond its" in error


def test_a_wrapper_is_never_bypassed(command, own_module, tmp_path, read_metrics):
    for env_id in ("my_envs:Doubled-v0", "LQRd-v1"):
        command(*QUICK, "--env-id", env_id)
    doubled, plain = (read_metrics(folder)[0] for folder in sorted(tmp_path.glob("runs/*")))
    assert doubled["discounted_return"] == pytest.approx(2 * plain["discounted_return"])
    flags = ("--u-max", "inf", "--learning-rate", 1e30, "--num-seeds", 2)
    assert command(*QUICK, "--env-id", "my_envs:Doubled-v0", *flags)[0] == 1
