"""Seeds that are spread over processes."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch

import ct_core
from ct_core.storage import import_agent
from ct_core.support import available_cores, can_fork

pytestmark = pytest.mark.skipif(
    available_cores() < 2 or not can_fork(), reason="needs two cores, and Linux"
)


@dataclass
class Args(ct_core.CommonArgs):
    has_a_thread_per_seed: ClassVar[bool] = True


def train(tmp_path, in_each_update, **flags):
    def loop(run):
        while run.training:
            with run.next_update():
                run.envs.play(run.actor)
                in_each_update(run)
                run.log(process=os.getpid())

    usual = {"num_seeds": 3, "episodes": 3, "eval_episodes": 2, "threads": 2, "runs_dir": tmp_path}
    args = Args(**flags) if "resume" in flags else Args(**usual | flags)
    with ct_core.Run(args, "plain", networks={"actor": lambda: torch.nn.Linear(1, 1)}) as run:
        run.share_out(loop)
        return run.finish()


@pytest.mark.parametrize(("threads", "processes"), [(1, 1), (2, 2)])
def test_threads_counts_the_processes_and_one_table_has_every_seed(
    tmp_path, capfd, threads, processes
):
    results = train(tmp_path, lambda run: None, threads=threads)
    assert [result.summary["seed"] for result in results] == [1, 2, 3]
    assert len({result.curves["process"][0] for result in results}) == processes
    out = capfd.readouterr().out
    assert (out.count("finished"), out.count("Saved in")) == (3, 1)


@pytest.mark.slow
def test_a_signal_to_the_first_process_checkpoints_every_seed(tmp_path):
    first = os.getpid()

    def interrupt(run):
        if os.getpid() == first and run.episodes == 1:
            os.kill(first, signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, interrupt, episodes=10**6)
    runs = ct_core.load_runs(tmp_path)
    assert [run.status for run in runs] == ["interrupted"] * 3
    episodes = max(run.summary["episodes"] for run in runs) + 1
    resumed = train(tmp_path, lambda run: None, resume=[r.folder for r in runs], episodes=episodes)
    assert [len(run.curves["update"]) for run in resumed] == [episodes] * 3


def test_an_error_or_a_death_in_another_process_is_raised_in_the_first(tmp_path):
    def refuse(run):
        if run.seeds == [2]:
            raise ct_core.BadInputError("not seed 2")

    def die(run):
        if run.seeds == [2]:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ct_core.BadInputError, match="not seed 2"):
        train(tmp_path, refuse)
    with pytest.raises(RuntimeError, match="died with status -9"):
        train(tmp_path, die)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ct_q_learning", {"episodes": 24, "gradient_steps": 3}),
        ("ct_td3", {"episodes": 48, "probes": 1, "width": 8, "replay_ratio": 0.05}),
        ("ct_ac_model_based", {"episodes": 2, "width": 32, "features": 20, "effort": 0.1}),
    ],
)
def test_each_seed_ends_with_the_same_bits_on_one_core_and_on_two(tmp_path, name, flags):
    agent = import_agent(name)
    flags |= {"env_id": "RandomSystem-v0", "num_seeds": 3, "eval_episodes": 8, "runs_dir": tmp_path}
    one, two = (agent.train(agent.Args(**flags, threads=threads)) for threads in (1, 2))
    for alone, spread in zip(one, two, strict=True):
        np.testing.assert_equal(spread.curves, alone.curves)
        assert spread.summary["return"] == alone.summary["return"]


HANGING = """
import concurrent.futures, gymnasium as gym, torch, ct_core, ct_core.support.workers
ct_core.support.workers.TRIAL_SECONDS = 1
pool = concurrent.futures.ThreadPoolExecutor(1)

class Pooled(gym.Wrapper):
    def step(self, action):
        return pool.submit(self.env.step, action).result()

def multiply():
    torch.set_num_threads(2)
    torch.randn(512, 512).square().sum().exp()

def loop(run):
    while run.training:
        with run.next_update():
            run.envs.play(run.actor)
            multiply()

gym.register("Pooled-v0", lambda: Pooled(gym.make("Pendulum-v1", max_episode_steps=3)))
multiply()
for env_id in ("LQRd-v1", "Pooled-v0"):
    args = ct_core.CommonArgs(env_id=env_id, num_seeds=2, episodes=2, eval_episodes=2, threads=2)
    networks = {"actor": lambda _, sizes: torch.nn.Linear(*sizes)}
    with ct_core.Run(args, "plain", networks=networks) as run:
        run.share_out(loop)
        assert [result.status for result in run.finish()] == ["finished"] * 2
"""


@pytest.mark.slow
def test_threads_that_a_copy_lacks_do_not_hang_it(tmp_path):
    unlimited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    words = ["timeout", "--signal=KILL", "90", sys.executable, "-c", HANGING]
    subprocess.run(words, cwd=tmp_path, env=unlimited, check=True)
