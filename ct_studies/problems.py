"""The problems that the leaderboard and the benchmarks name, as the flags that pose them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from custom_envs import BUILT_IN_SYSTEMS, read_env_file, register_system

Flags = dict[str, Any]

FIRST_UNSEEN = 1000  # no drawn plant from this seed on may be used for tuning
FIRST_UNSEEN_SYSTEM = 3000  # the same for RandomSystem-v0, whose earlier seeds have prompted fixes

# ds = a dt + dw until |s| >= 1, at the cost 1 + a^2 / 2. The exploration noise is a part of dw.
register_system(
    "benchmark/Exit-v0",
    drift=np.zeros_like,
    control_matrix=1.0,
    diffusion=0.6,
    reward_rate=lambda s, a: -1 - a[:, 0] ** 2 / 2,
    exits=lambda s: np.abs(s[:, 0]) >= 1,
    rewards_are_costs=True,
    x0_mean=0.0,
    T=5.0,
    u_max=10.0,
    exp_noise=0.8,
)


def random_system(seed: int, units: str = "scrambled") -> Flags:
    return {"env_id": "RandomSystem-v0", "env_kwargs": {"problem_seed": seed, "units": units}}


def _linear(**keywords: Any) -> Flags:
    return {"env_kwargs": keywords}


def _oscillator(**keywords: Any) -> Flags:
    """A lightly damped mass on a spring, from a random start."""
    plant = {"A": [[0, 1], [-4, -0.2]], "B": [0, 1], "Q": [10, 1], "R": 0.1, "u_max": 10}
    return _linear(**plant, x0_mean=0, x0_std=1, T=3, dt=0.05, **keywords)


def _coupled(seed: int) -> Flags:
    """Four states and two actions, with entries of A ~ N(0, 1/4) and of B ~ N(0, 1/2)."""
    generator = np.random.default_rng(seed)
    A = generator.normal(0, math.sqrt(1 / 4), (4, 4)).tolist()
    B = generator.normal(0, math.sqrt(1 / 2), (4, 2)).tolist()
    return _linear(A=A, B=B, Q=1, R=0.1, x0_mean=0, x0_std=1, u_max=math.inf, exp_noise=0.3)


PROBLEMS: dict[str, Flags] = {
    "paper": {},
    "B=-1": _linear(B=-1),
    "s0=-1": _linear(x0_mean=-1),
    "A=2": _linear(A=2),
    "Q=500000": _linear(Q=500_000),
    "Q=1,R=0.1": _linear(Q=1, R=0.1),
    "dt=0.002": {"dt": 0.002},
    "d=8": {"data_dim": 8},
    "d=32": {"data_dim": 32},
    "random-start": _linear(x0_mean=0, x0_std=1),
    "runaway": _linear(A=2, T=5),
    "terminal-cost": _linear(Q=0, Qf=10, R=0.1),
    "continuing": _linear(A=1, Q=1, R=0.1, u_max=math.inf, continuing=True) | {"beta": 0.5},
    "double-integrator": {
        **_linear(A=[[0, 1], [0, 0]], B=[0, 1], Q=[100, 1], R=0.01, x0_mean=[1, 0]),
        "horizon": 2.0,
    },
    "sensor": _oscillator(measured=[0], sensor_noise=0.02),
    "delay": _oscillator(delay=0.2),
    **{f"coupled-{seed}": _coupled(seed) for seed in range(5)},
    **{env_id: {"env_id": env_id} for env_id in BUILT_IN_SYSTEMS if env_id != "LQRd-v1"},
    # At its defaults, which are "radial", control barely helps.
    "RadialHJB-v0": {"env_id": "RadialHJB-v0", "data_dim": 8, "env_kwargs": {"strength": 5}},
    "radial": {"env_id": "RadialHJB-v0"},
    "mixed-copies": {"env_id": "MixedCopies-v0", "env_kwargs": {"copies": 8}},
    "exit": {"env_id": f"{__name__}:benchmark/Exit-v0", "beta": 0.0},
}


def plants(folder: Path | None) -> dict[str, Flags]:
    """A problem for each .mat file in `folder`, by the file's name."""
    files = [] if folder is None else sorted(folder.glob("*.mat"))
    if folder is not None and not files:
        raise ValueError(f"--plants {folder}: it holds no .mat file")
    for file in files:
        if file.stem in PROBLEMS:
            raise ValueError(f"--plants: rename {file.name}, as a problem has that name already")
    return {file.stem: _plant_flags(file) for file in files}


def _plant_flags(file: Path) -> Flags:
    """The control matrix is B2 in controlgym's files, and B in COMPleib itself."""
    try:
        read_env_file(file, {"B": "B2"})
        control = "B2"
    except ValueError:  # a run reports any other fault of the file
        control = "B"
    keys = ["A=A", f"B={control}", "Cz=C1", "Dz=D12"]
    return {"env_file": file, "env_keys": keys, "u_max": math.inf}
