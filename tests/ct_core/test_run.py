"""What a run leaves behind, and how its seeds relate."""

import json
import math
import time
from dataclasses import dataclass, fields
from importlib.metadata import version
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
import custom_envs
from ct_ac_linearized import NETWORKS, Args, rollout, update
from ct_core import scoring
from ct_core.support import evaluation_seed, kernel_threads
from ct_core.support.seeding import episode_seed


def strict_json(file):
    return json.loads(file.read_text(), parse_constant=pytest.fail)


def test_three_episodes_are_logged_at_their_last_steps(train, read_events, read_metrics):
    (result,) = train(episodes=3)
    events, rows = read_events(result.folder), read_metrics(result.folder)
    returns = events.Scalars("charts/episodic_return")
    assert [event.step for event in returns] == [50, 100, 150]
    assert [event.value for event in returns] == [np.float32(r["episodic_return"]) for r in rows]
    assert [(row["episode"], row["gradient_time"]) for row in rows] == [
        (episode, episode / 8) for episode in (1, 2, 3)
    ]
    assert events.Scalars("charts/episodic_length")[-1].value == 50


def test_each_update_sees_one_whole_episode_and_no_dummy_step(small_args, read_metrics):
    episodes = []
    with ct_core.Run(small_args(seed=5, learning_rate=0.0), "test", networks=NETWORKS) as run:
        while run.training:
            with run.next_update():
                episodes.append(rollout(run.envs, run.actor))
                run.log()
        (result,) = run.finish()

    policy, env = ct_core.nets.as_function(run.actor, 1, "cpu"), gym.make("LQRd-v1")
    for index, (episode, row) in enumerate(zip(episodes, read_metrics(result.folder), strict=True)):
        entropy = np.random.SeedSequence([5, index, 0]).generate_state(1, np.uint64)
        states, rewards = [env.reset(seed=entropy.item())[0]], []
        for _ in range(50):
            state, reward, *_ = env.step(policy(states[-1][None], 0)[0])
            states.append(state)
            rewards.append(reward)
        assert np.array_equal(episode.states[0], states[:-1])
        assert episode.reward_rates[0].numpy() * 0.02 == pytest.approx(rewards, rel=1e-6)
        discounted = np.exp(-0.002 * np.arange(50)) @ rewards
        assert row["discounted_return"] == pytest.approx(discounted, rel=1e-14)
        assert row["episodic_return"] == pytest.approx(sum(rewards), rel=1e-14)


def test_the_other_charts_come_at_the_first_hundred_updates_every_tenth_and_the_last(
    train, read_events, read_metrics
):
    (result,) = train(episodes=125)
    events, rows = read_events(result.folder), read_metrics(result.folder)
    for name in ("episodic_length", "SPS", "gradient_time", "score", "optimal_return"):
        updates = [event.step / 50 for event in events.Scalars(f"charts/{name}")]
        assert updates == [*range(1, 101), 110, 120, 125]
    assert events.Scalars("losses/td_error")[9].value == pytest.approx(rows[9]["td_error"])
    score = (rows[9]["discounted_return"] + 308.1) / (308.1 - 13.93)
    assert events.Scalars("charts/score")[9].value == pytest.approx(score, abs=0.02)


def test_config_and_summary(train):
    (result,) = train(seed=4, u_max=math.inf, env_kwargs={"A": np.array([-1.0, 2.0])})
    config = strict_json(result.folder / "config.json")
    assert {field.name for field in fields(Args)} < config.keys()
    assert (config["format_version"], config["seed"], config["alpha_actor"]) == (4, 4, 0.125)
    assert config["versions"]["torch"] == version("torch")
    env = gym.make(config["env_id"], **config["env_keywords"]).unwrapped
    assert (env.A.tolist(), env.u_max, env.dt) == ([[-1, 0], [0, 2]], math.inf, 0.02)

    summary = strict_json(result.folder / "summary.json")
    assert summary == {"format_version": 4, **result.summary}
    assert (summary["seed"], summary["status"], summary["episodes"]) == (4, "finished", 3)
    J, best, zero = (summary[key] for key in ("return", "optimal_return", "zero_policy_return"))
    assert best == custom_envs.optimal_control(env).expected_return
    assert (summary["score"], summary["cost_ratio"]) == ((J - zero) / (best - zero), J / best)


