"""Finds the plans in which a merge rule or partial participation does not have its usual effect."""

import math
from collections.abc import Iterable

from models.aggregation import krum
from tools.federation.experiment import ExperimentPlan


def list_plan_warnings(plan: ExperimentPlan) -> list[str]:
    """Return a message for each way in which the merge rule has too few updates to work as its name says."""
    rule, participant_count = plan.recipe.merge, plan.count_participants(plan.agents)
    site_count = min(plan.gateways, plan.agents)
    site_sizes = participant_count // site_count, math.ceil(participant_count / site_count)
    counts = {
        "within a site": min((size for size in site_sizes if size > 1), default=1),
        "across sites": min(site_count, participant_count),
    }
    # With one site, or one agent at each, the other tier is the whole merge.
    counts = {tier: count for tier, count in counts.items() if count > 1} or {"across sites": 1}
    hint = "Change --agents or --gateways to compare merge rules."
    warnings = []
    if rule in ("median", "trimmed-mean", "krum") and (tiers := [tier for tier, count in counts.items() if count < 3]):
        warnings.append(f"--merge {rule} equals the mean {' and '.join(tiers)}, with fewer than 3 updates. {hint}")
    attacker_count = plan.recipe.krum_attackers or 1
    for tier, count in counts.items():
        if rule == "krum" and count >= krum.MIN_UPDATE_COUNT and krum.count_tolerated_attackers(count) < attacker_count:
            warnings.append(
                f"Krum selects from {count} updates {tier}, and needs {2 * attacker_count + 3} to tolerate "
                f"{attacker_count} attacking. {hint}"
            )
    if participant_count == 1 and plan.participation < 1:
        warnings.append(
            f"--participation {plan.participation} selects 1 of {plan.agents} agents, so nothing is merged."
        )
    return warnings


def list_distinct_plan_warnings(plans: Iterable[ExperimentPlan]) -> list[str]:
    return list(dict.fromkeys(warning for plan in plans for warning in list_plan_warnings(plan)))
