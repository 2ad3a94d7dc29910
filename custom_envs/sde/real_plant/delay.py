"""`delay`: an action reaches the plant after a dead time. Until then the nominal one holds."""

import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.features import DELAY
from custom_envs.sde.simulator import Simulator, Transform
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later

MAX_WAITING = 4096  # steps times actions
DIGITS = 5  # of a delay in steps, as a ratio of two float32 numbers has few more


def delayed(inner: Simulator, delay: ArrayLike) -> Simulator:
    system = inner.system
    delays = checks.each("delay", delay, system.action_dim, least=0)
    steps = np.round(delays / system.dt, DIGITS)
    if (waiting := np.ceil(steps.max()) * system.action_dim) > MAX_WAITING:
        raise ValueError(
            f"delay / dt keeps {waiting:,.0f} actions waiting, above the limit of {MAX_WAITING:,}"
        )
    return Delay(inner, steps) if steps.any() else inner


class Delay(Transform):
    """The state holds what has been sent, with the latest first.

    An action that arrives within a step splits that step there. Each piece has noise of its own.
    """

    feature = DELAY

    def __init__(self, inner: Simulator, steps: Array) -> None:
        system = inner.system
        self._steps = steps
        whole, fractions = np.divmod(steps, 1)
        # For each piece: its start and its length in steps, its simulator, and the actions' ages.
        self._pieces = []
        for begin, end in itertools.pairwise(np.union1d([0, 1], fractions).tolist()):
            piece = inner.with_system(replace(system, dt=(end - begin) * system.dt))
            ages = (whole + (fractions > begin)).astype(int)
            self._pieces.append((begin, end - begin, piece, ages))
        waiting = int(np.ceil(steps.max())) * system.action_dim
        further_draws = (len(self._pieces) - 1) * (inner.normals_per_step - system.action_dim)
        super().__init__(inner, own_states=waiting, own_normals=further_draws)

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        first = super().start(normals, plant_state)
        waiting = self.own_states(first)
        waiting[:] = np.resize(self.system.u_nominal, waiting.shape[1])
        return first

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        system = self.system
        m = system.action_dim
        sent = np.concat([self.sent(state, action, normals), self.own_states(state)], axis=1)
        # Merged exploration belongs to the plant's own noise, and so does not wait.
        exploration = normals[:, :m] * (system.exploration == "merged")
        diffusions = normals[:, m:].reshape(len(state), len(self._pieces), -1).swapaxes(0, 1)
        after = self.inner_states(state)
        for (begin, length, piece, ages), diffusion in zip(self._pieces, diffusions, strict=True):
            arrived = sent[:, ages * m + np.arange(m)]
            draws = np.concat([length**0.5 * exploration, diffusion], axis=1)
            after = piece.step(after, arrived, draws, later(time, begin * system.dt))
        return np.concat([after, sent[:, :-m]], axis=1)

    def with_system(self, system: ControlAffineSystem) -> Simulator:
        return Delay(self.inner.with_system(system), self._steps)
