import sys

import gymnasium as gym
import numpy as np
import pytest
from moviepy import ImageSequenceClip, VideoFileClip

from ct_core import load_policy
from ct_core.record import video
from ct_core.support import evaluation_seed


def frames(file):
    with VideoFileClip(file) as clip:
        return np.array(list(clip.iter_frames()), float)


@pytest.mark.slow
def test_videos_show_the_policy_and_change_no_training(train, read_metrics):
    flags = {"episodes": 12, "horizon": 0.1, "num_seeds": 2, "alpha_actor": 20.0}
    filmed, plain = train(capture_video=True, **flags)[1], train(**flags)[1]
    assert read_metrics(filmed.folder) == read_metrics(plain.folder)
    names = {file.name for file in (filmed.folder / "videos").iterdir()}
    assert names == {"episode-0.mp4", "episode-10.mp4", "episode-12.mp4"}

    env, policy = gym.make("LQRd-v1", T=0.1, render_mode="rgb_array"), load_policy(filmed.folder)
    state, _ = env.reset(seed=evaluation_seed(2))
    for _ in range(5):
        state, *_ = env.step(policy(state[None], 0)[0])
    first, last = (frames(filmed.folder / "videos" / f"episode-{n}.mp4") for n in (0, 12))
    assert len(last) == 6
    # The codec blurs a little; another policy moves whole lines.
    misses = [(np.abs(clip[-1] - env.render()) > 100).sum() for clip in (last, first)]
    assert misses[0] < misses[1] / 20


def test_a_long_episode_skips_steps(train, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAMES", 5)
    folder = train(capture_video=True, episodes=1)[0].folder
    assert len(frames(folder / "videos" / "episode-1.mp4")) == 6


@pytest.mark.slow
def test_an_overflow_ends_the_video_early(train):
    (result,) = train(capture_video=True, env_kwargs={"A": 1e15, "B": 0}, integrator="euler")
    assert result.summary["status"] == "diverged"
    assert len(frames(result.folder / "videos" / "episode-0.mp4")) == 3


def test_training_outlasts_a_failing_encoder(train, monkeypatch, capsys):
    def fail(*_, **__):
        raise OSError("Broken pipe")

    monkeypatch.setattr(ImageSequenceClip, "write_videofile", fail)
    assert train(capture_video=True, horizon=0.04)[0].summary["status"] == "finished"
    assert "No video of seed 1: Broken pipe" in capsys.readouterr().out


@pytest.mark.parametrize("library", ["moviepy", "matplotlib"])
def test_a_missing_library_names_the_install_command(command, monkeypatch, tmp_path, library):
    monkeypatch.setitem(sys.modules, library, None)
    status, _, error = command("--capture-video")
    assert status == 2
    assert error.startswith(f"error: --capture-video: recording needs {library}")
    assert 'pip install -c constraints.txt -e ".[render]"' in error
    assert not (tmp_path / "runs").exists()
