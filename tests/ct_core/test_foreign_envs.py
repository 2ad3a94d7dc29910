"""Our agents on envs from other libraries."""

import random
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_martingale
import ct_core
import ct_q_learning
from ct_core.envs import make_problem

SHORT = "--horizon", 0.5, "--episodes", 8, "--width", 16, "--batch-size", 4


class Ramp(gym.Env):
    """One step whose reward is the action that the env received."""

    observation_space, action_space, dt = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1), 0.25

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ct_ac_martingale, ct_q_learning])
def test_a_run_reports_its_return_and_the_zero_policys_without_added_noise(
    command, agent, tmp_path
):
    few = ("--gradient-steps", 2) * (agent is ct_q_learning)
    status, out, _ = command("--env-id", "Pendulum-v1", *SHORT, *few, "--beta", 0.5, agent=agent)
    (run,) = ct_core.load_runs(tmp_path / "runs")
    assert (status, run.summary["score"], run.args.eval_episodes) == (0, None, 100)
    assert out.index("undiscounted return") < out.index(" discounted return")
    assert run.config["env_keywords"]["exp_noise"] == pytest.approx(
        0.8 * 0.05**0.5 * (agent is ct_ac_martingale)
    )

    sums = []
    env, returns = gym.make("Pendulum-v1"), []
    first = ct_core.support.evaluation_seed(1)
    for episode in range(100):
        state, total = env.reset(seed=first + episode)[0], 0.0
        sums.append(0.0)
        for k in range(10):
            state, reward, *_ = env.step(run.policy([state], 0.05 * k)[0].astype(np.float32))
            total += np.exp(-0.5 * 0.05 * k) * reward
            sums[-1] += reward
        returns.append(total)
    assert run.summary["undiscounted_return"] == pytest.approx(np.mean(sums), rel=1e-5)
    assert run.summary["return"] == pytest.approx(np.mean(returns), rel=1e-5)
    assert run.evaluate(episodes=3).returns == pytest.approx(returns[:3], rel=1e-5)


@pytest.mark.slow
def test_the_martingale_gradient_feels_an_action_beyond_a_clip_that_follows_the_noise(monkeypatch):
    # d/da E clip(a + b) = P(|a + b| < 1), and b has the standard deviation 0.5 / sqrt(0.25) = 1.
    spec = gym.envs.registration.EnvSpec("Ramp-v0", Ramp, max_episode_steps=1)
    monkeypatch.setitem(gym.registry, "Ramp-v0", spec)
    args = ct_ac_martingale.Args(
        env_id="Ramp-v0", exploration_noise=0.5, width=8, beta=0, trace_decay=0
    )
    problem = make_problem(args)
    envs = ct_core.EnvBatch(problem, [1], 3000, torch.device("cpu"))
    actor = ct_ac_martingale.Actor(args, problem.sizes, [1])
    actor.output = lambda x: torch.full((1, 3000, 1), 1.5)
    batch = ct_ac_martingale.rollout(envs, actor, torch.zeros(1, 1, 1, 1))
    advantage = ct_ac_martingale.advantages(batch, 0 * batch.rewards, envs.dt, args)
    variance = ct_ac_martingale.noise_variance(actor, envs)
    gradient = ct_ac_martingale.action_gradient(batch, advantage, envs, 0, variance).sum()
    assert gradient == pytest.approx(0.3085 - 0.0062, abs=0.03)


def test_dt_and_the_horizon_go_to_the_wrapper_if_the_env_has_no_such_keywords():
    flags = {"env_id": "MountainCarContinuous-v0", "dt": 0.1, "horizon": 150.0}
    problem = make_problem(ct_core.CommonArgs(**flags))
    env = problem.make_env()
    env.reset(seed=0)
    ends = [env.step(np.zeros(1))[3] for _ in range(1500)]  # beyond its usual limit of 999
    assert (problem.dt, problem.steps, ends.index(True)) == (0.1, 1500, 1499)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--env-id", "MountainCarContinuous-v0"), "(--dt)"),
        (("--env-id", "Pendulum-v1", "--dt", 0.01), "its own dt = 0.05"),
        (("--env-id", "Pendulum-v1", "--u-max", 1), "no keyword 'u_max'"),
        (("--env-id", "CartPole-v1", "--dt", 0.02), "must be a Box"),
    ],
)
def test_an_env_that_does_not_fit_gets_one_line(command, tmp_path, flags, message):
    status, _, error = command(*flags, agent=ct_q_learning)
    assert (status, error.count("\n"), message in error) == (2, 1, True)
    assert not (tmp_path / "runs").exists()


