"""exploration="wiener": the noise on the action is b = exp_noise W(t) (the paper's section 7.1)."""

import math

from custom_envs.checks import Array
from custom_envs.sde.features import WIENER
from custom_envs.sde.simulator import Simulator, Transform
from custom_envs.sde.times import Time


class WienerExploration(Transform):
    """The state holds W(t), and the draws that white noise would take are its increments."""

    feature = WIENER

    def __init__(self, inner: Simulator) -> None:
        self._m = inner.system.action_dim
        self._root_of_dt = math.sqrt(inner.system.dt)
        super().__init__(inner, own_states=self._m)

    def inner_normals(self, state: Array, normals: Array) -> Array:
        """White noise is b = exp_noise xi / sqrt(dt)."""
        inner = normals.copy()
        inner[:, : self._m] = self._root_of_dt * state[:, -self._m :]
        return inner

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        after = super().step(state, action, normals, time)
        after[:, -self._m :] += self._root_of_dt * normals[:, : self._m]
        return after
