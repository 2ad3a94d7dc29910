"""`memory`: a bank of first-order lags, which lets a policy of one observation use the past.

    z <- z + (1 - exp(-dt / tau)) (input - z),      with tau spaced geometrically from dt to T / 2

A difference of fast lags is a derivative. A slow lag of the action, fed back, is an integrator.
"""

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.features import HIDING, MEMORY
from custom_envs.sde.simulator import Simulator, Transform, names_of
from custom_envs.sde.times import Time

USUAL_LAGS = 6
USUAL_SIZE = 180  # a plant with many sensors needs fewer lags, and the solver could not take them
MAX_LAGS = 32
MAX_OBSERVATION = 4096


def remembered(inner: Simulator, memory: object) -> Simulator:
    fitting = max(USUAL_SIZE // (len(inner.periods) + inner.system.action_dim), 1)
    usual = min(USUAL_LAGS, fitting) if inner.features & HIDING else 0
    lags = usual if memory is None else checks.integer("memory", memory, 0, MAX_LAGS)
    return Memory(inner, lags) if lags else inner


class Memory(Transform):
    """The state holds the lags of the earlier readings and actions, with the fastest bank first.

    A bank has the readings, with each angle as its sine, then the angles' cosines, and the actions.

    Attributes:
        readings: Their number. Any setpoints follow them in an observation.
        angles: Which of them are angles.
        time_constants: Of each bank, (lags,).
        shares: Of the way to its input that each bank goes in a step, (lags, 1).
    """

    feature = MEMORY

    def __init__(self, inner: Simulator, lags: int) -> None:
        system = inner.system
        self.readings = len(inner.periods) - system.setpoint_count
        self.angles = np.flatnonzero(inner.periods < np.inf)
        size = lags * (self.readings + len(self.angles) + system.action_dim)
        if len(inner.periods) + size > MAX_OBSERVATION:
            raise ValueError(
                f"memory={lags} makes an observation of {len(inner.periods) + size:,} numbers, "
                f"above the limit of {MAX_OBSERVATION:,}"
            )
        super().__init__(inner, own_states=size)
        self.periods = np.append(inner.periods, np.full(size, np.inf))
        self.time_constants = system.dt * np.geomspace(1, max(system.span / 2, 1), lags)
        self.shares = -np.expm1(-system.dt / self.time_constants)[:, None]

    @property
    def labels(self) -> tuple[str, ...]:
        system = self.system
        inputs = list(self.inner.labels[: self.readings])
        for angle in self.angles:
            inputs.append(f"cos {inputs[angle]}")
            inputs[angle] = f"sin {inputs[angle]}"
        inputs += names_of("action", system.action_names, system.action_dim)
        lags = (f"{name}, lag {tau:.3g}" for tau in self.time_constants for name in inputs)
        return (*self.inner.labels, *lags)

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        first = super().start(normals, plant_state)
        nominal = np.tile(self.system.u_nominal, (len(first), 1))
        self.own_states(first)[:] = np.tile(self._inputs(first, nominal), len(self.shares))
        return first

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        after = super().step(state, action, normals, time)
        inputs = self._inputs(state, self.sent(state, action, normals))
        banks = self.own_states(state).reshape(len(state), len(self.shares), -1)
        changes = self.shares * (inputs[:, None] - banks)
        self.own_states(after)[:] += changes.reshape(len(state), -1)
        return after

    def observe(self, state: Array) -> Array:
        return np.concat([super().observe(state), self.own_states(state)], axis=1)

    def sent_between(self, earlier: Array, later: Array) -> Array:
        """The actions that led from one observation to the next, by the fastest bank's change."""
        end = len(self.inner.periods) + self.readings + len(self.angles) + self.system.action_dim
        before, after = (own[:, end - self.system.action_dim : end] for own in (earlier, later))
        return np.asarray(before + (after - before) / self.shares[0])

    def _inputs(self, state: Array, actions: Array) -> Array:
        readings = super().observe(state)[:, : self.readings]
        phases = readings[:, self.angles] * (2 * np.pi / self.periods[self.angles])
        inputs = np.concat([readings, np.cos(phases), actions], axis=1)
        inputs[:, self.angles] = np.sin(phases)
        return inputs
