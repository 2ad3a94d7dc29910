"""What Gymnasium's own tools expect of an env, and assignments to one that is already made."""

import copy
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from custom_envs import ControlAffineEnv, ControlAffineVectorEnv, LQRdEnv, optimal_control


def noise_of(envs):
    envs.reset(seed=0)
    return envs.step(np.zeros(envs.action_space.shape))[-1]["exploration_noise"]


@pytest.mark.parametrize("name", ["dt", "T", "u_max", "substeps", "state_dim", "observe_time"])
def test_a_setting_that_the_spaces_depend_on_is_refused_by_name(name):
    env, native = gym.make("LQRd-v1"), gym.make_vec("LQRd-v1", 2)
    sync = gym.make_vec("LQRd-v1", 2, vectorization_mode="sync")
    before = env.get_wrapper_attr(name)
    for assign in (env.set_wrapper_attr, sync.set_attr, lambda *pair: setattr(native, *pair)):
        with pytest.raises(AttributeError, match=f"^{name} cannot change"):
            assign(name, 3)
        assign(name, before)
    assert env.get_wrapper_attr(name) == getattr(native, name) == before


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_the_exploration_noise_can_be_changed_on_a_vector_env(mode):
    envs = gym.make_vec("LQRd-v1", 2, vectorization_mode=mode)
    envs.set_attr("exp_noise", 0.7) if mode == "sync" else setattr(envs, "exp_noise", 0.7)
    made_so = gym.make_vec("LQRd-v1", 2, exp_noise=0.7)
    assert (noise_of(envs) == noise_of(made_so)).all()
    changed = envs.envs[0] if mode == "sync" else envs
    assert optimal_control(changed).expected_return == optimal_control(made_so).expected_return


def test_an_assignment_is_checked_as_a_keyword_is():
    env = LQRdEnv(state_dim=2)
    env.x0_mean = 3
    assert env.reset()[0].tolist() == [3, 3]
    with pytest.raises(ValueError, match="exp_noise must be"):
        env.exp_noise = -1


def test_a_subclass_may_still_set_its_horizon_in_its_constructor():
    class Short(LQRdEnv):
        def __init__(self):
            super().__init__(observe_time=True)
            self.T, self.u_max = 0.1, 2

    env = Short()
    assert (env.steps, env.action_space.high.item()) == (5, 2)
    assert env.observation_space.high[-1] == pytest.approx(0.1)


def test_a_replaced_reward_brings_its_own_slope():
    class Linear:
        def reward_rate(self, state, action):
            return 3 * action[:, 0]

    patched = LQRdEnv(R=1)
    patched.reward_rate = Linear().reward_rate
    for env in (patched, type("Mixed", (Linear, LQRdEnv), {})(R=1)):
        env.reset()
        assert env.step([1.0])[-1]["reward_action_gradient"] == pytest.approx([3])


def test_the_vector_envs_generators_are_those_in_use():
    native, sync = (
        gym.make_vec("LQRd-v1", 3, vectorization_mode=mode, x0_std=1)
        for mode in ("vector_entry_point", "sync")
    )
    for envs in (native, sync):
        envs.reset(seed=[4, 9, 2])
        assert envs.np_random_seed == (4, 9, 2)
        envs.np_random[1].random()
    assert (native.reset()[0] == sync.reset()[0]).all()
    assert gym.make_vec("LQRd-v1", 3, seed=5).np_random_seed == (5, 6, 7)
    assert gym.make("LQRd-v1", seed=5).np_random_seed == 5

    unseeded = gym.make_vec("LQRd-v1", 3, x0_std=1)
    assert (unseeded.reset()[0] == native.reset(seed=list(unseeded.np_random_seed))[0]).all()


def test_gymnasiums_time_wrapper_works_under_a_limit_and_the_spec_sets_none():
    limited = gym.make("LQRd-v1", T=0.5, max_episode_steps=25)
    timed = gym.wrappers.TimeAwareObservation(limited, normalize_time=True)
    timed.reset(seed=0)
    ends = [timed.step(np.zeros(1)) for _ in range(25)]
    assert (ends[-1][0][-1], ends[-1][2]) == (1, True)

    env = gym.make("LQRd-v1", T=0.5)
    assert (type(env.spec), env.spec.max_episode_steps) == (EnvSpec, None)
    longer = gym.make(env.spec, T=2)
    longer.reset()
    assert not any(longer.step(np.zeros(1))[3] for _ in range(100))
    for twin in (EnvSpec.from_json(env.spec.to_json()), pickle.loads(pickle.dumps(env.spec))):
        assert twin == env.spec == copy.deepcopy(env).spec


def test_no_env_shares_its_metadata():
    # Gymnasium 1.1 to 1.3 write the autoreset mode into the first copy's.
    LQRdEnv().metadata["autoreset_mode"] = gym.make_vec("LQRd-v1", 1).metadata["x"] = None
    assert "autoreset_mode" not in ControlAffineEnv.metadata
    assert "x" not in ControlAffineVectorEnv.metadata


def test_a_failed_constructor_leaves_an_env_that_can_be_closed(monkeypatch):
    # Gymnasium 1.1 to 1.3 close a vector env when it is collected.
    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    envs = ControlAffineVectorEnv.__new__(ControlAffineVectorEnv)
    with pytest.raises(ValueError, match="num_envs"):
        envs.__init__(LQRdEnv(), 0)
    envs.close()
    del envs
    assert not complaints
