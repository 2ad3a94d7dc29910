import pickle
import sys

import gymnasium as gym
import numpy as np
import pygame
import pytest

from custom_envs import BUILT_IN_SYSTEMS

BODY = (31, 119, 180)  # Matplotlib's tab:blue


def frame_at(state, env_id, **keywords):
    env = gym.make(env_id, render_mode="rgb_array", **keywords)
    env.reset(options={"state": state})
    return env.render()


def body_position(frame):
    """(x, y) in pixels, with y upwards, in the picture on the left."""
    rows, columns = np.nonzero((frame[:, : frame.shape[1] // 2] == BODY).all(axis=2))
    return np.array([columns.mean(), -rows.mean()])


@pytest.mark.parametrize(
    ("env_id", "first", "second", "movement"),
    [
        ("DoubleWell-v0", [-1], [1], [1, 0]),
        ("DoubleWell-v0", [-1], [0], [1, 1]),  # up the barrier
        ("ConverseHJB-v0", [1, -1], [-1, 1], [-1, 1]),
        ("StochasticPendulum-v0", [np.pi, 0], [0, 0], [0, 1]),
        ("StochasticPendulum-v0", [0, 0], [np.pi / 2, 0], [1, -1]),
        ("LQRd-v1", [-1] * 5, [1] * 5, [0, 1]),
    ],
)
def test_the_picture_shows_where_the_state_is(env_id, first, second, movement):
    before, after = (
        body_position(frame_at(state, env_id, state_dim=len(state))) for state in (first, second)
    )
    assert np.sign(np.round((after - before) / 10)).tolist() == movement


@pytest.mark.slow
@pytest.mark.parametrize("env_id", BUILT_IN_SYSTEMS)
def test_a_frame_depends_on_the_episode_alone(env_id):
    watched = gym.make(env_id, render_mode="rgb_array")
    watched.reset(seed=0, options={"state": 3})
    first = watched.render()
    envs = gym.make_vec(env_id, 2, render_mode="rgb_array")
    unwatched = gym.make(env_id)
    watched.reset(seed=1), unwatched.reset(seed=1), envs.reset(seed=0)
    for action in (1.0, -4.0):
        actions = np.full(envs.action_space.shape, action)
        assert watched.step(actions[0])[1] == unwatched.step(actions[0])[1]
        frame = watched.render()
        envs.step(actions)
    assert (frame.shape, frame.dtype) == ((384, 768, 3), np.uint8)
    assert not np.array_equal(frame, first)
    assert np.array_equal(frame, envs.render()[1])
    assert np.array_equal(frame, pickle.loads(pickle.dumps(watched)).render())


def test_the_window_shows_each_step_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown, twin = (gym.make("DoubleWell-v0", render_mode=mode) for mode in ("human", "rgb_array"))
    for env in (shown, twin):
        env.reset(seed=0)
        env.step([5.0])
    assert shown.render() is None
    screen = pygame.surfarray.array3d(pygame.display.get_surface())
    assert np.array_equal(screen.swapaxes(0, 1), twin.render())

    pygame.event.post(pygame.event.Event(pygame.QUIT))
    for _ in range(2):
        assert shown.step([5.0])[1] == twin.step([5.0])[1]
    assert pygame.display.get_surface() is None
    shown.close()


def test_gymnasiums_video_wrapper_works(tmp_path):
    env = gym.make("ConverseHJB-v0", render_mode="rgb_array", T=0.03)
    with gym.wrappers.RecordVideo(env, tmp_path / "videos") as env:
        env.reset()
        for _ in range(3):
            env.step([0.0])
    assert (tmp_path / "videos" / "rl-video-episode-0.mp4").stat().st_size > 1000


@pytest.mark.parametrize(("mode", "library"), [("rgb_array", "matplotlib"), ("human", "pygame")])
def test_a_missing_library_names_the_install_command(mode, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(gym.error.DependencyNotInstalled, match=rf"{library}.*pip install.*render"):
        gym.make("LQRd-v1", render_mode=mode)


def test_too_long_a_recording_is_refused():
    with pytest.raises(ValueError, match=r"render_mode needs .* above the limit"):
        gym.make_vec("LQRd-v1", 1000, render_mode="rgb_array", dt=1e-6)