def test_the_reported_return_is_that_of_the_stored_policy(train):
    keywords = {"x0_std": 0.3}
    (result,) = train(episodes=150, eval_episodes=1000, env_kwargs=keywords)
    policy = ct_core.load_policy(result.folder)
    plain = custom_envs.evaluate_policy(gym.make("LQRd-v1", **keywords), policy, episodes=20_000)
    error = math.hypot(plain.standard_error, result.summary["return_standard_error"])
    assert abs(result.summary["return"] - plain.mean) < 3 * error
    # The control variate is worth more than twenty times the episodes here.
    assert result.summary["return_standard_error"] < plain.standard_error


def test_a_flag_beats_the_env_keywords(train):
    (result,) = train(dt=0.1, env_kwargs={"dt": 0.5, "T": 2})
    keywords = strict_json(result.folder / "config.json")["env_keywords"]
    assert (keywords["dt"], keywords["T"]) == (0.1, 2)


def test_an_observed_time_changes_nothing(train, read_metrics):
    plain, timed = (train(env_kwargs={"observe_time": flag})[0] for flag in (False, True))
    assert read_metrics(plain.folder) == read_metrics(timed.folder)
    assert plain.summary["return"] == timed.summary["return"]


@pytest.mark.slow
@pytest.mark.parametrize("data_dim", [1, 9])
def test_a_seed_runs_the_same_alone_and_in_a_batch(train, read_metrics, data_dim):
    batch = train(seed=1, num_seeds=3, episodes=10, data_dim=data_dim)
    (alone,) = train(seed=3, episodes=10, data_dim=data_dim)
    assert [result.summary["seed"] for result in batch] == [1, 2, 3]
    assert read_metrics(batch[2].folder) == read_metrics(alone.folder)
    assert read_metrics(batch[1].folder) != read_metrics(alone.folder)
    assert batch[2].summary["return"] == alone.summary["return"]


def test_no_noise_is_shared_with_several_episodes_per_update(small_args, read_events):
    @dataclass
    class FourAtOnce(Args):
        @property
        def episodes_per_update(self):
            return 4

    noises = []
    args = FourAtOnce(**vars(small_args(num_seeds=2, episodes=10)))
    with ct_core.Run(args, "test", networks=NETWORKS) as run:
        while run.training:
            with run.next_update():
                assert run.envs.reset().shape == (2, 4, 1)
                for _ in run.envs.times:
                    noises += run.envs.step(torch.zeros(2, 4, 1))[2]["exploration_noise"].flat
                run.log()
        results = run.finish()
    assert len(set(noises)) == len(noises) == 2 * 12 * 50
    assert [result.summary["episodes"] for result in results] == [12, 12]  # whole updates
    steps = [
        event.step for event in read_events(results[0].folder).Scalars("charts/episodic_return")
    ]
    assert steps == [200, 400, 600]
    assert evaluation_seed(1) != episode_seed(1, 0, 0)


def test_two_runs_in_the_same_second_get_two_folders(train, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "20260101-000000")
    first, second = (train(episodes=episodes)[0].folder for episodes in (1, 2))
    assert first != second
    assert [strict_json(folder / "summary.json")["episodes"] for folder in (first, second)] == [
        1,
        2,
    ]


