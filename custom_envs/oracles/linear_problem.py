"""A linear system with a quadratic cost, as the discrete-time problem that its steps pose."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from custom_envs.checks import Array
from custom_envs.oracles.offer import NoOracleError
from custom_envs.sde import ControlAffineSystem, Time, mean_step, unit_responses
from custom_envs.sde.exact_step import LinearDynamics, exact_step
from custom_envs.sde.simulation import WHOLE_RETURN, played_for

Indices = NDArray[np.intp]
LinearStep = tuple[Array, Array, Array]  # F, G and W

MAX_STAGE_ENTRIES = 2**24


class Costs(NamedTuple):
    """The cost rate e'Qe + a'Ra + 2 e'Na and the terminal cost e'Qf e, for e = s - setpoint."""

    Q: Array
    R: Array
    N: Array
    Qf: Array
    setpoint: Array


class Stage(NamedTuple):
    """One step: it costs e'Qe + a'Ra + 2 e'Na, and leads to F e + G a + f + N(0, W)."""

    F: Array
    G: Array
    f: Array
    W: Array
    Q: Array
    R: Array
    N: Array

    def with_constant(self) -> "Stage":
        F, W, Q = (np.pad(matrix, (0, 1)) for matrix in (self.F, self.W, self.Q))
        F[:, -1] = *self.f, 1
        G, N = (np.pad(matrix, ((0, 1), (0, 0))) for matrix in (self.G, self.N))
        return Stage(F, G, np.zeros(len(F)), W, Q, self.R, N)

    def only(self, states: Indices, actions: Indices) -> "Stage":
        square = np.ix_(states, states)
        oblong = np.ix_(states, actions)
        return Stage(
            F=self.F[square],
            G=self.G[oblong],
            f=self.f[states],
            W=self.W[square],
            Q=self.Q[square],
            R=self.R[np.ix_(actions, actions)],
            N=self.N[oblong],
        )


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """Minimise the discounted sum of the costs of `stages`: one for each step, or one for all.

    Each action lies between `low` and `high`. A continuing problem has no terminal cost, and its
    `steps` are as many as count.
    """

    stages: list[Stage]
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
        cls, env: ControlAffineSystem, beta: float, costs: Sequence[Costs], step: LinearStep | None
    ) -> Self:
        """`costs` has those of each step and of the end, or one entry if nothing depends on time.

        `step` stands in for `linear_step`, where the drift has a constant too.
        """
        is_varying = len(costs) > 1
        if is_varying and env.steps * (env.state_dim + env.action_dim) ** 2 > MAX_STAGE_ENTRIES:
            raise NoOracleError(f"the matrices of {env.steps:,} steps are too many to store")
        if not env.dynamics_depend_on_time:
            step = step or linear_step(env, None)
        stages = []
        for k, (now, then) in enumerate(itertools.pairwise(costs if is_varying else [*costs] * 2)):
            F, G, W = step or linear_step(env, env.time_of(k))
            exploration = env.exp_noise / math.sqrt(env.dt) * G
            moved = mean_step(env, now.setpoint[None], np.zeros_like(G[:1]), env.time_of(k))[0]
            Q, R, N = (matrix * env.dt for matrix in now[:3])
            stages.append(
                Stage(F, G, moved - then.setpoint, W + exploration @ exploration.T, Q, R, N)
            )
        return cls(
            stages=stages,
            Qf=costs[-1].Qf * (not env.continuing),
            x0_mean=env.x0_mean - costs[0].setpoint,
            x0_std=env.x0_std,
            low=np.full(env.action_dim, env.u_min),
            high=np.full(env.action_dim, env.u_max),
            steps=played_for(env, beta, WHOLE_RETURN).steps,
            gamma=math.exp(-beta * env.dt),
            continuing=env.continuing,
        )

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.Qf), len(self.low)

    @property
    def has_constant_drift(self) -> bool:
        return any(stage.f.any() for stage in self.stages)

    @property
    def is_even(self) -> bool:
        """Whether it has an end, and nothing but the clip sets it apart from a plain regulator."""
        stage, *others = self.stages
        is_centred = not (stage.f.any() or stage.N.any() or (self.low != -self.high).any())
        return is_centred and not others and not self.continuing

    def stage(self, step: int) -> Stage:
        return self.stages[step if len(self.stages) > 1 else 0]

    def discount_after(self, step: int) -> float:
        """The weight of what follows `step`. The terminal cost is paid within the last step."""
        return 1.0 if step == self.steps - 1 and not self.continuing else self.gamma

    def with_constant(self) -> Self:
        """The same problem without `f`, by a further coordinate of the state that is always 1."""
        return replace(
            self,
            stages=[stage.with_constant() for stage in self.stages],
            Qf=np.pad(self.Qf, (0, 1)),
            x0_mean=np.append(self.x0_mean, 1),
            x0_std=np.append(self.x0_std, 0),
        )

    def independent_parts(self) -> Iterator[tuple[Indices, Indices, Self]]:
        """Split into (states, actions, problem) parts that share no dynamics and no cost.

        Noise that is correlated across parts does not join them: the cost is a sum over the parts,
        and the expectation of each term depends on that part's own noise alone.
        """
        F, G, _, _, Q, R, N = (np.any(parts, axis=0) for parts in zip(*self.stages, strict=True))
        links = np.block([[F | Q | (self.Qf != 0), G | N], [(G | N).T, R]])
        _, labels = connected_components(links, directed=False)
        state_labels, action_labels = np.split(labels, [len(F)])
        # An action that moves nothing joins the first part: its bounds may keep it from being free.
        action_labels[
            ~np.isin(action_labels, state_labels) & ((self.low > 0) | (self.high < 0)).any()
        ] = state_labels[0]
        for label in np.unique(state_labels):
            states = np.flatnonzero(state_labels == label)
            actions = np.flatnonzero(action_labels == label)
            part = replace(
                self,
                stages=[stage.only(states, actions) for stage in self.stages],
                Qf=self.Qf[np.ix_(states, states)],
                x0_mean=self.x0_mean[states],
                x0_std=self.x0_std[states],
                low=self.low[actions],
                high=self.high[actions],
            )
            yield states, actions, part

    def fingerprint(self) -> tuple[bytes, ...]:
        """Equal for two equal parts of one problem."""
        arrays = self.Qf, self.x0_mean, self.x0_std, self.low, self.high
        return tuple(array.tobytes() for array in itertools.chain(arrays, *self.stages))


def linear_step(system: ControlAffineSystem, time: Time) -> LinearStep:
    """F, G and W of a linear system's step, s' = F s + G (a + b) + N(0, W)."""
    if system.integrator == "exact":
        F, G, noise = system.exact_step
        return F, G, noise @ noise.T
    dynamics, length = system.linear_dynamics, system.dt / system.substeps
    if dynamics is None:  # the matrices change within the step
        ends = np.cumsum([system.state_dim, system.action_dim])
        F, G, noise = np.hsplit(unit_responses(system, time).T, ends)
        return F, G, noise @ noise.T * system.dt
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
