"""Every random stream of a run, as a function of its seed alone.

So a checkpoint needs no random state, and a seed's run does not depend on the seeds beside it.
"""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.random import Generator, SeedSequence
from numpy.typing import ArrayLike


def episode_seed(seed: int, update: int, copy: int) -> int:
    """The seed for `env.reset` of one training episode."""
    return int(SeedSequence([seed, update, copy]).generate_state(1, np.uint64)[0])


def evaluation_seed(seed: int) -> int:
    return int(_named_stream(seed, "evaluation").generate_state(1, np.uint64)[0])


def initial_weights(
    seeds: Sequence[int], name: str, draw: Callable[[Generator], ArrayLike]
) -> torch.Tensor:
    """`draw` for each seed from its own stream called `name`, stacked as float32 on the CPU."""
    draws = [draw(np.random.default_rng(_named_stream(seed, name))) for seed in seeds]
    return torch.from_numpy(np.array(draws, dtype=np.float32))


def _named_stream(seed: int, name: str) -> SeedSequence:
    # The spawn key matters: a plain SeedSequence(seed) equals SeedSequence([seed, 0, 0]).
    return SeedSequence(seed, spawn_key=(zlib.crc32(name.encode()),))
