"""Validates, clips, screens and aggregates encoded updates, at both the site and the global tier."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from models.aggregation import merge, screen, update_file
from models.aggregation.screen import LossFunction, ScreenExclusionReason
from models.model import Model, ModelSpec
from models.weights import Weights

# `load_clipped_update`, or a memoized version of it.
UpdateLoader = Callable[[bytes, ModelSpec], Weights]


def load_clipped_update(data: bytes, spec: ModelSpec) -> Weights:
    return merge.clip_update(update_file.decode_update(data, spec), spec.recipe)


def merge_updates(
    updates: Iterable[bytes], spec: ModelSpec, load_update: UpdateLoader = load_clipped_update
) -> Weights:
    """Return the aggregate (equations 1 and 2). Sorting by content makes it independent of sender and arrival order."""
    return merge.aggregate_updates([load_update(data, spec) for data in sorted(updates)], spec.recipe)


def find_excluded_senders(
    updates: Mapping[str, bytes],
    parent: Model,
    loss_function: LossFunction,
    load_update: UpdateLoader = load_clipped_update,
) -> dict[str, ScreenExclusionReason]:
    """Return the reason for each sender whose update fails the screen, sorted by sender."""
    senders = sorted(updates, key=lambda sender: (updates[sender], sender))
    decoded_updates = [load_update(updates[sender], parent.spec) for sender in senders]
    exclusions = screen.find_harmful_updates(decoded_updates, parent, loss_function)
    return dict(sorted((senders[index], reason) for index, reason in exclusions.items()))


def merge_site_updates(
    updates: Mapping[str, bytes], parent: Model, loss_function: LossFunction
) -> tuple[Weights | None, dict[str, ScreenExclusionReason]]:
    """Return the aggregate of the accepted updates (None if there are none), and each excluded agent's reason.

    The profiles that 0.1.0 agents send are discarded, so that they do not leave the site.
    """
    load_update = cache(lambda data, spec: load_clipped_update(data, spec).drop_profile())
    exclusions = find_excluded_senders(updates, parent, loss_function, load_update)
    accepted = {agent: load_update(data, parent.spec) for agent, data in updates.items() if agent not in exclusions}
    if parent.spec.recipe.backtracking:
        excluded = {agent: load_update(updates[agent], parent.spec) for agent in exclusions}
        accepted |= screen.scale_down_updates(excluded, parent, loss_function)
        exclusions = {agent: reason for agent, reason in exclusions.items() if agent not in accepted}
    ordered_updates = [accepted[agent] for agent in sorted(accepted, key=updates.__getitem__)]
    return merge.aggregate_updates(ordered_updates, parent.spec.recipe) if accepted else None, exclusions
