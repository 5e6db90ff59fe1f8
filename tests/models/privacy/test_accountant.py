import math

import pytest

from models.privacy.accountant import compute_epsilon, compute_release_cost
from models.privacy.budget import MAX_DELTA, MAX_EPSILON, MIN_DELTA, MIN_EPSILON, PrivacyBudget, PrivacyCost


def test_epsilon_matches_the_published_guarantee_of_gboard():
    """Google reports its first private Gboard model as 0.81-zCDP, and as epsilon 8.9 at delta 1e-10."""
    assert compute_epsilon([PrivacyCost(0.81, 0)], 1e-10) == pytest.approx(8.9, abs=0.05)


def test_epsilon_of_a_composition_matches_the_value_in_opendp_sources():
    """OpenDP's test of a Gaussian with scale 4, which equals four with scale 8."""
    assert compute_epsilon([PrivacyCost(1 / 128, 0)] * 4, 1e-3) == pytest.approx(0.6880024554878085)


def test_threshold_deltas_count_against_delta():
    assert compute_epsilon([PrivacyCost(0.1, 9e-7)], 1e-6) == pytest.approx(
        compute_epsilon([PrivacyCost(0.1, 0)], 1e-7)
    )
    assert compute_epsilon([PrivacyCost(0.1, 6e-7)] * 2, 1e-6) == math.inf


@pytest.mark.parametrize(
    "budget", [PrivacyBudget(4), PrivacyBudget(MIN_EPSILON, MIN_DELTA, 100), PrivacyBudget(MAX_EPSILON, MAX_DELTA, 1)]
)
def test_releases_use_the_whole_budget_and_one_more_exceeds_it(budget):
    cost = compute_release_cost(budget)
    assert 0.999 * budget.epsilon < compute_epsilon([cost] * budget.releases, budget.delta) <= budget.epsilon
    assert compute_epsilon([cost] * (budget.releases + 1), budget.delta) > budget.epsilon
