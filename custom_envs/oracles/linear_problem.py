"""A linear system with a quadratic cost, as the discrete-time problem that its steps pose."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem, mean_step
from custom_envs.sde.exact_step import LinearDynamics, exact_step
from custom_envs.sde.simulation import WHOLE_RETURN, played_for

Indices = NDArray[np.intp]


class Costs(NamedTuple):
    """The cost rate e'Qe + a'Ra + 2 e'Na and the terminal cost e'Qf e, for e = s - setpoint."""

    Q: Array
    R: Array
    N: Array
    Qf: Array
    setpoint: Array


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """Minimise the discounted sum of e'Qe + a'Ra + 2 e'Na, for e -> F e + G a + f + N(0, W).

    Each action lies between `low` and `high`. A continuing problem has no terminal cost, and its
    `steps` are as many as count.
    """

    F: Array
    G: Array
    f: Array
    W: Array
    Q: Array
    R: Array
    N: Array
    Qf: Array
    x0_mean: Array
    x0_std: Array
    low: Array
    high: Array
    steps: int
    gamma: float
    continuing: bool

    @classmethod
    def of(
        cls, env: ControlAffineSystem, beta: float, costs: Costs, step: tuple[Array, Array, Array]
    ) -> Self:
        """The problem of `env`, whose `step` is s' = F s + G (a + b) + a constant + N(0, W)."""
        (F, G, W), setpoint, idle = step, costs.setpoint, np.zeros((1, env.action_dim))
        exploration = env.exp_noise / math.sqrt(env.dt) * G
        return cls(
            F=F,
            G=G,
            f=mean_step(env, setpoint[None], idle)[0] - setpoint,
            W=W + exploration @ exploration.T,
            Q=costs.Q * env.dt,
            R=costs.R * env.dt,
            N=costs.N * env.dt,
            Qf=costs.Qf * (not env.continuing),
            x0_mean=env.x0_mean - setpoint,
            x0_std=env.x0_std,
            low=np.full(env.action_dim, env.u_min),
            high=np.full(env.action_dim, env.u_max),
            steps=played_for(env, beta, WHOLE_RETURN).steps,
            gamma=math.exp(-beta * env.dt),
            continuing=env.continuing,
        )

    @property
    def is_even(self) -> bool:
        """Whether it has an end, and nothing but the clip sets it apart from a plain regulator."""
        return not (
            self.continuing or self.f.any() or self.N.any() or (self.low != -self.high).any()
        )

    def discount_after(self, step: int) -> float:
        """The weight of what follows `step`. The terminal cost is paid within the last step."""
        return 1.0 if step == self.steps - 1 and not self.continuing else self.gamma

    def with_constant(self) -> Self:
        """The same problem without `f`, by a further coordinate of the state that is always 1."""
        F, W, Q, Qf = (np.pad(matrix, (0, 1)) for matrix in (self.F, self.W, self.Q, self.Qf))
        F[:, -1] = *self.f, 1
        G, N = (np.pad(matrix, ((0, 1), (0, 0))) for matrix in (self.G, self.N))
        start = {"x0_mean": np.append(self.x0_mean, 1), "x0_std": np.append(self.x0_std, 0)}
        return replace(self, F=F, G=G, f=np.zeros(len(F)), W=W, Q=Q, N=N, Qf=Qf, **start)  # type: ignore[arg-type]

    def independent_parts(self) -> Iterator[tuple[Indices, Indices, Self]]:
        """Split into (states, actions, problem) parts that share no dynamics and no cost.

        Noise that is correlated across parts does not join them: the cost is a sum over the parts,
        and the expectation of each term depends on that part's own noise alone.
        """
        between_states, across = (
            (self.F != 0) | (self.Q != 0) | (self.Qf != 0),
            (self.G != 0) | (self.N != 0),
        )
        links = np.block([[between_states, across], [across.T, self.R != 0]])
        _, labels = connected_components(links, directed=False)
        state_labels, action_labels = np.split(labels, [len(self.F)])
        # An action that moves nothing joins the first part: its bounds may keep it from being free.
        action_labels[
            ~np.isin(action_labels, state_labels) & ((self.low > 0) | (self.high < 0)).any()
        ] = state_labels[0]
        for label in np.unique(state_labels):
            states = np.flatnonzero(state_labels == label)
            actions = np.flatnonzero(action_labels == label)
            square, oblong = np.ix_(states, states), np.ix_(states, actions)
            part = replace(
                self,
                F=self.F[square],
                G=self.G[oblong],
                f=self.f[states],
                W=self.W[square],
                Q=self.Q[square],
                R=self.R[np.ix_(actions, actions)],
                N=self.N[oblong],
                Qf=self.Qf[square],
                x0_mean=self.x0_mean[states],
                x0_std=self.x0_std[states],
                low=self.low[actions],
                high=self.high[actions],
            )
            yield states, actions, part

    def fingerprint(self) -> tuple[bytes, ...]:
        """Equal for equal problems."""
        return tuple(np.asarray(getattr(self, field.name)).tobytes() for field in fields(self))


def linear_step(system: ControlAffineSystem) -> tuple[Array, Array, Array]:
    """F, G and W of a linear system's step, s' = F s + G (a + b) + N(0, W)."""
    if system.integrator == "exact":
        F, G, noise = system.exact_step()
        return F, G, noise @ noise.T
    dynamics, length = system.linear_dynamics(), system.dt / system.substeps
    assert dynamics is not None
    A, B, Sigma = dynamics
    if system.integrator == "euler":
        first = np.eye(len(A)) + A * length, B * length, Sigma @ Sigma.T * length
    else:  # Runge-Kutta follows the flow of held inputs, of which the noise is one
        F, held, _ = exact_step(LinearDynamics(A, np.eye(len(A)), Sigma), length)
        first = F, held @ B, held @ Sigma @ Sigma.T @ held.T / length
    F, G, W = first
    for digit in f"{system.substeps:b}"[1:]:  # as a power is taken: square, and multiply
        for F2, G2, W2 in [(F, G, W), first][: 1 + int(digit)]:
            F, G, W = F2 @ F, F2 @ G + G2, F2 @ W @ F2.T + W2
    return F, G, W
