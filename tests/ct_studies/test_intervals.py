import numpy as np
import pytest

from ct_studies.intervals import interquartile_mean, log_slope, median


def test_the_middle_half_of_eight():
    assert interquartile_mean([100, 1, 2, 3, 4, 7, 9, -50]).centre == (2 + 3 + 4 + 7) / 4


def test_the_band_of_normal_samples_has_the_asymptotic_width():
    # The 25% trimmed mean of n standard normals has variance 1.195 / n.
    _, low, high = interquartile_mean(np.random.default_rng(0).normal(size=(100, 30)))
    assert (high - low).mean() == pytest.approx(2 * 1.96 * (1.195 / 100) ** 0.5, rel=0.06)


def test_a_diverged_seed_is_the_worst_and_not_absent():
    centre, low, high = interquartile_mean([[-np.inf, -np.inf], [1, -np.inf], [2, 2], [6, 6]])
    assert centre.tolist() == [1.5, -np.inf]
    assert np.isneginf(low).all()
    assert (high >= 2).all()


def test_one_seed_has_no_interval():
    centre, low, high = interquartile_mean([3.0])
    assert centre == 3
    assert np.isnan([low, high]).all()


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6, 7, 8, 12, 20])
def test_an_interval_covers_what_it_says_on_normal_data(seeds):
    samples = np.random.default_rng(seeds).normal(size=(seeds, 20_000))
    _, low, high = interquartile_mean(samples)
    assert 0.94 < np.mean((low <= 0) & (high >= 0)) < 0.97
    _, low, high = np.transpose([median(column) for column in samples.T[:1500]])
    assert np.mean((low <= 0) & (high >= 0)) > 0.925  # five seeds' range covers 15 / 16


@pytest.mark.parametrize("seeds", [2, 5])
def test_a_slopes_interval_covers_the_true_slope(seeds):
    x, rng = np.array([1.0, 4, 16]), np.random.default_rng(0)
    draws = x[:, None] ** -0.5 * rng.normal(1, 0.1, (400, 3, seeds))
    _, low, high = np.transpose([log_slope(x, samples) for samples in draws])
    assert np.mean((low <= -0.5) & (high >= -0.5)) >= 0.93
