"""What the agents' twins in JAX share: many updates of all the seeds in one compiled function."""

import math
import time
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ct_core import CommonArgs
from ct_core.record import EventFile

UPDATES_PER_CALL = 50  # between two visits to the logs


class JaxTwin(ABC):
    """A subclass sets these attributes. The arrays in them have the seed first.

    Attributes:
        frozen, displacements: What an update only reads, and all that it changes.
        draws: The shape of the standard normals of one seed's update.
        vmap: Step the seeds together, or else one after another, which keeps a seed in cache.
    """

    args: CommonArgs
    frozen: Any
    displacements: Any
    draws: tuple[int, ...]
    vmap: bool

    @abstractmethod
    def episode(self, frozen: Any, displacements: Any, normals: Array) -> tuple[Any, Array]:
        """One seed's update, and its metrics: first the discounted return, then the plain one."""

    def time_training(self, folder: Path) -> float:
        """Seconds for `args.updates` updates of each seed, with their logs, once compiled."""
        args = self.args
        calls = math.ceil(args.updates / UPDATES_PER_CALL)
        per_call = math.ceil(args.updates / calls)
        keys = jax.random.split(jax.random.key(args.seed), (calls, args.num_seeds))
        train = jax.jit(partial(self._train_seeds, per_call), donate_argnums=1)
        compiled = train.lower(self.frozen, self.displacements, keys[0]).compile()
        keys_by_call = list(keys)
        folders = [folder / str(seed) for seed in range(args.num_seeds)]
        for path in folders:
            path.mkdir()
        logs = [EventFile(path, 0, {}) for path in folders]

        start = time.perf_counter()
        for call, call_keys in enumerate(keys_by_call):
            self.displacements, metrics = compiled(self.frozen, self.displacements, call_keys)
            for path, log, rows in zip(folders, logs, np.asarray(metrics).tolist(), strict=True):
                for update, row in enumerate(rows, start=call * per_call + 1):
                    log.log(update, {"charts/episodic_return": row[1]})
                log.flush()
                with (path / "metrics.csv").open("a") as stream:
                    stream.writelines(",".join(map(str, row)) + "\n" for row in rows)
        return (time.perf_counter() - start) * args.updates / (calls * per_call)

    def _train_seeds(self, updates: int, *batch: Any) -> Any:
        def train(frozen: Any, displacements: Any, key: Array) -> Any:
            normals = jax.random.normal(key, (updates, *self.draws))
            return lax.scan(partial(self.episode, frozen), displacements, normals)

        return jax.vmap(train)(*batch) if self.vmap else lax.map(lambda one: train(*one), batch)


def product(x: Array, matrix: Array) -> Array:
    """x @ matrix. XLA fuses a few multiply-adds into the loop around them, but never a dot."""
    if len(matrix) > 4:
        return x @ matrix
    return jnp.asarray(sum(x[..., i, None] * row for i, row in enumerate(matrix)))
