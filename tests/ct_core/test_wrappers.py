"""Under any of Gymnasium's wrappers a policy is the same everywhere, or the wrapper is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers

import ct_core
import ct_td3
from ct_core.envs import make_problem
from ct_core.support import evaluation_seed

ARGUMENTS = {
    "Autoreset": (),
    "ClipAction": (),
    "ClipReward": (-5.0, 0),
    "DelayObservation": (2,),
    "DiscretizeAction": (3,),
    "DiscretizeObservation": (3,),
    "DtypeObservation": (np.float64,),
    "FlattenObservation": (),
    "FrameStackObservation": (2,),
    "MaxAndSkipObservation": (2,),
    "NormalizeObservation": (),
    "NormalizeReward": (),
    "OrderEnforcing": (),
    "PassiveEnvChecker": (),
    "RecordEpisodeStatistics": (),
    "RepeatAction": (2,),
    "RescaleAction": (np.float32(0), np.float32(1)),
    "RescaleObservation": (np.float32(0), np.float32(1)),
    "ReshapeObservation": ((3, 1),),
    "StickyAction": (0.3,),
    "TimeAwareObservation": (),
    "TimeLimit": (6,),
    "TransformAction": (np.negative, None),
    "TransformObservation": (np.tanh, None),
    "TransformReward": (np.tanh,),
}
REFUSED = {"DiscretizeAction", "DiscretizeObservation", "NormalizeObservation", "NormalizeReward"}
# For pictures, for dicts, and for other libraries' arrays.
NOT_FOR_A_PLANT = {
    *("AddRenderObservation", "AddWhiteNoise", "AtariPreprocessing", "GrayscaleObservation"),
    *("HumanRendering", "ObstructView", "RecordVideo", "RenderCollection", "ResizeObservation"),
    *("FilterObservation", "ArrayConversion", "JaxToNumpy", "JaxToTorch", "NumpyToTorch", "vector"),
}
SMALL = {"env_id": "Wrapped-v0", "width": 8, "eval_episodes": 2, "score_episodes": 0, "probes": 0}


@pytest.fixture
def wrapped(monkeypatch):
    def register(wrap, env_id="Pendulum-v1"):
        spec = gym.envs.registration.EnvSpec(
            "Wrapped-v0", lambda: wrap(gym.make(env_id, max_episode_steps=8))
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)

    return register


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(wrappers.__all__) - NOT_FOR_A_PLANT))
def test_one_policy_in_training_evaluation_resume_and_export(name, wrapped, ticks, tmp_path):
    wrapped(lambda env: getattr(wrappers, name)(env, *ARGUMENTS[name]))
    if name in REFUSED:
        with pytest.raises(ct_core.BadInputError, match=f"wrapper {name}"):
            ct_td3.train(ct_td3.Args(**SMALL))
        assert not (tmp_path / "runs").exists()
        return

    flags = SMALL | {"keep_best": False}  # or it might be the zero policy
    (whole,), (run,) = (ct_td3.train(ct_td3.Args(**flags, episodes=count)) for count in (52, 44))
    (run,) = ct_td3.train(ct_td3.Args(resume=[run.folder], episodes=52))
    np.testing.assert_equal(run.curves, whole.curves)
    assert ticks("export", run.folder, "--out", "policy.pt2")[0] == 0
    controller = torch.export.load("policy.pt2").module()

    env, total = gym.make("Wrapped-v0"), 0.0
    for episode in range(2):
        state, is_over = env.reset(seed=evaluation_seed(1) + episode)[0], False
        while not is_over:
            action = controller(torch.tensor(state).float().reshape(1, -1), torch.zeros(1))
            state, reward, _, is_over, _ = env.step(action[0].numpy())
            total += reward / 2
    assert total == pytest.approx(whole.summary["undiscounted_return"], rel=1e-5)
    assert total != pytest.approx(whole.summary["zero_policy_undiscounted"], rel=1e-5)


class Largest(gym.ObservationWrapper):
    """Scales by the largest reading so far."""

    size = 1e-9

    def observation(self, observation):
        self.size = max(self.size, np.abs(observation).max())
        return observation / np.float32(self.size)


def with_noise(generator):
    def wrap(env):
        rng = generator()
        return wrappers.TransformObservation(env, lambda s: s + np.float32(rng.normal()), None)

    return wrap


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("wrap", "env_id", "culprit"),
    [
        (lambda env: wrappers.ClipAction(Largest(env)), "Pendulum-v1", "Largest"),
        (wrappers.NormalizeObservation, "LQRd-v1", "NormalizeObservation"),
        (wrappers.MaxAndSkipObservation, "LQRd-v1", "MaxAndSkipObservation"),
        (lambda env: wrappers.FrameStackObservation(env, 2), "LQRd-v1", "FrameStackObservation"),
        (frozen, "Pendulum-v1", None),
        (with_noise(np.random.default_rng), "Pendulum-v1", None),
        (with_noise(lambda: np.random.default_rng(0)), "Pendulum-v1", None),
    ],
)
def test_a_wrapper_is_refused_for_what_it_does(wrap, env_id, culprit, wrapped, command):
    wrapped(wrap, env_id)
    flags = "--env-id", "Wrapped-v0", "--episodes", 4, "--width", 8, "--eval-episodes", 2
    status, _, error = command(*flags, agent=ct_td3)
    assert (status, f"wrapper {culprit}" in error) == ((2, True) if culprit else (0, False))


@pytest.mark.parametrize(
    ("wrap", "dt", "steps"),
    [(wrappers.MaxAndSkipObservation, 0.2, 2), (lambda e: wrappers.StickyAction(e, 0.5), 0.05, 8)],
)
def test_a_step_takes_as_long_as_its_repeats(wrap, dt, steps, wrapped):
    wrapped(wrap)
    problem = make_problem(ct_core.CommonArgs(env_id="Wrapped-v0"))
    assert (problem.dt, problem.steps) == (dt, steps)


def test_a_sticky_action_sticks_although_the_agent_reuses_its_tensor(wrapped):
    wrapped(lambda env: wrappers.StickyAction(env, 1 - 1e-9), "LQRd-v1")
    problem = make_problem(ct_core.CommonArgs(env_id="Wrapped-v0"))
    envs = ct_core.EnvBatch(problem, [1], 1, torch.device("cpu"))
    action = torch.zeros(1, 1, 1)
    envs.reset()
    before = envs.advance(action)
    assert envs.advance(action.fill_(20)) == pytest.approx(before, abs=0.1)  # 20 would add 0.4