def test_a_users_text_stays_text(command, tmp_path, read_events):
    name = "../../[/bold] a|b <i>*Infinity*</i>\n" + "é" * 300
    flags = ("--width", 8, "--episodes", 1, "--exp-name", name, "--runs-dir", "[red]my runs")
    status, out, _ = command(*flags, "--env-id", "custom_envs:LQRd-v1")
    (folder,) = (tmp_path / "[red]my runs").iterdir()
    assert status == 0
    assert f"[red]my runs/{folder.name}" in out
    assert folder.name.startswith("LQRd-v1__bold-a-b-i-Infinity-i-é")
    assert strict_json(folder / "config.json")["exp_name"] == name

    from tensorboard.plugin_util import markdown_to_safe_html

    (event,) = read_events(folder).Tensors("hyperparameters/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert "<td>../../[/bold] a|b &lt;i&gt;*Infinity*&lt;/i&gt;" in html_entities_as_text(page)
    assert "<td>width</td>\n<td>8</td>" in page


def html_entities_as_text(page):
    """Decode numeric references, but keep < and > apart from real tags."""
    for character in "[]|*":
        page = page.replace(f"&#{ord(character)};", character)
    return page.replace("&#60;", "&lt;").replace("&#62;", "&gt;")


def test_the_oracle_only_reports(train, read_metrics, monkeypatch, capsys):
    (scored,) = train()

    def refuse(env, beta):
        raise custom_envs.NoOracleError("none today")

    monkeypatch.setattr(scoring, "optimal_control", refuse)
    (unscored,) = train()
    assert "none today" in capsys.readouterr().out
    assert read_metrics(unscored.folder) == read_metrics(scored.folder)
    assert unscored.summary["return"] == pytest.approx(scored.summary["return"], rel=0.01)
    assert [unscored.summary[key] for key in ("optimal_return", "score", "cost_ratio")] == [
        None
    ] * 3


@pytest.mark.parametrize("keywords", [{"Q": 0}, {"B": 0}, {"B": 0, "Sigma": 0}])
def test_there_is_no_score_where_control_cannot_help(train, keywords):
    assert train(env_kwargs=keywords)[0].summary["score"] is None


def test_an_optimum_that_is_only_a_bound_is_called_one(train, capsys):
    (result,) = train(env_kwargs={"A": [[0, 1, 0], [0, 0, 1], [0, 0, 0]], "B": [0, 0, 1]})
    assert (result.summary["oracle_exact"], result.summary["oracle_kind"]) == (False, "upper_bound")
    assert "The yardstick is an upper bound" in capsys.readouterr().out


def test_the_oracle_is_computed_once_for_a_batch_of_seeds(train, monkeypatch):
    spy = Mock(wraps=scoring.optimal_control)
    monkeypatch.setattr(scoring, "optimal_control", spy)
    results = train(env_id="DoubleWell-v0", integrator="euler", num_seeds=3)
    assert spy.call_count == 1
    for result in results:
        assert result.summary["optimal_return"] == pytest.approx(-2.068, abs=0.001)
    keywords = json.loads((results[0].folder / "config.json").read_text())["env_keywords"]
    assert (keywords["k"], keywords["u_max"], keywords["x0_mean"]) == (1, 10, [-1])


@pytest.mark.slow
def test_a_coarse_optimum_is_called_one(train, capsys):
    (result,) = train(env_id="StochasticPendulum-v0", horizon=2)
    assert "The yardstick is numerical, and may be off by" in capsys.readouterr().out
    assert result.summary["cost_ratio"] is None  # its rewards have either sign


def test_the_thread_limit_holds_in_a_run_and_ends_with_it(small_args):
    with ct_core.support.thread_limit(2):
        before = torch.get_num_threads(), kernel_threads()
        with ct_core.Run(small_args(threads=1, num_seeds=2), "test", networks=NETWORKS):
            assert (torch.get_num_threads(), kernel_threads()) == (1, 1)
        assert (torch.get_num_threads(), kernel_threads()) == before


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("poison", [math.nan, 1e30])
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_a_diverging_seed_leaves_the_others_unharmed(
    small_args, train, read_metrics, read_weights, backend, poison, role
):
    flags = {"num_seeds": 3, "episodes": 9, "u_max": math.inf, "backend": backend}
    with ct_core.Run(small_args(checkpoint_seconds=0.0, **flags), "test", networks=NETWORKS) as run:
        while run.training:
            with run.next_update():
                if run.envs.update == 4 and len(run.actor.head) == 3:
                    getattr(run, role).displacement.data[1] = poison * 1e8
                delta = update(run.actor, run.critic, rollout(run.envs, run.actor), run.args)
                run.log(td_error=delta.abs())
        results = run.finish()

    assert [result.summary["status"] for result in results] == ["finished", "diverged", "finished"]
    assert (results[1].summary["episodes"], results[1].summary["return"]) == (4, None)
    assert all(weights.isfinite().all() for weights in read_weights(results[1].folder).values())
    for result, healthy, rows in zip(results, train(**flags), (9, 4, 9), strict=True):
        expected = [pytest.approx(row, rel=1e-5) for row in read_metrics(healthy.folder)[:rows]]
        assert read_metrics(result.folder) == expected


def test_an_error_in_the_agent_loses_no_row(small_args, read_metrics, tmp_path):
    def train_until_a_bug():
        with ct_core.Run(small_args(), "test", networks=NETWORKS) as run:
            while run.training:
                with run.next_update():
                    rollout(run.envs, run.actor)
                    run.log(inverse=torch.tensor([1 / (2 - run.envs.update)]))

    with pytest.raises(ZeroDivisionError):
        train_until_a_bug()
    (folder,) = (tmp_path / "runs").iterdir()
    assert [row["inverse"] for row in read_metrics(folder)] == [0.5, 1]
