"""Estimates bucket counts from noised ones. This is post-processing, so it has no privacy cost."""

import numpy as np

from models.arrays import AnyArray

# In standard deviations of the noise.
_PEAK_THRESHOLD = 3.2
_WINDOW_THRESHOLD = 2.5
# In buckets, widest first.
_WINDOW_WIDTHS = (33, 11, 5)


def estimate_counts(noised_counts: AnyArray, scale: float) -> AnyArray:
    """Return non-negative estimates of one feature's counts, which have noise of standard deviation `scale`.

    A count that is significant alone is retained. Any other is shrunk towards the mean of its neighbours if that mean
    is significant, since a number's rarer values occupy a range of buckets, and is 0 otherwise.
    """
    is_peak = noised_counts > _PEAK_THRESHOLD * scale
    residuals, local_means = np.where(is_peak, 0, noised_counts), np.zeros(len(noised_counts))
    for width in _WINDOW_WIDTHS:
        window_sums = np.convolve(residuals, np.ones(width), "same")
        is_significant = window_sums > _WINDOW_THRESHOLD * scale * np.sqrt(width)
        local_means[is_significant] = window_sums[is_significant] / width
    prior_variances = local_means * (1 + local_means)  # of a geometric distribution
    estimates = local_means + (residuals - local_means) * prior_variances / (prior_variances + scale**2)
    return np.where(is_peak, noised_counts, estimates.clip(0))
