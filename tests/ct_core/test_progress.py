"""Scores during training, the CPU clock and its limit."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import ct_core
import custom_envs


@pytest.fixture
def cpu_clock(monkeypatch):
    """A list whose one entry is the process's CPU time."""
    clock = [0.0]
    monkeypatch.setattr("time.process_time", lambda: clock[0])
    return clock


def record(tmp_path, policy, clock, **flags):
    """A loop whose every episode takes one CPU second."""
    args = ct_core.CommonArgs(**{"runs_dir": tmp_path, "eval_episodes": 50} | flags)
    with ct_core.Recorder(args, "loop") as recorder:
        clock[0] += 100
        recorder.follow(lambda s, t: policy(recorder.episodes, s, t))
        while recorder.training:
            clock[0] += 1
            recorder.log(np.zeros(50))
        return recorder.finish()


def test_the_score_follows_the_policy_and_scoring_is_not_timed(tmp_path, cpu_clock):
    optimal = custom_envs.optimal_control(gym.make("LQRd-v1")).policy

    def policy(episodes, s, t):
        cpu_clock[0] += 1000
        return optimal(s, t) * (episodes >= 10)

    run = record(tmp_path, policy, cpu_clock, episodes=100)
    episodes, scores = run.series("score")
    assert episodes.tolist() == [1, 2, 3, 4, 5, 7, 9, 12, 15, 19, *range(24, 100, 5), 100]
    np.testing.assert_allclose(scores[episodes >= 10], 1, atol=1e-6)
    np.testing.assert_allclose(scores[episodes < 10], 0, atol=0.1)
    assert scores[-1] == run.summary["score"]
    assert run.series("score", "cpu_seconds")[0].tolist() == episodes.tolist()
    assert run.series("discounted_return", "step")[0].tolist() == list(range(50, 5001, 50))


def test_the_cpu_limit_ends_training_and_holds_across_a_resume(tmp_path, cpu_clock):
    run = record(tmp_path, lambda _, s, t: -s, cpu_clock, episodes=9, cpu_limit=2.5)
    assert (run.status, run.summary["episodes"]) == ("finished", 3)
    assert "Training ended at --cpu-limit 2.5." in run.summary["notes"]
    run = record(tmp_path, lambda _, s, t: -s, cpu_clock, resume=[run.folder], cpu_limit=5.0)
    assert run.scores["cpu_seconds"].tolist() == [1, 2, 3, 4, 5]


def test_a_batch_shares_its_cpu_time_and_stops_at_the_limit(train, monkeypatch):
    monkeypatch.setattr("time.process_time", itertools.count().__next__)
    runs = train(num_seeds=2, episodes=50, cpu_limit=1.25, score_episodes=0, backend="torch")
    assert [(run.status, run.summary["episodes"]) for run in runs] == [("finished", 3)] * 2
    assert runs[0].summary["score"] is not None


def test_a_policy_that_overflows_scores_worst_and_training_goes_on(tmp_path, cpu_clock):
    run = record(tmp_path, lambda n, s, t: s * (np.nan if n == 2 else -1), cpu_clock, episodes=3)
    assert np.isneginf(run.scores["score"]).tolist() == [False, True, False]


def test_scoring_changes_no_training_and_no_seed_depends_on_its_batch(train, read_metrics):
    (_, second), (alone,) = train(num_seeds=2, episodes=6), train(seed=2, episodes=6)
    (unscored,) = train(seed=2, episodes=6, score_episodes=0)
    assert second.scores["score"].tolist() == alone.scores["score"].tolist()
    assert len(unscored.series("score")[0]) == 1 < len(alone.series("score")[0])
    assert read_metrics(alone.folder) == read_metrics(unscored.folder)


def test_a_damaged_scores_file_is_named(train):
    (run,) = train()
    (run.folder / "scores.csv").write_text("update,score\n1,2\n")
    with pytest.raises(ct_core.BadInputError, match=r"scores\.csv"):
        ct_core.load_runs(run.folder, with_curves=True)


def test_the_cost_ratio_is_measured_during_training(train):
    (run,) = train(episodes=6)
    episodes, ratios = run.series("cost_ratio")
    assert episodes.tolist() == [1, 2, 3, 4, 5, 6]
    assert ratios == pytest.approx(run.series("return")[1] / -13.931, rel=1e-4)
