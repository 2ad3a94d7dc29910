"""`LQRd-v1`: linear dynamics and a quadratic cost, in any dimension."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import DYNAMICS, Exploration, Integrator, LinearDynamics, constant, matvec


class _Default(float):
    """A default that can be told from the same number, given on purpose."""


_Q, _R = _Default(500), _Default(0)


class LQRdEnv(ControlAffineEnv):
    """ds = (A s + B a) dt + Sigma dw, with reward rate -(e'Qe + a'Ra + 2 e'Na), e = s - setpoint.

    The defaults are the paper's problem.

    ## Spaces
    The observation is the state, (d,) in float32; the action is (m,), clipped to [u_min, u_max].

    ## Reward
    That rate times dt, for the state before the step. The last step adds -e'Qf e for the state
    after it. With `Cz` or `Dz` in place of `Q`, `R` and `N`, the rate is -|Cz e + Dz a|^2.

    ## Start and end
    s0 ~ N(x0_mean, x0_std^2), coordinate by coordinate. An episode terminates after T / dt steps.

    ## Arguments
    A scalar stands for that multiple of the identity, and a vector for a diagonal (for `B` and `N`,
    one column; for `Cz`, one row). The sizes come from the arrays, else from `state_dim` (1) and
    `action_dim` (`state_dim`). `Sigma` is a d x k diffusion matrix, not a covariance. `Q`, `R` and
    `Qf` must be symmetric; an indefinite one gets a warning. None for `Sigma` or `x0_mean` means
    the default. The other keywords are those of `ControlAffineEnv`.
    """

    Q: Array
    R: Array
    N: Array
    rewards_are_costs = True
    replaced_keywords: tuple[str, ...] = ()  # whose defaults do not hold in this env

    def __init__(
        self,
        A: ArrayLike = -0.5,
        B: ArrayLike = 1.0,
        Q: ArrayLike = _Q,
        R: ArrayLike = _R,
        Qf: ArrayLike = 0.0,
        *,
        Sigma: ArrayLike | None = 0.1,
        state_dim: int | None = None,
        action_dim: int | None = None,
        dt: float = 0.02,
        T: float = 1.0,
        x0_mean: ArrayLike | None = 1.0,
        x0_std: ArrayLike = 0.0,
        u_max: ArrayLike = 20.0,
        exp_noise: float = 0.05,
        exploration: Exploration = "white",
        integrator: Integrator = "auto",
        substeps: int | None = None,
        observe_time: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
        N: ArrayLike | None = None,
        Cz: ArrayLike | None = None,
        Dz: ArrayLike | None = None,
        setpoint: ArrayLike | None = None,
        u_min: ArrayLike | None = None,
        continuing: bool = False,
        noise_dt: float | None = None,
        beta: float | None = None,
    ) -> None:
        Sigma, x0_mean = 0.1 if Sigma is None else Sigma, 1.0 if x0_mean is None else x0_mean
        given = dict(A=A, B=B, Q=Q, R=R, Qf=Qf, Sigma=Sigma, x0_mean=x0_mean, x0_std=x0_std)
        optional = dict(N=N, Cz=Cz, Dz=Dz, setpoint=setpoint)
        given |= {name: value for name, value in optional.items() if value is not None}
        arrays = {name: checks.real_array(name, value) for name, value in given.items()}
        for name in (name for name in ("B", "N") if name in arrays and arrays[name].ndim == 1):
            arrays[name] = arrays[name][:, None]
        state_sizes = {
            name: x.shape[-1] if name == "Cz" else len(x)
            for name, x in arrays.items()
            if x.ndim and name not in ("R", "Dz")
        }
        action_sizes = {
            name: x.shape[-1]
            for name, x in arrays.items()
            if name in ("B", "R", "N", "Dz") and x.ndim > (name == "Dz")
        }
        d = checks.common_size("state_dim", state_dim, state_sizes)
        m = checks.common_size("action_dim", action_dim, action_sizes, default=d)

        self.A = checks.matrix("A", arrays["A"], d, d)
        self.B = checks.matrix("B", arrays["B"], d, m)
        self.Sigma = checks.noise_matrix("Sigma", arrays["Sigma"], d)
        self.setpoint = checks.vector("setpoint", arrays.get("setpoint", 0), d)
        self.Qf = checks.cost_matrix("Qf", arrays["Qf"], d)
        if arrays.keys() & {"Cz", "Dz"}:
            if not (isinstance(Q, _Default) and isinstance(R, _Default) and N is None):
                raise ValueError("Cz and Dz give the whole cost rate: leave out Q, R and N")
            Cz, Dz = _output_matrices(arrays.get("Cz"), arrays.get("Dz"), d, m)
            self.Q, self.R, self.N = Cz.T @ Cz, Dz.T @ Dz, Cz.T @ Dz
            self.replaced_keywords = ("Q", "R")
        else:
            self.Q = checks.cost_matrix("Q", arrays["Q"], d)
            self.R = checks.cost_matrix("R", arrays["R"], m)
            self.N = checks.matrix("N", arrays.get("N", np.zeros(())), d, m)
        costs = {"Q": self.Q, "R": self.R, "Qf": self.Qf}
        if self.N.any():
            costs["[[Q, N], [N', R]]"] = np.block([[self.Q, self.N], [self.N.T, self.R]])
        self._indefinite = {
            name: np.linalg.eigvalsh(cost)[0]
            for name, cost in costs.items()
            if checks.is_indefinite(cost)
        }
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
            u_min=u_min,
            continuing=continuing,
            noise_dt=noise_dt,
            beta=beta,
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
            f"{name} is indefinite (it has eigenvalue {lowest:.3g}), so some rewards are positive: "
            "there is no cost ratio, and there may be no optimum"
            for name, lowest in self._indefinite.items()
        ]

    def linear_dynamics(self) -> LinearDynamics | None:
        linear = self.keeps(LQRdEnv, DYNAMICS)
        return LinearDynamics(self.A, self.B, self.Sigma) if linear else None

    def drift(self, state: Array) -> Array:
        return matvec(self.A, state)

    def control_matrix(self, state: Array) -> Array:
        return constant(self.B, state)

    def diffusion(self, state: Array) -> Array:
        return constant(self.Sigma, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        error = state - self.setpoint
        cost = _quadratic(self.Q, error) + _quadratic(self.R, action)
        return -(cost + 2 * np.vecdot(error, matvec(self.N, action)) if self.N.any() else cost)

    def terminal_reward(self, state: Array) -> Array:
        return -_quadratic(self.Qf, state - self.setpoint)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        slope = matvec(self.R, action)
        return -2 * (slope + matvec(self.N.T, state - self.setpoint) if self.N.any() else slope)


def _output_matrices(Cz: Array | None, Dz: Array | None, d: int, m: int) -> tuple[Array, Array]:
    """Cz as (p, d) and Dz as (p, m). A vector Dz is a column if m = 1, and otherwise a row."""
    Cz = Cz[None] if Cz is not None and Cz.ndim == 1 else Cz
    Dz = (Dz[:, None] if m == 1 else Dz[None]) if Dz is not None and Dz.ndim == 1 else Dz
    rows = {name: len(x) for name, x in (("Cz", Cz), ("Dz", Dz)) if x is not None and x.ndim}
    p = checks.common_size("the outputs", None, rows, default=m if Cz is None else d)
    return (
        checks.matrix("Cz", np.zeros(()) if Cz is None else Cz, p, d),
        checks.matrix("Dz", np.zeros(()) if Dz is None else Dz, p, m),
    )


def _quadratic(matrix: Array, rows: Array) -> Array:
    """x'Mx for each row x."""
    image = matvec(matrix, rows)
    return (rows * image)[..., 0] if len(matrix) == 1 else np.asarray(np.vecdot(rows, image))


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, LQRdEnv)
