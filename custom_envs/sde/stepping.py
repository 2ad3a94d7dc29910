"""How a problem is stepped: its clock, its integrator and its noise."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from custom_envs import checks

Exploration = Literal["white", "merged", "wiener"]
Integrator = Literal["auto", "adaptive", "euler", "exact", "runge-kutta"]

MAX_STEPS = 1_000_000
MAX_NOISE_STEPS = 10_000_000
MAX_TIME_CONSTANT = 100_000  # steps


class Step(NamedTuple):
    """How a time step is integrated."""

    integrator: Integrator
    substeps: int


EULER = Step("euler", 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stepping:
    """`ControlAffineEnv` explains these settings."""

    dt: float
    steps: int
    span: int  # the steps over which errors add up; it stays if an episode is played on beyond T
    integrator: Integrator  # never "auto"
    substeps: int
    noise_dt: float | None
    exp_noise: Any  # a float, or an array with one for each action
    exploration: Exploration

    @property
    def takes_one_euler_step(self) -> bool:
        return self.integrator == "euler" and self.substeps == 1


def episode_steps(T: float, dt: float) -> int:
    """T / dt: the nearest integer if it is within rounding error (float32's), else the floor."""
    ratio = checks.number("T", T, positive=True) / checks.number("dt", dt, positive=True)
    if ratio >= MAX_STEPS + 0.5:
        raise ValueError(f"T / dt = {ratio:.3g} steps, above the limit of {MAX_STEPS:,}")
    steps = round(ratio) if math.isclose(ratio, round(ratio), rel_tol=2e-7) else math.floor(ratio)
    if steps == 0:
        raise ValueError(f"T = {T} is shorter than one step of dt = {dt}")
    return steps


def time_constant(stepping: Stepping, beta: float) -> int:
    """The steps in which the discount of a continuing problem falls by the factor e."""
    if not beta * stepping.dt * MAX_TIME_CONSTANT >= 1:
        raise ValueError(
            f"continuing=True needs beta > 0, and at this dt at least "
            f"{1 / (stepping.dt * MAX_TIME_CONSTANT):.2g}; got {beta:g}"
        )
    return math.ceil(1 / (beta * stepping.dt))


def check_noise_dt(noise_dt: float, dt: float, steps: int, substeps: int) -> None:
    ratio = dt / checks.number("noise_dt", noise_dt, positive=True)
    if ratio * steps > MAX_NOISE_STEPS:
        raise ValueError(f"T / noise_dt is above the limit of {MAX_NOISE_STEPS:,}")
    if not math.isclose(ratio, round(ratio), rel_tol=2e-7) or round(ratio) % substeps:
        length = "dt" if substeps == 1 else "dt / substeps"
        raise ValueError(
            f"{length} = {dt / substeps:g} must be a whole multiple of noise_dt = {noise_dt:g}"
        )
