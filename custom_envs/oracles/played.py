"""Yardsticks that rest on playing a policy: the user's own, or the best that a search has found."""

import math

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.episodes import WHOLE_RETURN, StepPolicy, played_for, simulate
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.verification import rests_on_rare_episodes
from custom_envs.sde import ControlAffineSystem

MOST_PATHS, MAX_PRODUCTS = 4096, 2**28
AGREEMENT = 0.02  # a formula in continuous time may miss the env's return by this share of it


class PlayedOracle(Oracle):
    """The best known policy. Its return is a mean, and `grid_error` twice its standard error."""

    exact, _is_a_bound = False, False

    def __init__(
        self, system: ControlAffineSystem, beta: float, policy: StepPolicy, name: str
    ) -> None:
        super().__init__(system, beta)
        self._policy, self._bounds = policy, (system.u_min, system.u_max)
        whole = played_for(system, beta, WHOLE_RETURN)
        products = whole.steps * whole.substeps * (whole.state_dim + whole.action_dim) ** 2
        count = int(np.clip(MAX_PRODUCTS // products, 64, MOST_PATHS))
        episodes = simulate(whole, beta, self._action_at, count, record=False, seed=1)
        if not np.isfinite(episodes.returns).all():
            raise NoOracleError(f"the episodes of {name} overflow")
        self.expected_return, self.reward_swing = float(episodes.returns.mean()), episodes.swing
        self.grid_error = 2 * float(episodes.returns.std(ddof=1)) / math.sqrt(count)
        self.resolution, self._size = 2 * self.grid_error + 1e-9 * episodes.size, episodes.size
        if rests_on_rare_episodes(episodes.returns, 1e-4 * episodes.size):
            self.doubt = f"rare episodes dominate the return of {name}"

    def _action_at(self, state: Array, step: int) -> Array:
        return np.asarray(np.clip(self._policy(state, step), *self._bounds))


class StatedOracle(PlayedOracle):
    """The user's `optimal_return`, checked against a policy.

    If it is their `optimal_policy`, that must earn the return, and is then taken to be optimal. Any
    other policy must only not exceed it.
    """

    def __init__(
        self,
        system: ControlAffineSystem,
        beta: float,
        policy: StepPolicy,
        stated: float,
        is_theirs: bool,
    ) -> None:
        name = "optimal_policy" if is_theirs else "the best policy that we found"
        super().__init__(system, beta, policy, name)
        earned, noise = self.expected_return, self.resolution
        if (
            abs(earned - stated) if is_theirs else earned - stated
        ) > noise + AGREEMENT * self._size:
            raise NoOracleError(
                f"optimal_return is {stated:.5g}, but {name} earns {earned:.5g} +- "
                f"{self.grid_error / 2:.2g} at dt = {system.dt:g}"
            )
        if earned <= stated + noise:  # or else the return that was seen is the best known
            self.expected_return, self._earned, self._is_a_bound = stated, min(earned, stated), True
            self.exact = is_theirs and earned >= stated - noise
