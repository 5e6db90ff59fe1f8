"""Converts between zCDP costs and (epsilon, delta), with OpenDP."""

import math
from collections.abc import Sequence

from opendp.combinators import make_zCDP_to_approxDP
from opendp.domains import atom_domain
from opendp.measurements import make_gaussian
from opendp.metrics import absolute_distance
from opendp.mod import binary_search, enable_features

from models.privacy.budget import PrivacyBudget, PrivacyCost

# The fraction of delta for the histograms' thresholds. The rest is for the conversion from zCDP.
_THRESHOLD_DELTA_FRACTION = 0.2
# Keeps the rounded sum of the releases' costs within the budget.
_ROUNDING_MARGIN = 1 - 1e-9

enable_features("contrib")  # OpenDP's Gaussian mechanisms require it.


def compute_epsilon(costs: Sequence[PrivacyCost], delta: float) -> float:
    """Return the epsilon of the composition of `costs` at `delta`, or infinity if their deltas exceed `delta`."""
    conversion_delta = delta - math.fsum(cost.delta for cost in costs)
    if conversion_delta <= 0:
        return math.inf
    # OpenDP converts only a measurement. With a scale of 1, a Gaussian's rho is half its sensitivity squared.
    gaussian = make_gaussian(atom_domain(T=float, nan=False), absolute_distance(T=float), scale=1.0)
    sensitivity = math.sqrt(2 * math.fsum(cost.rho for cost in costs))
    privacy_profile = make_zCDP_to_approxDP(gaussian).map(sensitivity)  # type: ignore[no-untyped-call]
    return float(privacy_profile.epsilon(conversion_delta))


def compute_release_cost(budget: PrivacyBudget) -> PrivacyCost:
    """Return the largest cost at which `budget.releases` releases are within `budget`."""
    threshold_delta = budget.delta * _THRESHOLD_DELTA_FRACTION

    def is_within_budget(rho: float) -> bool:
        return compute_epsilon([PrivacyCost(rho, threshold_delta)], budget.delta) <= budget.epsilon

    total_rho = binary_search(is_within_budget, bounds=(1e-9, float(budget.epsilon)))
    return PrivacyCost(total_rho, threshold_delta) * (_ROUNDING_MARGIN / budget.releases)
