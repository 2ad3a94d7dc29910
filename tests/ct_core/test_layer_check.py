"""No edit to an agent's layer, or to an env's dynamics, is lost to the fast path."""

import copy
import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_linearized
import ct_core
from ct_core.storage import import_agent
from custom_envs import LQRdEnv, optimal_control

MADE = "        self.linearized = args"
RETURNED = "        return output\n"
UPDATED = "    return delta\n"

EDITS = {
    "a buffer": {
        MADE: '        self.register_buffer("gain", torch.ones(len(head), 1, 1))\n' + MADE,
        RETURNED: "        return output * self.gain\n",
        UPDATED: "    actor.gain.mul_(0.5)\n" + UPDATED,
    },
    "a number": {
        MADE: "        self.gain = 1.0\n" + MADE,
        RETURNED: "        return output * self.gain\n",
        UPDATED: "    actor.gain *= 0.5\n" + UPDATED,
    },
    "a global": {
        "AGENT = ": "GAIN = 1.0\nAGENT = ",
        RETURNED: "        return output * GAIN\n",
        UPDATED: "    globals().update(GAIN=GAIN / 2)\n" + UPDATED,
    },
    "a list in a helper": {
        "AGENT = ": "GAINS = [1.0]\ndef scaled(x): return x * GAINS[0]\nAGENT = ",
        RETURNED: "        return scaled(output)\n",
        UPDATED: "    GAINS[0] /= 2\n" + UPDATED,
    },
    "the other branch": {UPDATED: "    actor.linearized = False\n" + UPDATED},
    "a hook": {UPDATED: "    actor.register_forward_hook(lambda *io: io[2] / 2)\n" + UPDATED},
    "a new forward": {
        UPDATED: "    actor.forward = lambda x: x @ actor.displacement[..., :1]\n" + UPDATED
    },
    "a branch on the batch": {
        RETURNED: "        return output if x.shape[1] < 40 else output / 2\n"
    },
    "inputs that change later": {
        "        return states\n": "        return states if states.min() > 0.9 else states / 2\n"
    },
}


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_an_edited_agent_learns_alike_on_both_backends(edits, agent_file, tmp_path, read_metrics):
    source = agent_file.read_text()
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (file := tmp_path / "mine.py").write_text(source)
    curves = []
    for agent, backend in ((import_agent(file), "auto"), (import_agent(file), "torch")):
        args = agent.Args(width=32, episodes=3, backend=backend, runs_dir=tmp_path)
        with ct_core.Run(replace(args, eval_episodes=2), "mine", networks=agent.NETWORKS) as run:
            for _ in range(3):
                with run.next_update():
                    episode = agent.rollout(run.envs, run.actor)
                    run.log(error=agent.update(run.actor, run.critic, episode, run.args))
                curves.append(run.envs.returns(0).item())
    assert curves[:3] == pytest.approx(curves[3:], rel=1e-3)


@pytest.mark.parametrize(
    ("new", "fused"),
    [
        ("output * 1.00001", False),
        ("output.clamp(max=1e30)", False),
        ("output * (output < self.width**9)", False),
        ("output + 1e-3 * output.sum(0)", False),
        ("torch.mul(output, math.sqrt(self.head.shape[-1] / self.width))", True),
    ],
)
def test_only_the_very_same_layer_is_fused(edited_agent, command, new, fused):
    agent = edited_agent(RETURNED, f"        return {new}\n")
    flags = "--backend", "fused", "--width", 8, "--episodes", 1, "--eval-episodes", 2
    assert command(*flags, agent=agent)[0] == (0 if fused else 2)


def with_sine_drift(**keywords):
    env = LQRdEnv(u_max=1, **keywords)
    env.drift = lambda s: 5 * np.sin(3 * s)
    return env


@pytest.mark.slow
def test_a_replaced_drift_is_played_and_solved_as_it_is(train, read_metrics):
    gym.register("Sine-v0", with_sine_drift)
    fused, stepped = (
        train(env_id="Sine-v0", dt=0.1, backend=name)[0] for name in ("fused", "torch")
    )
    assert read_metrics(fused.folder)[-1] == pytest.approx(
        read_metrics(stepped.folder)[-1], rel=1e-3
    )
    riccati = optimal_control(LQRdEnv(dt=0.1, u_max=1)).expected_return
    assert fused.summary["optimal_return"] != pytest.approx(riccati, rel=0.05)


@pytest.mark.parametrize("change", [{"A": np.array([[3.0]])}, {"drift": np.cos}])
def test_dynamics_that_change_between_two_updates_are_followed(small_args, change):
    made, paths = [], []
    gym.register("Kept-v0", lambda: made.append(LQRdEnv()) or made[-1])
    for backend in ("fused", "torch"):
        args = small_args(env_id="Kept-v0", backend=backend)
        with ct_core.Run(args, "mine", networks=ct_ac_linearized.NETWORKS) as run:
            run.envs.play(run.actor)
            vars(made[-1]).update(change)
            paths.append(run.envs.play(run.actor))
    del gym.registry["Kept-v0"]
    torch.testing.assert_close(*paths, rtol=1e-4, atol=1e-4)


def test_a_copy_of_a_fused_network_is_watched_as_well(small_args):
    with ct_core.Run(small_args(), "mine", networks=ct_ac_linearized.NETWORKS) as run:
        target, unpickled = copy.deepcopy(run.actor), pickle.loads(pickle.dumps(run.actor))
        x = torch.ones(1, 1, 1)
        assert None not in (target.kernels_for(x.shape), unpickled.kernels_for(x.shape))
        target.linearized = unpickled.linearized = False
        assert (target.kernels_for(x.shape), unpickled.kernels_for(x.shape)) == (None, None)
        assert run.actor.kernels_for(x.shape) is not None
