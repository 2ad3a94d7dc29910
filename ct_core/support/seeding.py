"""Every random stream of a run, as a function of its seed alone.

So a checkpoint needs no random state, and a seed's run does not depend on the seeds beside it.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.random import Generator, SeedSequence
from numpy.typing import ArrayLike


def episode_seed(seed: int, update: int, copy: int, rollout: int = 0) -> int:
    """The seed for `env.reset` of one training episode. `rollout` counts within an update."""
    entropy = np.array([seed, update, copy], np.uint32)  # which NumPy reads quicker than a list
    stream = SeedSequence(entropy, spawn_key=(0, rollout) if rollout else ())
    return int(stream.generate_state(1, np.uint64)[0])


def episode_seeds(seeds: Sequence[int], update: int, copies: int, rollout: int = 0) -> list[int]:
    """`episode_seed` for each copy of each seed."""
    return [episode_seed(seed, update, copy, rollout) for seed in seeds for copy in range(copies)]


def stream_seed(seed: int, name: str) -> int:
    """A seed for the stream called `name`, unrelated to that of any other name or seed."""
    return int(_named_stream(seed, name).generate_state(1, np.uint64)[0])


def evaluation_seed(seed: int) -> int:
    return stream_seed(seed, "evaluation")


def update_seed(seed: int, update: int) -> int:
    """The seed for what an update draws itself."""
    return int(SeedSequence([seed, update], spawn_key=(1, 0)).generate_state(1, np.uint64)[0])


@contextlib.contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator, and afterwards put it back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def initial_weights(
    seeds: Sequence[int], name: str, draw: Callable[[Generator], ArrayLike]
) -> torch.Tensor:
    """`draw` for each seed from its own stream called `name`, stacked as float32 on the CPU."""
    draws = [draw(np.random.default_rng(_named_stream(seed, name))) for seed in seeds]
    return torch.from_numpy(np.array(draws, dtype=np.float32))


def _named_stream(seed: int, name: str) -> SeedSequence:
    # The spawn key matters: a plain SeedSequence(seed) equals SeedSequence([seed, 0, 0]).
    return SeedSequence(seed, spawn_key=(zlib.crc32(name.encode()),))
