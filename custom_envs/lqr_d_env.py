"""`LQRd-v1`: linear dynamics and a quadratic cost, in any dimension."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import DYNAMICS, Exploration, Integrator, LinearDynamics, constant


class LQRdEnv(ControlAffineEnv):
    """ds = (A s + B a) dt + Sigma dw, with reward rate -(s'Qs + a'Ra).

    The defaults are the paper's problem.

    ## Spaces
    The observation is the state, (d,) in float32; the action is (m,), clipped to [-u_max, u_max].

    ## Reward
    -(s'Qs + a'Ra) dt for the state before the step. The last step adds -s'Qf s for the state
    after it.

    ## Start and end
    s0 ~ N(x0_mean, x0_std^2), coordinate by coordinate. An episode terminates after T / dt steps.

    ## Arguments
    A scalar stands for that multiple of the identity, and a vector for a diagonal (for `B`, one
    column). The sizes come from the arrays, else from `state_dim` (1) and `action_dim`
    (`state_dim`). `Sigma` is a diffusion matrix, not a covariance. `Q`, `R` and `Qf` must be
    symmetric; an indefinite one gets a warning. None for `Sigma` or `x0_mean` means the default.
    `exp_noise` and `exploration` set the exploration noise, and `integrator="exact"` steps a stiff
    or oscillating plant without error; see docs/environments.md.
    """

    rewards_are_costs = True

    def __init__(
        self,
        A: ArrayLike = -0.5,
        B: ArrayLike = 1.0,
        Q: ArrayLike = 500.0,
        R: ArrayLike = 0.0,
        Qf: ArrayLike = 0.0,
        *,
        Sigma: ArrayLike | None = 0.1,
        state_dim: int | None = None,
        action_dim: int | None = None,
        dt: float = 0.02,
        T: float = 1.0,
        x0_mean: ArrayLike | None = 1.0,
        x0_std: ArrayLike = 0.0,
        u_max: float = 20.0,
        exp_noise: float = 0.05,
        exploration: Exploration = "white",
        integrator: Integrator = "euler",
        substeps: int = 1,
        observe_time: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        Sigma, x0_mean = 0.1 if Sigma is None else Sigma, 1.0 if x0_mean is None else x0_mean
        given = dict(A=A, B=B, Q=Q, R=R, Qf=Qf, Sigma=Sigma, x0_mean=x0_mean, x0_std=x0_std)
        arrays = {name: checks.real_array(name, value) for name, value in given.items()}
        if arrays["B"].ndim == 1:
            arrays["B"] = arrays["B"][:, None]
        state_sizes = {name: len(x) for name, x in arrays.items() if x.ndim and name != "R"}
        action_sizes = {name: arrays[name].shape[-1] for name in ("B", "R") if arrays[name].ndim}
        d = checks.common_size("state_dim", state_dim, state_sizes)
        m = checks.common_size("action_dim", action_dim, action_sizes, default=d)

        self.A = checks.matrix("A", arrays["A"], d, d)
        self.B = checks.matrix("B", arrays["B"], d, m)
        self.Sigma = checks.matrix("Sigma", arrays["Sigma"], d, d)
        self.Q = checks.cost_matrix("Q", arrays["Q"], d)
        self.R = checks.cost_matrix("R", arrays["R"], m)
        self.Qf = checks.cost_matrix("Qf", arrays["Qf"], d)
        costs = {"Q": self.Q, "R": self.R, "Qf": self.Qf}
        self._indefinite = [name for name, cost in costs.items() if checks.is_indefinite(cost)]
        if self._indefinite:
            self.rewards_are_costs = False
        super().__init__(
            state_dim=d,
            action_dim=m,
            dt=dt,
            T=T,
            x0_mean=x0_mean,
            x0_std=x0_std,
            u_max=u_max,
            exp_noise=exp_noise,
            exploration=exploration,
            integrator=integrator,
            substeps=substeps,
            observe_time=observe_time,
            seed=seed,
            render_mode=render_mode,
        )

    def caveats(self) -> list[str]:
        return super().caveats() + [
            f"{name} is indefinite (it has eigenvalue "
            f"{np.linalg.eigvalsh(getattr(self, name))[0]:.3g}), so some rewards are positive: "
            "there is no cost ratio, and there may be no optimum"
            for name in self._indefinite
        ]

    def linear_dynamics(self) -> LinearDynamics | None:
        linear = self.keeps(LQRdEnv, DYNAMICS)
        return LinearDynamics(self.A, self.B, self.Sigma) if linear else None

    def drift(self, state: Array) -> Array:
        return _times(self.A, state)

    def control_matrix(self, state: Array) -> Array:
        return constant(self.B, state)

    def diffusion(self, state: Array) -> Array:
        return constant(self.Sigma, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return -(_quadratic(self.Q, state) + _quadratic(self.R, action))

    def terminal_reward(self, state: Array) -> Array:
        return -_quadratic(self.Qf, state)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2 * _times(self.R, action)


def _times(matrix: Array, rows: Array) -> Array:
    """M x for each row x. Unlike `rows @ matrix.T`, it rounds alike for any number of rows."""
    return np.asarray(np.matvec(matrix, rows))


def _quadratic(matrix: Array, rows: Array) -> Array:
    """x'Mx for each row x."""
    return np.asarray(np.vecdot(rows, np.matvec(matrix, rows)))


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, LQRdEnv)
