"""`LQRd-v1` as the discrete-time problem that its integrator makes it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem

Indices = NDArray[np.intp]


class Costs(NamedTuple):
    """The cost rate s'Qs + a'Ra, and the terminal cost s'Qf s."""

    Q: Array
    R: Array
    Qf: Array


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """Minimise the discounted sum of s'Qs + a'Ra, for s -> F s + G a + N(0, W), |a_j| <= u_max."""

    F: Array
    G: Array
    W: Array
    Q: Array
    R: Array
    Qf: Array
    x0_mean: Array
    x0_std: Array
    u_max: float
    steps: int
    gamma: float

    @classmethod
    def of(cls, env: ControlAffineSystem, beta: float, costs: Costs) -> Self:
        F, G, W = linear_step(env)
        exploration = env.exp_noise / math.sqrt(env.dt) * G
        return cls(
            F=F,
            G=G,
            W=W + exploration @ exploration.T,
            Q=costs.Q * env.dt,
            R=costs.R * env.dt,
            Qf=costs.Qf,
            x0_mean=env.x0_mean,
            x0_std=env.x0_std,
            u_max=env.u_max,
            steps=env.steps,
            gamma=math.exp(-beta * env.dt),
        )

    def discount_after(self, step: int) -> float:
        """The weight of what follows `step`. The terminal cost is paid within the last step."""
        return 1.0 if step == self.steps - 1 else self.gamma

    def independent_parts(self) -> Iterator[tuple[Indices, Indices, Self]]:
        """Split into (states, actions, problem) parts that share no dynamics and no cost.

        Noise that is correlated across parts does not join them: the cost is a sum over the parts,
        and the expectation of each term depends on that part's own noise alone.
        """
        between_states = (self.F != 0) | (self.Q != 0) | (self.Qf != 0)
        links = np.block([[between_states, self.G != 0], [self.G.T != 0, self.R != 0]])
        _, labels = connected_components(links, directed=False)
        state_labels, action_labels = np.split(labels, [len(self.F)])
        for label in np.unique(state_labels):
            states = np.flatnonzero(state_labels == label)
            actions = np.flatnonzero(action_labels == label)
            square = np.ix_(states, states)
            part = replace(
                self,
                F=self.F[square],
                G=self.G[np.ix_(states, actions)],
                W=self.W[square],
                Q=self.Q[square],
                R=self.R[np.ix_(actions, actions)],
                Qf=self.Qf[square],
                x0_mean=self.x0_mean[states],
                x0_std=self.x0_std[states],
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
    F, G, W = first = np.eye(len(A)) + A * length, B * length, Sigma @ Sigma.T * length
    for digit in f"{system.substeps:b}"[1:]:  # as a power is taken: square, and multiply
        for F2, G2, W2 in [(F, G, W), first][: 1 + int(digit)]:
            F, G, W = F2 @ F, F2 @ G + G2, F2 @ W @ F2.T + W2
    return F, G, W