class Slide(gym.Env):
    """ds = a dt from a uniform start, with cost s^2. Each subclass has one author's habit."""

    dt, bound = 0.05, np.inf

    def __init__(self):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gym.spaces.Box(-self.bound, self.bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s = self.np_random.uniform(-1, 1, 1)
        return self.s.astype(np.float32), {}

    def step(self, action):
        reward, self.s = -(self.s.item() ** 2) * self.dt, self.s + action * self.dt
        return self.s.astype(np.float32), reward, False, False, {}


class LargestBounds(Slide):
    bound = np.finfo(np.float32).max


class ArrayReward(Slide):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, np.array([reward]), *rest


class Temperature(Slide):
    T = 0.0


class GlobalNoise(Slide):
    def step(self, action):
        return super().step(action + np.random.normal() + random.random())  # noqa: NPY002


class NoOptions(Slide):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class Breaks(Slide):
    def step(self, action):
        if abs(self.s) > 0.5:
            raise RuntimeError("the solver lost its licence")
        return super().step(action)


@pytest.fixture
def run_on(command, tmp_path):
    """Trains on an env's class: the status, the error, and the returns of the training episodes."""

    def run(cls, *flags, agent=ct_ac_martingale):
        gym.register("Theirs-v0", cls, max_episode_steps=8, disable_env_checker=True)
        flags += "--env-id", "Theirs-v0", *SHORT[2:], "--eval-episodes", 2
        flags += ("--gradient-steps", 2) * (agent is ct_q_learning)
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        status, _, error = command(*flags, agent=agent)
        del gym.registry["Theirs-v0"]
        if status:
            return status, error, None
        (run,) = ct_core.load_runs("runs")
        return status, error, [*run.curves["episodic_return"], run.summary["return"]]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ct_ac_martingale, ct_q_learning])
def test_an_authors_habits_change_no_result(run_on, agent):
    plain = run_on(Slide, agent=agent)
    assert plain[0] == 0
    for cls in (LargestBounds, ArrayReward, Temperature):
        assert run_on(cls, agent=agent)[2] == plain[2]
    assert run_on(Temperature, "--horizon", 0.4, agent=agent)[2] == plain[2]


def test_an_env_that_draws_from_global_generators_repeats_with_its_seed(run_on):
    first = run_on(GlobalNoise)[2]
    assert run_on(GlobalNoise)[2] == first != run_on(GlobalNoise, "--seed", 2)[2]


@pytest.mark.parametrize(("cls", "cause"), [(NoOptions, "'options'"), (Breaks, "lost its licence")])
def test_an_envs_own_error_is_one_line_and_bad_input(run_on, cls, cause):
    status, error, _ = run_on(cls)
    last_line = error.splitlines()[-1]
    assert (status, last_line.startswith("error: "), cause in last_line) == (2, True, True)


@pytest.mark.skipif(not hasattr(gym.wrappers, "RepeatAction"), reason="needs a newer Gymnasium")
@pytest.mark.parametrize("dt", [None, 0.2])
def test_a_repeated_action_makes_a_longer_step(dt):
    gym.register("Slow-v0", lambda: gym.wrappers.RepeatAction(gym.make("Pendulum-v1"), 4))
    problem = make_problem(ct_core.CommonArgs(env_id="Slow-v0", dt=dt))
    del gym.registry["Slow-v0"]
    assert (problem.dt, problem.steps) == (0.2, 50)


class Thrifty(gym.Env):
    """Its spaces are matrices, it ends at random, and each step reuses the last one's arrays."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2, 2), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2, 2))
    dt = 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros((2, 2))
        self.info = {"state": self.state, "word": "text"}
        return self.state, {}

    def step(self, action):
        self.state += action
        return self.state, self.state[:1, 0], self.np_random.random() < 0.2, False, self.info


def test_a_batch_gives_what_each_adapted_copy_gives_alone(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Thrifty-v0", Thrifty, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    problem = make_problem(ct_core.CommonArgs(env_id=spec.id, horizon=3, exploration_noise=0.4))
    envs = ct_core.EnvBatch(problem, [5], 8, torch.device("cpu"))
    actions = torch.randn(6, 1, 8, 4, generator=torch.Generator().manual_seed(0))
    envs.reset()
    states, _, infos = zip(*map(envs.step, actions), strict=True)
    assert (envs.terminated.any(), envs.truncated.any()) == (True, True)
    assert infos[0]["word"].tolist() == ["text"] * 8
    recorded = envs.rewards()[..., None], *map(envs.info, ("exploration_noise", "time", "state"))
    for row, seed in enumerate(ct_core.support.episode_seeds([5], 0, 8, 0)):
        env = problem.make_training_env()
        env.reset(seed=seed)
        for step, action in enumerate(actions[:, 0, row].numpy()):
            state, reward, terminated, truncated, info = env.step(action)
            expected = [reward, *info["exploration_noise"], info["time"], *state]
            assert torch.cat([x[0, row, step] for x in recorded]).tolist() == pytest.approx(
                expected
            )
            assert states[step][0, row].tolist() == pytest.approx(state)
            if terminated or truncated:
                break
        assert (envs.played()[0, row].sum(), envs.truncated[0, row]) == (step + 1, truncated)
