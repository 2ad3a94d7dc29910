from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_infinite_width
import ct_ac_linearized
import ct_ac_martingale
import ct_core
from ct_core import EnvBatch
from ct_core.envs import make_problem
from ct_core.nets.fused.layer import layer_for
from ct_core.storage import import_agent
from custom_envs.sde import Lockstep


@pytest.mark.parametrize("wrapped", [False, True])
def test_step_gives_one_by_one_what_advance_gives_at_the_end(small_args, wrapped):
    problem = make_problem(small_args(data_dim=2, dt=0.25, env_kwargs={"R": 1, "Qf": 3}))
    plain = EnvBatch(problem, [4, 5], 3, torch.device("cpu"))
    if wrapped:
        object.__setattr__(problem, "env", gym.Wrapper(problem.env))
    envs, actions = EnvBatch(problem, [4, 5], 3, torch.device("cpu")), torch.randn(4, 2, 3, 2)
    assert torch.equal(envs.reset(), plain.reset())
    states, rewards, infos = zip(*map(envs.step, actions), strict=True)
    assert all(map(torch.equal, states, map(plain.advance, actions)))
    assert torch.equal(torch.stack(rewards, dim=2), plain.rewards())
    for key in ("exploration_noise", "reward_action_gradient", "time"):
        assert torch.equal(envs.stack(infos, key), plain.info(key))
        assert torch.equal(envs.info(key), plain.info(key))
    with pytest.raises(gym.error.ResetNeeded):
        envs.advance(actions[0])


@pytest.mark.parametrize("agent", [ct_ac_linearized, ct_ac_infinite_width])
@pytest.mark.parametrize(
    "keywords",
    [
        {"exploration": "wiener", "u_max": 0.1, "x0_std": 1, "Qf": 1},
        {
            "A": [[0, 1], [-2, 0.3]],
            "B": [0.5, 1],
            "Sigma": [[1, 0], [1, 1]],
            "exploration": "merged",
        },
        {"state_dim": 7, "action_dim": 5, "R": 1, "u_max": np.inf},
        {"A": [[-1, 1], [0, -150]], "B": [0, 150], "integrator": "exact", "exploration": "merged"},
        {"A": [[-1, 1], [0, -50]], "B": [0, 50], "substeps": 6},
    ],
)
def test_the_compiled_episode_is_that_of_the_loop(agent, keywords, monkeypatch):
    args = agent.Args(width=2100, dt=0.1, env_kwargs=keywords)
    problem = make_problem(args)
    actor, envs = (
        agent.Actor(args, problem.sizes, [4, 5]),
        EnvBatch(problem, [4, 5], 1, torch.device("cpu")),
    )
    actor.displacement.data.normal_(generator=torch.Generator().manual_seed(0))
    by_the_loop = envs.play(actor), envs.rewards(), envs.info("reward_action_gradient")
    actor.fused = layer_for(actor)
    monkeypatch.delattr(Lockstep, "advance")
    envs.update = 0
    compiled = agent.interact(envs, actor), envs.rewards(), envs.info("reward_action_gradient")
    torch.testing.assert_close(compiled, by_the_loop, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "edited",
    [
        "2 * states",
        "states\n\n    def output(self, x):\n        return -super().output(x)",
        "states if times < 0.5 else -states",
    ],
)
def test_an_edit_to_the_actors_inputs_or_output_takes_effect(edited_agent, small_args, edited):
    agent = edited_agent("        return states\n", f"        return {edited}\n")
    problem = make_problem(small_args(dt=0.1))
    actor, envs = (
        agent.Actor(agent.Args(width=64), problem.sizes, [1]),
        EnvBatch(problem, [1], 1, torch.device("cpu")),
    )
    expected, actor.fused = envs.play(actor), layer_for(actor)
    envs.update = 0
    torch.testing.assert_close(agent.interact(envs, actor), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("envs.advance(actor.output(", "envs.advance(-actor.output("),
        ("in envs.times:\n", "in envs.times:\n        state = state.round()\n"),
        ("torch.stack(states, 2)", "torch.stack(states[::-1], 2)"),
    ],
)
def test_an_edit_to_the_interaction_loop_takes_effect(
    edited_agent, small_args, read_metrics, old, new
):
    agent = edited_agent(old, new)
    runs = [(agent, "fused"), (agent, "torch"), (ct_ac_linearized, "fused")]
    fused, by_torch, unedited = (
        read_metrics(module.train(small_args(backend=backend, dt=0.1))[0].folder)[-1]
        for module, backend in runs
    )
    assert fused == pytest.approx(by_torch, rel=1e-4)
    assert fused != pytest.approx(unedited, rel=1e-4)


