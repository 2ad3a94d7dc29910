"""Whether an exported policy is the stored one, but for rounding.

Two runtimes round differently, and a steep policy magnifies that. So the policy's own program is
run with each intermediate result shaken by a few units in its last place. How far that moves an
action is what rounding can explain at that state. A smooth policy gains next to nothing by it.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ct_core.envs import Problem
from ct_core.support import torch_seeded
from custom_envs import Policy
from custom_envs.checks import Array

TOLERANCE = 1e-4  # of the actions' range: a smaller difference needs no explanation
LEAST_RANGE = 0.01
LAST_PLACES = 2  # the spread of a shake: a runtime's tanh or sum is off by about so many
SHAKES = 16
CHECKED_STATES = 2048
BATCH_SIZES = 1, 2, 37, 256  # in turn
SHAKEN_AT_ONCE = 64  # states

Runner = Callable[..., Sequence[Any]]  # from a file's inputs to its outputs, as float32 arrays


@np.errstate(all="ignore")
def checked_error(
    runner: Runner,
    unclipped: torch.export.ExportedProgram,
    policy: Policy,
    problem: Problem,
    paths: Array,
) -> float:
    """The runner's largest error over the actions' range. A ValueError if it is no rounding."""
    rows = np.argwhere(np.isfinite(paths).all(axis=2))
    episodes, steps = np.random.default_rng(0).permutation(rows)[:CHECKED_STATES].T
    states = paths[episodes, steps].astype(np.float32)
    times = (steps * problem.dt).astype(np.float32)
    expected = np.clip(cast(Any, policy)(states, times), *problem.bounds)
    is_defined = np.isfinite(expected.astype(np.float32)).all(axis=1)  # a runaway's may not be
    if not is_defined.any():
        raise ValueError("its actions are not finite")
    states, times, expected = (own[is_defined] for own in (states, times, expected))

    cuts = np.cumsum(np.resize(BATCH_SIZES, len(states)))
    batches = np.split(np.arange(len(states)), cuts[cuts < len(states)])
    actual = np.vstack([runner(states[batch], times[batch])[0] for batch in batches])
    errors = np.abs(actual - expected)
    ranges = np.ptp(expected, axis=0)
    # An action that hardly moves has its size in place of a range.
    ranges = np.maximum(ranges, LEAST_RANGE * np.abs(expected).max(axis=0))
    largest = float(np.where(errors == 0, 0, errors / ranges).max())

    excess = errors - TOLERANCE * ranges
    if len(doubtful := np.flatnonzero(~(excess <= 0).all(axis=1))):
        shaken = _Shaken(unclipped)
        for batch in np.array_split(doubtful, 1 + len(doubtful) // SHAKEN_AT_ONCE):
            if not (excess[batch] <= shaken.spread(states[batch], times[batch])).all():
                raise ValueError(
                    f"the exported policy differs from the stored one by {largest:.2g} of the "
                    "actions' range, which is more than rounding explains, so nothing was written. "
                    "The actor may leave torch, draw random numbers or keep a memory"
                )
    return largest


class _Shaken(torch.fx.Interpreter):
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        with warnings.catch_warnings(action="ignore"):  # of torch's own internals
            # It then changes no tensor in place, which a shaken copy would miss.
            super().__init__(program.run_decompositions({}).module())
        self._generator = torch.Generator().manual_seed(0)

    def spread(self, states: Array, times: Array) -> Array:
        """The range of the (N, m) actions over several runs."""
        runs = []
        for _ in range(SHAKES):
            with torch_seeded(0):  # an actor's own random numbers are no rounding
                actions = self.run(*map(torch.from_numpy, (states, times)))
            runs.append(actions.numpy(force=True))
        return np.asarray(np.ptp(runs, axis=0))

    def call_function(self, *call: Any) -> Any:
        result = super().call_function(*call)
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        noise = torch.randn(result.shape, generator=self._generator, dtype=result.dtype)
        return result * (1 + LAST_PLACES * torch.finfo(result.dtype).eps * noise)
