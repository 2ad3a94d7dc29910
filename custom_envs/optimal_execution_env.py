"""`OptimalExecution-v0`: sell a block of shares, neither too fast nor too late."""

from functools import partial
from typing import Any

from custom_envs import checks
from custom_envs.interfaces import ControlAffineVectorEnv
from custom_envs.lqr_d_env import LQRdEnv


class OptimalExecutionEnv(LQRdEnv):
    """The problem of Almgren and Chriss, in shares and days: ds = -a dt.

    Selling fast moves the price against the seller, and holding shares is a risk.

    ## Spaces
    The observation is the shares that are left. The action is the rate of selling, from 0 to all
    of them in one day. The nominal action sells them evenly.

    ## Reward
    -(Q s^2 + R a^2) dt, with the risk Q = 1.8e-6 and the impact R = 2.5e-6. The last step adds
    -1e-4 s^2 for what is unsold. There is no discount.

    ## Start and end
    s0 is `shares`. An episode terminates after five days.

    ## Arguments
    `shares` is > 0. The others are those of `LQRd-v1`.
    """

    def __init__(self, *, shares: float = 1e6, T: float = 5.0, **keywords: Any) -> None:
        shares = checks.number("shares", shares, positive=True)
        days = checks.number("T", T, positive=True)
        own = dict(
            A=0.0,
            B=-1.0,
            Sigma=0.0,
            Q=1.8e-6,
            R=2.5e-6,
            Qf=1e-4,
            dt=0.1,
            beta=0.0,
            x0_mean=shares,
            u_min=0.0,
            u_max=shares,
            u_nominal=shares / max(days, 1),
            state_names=("shares",),
            action_names=("selling (shares/day)",),
        )
        super().__init__(T=T, **own | keywords)  # type: ignore[arg-type]


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, OptimalExecutionEnv)