def test_a_comment_in_the_loop_leaves_it_compiled(edited_agent, small_args, monkeypatch):
    agent = edited_agent("    states = []\n", "    # A note.\n\n    states = []\n")
    with ct_core.Run(small_args(), "test", networks=agent.NETWORKS) as run:
        monkeypatch.delattr(Lockstep, "advance")
        assert agent.interact(run.envs, run.actor).shape == (1, 1, 50, 1)


def dithered_episodes(agent, small_args, is_fused, **flags):
    problem = make_problem(small_args(dt=0.1, **flags))
    actor = agent.Actor(agent.Args(width=50), problem.sizes, [4, 5])
    envs, random = EnvBatch(problem, [4, 5], 67, torch.device("cpu")), torch.Generator()
    actor.displacement.data.normal_(generator=random.manual_seed(0))
    actor.units.uniform_(0.5, 2, generator=random)
    actor.dither.fill_(0.2)
    actor.fused = layer_for(actor) if is_fused else None
    draws = torch.randn(2, 67, 10, problem.sizes.action_dim, generator=random)
    with torch.no_grad():
        return agent.rollout(envs, actor, draws)[:-1]


@pytest.mark.parametrize(
    "keywords", [{"u_max": 0.3, "x0_std": 1, "R": 1}, {"state_dim": 7, "action_dim": 5, "Qf": 2}]
)
def test_the_compiled_dithered_episodes_are_those_of_the_loop(small_args, monkeypatch, keywords):
    by_the_loop = dithered_episodes(ct_ac_martingale, small_args, False, env_kwargs=keywords)
    monkeypatch.delattr(Lockstep, "advance")
    compiled = dithered_episodes(ct_ac_martingale, small_args, True, env_kwargs=keywords)
    torch.testing.assert_close(compiled, by_the_loop, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("env_id", ["StochasticPendulum-v0", "DoubleWell-v0"])
def test_a_nonlinear_envs_quick_episodes_have_the_bits_of_the_loop(small_args, monkeypatch, env_id):
    problem = make_problem(small_args(env_id=env_id, dt=0.02, horizon=0.2))
    limit = ct_ac_infinite_width.Actor(ct_ac_infinite_width.Args(width=50), problem.sizes, [4, 5])
    limit.fused = layer_for(limit)

    def episodes():
        envs = EnvBatch(problem, [4, 5], 1, torch.device("cpu"))
        batch = dithered_episodes(ct_ac_martingale, small_args, True, env_id=env_id, horizon=1.0)
        return *batch, envs.play(limit), envs.rewards()

    quick, advance = episodes(), EnvBatch.advance
    monkeypatch.setattr(EnvBatch, "advance", lambda *arguments: advance(*arguments))
    assert all(map(torch.equal, quick, episodes()))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("actions[-1] + own_noise", "actions[-1] - own_noise"),
        ("torch.cat([states, times", "torch.cat([states.sin(), times"),
    ],
)
def test_an_edit_to_the_martingale_agents_loop_or_inputs_takes_effect(
    small_args, tmp_path, old, new
):
    copy = tmp_path / "my_martingale.py"
    copy.write_text(Path(ct_ac_martingale.__file__).read_text().replace(old, new))
    agent = import_agent(copy)
    fused, by_torch = (dithered_episodes(agent, small_args, is_fused) for is_fused in (True, False))
    torch.testing.assert_close(fused, by_torch, rtol=1e-4, atol=1e-4)
    assert (fused[0] - dithered_episodes(ct_ac_martingale, small_args, True)[0]).abs().max() > 0.01


def test_each_rollout_of_an_update_has_its_own_noise_unless_it_asks_for_the_same(small_args):
    envs = EnvBatch(make_problem(small_args(dt=0.25)), [1, 2], 2, torch.device("cpu"))

    def last_states(**options):
        envs.reset(**options)
        return [envs.advance(torch.zeros(2, 2, 1)) for _ in envs.times][-1]

    first, second, repeated = last_states(), last_states(), last_states(same_noise=True)
    assert len(torch.stack([first, second]).unique()) == 8
    assert torch.equal(repeated, second)
    envs.update = 0
    assert torch.equal(last_states(), first)
