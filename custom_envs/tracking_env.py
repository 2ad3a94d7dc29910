"""`Tracking-v0`: follow a reference that moves."""

import math
from functools import partial
from typing import Any

from custom_envs import checks
from custom_envs.interfaces import ControlAffineVectorEnv
from custom_envs.lqr_d_env import LQRdEnv


class TrackingEnv(LQRdEnv):
    """A first-order lag, ds = (a - s) dt + 0.2 dw, whose output should follow a sine wave.

    It is the textbook linear-quadratic tracker. The best action looks ahead, and so depends on the
    time as much as on the state.

    ## Spaces
    The observation is the output, (1,), and the action is the input, (1,).

    ## Reward
    -((s - sin(2 pi frequency t))^2 + 0.01 a^2) dt, and no terminal reward.

    ## Start and end
    s0 = 0. An episode terminates after T / dt steps.

    ## Arguments
    `frequency` is >= 0. The others are those of `LQRd-v1`, and a `setpoint` replaces the wave.
    """

    def __init__(self, *, frequency: float = 1.0, **keywords: Any) -> None:
        own = dict(
            A=-1.0,
            B=1.0,
            Sigma=0.2,
            Q=1.0,
            R=0.01,
            setpoint=partial(_wave, checks.number("frequency", frequency)),
            dt=0.04,
            T=6.0,
            x0_mean=0.0,
            exp_noise=0.2,
            state_names=("output",),
            action_names=("input",),
        )
        super().__init__(**own | keywords)  # type: ignore[arg-type]


def _wave(frequency: float, time: float) -> float:
    return math.sin(2 * math.pi * frequency * time)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, TrackingEnv)
