import numpy as np
import pytest

from models.privacy import histogram
from models.privacy.budget import PrivacyCost


def test_noise_has_the_standard_deviation_of_its_rho_and_is_not_repeated():
    scale = histogram.compute_noise_scale(cells_per_row=9, rho=0.5)
    first, second = (histogram.release_dense_counts(np.full(3000, 7), scale) for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((7, 3), abs=0.4)
    assert (first != second).mean() > 0.8


@pytest.mark.parametrize("cost", [PrivacyCost(0.05, 1e-7), PrivacyCost(2.0, 1e-3), PrivacyCost(1e-4, 1e-12)])
def test_exact_probability_of_releasing_one_row_is_within_delta(cost):
    scale, threshold = histogram.calibrate_threshold(cost)
    noise = np.arange(-20_000, 20_001)
    weights = np.exp(-0.5 * (noise / scale) ** 2)
    assert weights[1 + noise > threshold].sum() / weights.sum() <= cost.delta


def test_observed_rate_of_releasing_one_row_is_within_delta():
    # At this cost, also releasing the counts that equal the threshold would give a rate of 0.3.
    assert np.count_nonzero(histogram.release_sparse_counts(np.ones(3000, int), PrivacyCost(0.5, 0.16))) < 0.16 * 3000
