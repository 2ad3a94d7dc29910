import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from custom_envs import ControlAffineVectorEnv, DivergenceError


def native_and_sync(num_envs, **keywords):
    native = gym.make_vec("LQRd-v1", num_envs, **keywords)
    assert isinstance(native, ControlAffineVectorEnv)
    return native, gym.make_vec("LQRd-v1", num_envs, vectorization_mode="sync", **keywords)


def assert_identical(native, sync):
    *arrays, info = native
    *expected_arrays, expected_info = sync
    assert info.keys() == expected_info.keys()
    expected_arrays += [expected_info[key] for key in info]
    for array, expected in zip([*arrays, *info.values()], expected_arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


@given(
    d=st.integers(1, 9),
    m=st.integers(1, 5),
    num_envs=st.integers(1, 5),
    exploration=st.sampled_from(["white", "merged", "wiener"]),
    observe_time=st.booleans(),
    limit=st.sampled_from([None, 2, 4]),
    seed=st.integers(0, 2**64),
)
def test_the_vector_env_equals_the_single_envs(
    d, m, num_envs, exploration, observe_time, limit, seed
):
    rng = np.random.default_rng(seed)
    Q, Qf, R = (root @ root.T for root in (rng.normal(size=(n, n)) for n in (d, d, m)))
    native, sync = native_and_sync(
        num_envs,
        A=rng.normal(size=(d, d)),
        B=rng.normal(size=(d, m)),
        Sigma=rng.normal(size=(d, d)),
        **{"Q": Q, "Qf": Qf, "R": R, "x0_std": 1, "u_max": 1, "T": 0.08},
        **{"exploration": exploration, "observe_time": observe_time, "max_episode_steps": limit},
    )
    assert (native.observation_space, native.action_space) == (
        sync.observation_space,
        sync.action_space,
    )
    assert_identical(native.reset(seed=seed), sync.reset(seed=seed))
    for step in range(16):  # through several autoresets
        if step == 6:  # from here on, the copies end at different steps
            mask = np.arange(num_envs) % 2 == 0
            assert_identical(*(envs.reset(options={"reset_mask": mask}) for envs in (native, sync)))
        actions = rng.normal(size=(num_envs, m))
        assert_identical(native.step(actions), sync.step(actions))


def test_they_agree_across_blocks_of_noise_and_with_a_list_of_seeds():
    native, sync = native_and_sync(2, state_dim=100, max_episode_steps=45)  # blocks of 20 steps
    assert_identical(native.reset(seed=[9, 2]), sync.reset(seed=[9, 2]))
    for _ in range(70):
        assert_identical(native.step(np.ones((2, 100))), sync.step(np.ones((2, 100))))
    assert_identical(native.reset(seed=[None, 5]), sync.reset(seed=[None, 5]))
    assert_identical(native.step(np.ones((2, 100))), sync.step(np.ones((2, 100))))


def test_a_constructor_seed_gives_each_copy_its_own_repeatable_path():
    def first_steps(reset_seed=None, **keywords):
        envs = gym.make_vec("LQRd-v1", 4, **keywords)
        envs.reset(seed=reset_seed)
        return envs.step(np.zeros((4, 1)))[0][:, 0].tolist()

    assert len(set(first_steps(seed=7))) == 4
    assert first_steps(seed=7) == first_steps(seed=7) == first_steps(reset_seed=7)
    assert first_steps() != first_steps()


def test_a_time_limit_truncates_and_the_next_step_restarts():
    envs = gym.make_vec("LQRd-v1", 2, max_episode_steps=10)
    envs.reset(seed=0)
    steps = [envs.step(np.zeros((2, 1))) for _ in range(11)]
    assert [step[3].all() for step in steps] == [False] * 9 + [True, False]
    assert not any(step[2].any() for step in steps)
    assert (steps[10][0].tolist(), steps[10][1].tolist()) == ([[1], [1]], [0, 0])


def test_gymnasiums_episode_statistics_work_on_it():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("LQRd-v1", 3, T=0.1))
    envs.reset(seed=0)
    steps = [envs.step(np.zeros((3, 1))) for _ in range(5)]
    assert steps[-1][4]["episode"]["r"] == pytest.approx(sum(step[1] for step in steps))


def test_one_start_for_all_or_one_for_each():
    envs = gym.make_vec("LQRd-v1", 2, state_dim=2)
    assert envs.reset(options={"state": [3, 4]})[0].tolist() == [[3, 4], [3, 4]]
    assert envs.reset(options={"state": [[1, 2], [3, 4]]})[0].tolist() == [[1, 2], [3, 4]]


def test_an_error_in_one_copy_leaves_all_of_them_as_they_were():
    envs, twin = (gym.make_vec("LQRd-v1", 3, u_max=np.inf, seed=0) for _ in range(2))
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(np.zeros((3, 1)))
    envs.reset()
    twin.reset()
    with pytest.raises(ValueError, match="NaN"):
        envs.step([[0], [np.nan], [0]])
    with pytest.raises(ValueError, match=r"shape \(3, 1\)"):
        envs.step(np.zeros(3))
    with pytest.raises(ValueError, match="3 seeds"):
        envs.reset(seed=[1, 2])
    with pytest.raises(DivergenceError) as error:
        envs.step([[0], [1e60], [0]])
    assert error.value.copies == [1]
    assert_identical(envs.step(np.ones((3, 1))), twin.step(np.ones((3, 1))))


@pytest.mark.parametrize("num_envs", [0, 10**12])
def test_an_impossible_number_of_copies_is_refused(num_envs):
    with pytest.raises(ValueError, match="num_envs"):
        gym.make_vec("LQRd-v1", num_envs)
