"""NumPy's seeding, for many seeds at once. The streams are the very same, at a fifth of the cost.

`SeedSequence` hashes one seed at a time, which takes longer than all the draws of an episode. NumPy
guarantees that its hash, O'Neill's `seed_seq_fe`, never changes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

Words = NDArray[np.uint32]

POOL = 4  # words
FEWEST = 8  # fewer seeds are quicker one by one


def _powers(first: int, factor: int, count: int) -> Words:
    return np.array([[first * factor**k % 2**32] for k in range(count + 1)], np.uint32)


_INTO_POOL, _OUT_OF_POOL = _powers(0x43B0D7E5, 0x931E8875, 16), _powers(0x8B51F9DD, 0x58F38DED, 8)


def generators(seeds: Sequence[int]) -> Iterator[Generator]:
    """`np.random.default_rng` of each seed, except that these cannot `spawn`."""
    if len(seeds) < FEWEST or max(seeds) >= 2**64:
        return map(np.random.default_rng, seeds)
    states = hashed_seeds([divmod(seed, 2**32)[::-1] for seed in seeds], 4)
    return (Generator(PCG64(_Hashed(state))) for state in states)  # type: ignore[arg-type]


def hashed_seeds(entropies: Sequence[Sequence[int]], count: int) -> NDArray[np.uint64]:
    """`SeedSequence(row).generate_state(count, np.uint64)` for each row, with count <= 4."""
    if len(entropies) < FEWEST or len(entropies[0]) > POOL or max(map(max, entropies)) >= 2**32:
        return np.array([SeedSequence(row).generate_state(count, np.uint64) for row in entropies])
    pool = np.zeros((POOL, len(entropies)), np.uint32)
    pool[: len(entropies[0])] = np.array(entropies, np.uint32).T
    pool = _hashed(pool, _INTO_POOL[: POOL + 1])
    for source in range(POOL):
        others, first = [row for row in range(POOL) if row != source], POOL + 3 * source
        hashed = _hashed(pool[source], _INTO_POOL[first : first + 4])
        mixed = 0xCA01F9DD * pool[others] - 0x4973F715 * hashed
        pool[others] = mixed ^ mixed >> 16
    words = _hashed(pool[np.arange(2 * count) % POOL], _OUT_OF_POOL[: 2 * count + 1])
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64, copy=False)


def _hashed(words: Words, constants: Words) -> Words:
    product = (words ^ constants[:-1]) * constants[1:]
    return np.asarray(product ^ product >> 16)


class _Hashed(ISeedSequence):
    def __init__(self, state: NDArray[np.uint64]) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[np.uint64]:
        return self._state
