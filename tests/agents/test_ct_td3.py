import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
import ct_td3 as agent

SMALL = {"width": 8, "minibatch": 8, "replay_ratio": 0.05, "score_episodes": 0}


@pytest.fixture
def train(tmp_path):
    return lambda **flags: agent.train(
        agent.Args(**{"runs_dir": tmp_path, "eval_episodes": 8} | flags)
    )


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("memory", [0.5, 20])
def test_the_noise_has_variance_1_and_the_autocorrelation_of_its_memory(memory):
    noise = agent.coloured_noise((37, 20_000), memory, seeded(0))
    for lag in (0, 1, 30):
        covariance = (noise[36] * noise[36 - lag]).mean().item()
        assert covariance == pytest.approx(math.exp(-lag / memory), abs=0.03)


@pytest.mark.parametrize("memory", [5, 25])
def test_the_response_time_of_an_ornstein_uhlenbeck_state_in_any_units(memory):
    """Its autocorrelation exp(-lag / memory) is a half at memory log 2. A constant is left out."""
    path = agent.coloured_noise((301, 200, 4), memory, seeded(1)).transpose(0, 1)
    states = 350 + path * torch.tensor([1000, 0.01, 0, 1])
    states[..., -1] = torch.arange(301)  # the time
    episodes = agent.Episodes(states, None, None, torch.full((200,), 300), None)
    measured = agent.response_steps(episodes)
    assert measured == pytest.approx(memory * math.log(2), rel=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_the_look_ahead_against_a_loop(seed):
    generator = seeded(seed)
    lengths = torch.randint(1, 10, (5,), generator=generator)
    terminated = torch.rand(5, generator=generator) < 0.5
    rewards = torch.randn(5, 9, generator=generator) * (torch.arange(9) < lengths[:, None])
    states = torch.randn(5, 10, 1, generator=generator)
    episodes = agent.Episodes(states, states[:, 1:], rewards, lengths, terminated)
    hold = seed + 1
    expected = []
    for row, length in enumerate(lengths.tolist()):
        for step in range(0, length, hold):
            later = min(step + 4, length)
            total = sum(0.9 ** (k - step) * rewards[row, k] for k in range(step, later))
            discount = 0 if later == length and terminated[row] else 0.9 ** (later - step)
            expected.append([states[row, step + 1, 0], total, states[row, later, 0], discount])
    found = agent.transitions(episodes, hold, 4, 0.9)
    torch.testing.assert_close(torch.cat(found[1:], dim=1), torch.tensor(expected))


def test_a_resumed_run_has_the_same_bits(train, tmp_path, read_metrics):
    flags = SMALL | {"episodes": 56, "probes": 1, "horizon": 0.2}
    whole = train(num_seeds=2, **flags)[1]

    def stop(run):
        if run.episodes == 48:
            raise InterruptedError

    cut = tmp_path / "cut"
    with ct_core.observing(stop), pytest.raises(InterruptedError):
        train(seed=2, runs_dir=cut, checkpoint_seconds=0, **flags)
    (resumed,) = train(resume=list(cut.iterdir()), runs_dir=cut)
    assert whole.curves["q_loss"][-3:].all()
    assert read_metrics(resumed.folder) == read_metrics(whole.folder)
    torch.testing.assert_close(resumed.state["actor"], whole.state["actor"], rtol=0, atol=0)


@pytest.mark.parametrize(("env_id", "ends"), [("LQRd-v1", True), ("Pendulum-v1", False)])
def test_a_value_follows_a_time_limit_but_not_the_end_of_a_problem(train, env_id, ends):
    (run,) = train(env_id=env_id, horizon=1.0, episodes=4, probes=0, **SMALL)
    discounts = run.state["learner"]["buffer"]["rows"][:, -1]
    assert (discounts == 0).any() == ends
    assert (run.state["actor"]["units.latest"] > 0) == ends


@pytest.mark.parametrize(
    ("flags", "steps"),
    [({}, 15), ({"response_time": 1.0}, 20), ({"response_time": 1.0, "foresight": 2.0}, 40)],
)
def test_the_foresight_on_a_foreign_env_ends_with_an_episode_unless_it_is_given(
    train, flags, steps
):
    """A step lasts 0.05, so 75 response times of 0.01 are 15 steps, and an episode has 20."""
    flags = SMALL | {"env_id": "Pendulum-v1", "horizon": 1.0, "response_time": 0.01} | flags
    (run,) = train(episodes=4, **flags)
    discounts = run.state["learner"]["buffer"]["rows"][:, -1]
    assert discounts.tolist() == pytest.approx([math.exp(-1 / steps)] * 80)


def test_without_a_discount_or_an_end_the_targets_are_finite(train):
    flags = {"env_id": "Pendulum-v1", "horizon": 0.5, "foresight": math.inf, "beta": 0.0}
    (run,) = train(episodes=44, **flags, **SMALL)
    assert run.status == "finished"
    assert run.curves["q_loss"][-1] > 0


def test_a_new_policy_holds_the_nominal_action_between_lopsided_bounds(train):
    plant = {"u_min": 290, "u_max": 330, "u_nominal": 300}
    (run,) = train(env_kwargs=plant, episodes=4, probes=0, **SMALL)
    assert ct_core.load_policy(run.folder)([[1.0]], 0).item() == 300
    assert run.state["actor"]["landmarks"].flatten().tolist() == [290, 300, 330]


@pytest.mark.slow
def test_a_finer_time_step_leaves_the_stored_steps_as_they_are_in_time(train):
    """At a response time of 0.02, the noise is held for 0.02 and a target looks 0.06 ahead."""
    flags = SMALL | {"response_time": 0.02, "horizon": 2.0, "episodes": 8, "probes": 0, "beta": 1}
    for dt in (0.02, 0.004):
        (run,) = train(dt=dt, **flags)
        rows = run.state["learner"]["buffer"]["rows"][-100:]  # the last episode
        assert (2 * rows[:, 1]).tolist() == pytest.approx(0.02 * np.arange(100), abs=1e-6)
        assert rows[0, -1].item() == pytest.approx(math.exp(-0.06))


@pytest.mark.slow
def test_it_swings_up_gymnasiums_pendulum(train):
    (run,) = train(env_id="Pendulum-v1", episodes=40, score_episodes=0)
    returns = np.zeros(20)
    with gym.make("Pendulum-v1") as env:
        for seed in range(20):
            observation, _ = env.reset(seed=seed)
            for _ in range(200):
                observation, reward, *_ = env.step(run.policy(observation[None], 0)[0])
                returns[seed] += reward
    assert returns.mean() > -250  # resting earns about -1,200
