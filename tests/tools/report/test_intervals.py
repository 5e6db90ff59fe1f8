import numpy as np
import pytest
from scipy import stats

from tools.report.intervals import SummaryStatistics, describe_intervals


@pytest.mark.parametrize("count", [2, 3, 5, 10, 30, 1000])
def test_interval_agrees_with_scipy(count):
    values = np.random.default_rng(count).random(count).tolist()
    summary = SummaryStatistics.from_values([None, *values])
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert (summary.compute_bound(-1), summary.compute_bound(1)) == pytest.approx(expected, rel=1e-6)
    assert summary.count == count


def test_one_seed_has_no_interval_and_says_so():
    assert SummaryStatistics.from_values([0.5]).margin is None
    assert "one seed (7), so there is no confidence interval" in describe_intervals([7])
