import re
import sys
import types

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
        by_step = torch.tensor(np.array([info[key] for info in infos])).float()
        assert torch.equal(by_step.transpose(0, 1).reshape(2, 3, 4, -1), plain.info(key))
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
        {"setpoint": np.sin, "R": np.exp, "Qf": 1, "exp_noise": [0.1, 2], "state_dim": 2},
        {"A": lambda t: [[0, 1], [-2, t]], "B": lambda t: [t, 1], "Sigma": np.cos, "substeps": 2},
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
    compiled = envs.play(actor), envs.rewards(), envs.info("reward_action_gradient")
    torch.testing.assert_close(compiled, by_the_loop, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "edited",
    [
        "inputs(self, s, t): return 2 * s",
        "output(self, x): return -super().output(x)",
        "inputs(self, s, t): return torch.where(t[..., None] < 0.5, s, -s)",
        "inputs(self, s, t): return s.clamp(max=1.0)",  # the same at the start, and at 0
    ],
)
def test_an_edit_to_the_actors_inputs_or_output_takes_effect(extended_agent, small_args, edited):
    agent = extended_agent(f"class Actor(Actor):\n    def {edited}")
    problem = make_problem(small_args(dt=0.1))
    actor, envs = (
        agent.Actor(agent.Args(width=64), problem.sizes, [1]),
        EnvBatch(problem, [1], 1, torch.device("cpu")),
    )
    expected, actor.fused = envs.play(actor), layer_for(actor)
    envs.update = 0
    torch.testing.assert_close(envs.play(actor), expected)


def test_an_edited_inputs_is_reported_once(extended_agent, small_args, capsys):
    agent = extended_agent("Actor.inputs = lambda self, s, t: s.sin()")
    agent.train(agent.Args(**vars(small_args(dt=0.1))))
    assert capsys.readouterr().out.count("Playing step by step: Actor.inputs") == 1


def test_renamed_variables_in_a_notebooks_cell_still_run_on_the_kernels(
    agent_file, small_args, train, read_metrics, monkeypatch
):
    source = agent_file.read_text()
    for old, new in {"states": "s", "times": "t", "hidden": "h", "initial": "u"}.items():
        source = re.sub(rf"(?<!envs\.)\b{old}\b", new, source)
    cell = types.ModuleType("cell")
    monkeypatch.setitem(sys.modules, "cell", cell)
    exec(source, vars(cell))  # so it has neither a file nor a source that could be looked up
    expected = read_metrics(train(score_episodes=0)[0].folder)
    monkeypatch.delattr(EnvBatch, "advance")
    (result,) = cell.train(cell.Args(**vars(small_args(backend="fused"))))
    assert read_metrics(result.folder) == expected


def test_an_actor_that_also_reads_the_time_is_still_one_kernel(small_args, monkeypatch):
    args = small_args(dt=0.1, data_dim=2, action_dim=1)
    envs = EnvBatch(make_problem(args), [1, 2], 3, torch.device("cpu"))
    timed = ct_ac_linearized.Critic(args, ct_core.Sizes(2, 1), [1, 2])
    by_the_loop = envs.play(timed)
    timed.fused = layer_for(timed)
    monkeypatch.delattr(EnvBatch, "advance")
    envs.update = 0
    torch.testing.assert_close(envs.play(timed), by_the_loop)


def test_any_torch_module_can_be_played(small_args):
    args = small_args(num_seeds=2, dt=0.25, env_kwargs={"A": 0, "Sigma": 0, "exp_noise": 0})
    networks = {"actor": lambda: torch.nn.Linear(1, 1, bias=False)}
    with ct_core.Run(args, "plain", networks=networks) as run:
        growth = 1 + 0.25 * run.actor.weight.detach()
        torch.testing.assert_close(run.envs.play(run.actor)[..., 0], growth ** torch.arange(4))


def dithered_episodes(agent, small_args, is_fused, **flags):
    problem = make_problem(small_args(dt=0.1, **flags))
    actor = agent.Actor(agent.Args(width=50), problem.sizes, [4, 5])
    envs, random = EnvBatch(problem, [4, 5], 67, torch.device("cpu")), torch.Generator()
    actor.displacement.data.normal_(generator=random.manual_seed(0))
    for unit in (actor.units.size, actor.units.push, actor.units.duration):
        unit.uniform_(0.5, 2, generator=random)
    for origin in (actor.units.origin, actor.units.nominal):
        origin.uniform_(-0.2, 0.2, generator=random)
    actor.dither.fill_(0.2)
    actor.fused = layer_for(actor) if is_fused else None
    draws = torch.randn(2, 67, 10, problem.sizes.action_dim, generator=random)
    with torch.no_grad():
        return agent.rollout(envs, actor, draws)


@pytest.mark.parametrize(
    "keywords", [{"u_max": 0.3, "x0_std": 1, "R": 1}, {"state_dim": 7, "action_dim": 5, "Qf": 2}]
)
def test_the_compiled_dithered_episodes_are_those_of_the_loop(small_args, monkeypatch, keywords):
    by_the_loop = dithered_episodes(ct_ac_martingale, small_args, False, env_kwargs=keywords)
    monkeypatch.delattr(Lockstep, "advance")
    compiled = dithered_episodes(ct_ac_martingale, small_args, True, env_kwargs=keywords)
    torch.testing.assert_close(compiled, by_the_loop, rtol=1e-4, atol=1e-4)


def test_an_edit_to_the_martingale_agents_inputs_takes_effect(small_args, extended_agent):
    code = "Actor.inputs = lambda self, s, t: TangentNetwork.inputs(self, s.sin(), t)"
    agent = extended_agent(code, of="ct_ac_martingale")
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
