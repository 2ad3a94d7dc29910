import numpy as np
import pytest

from custom_envs.sde.streams import generators, hashed_seeds


@pytest.mark.parametrize("first", [0, 2**32 - 5, 2**63, 2**64 - 20, 2**64 - 5, 2**130])
def test_the_generators_are_numpys_own(first):
    seeds = range(first, first + 20)
    for seed, generator in zip(seeds, generators(seeds), strict=True):
        assert generator.bit_generator.state == np.random.default_rng(seed).bit_generator.state


@pytest.mark.parametrize("words", [1, 3, 4, 5])
@pytest.mark.parametrize("limit", [2, 2**32, 2**40])
def test_the_hash_is_that_of_a_seed_sequence(words, limit):
    rows = np.random.default_rng(0).integers(limit, size=(30, words)).tolist()
    expected = [np.random.SeedSequence(row).generate_state(3, np.uint64) for row in rows]
    assert np.array_equal(hashed_seeds(rows, 3), expected)
