import csv
import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st

# Before torch and NumPy load: a worker's further threads would take the other worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

import custom_envs

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    """The longest test goes first: at the end, the other worker would sit idle."""
    items.sort(key=lambda item: item.path.name != "test_installation.py")
    gc.freeze()  # or each full collection would walk all of torch and SciPy again


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def agent_file():
    return ROOT / "agents" / "ct_ac_linearized.py"


@pytest.fixture(scope="session")
def shared_oracle():
    """`optimal_control`, computed once for each built-in problem that several tests pose."""
    known = {}

    def optimal_control(env, beta=None):
        spec = getattr(env, "spec", None)
        if spec is None or spec.id not in custom_envs.BUILT_IN_SYSTEMS or spec.max_episode_steps:
            return custom_envs.optimal_control(env, beta)
        system = env.unwrapped
        beta = system.problem_beta if beta is None else beta
        step = system.integrator, system.substeps
        key = pickle.dumps((spec.id, spec.kwargs, spec.additional_wrappers, beta, step))
        if key not in known:
            known[key] = custom_envs.optimal_control(env, beta)
        return known[key]

    return optimal_control


@pytest.fixture(autouse=True, scope="session")
def own_record_of_trust(tmp_path_factory):
    """The tests' env files stay out of the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def runs_share_oracles(shared_oracle, monkeypatch):
    for module in ("ct_core.scoring", "ct_studies.sweep.oracle_store"):
        monkeypatch.setattr(f"{module}.optimal_control", shared_oracle)
    # In another process the oracle would not be shared, and each core has a worker anyway.
    monkeypatch.setattr("ct_core.record.judge.available_cores", lambda: 1)


@pytest.fixture(scope="session")
def linear_problems():
    """Draws the keywords of an awkward `LQRd-v1`."""

    @st.composite
    def problems(draw):
        rng, choose = np.random.default_rng(draw(st.integers(0, 2**32))), st.sampled_from
        d, m = draw(choose([(1, 1), (2, 1), (3, 1), (3, 2), (4, 4)]))
        stiff, unstable = draw(st.booleans()), draw(choose([0, 3]))
        A = rng.normal(size=(d, d)) + unstable * np.eye(d)
        A[0, 0] -= 1000 * stiff
        output = rng.normal(size=(draw(choose([1, d])), d))  # one row makes Q singular
        units = 10 ** (rng.uniform(-1, 1, d) * draw(choose([0, 5])))
        # A clip on two coupled states takes the general grid, which has tests of its own.
        u_max = np.inf if d == 2 else draw(choose([np.inf, 100, 1]))
        return {
            "A": units[:, None] * A / units,
            "B": units[:, None] * rng.normal(size=(d, m)),
            "Q": (output / units).T @ (output / units),
            "R": draw(choose([0, 0.1])),
            "Sigma": units * draw(choose([0.1, 1])),
            "x0_mean": units * rng.normal(size=d),
            "u_max": u_max,
            "dt": 0.05,
            **draw(choose([{"integrator": "exact"}, {"substeps": 40} if stiff else {}])),
        }

    return problems()


@pytest.fixture
def small_args(tmp_path):
    """Makes the flags of a run that takes a fraction of a second."""
    from ct_ac_linearized import Args

    def make(**flags):
        small = {"width": 64, "episodes": 3, "eval_episodes": 8, "runs_dir": tmp_path / "runs"}
        return Args(**small | flags)

    return make


@pytest.fixture
def train(small_args):
    """Trains a small run in this process."""
    import ct_ac_linearized

    return lambda **flags: ct_ac_linearized.train(small_args(**flags))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the agent's command line in this process, from `tmp_path`: (status, stdout, stderr)."""
    import ct_ac_linearized
    import ct_core

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*flags, agent=ct_ac_linearized):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            ct_core.main(agent.Args, agent.train, [str(flag) for flag in flags])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def start_process(tmp_path, agent_file):
    """Starts the agent as users do, from `tmp_path`. No process outlives its test."""
    started = []

    def start(*flags, env=None, **options):
        process = subprocess.Popen(
            [sys.executable, agent_file, *map(str, flags)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def edited_agent(tmp_path, agent_file):
    """Copies the agent file with some text replaced. Only to test that no edit is ever ignored."""
    from ct_core.storage import import_agent

    def edit(old, new, name="my_agent"):
        source = agent_file.read_text()
        assert old in source
        copy = tmp_path / f"{name}.py"
        copy.write_text(source.replace(old, new))
        return import_agent(copy)

    return edit


@pytest.fixture(scope="session")
def read_metrics():
    def read(folder):
        with (folder / "metrics.csv").open() as stream:
            return [
                {key: float(x) for key, x in row.items() if x} for row in csv.DictReader(stream)
            ]

    return read


@pytest.fixture(scope="session")
def read_events():
    """Reads a folder with TensorBoard's own loader."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return lambda folder: EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()


@pytest.fixture(scope="session")
def read_weights():
    """The actor's and the critic's tensors in a folder's checkpoint, by a default `torch.load`."""
    import torch

    def read(folder):
        stored = torch.load(folder / "checkpoint.pt")
        return {
            f"{role}.{key}": x for role in ("actor", "critic") for key, x in stored[role].items()
        }

    return read


@pytest.fixture(scope="session")
def documented():
    """The code blocks of one language on a page of the docs."""
    return lambda page, language: re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S
    )


@pytest.fixture
def ticks(tmp_path, monkeypatch, capsys):
    """Runs the `ticks` command in this process, from `tmp_path`: (status, stdout, stderr)."""
    from ct_studies.command import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def extended_agent(tmp_path, root):
    """Copies an agent file with some code after its end, and imports the copy."""
    from ct_core.storage import import_agent

    def extend(code, name="my_agent", of="ct_ac_linearized"):
        copy = tmp_path / f"{name}.py"
        copy.write_text(f"{(root / 'agents' / f'{of}.py').read_text()}\n{code}\n")
        return import_agent(copy)

    return extend
