"""The problems, and what each agent may spend on them. Any change here needs a new VERSION."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from custom_envs import read_env_file

VERSION = 2

CPU_SECONDS, QUICK_CPU_SECONDS = 30.0, 8.0  # for each seed
SEEDS, QUICK_SEEDS = 5, 3
SCORE_EPISODES, MODEL_EPISODES = 64, 10
AGENTS = (
    "ct_ac_martingale",
    "ct_q_learning",
    "ct_ac_model_based",
    "ct_ac_linearized",
    "ppo",
    "sac",
)


class Entry(NamedTuple):
    """A problem's flags, and the episodes that an agent may play on it."""

    flags: dict[str, Any]
    episodes: int


_DOUBLE_INTEGRATOR = {
    "A": [[0, 1], [0, 0]],
    "B": [0, 1],
    "Q": [100, 1],
    "R": 0.01,
    "x0_mean": [1, 0],
}
PROBLEMS = {
    "paper": Entry({}, 2400),
    "d=8": Entry({"data_dim": 8}, 4800),
    "double-integrator": Entry({"env_kwargs": _DOUBLE_INTEGRATOR, "horizon": 2.0}, 4800),
    "ConstantDrift-v0": Entry({"env_id": "ConstantDrift-v0"}, 2400),
    "ModulatedGain-v0": Entry({"env_id": "ModulatedGain-v0"}, 2400),
    "DoubleWell-v0": Entry({"env_id": "DoubleWell-v0"}, 9600),
    "ConverseHJB-v0": Entry({"env_id": "ConverseHJB-v0"}, 9600),
    "StochasticPendulum-v0": Entry({"env_id": "StochasticPendulum-v0"}, 9600),
    "CartPoleSwingUp-v0": Entry({"env_id": "CartPoleSwingUp-v0"}, 9600),
    "Merton-v0": Entry({"env_id": "Merton-v0"}, 19200),
    "RadialHJB-v0": Entry(
        {"env_id": "RadialHJB-v0", "data_dim": 8, "env_kwargs": {"strength": 5}}, 9600
    ),
    "MixedCopies-v0": Entry({"env_id": "MixedCopies-v0"}, 9600),
}
QUICK_PROBLEMS = ("paper", "DoubleWell-v0", "Merton-v0")
# Rows of `ticks benchmark --suites peers` that are not in the suite, and can still be named.
OTHER_PROBLEMS = {"d=32": Entry({"data_dim": 32}, 25600), "dt=0.002": Entry({"dt": 0.002}, 2400)}


def budget(agent: str, entry: Entry) -> dict[str, int]:
    """Algorithm 1 keeps its default, as it gets worse if it trains on. A model needs few."""
    if agent in ("ct_ac_linearized", "ct_ac_infinite_width"):
        return {}
    return {"episodes": MODEL_EPISODES if agent == "ct_ac_model_based" else entry.episodes}


def plants(folder: Path | None) -> dict[str, Entry]:
    """A problem for each .mat file in `folder`, by the file's name."""
    files = [] if folder is None else sorted(folder.glob("*.mat"))
    if folder is not None and not files:
        raise ValueError(f"--plants {folder}: it holds no .mat file")
    return {file.stem: Entry(_plant_flags(file), 19200) for file in files}


def _plant_flags(file: Path) -> dict[str, Any]:
    """The control matrix is B2 in controlgym's files, and B in COMPleib itself."""
    try:
        read_env_file(file, {"B": "B2"})
        control = "B2"
    except ValueError:  # a run reports any other fault of the file
        control = "B"
    keys = ["A=A", f"B={control}", "Cz=C1", "Dz=D12"]
    return {"env_file": file, "env_keys": keys, "u_max": math.inf}
