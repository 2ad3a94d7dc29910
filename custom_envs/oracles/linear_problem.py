"""`LQRd-v1` as the discrete-time problem that its Euler step makes it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from custom_envs.checks import Array
from custom_envs.lqr_d_env import LQRdEnv

Indices = NDArray[np.intp]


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
    def of(cls, env: LQRdEnv, beta: float) -> Self:
        exploration = env.exp_noise * env.B
        return cls(
            F=np.eye(env.state_dim) + env.A * env.dt,
            G=env.B * env.dt,
            W=(exploration @ exploration.T + env.Sigma @ env.Sigma.T) * env.dt,
            Q=env.Q * env.dt,
            R=env.R * env.dt,
            Qf=env.Qf,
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
