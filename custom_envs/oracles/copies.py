"""The yardstick of independent copies of a system, from that of one."""

from collections.abc import Callable

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.oracle import Oracle
from custom_envs.sde import ControlAffineSystem


class CopiesOracle(Oracle):
    """`unmix` takes (N, copies d) states to the (N copies, d) states of the copies."""

    def __init__(
        self,
        system: ControlAffineSystem,
        part: Oracle,
        copies: int,
        unmix: Callable[[Array], Array],
    ) -> None:
        super().__init__(system, part.beta)
        self._part, self._copies, self._unmix = part, copies, unmix
        self.exact, self.doubt, self._is_a_bound = part.exact, part.doubt, part.kind != "best_known"
        self.expected_return, self._earned = copies * part.expected_return, copies * part.bounds[0]
        self.grid_error = copies * part.grid_error
        self.reward_swing, self.resolution = copies * part.reward_swing, copies * part.resolution

    def _action_at(self, state: Array, step: int) -> Array:
        return self._part.policy(self._unmix(state), step * self._dt).reshape(len(state), -1)

    def _value_at(self, state: Array, step: int) -> Array:
        values = self._part.value(self._unmix(state), step * self._dt)
        return np.asarray(values.reshape(-1, self._copies).sum(axis=1))
