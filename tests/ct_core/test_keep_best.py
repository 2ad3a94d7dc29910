"""--keep-best, on an agent whose action follows a script. LQRd-v1 starts at 1, and wants a < 0."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import ct_core
from ct_studies.export import Export

GOOD, POOR, HARMFUL = -1.0, -0.2, 0.5


@dataclass
class Args(ct_core.CommonArgs):
    script: list[float] = field(default_factory=list)


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.action = nn.Parameter(torch.zeros(1))

    def predict(self, states, times):
        return self.action + 0 * states


def train(args):
    with ct_core.Run(args, "scripted", networks={"actor": Constant}) as run:
        while run.training:
            with run.next_update(), torch.no_grad():
                run.envs.play(run.actor)
                for actor in run.actor:
                    actor.action.fill_(run.args.script[run.envs.update])
        return run.finish()


def scripted(folder, *script, **flags):
    flags = {"keep_best": True, "episodes": len(script), "eval_episodes": 50, "dt": 0.1} | flags
    return Args(runs_dir=folder, script=list(script), **flags)


def action_of(run):
    return run.policy([[0.3]], 0.0).item()


def test_a_collapse_does_not_lose_the_best_policy(tmp_path, capsys):
    (run,) = train(scripted(tmp_path, POOR, GOOD, HARMFUL))
    assert "the one that it had at episode 2" in capsys.readouterr().out
    assert action_of(run) == GOOD
    assert run.state["actor"]["action"].item() == HARMFUL
    (unspoilt,) = train(scripted(tmp_path, GOOD, keep_best=False))
    assert run.summary["return"] == unspoilt.summary["return"]


def test_damage_to_the_chosen_actor_is_named(tmp_path):
    (run,) = train(scripted(tmp_path, POOR, GOOD, HARMFUL))
    stored = torch.load(run.folder / "checkpoint.pt")
    del stored["chosen"]["probe"]
    torch.save(stored, run.folder / "checkpoint.pt")
    with pytest.raises(ct_core.BadInputError, match=r"checkpoint\.pt.*has no 'probe'"):
        ct_core.load_run(run.folder).state  # noqa: B018


def test_a_last_policy_that_is_the_best_needs_no_note(tmp_path):
    (run,) = train(scripted(tmp_path, POOR, GOOD))
    assert action_of(run) == GOOD
    assert "hands back" not in str(run.summary["notes"])


def test_without_the_flag_the_last_policy_stays(tmp_path):
    (run,) = train(scripted(tmp_path, GOOD, HARMFUL, keep_best=False))
    assert action_of(run) == HARMFUL


def test_the_nominal_action_beats_a_run_that_only_did_harm(tmp_path):
    nominal = {"env_kwargs": {"u_nominal": -0.25}}
    (run,) = train(scripted(tmp_path, HARMFUL, 2 * HARMFUL, **nominal))
    assert action_of(run) == -0.25
    assert run.summary["score"] == pytest.approx(0, abs=1e-6)


def test_the_choice_needs_no_yardstick_and_covers_a_continuing_problem(tmp_path):
    problem = {"env_kwargs": {"continuing": True}, "beta": 2.0, "yardstick": False}
    runs = train(scripted(tmp_path, GOOD, HARMFUL, num_seeds=2, **problem))
    assert [action_of(run) for run in runs] == [GOOD, GOOD]


def test_a_resume_goes_on_from_the_last_and_remembers_the_best(tmp_path):
    (run,) = train(scripted(tmp_path, POOR, HARMFUL, HARMFUL, GOOD, episodes=2))
    (run,) = train(Args(resume=[run.folder], episodes=3))
    assert action_of(run) == pytest.approx(POOR)
    returns = run.curves["discounted_return"]
    assert returns[2] < returns[0] < returns[1]  # the third episode played the harmful action
    (run,) = train(Args(resume=[run.folder], episodes=4))
    assert action_of(run) == GOOD
    assert "hands back" not in str(run.summary["notes"])


def test_a_finished_batch_can_be_resumed_for_its_last_policies(tmp_path):
    runs = train(scripted(tmp_path, GOOD, HARMFUL, num_seeds=2))
    runs = train(Args(resume=[run.folder for run in runs], keep_best=False))
    assert [action_of(run) for run in runs] == [HARMFUL, HARMFUL]


def test_a_seed_that_diverges_still_hands_back_its_best(tmp_path):
    (run,) = train(scripted(tmp_path, GOOD, np.nan, 0))
    assert (run.status, action_of(run)) == ("diverged", GOOD)
    assert run.summary["return"] > run.summary["zero_policy_return"]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ct_q_learning", "ct_td3", "ct_ac_martingale", "ppo", "sac"])
def test_no_agent_ends_below_the_zero_policy_with_a_wild_step(agent, tmp_path):
    module = ct_core.storage.import_agent(agent)
    flags = {"episodes": 64, "dt": 0.1, "width": 16, "learning_rate": 3.0, "eval_episodes": 50}
    problem = {"env_kwargs": {"x0_mean": 0, "R": 1000}}  # any action does harm
    (run,) = module.train(module.Args(runs_dir=tmp_path, **problem, **flags))
    assert run.summary["return"] >= 1.02 * run.summary["zero_policy_return"]
    stored = ct_core.load_run(run.folder)
    assert stored.evaluate(episodes=50).mean == pytest.approx(run.summary["return"])
    Export(run.folder, tmp_path / "policy.onnx").run()


@pytest.mark.slow
def test_a_finished_peer_with_state_dependent_noise_is_scored_again(tmp_path):
    ppo = ct_core.storage.import_agent("ppo")
    flags = {"episodes": 32, "dt": 0.1, "num_envs": 2, "rollout_steps": 10, "eval_episodes": 8}
    problem = {"env_kwargs": {"x0_mean": 0, "R": 1000}}  # so an early policy is the nominee
    (run,) = ppo.train(ppo.Args(runs_dir=tmp_path, sde=True, learning_rate=0.1, **problem, **flags))
    (again,) = ppo.train(ppo.Args(resume=[run.folder], eval_episodes=16))
    assert again.status == "finished"
    assert again.policy([[0.3]], 0.0) == run.policy([[0.3]], 0.0)
