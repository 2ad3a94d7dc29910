import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
import ct_q_learning as agent
import custom_envs


@pytest.fixture
def train(tmp_path):
    return lambda **flags: agent.train(
        agent.Args(**{"runs_dir": tmp_path, "eval_episodes": 8} | flags)
    )


def test_fading_sums_against_a_loop():
    increments, decays = torch.randn(2, 3, 11, 1, generator=torch.Generator().manual_seed(0))
    expected = increments.clone()
    for k in reversed(range(10)):
        expected[:, k] += decays[:, k] * expected[:, k + 1]
    torch.testing.assert_close(agent.fading_sums(increments, decays), expected)


def test_the_surprises_have_mean_zero_even_at_the_clip(train):
    flags = {"gradient_steps": 1, "replay_episodes": 256, "noise": 1.0, "u_max": 0.1}
    (run,) = train(episodes=1024, batch_size=512, **flags)
    steps = agent.Steps(*run.state["learner"]["buffer"])
    near_the_clip = steps.aims > 0.4
    assert (steps.actions[near_the_clip] == 1).float().mean() > 0.3
    for surprises in (steps.surprises, steps.square_surprises):
        assert surprises[near_the_clip].mean() == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("dt", [0.02, 0.002])
def test_bursts_have_the_same_length_in_time_at_any_dt(dt):
    args = agent.Args(dt=dt, batch_size=400, episodes=4000, burst_rate=5)
    envs = ct_core.EnvBatch(ct_core.envs.make_problem(args), [1], 1, torch.device("cpu"))
    bounds, generator = torch.stack(envs.bounds), torch.Generator().manual_seed(0)
    actions, *_ = agent.plan_exploration(envs, args, bounds, [], generator)
    assert (actions.diff(dim=0) != 0).sum() / 400 == pytest.approx(5, rel=0.08)


def test_a_new_scale_leaves_the_value_as_it_is():
    critic, x = agent.Critic(agent.Args(), ct_core.Sizes(1, 1)), torch.randn(5, 3 + agent.BUMPS)
    with torch.no_grad():
        critic.layers[-1].weight.normal_()
        before = critic(x)
        critic.rescale(torch.tensor([10.0, 90.0]), share=0.5)
        assert (critic.mean, critic.scale) == (25, 20.5)
        torch.testing.assert_close(critic(x), before)


def test_caution_slows_the_policy_but_does_not_keep_it_from_the_peak():
    actor = agent.Actor(agent.Args(), ct_core.Sizes(1, 1)).requires_grad_(False)
    x = torch.zeros(3 + agent.BUMPS)
    actor.bounds.copy_(torch.tensor([[-9], [9]]))
    actor.caution.fill_(1)
    outputs = actor.layers[-1].bias
    outputs[:2] = torch.tensor([0.6, np.log(np.expm1(0.1))])  # so q peaks at 0.6 / 0.1
    assert actor.peak(actor(x)).item() == pytest.approx(0.6 / 1.1, rel=1e-3)
    for _ in range(100):
        outputs[-1:] = actor.peak(actor(x))
    assert actor.peak(actor(x)).item() == pytest.approx(6, rel=0.01)


def test_a_steps_weight_ignores_its_own_reward_and_the_rewards_units():
    rewards = -torch.rand(4, 30, 1, generator=torch.Generator().manual_seed(0))
    rewards[0, 10] = -1e4

    def weights(rewards):
        return agent.step_weights(agent.Steps(*[rewards] * 9))

    assert weights(rewards)[0, 11] < 1e-3 < 0.5 < weights(rewards)[0, 10]
    torch.testing.assert_close(weights(7 * rewards + 3), weights(rewards))


def test_a_resumed_run_has_the_same_bits_buffer_included(train, read_metrics):
    flags = {"episodes": 24, "gradient_steps": 3, "horizon": 0.2, "replay_episodes": 10}
    whole = train(num_seeds=2, **flags)[1]

    def stop(run):
        if run.episodes == 12:
            raise InterruptedError

    with ct_core.observing(stop), pytest.raises(InterruptedError):
        train(seed=2, runs_dir=whole.folder.parent / "cut", checkpoint_seconds=0, **flags)
    (resumed,) = train(
        resume=list((whole.folder.parent / "cut").iterdir()), runs_dir=whole.folder.parent / "cut"
    )
    assert read_metrics(resumed.folder) == read_metrics(whole.folder)
    torch.testing.assert_close(resumed.state["actor"], whole.state["actor"], rtol=0, atol=0)
    buffers = [run.state["learner"]["buffer"] for run in (resumed, whole)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
    assert len(buffers[0][0]) == 100


@pytest.mark.slow
def test_episodes_that_end_early_store_only_their_own_steps(train):
    keywords = {"volatility": 3.0}  # so that many are ruined
    (run,) = train(env_id="Merton-v0", env_kwargs=keywords, episodes=16, probes=2, gradient_steps=1)
    steps = agent.Steps(*run.state["learner"]["buffer"])
    assert len(steps.times) == 4 * run.curves["episodic_length"][2:].sum() < 8 * 50
    assert steps.is_last.sum() == steps.is_final.sum() == 8


@pytest.mark.slow
def test_it_learns_mertons_share_although_the_action_scales_the_noise(train):
    (run,) = train(env_id="Merton-v0", episodes=20_000, score_episodes=0)
    shares = [run.policy([[1.0]], t) for t in np.linspace(0, 0.9, 10)]
    assert np.mean(shares) == pytest.approx(0.1 / (2 * 0.25**2), abs=0.2)


@pytest.mark.slow
def test_it_learns_riccatis_gain_and_value_in_a_continuing_problem(train):
    keywords = {"A": 1, "Q": 1, "R": 0.1, "u_max": np.inf, "continuing": True}
    runs = train(env_kwargs=keywords, beta=0.5, eval_episodes=100, num_seeds=5)
    actions = [run.policy([[0.5]], 0.0) for run in runs]
    assert np.median(actions) == pytest.approx(-3.873382 * 0.5, rel=0.1)  # SciPy's solver
    assert np.median([run.summary["cost_ratio"] for run in runs]) < 1.05


@pytest.mark.slow
def test_it_swings_up_gymnasiums_pendulum(train):
    (run,) = train(env_id="Pendulum-v1", episodes=100, score_episodes=0)
    envs = [gym.make("Pendulum-v1") for _ in range(50)]
    assert custom_envs.evaluate_policy(envs, run.policy, beta=0, episodes=50).mean > -200


@pytest.mark.parametrize(
    "flags", [("--noise", 0), ("--burst-share", 2), ("--minibatch", 0), ("--learning-rate", "None")]
)
def test_a_bad_flag_is_named(command, flags):
    status, _, error = command(*flags, agent=agent)
    assert (status, flags[0] in error) == (2, True)
