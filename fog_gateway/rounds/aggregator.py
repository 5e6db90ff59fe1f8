"""Screens, merges and holds a round's updates. It needs no keys or chain, so simulations use it too."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

import numpy as np

from chain.errors import RejectedError
from chain.records.manifest import MergeExclusion
from models.aggregation import defence, fedadam, update_file
from models.aggregation.screen import BrierLoss
from models.aggregation.validation import count_correct_predictions, exceeds_hold_margin
from models.errors import DataError
from models.model import Model
from models.rows import LabeledRows
from models.weights import Weights

LOSS_TOLERANCE_MILLIONTHS = 50

# A validation set is reused for many rounds.
_get_brier_loss = lru_cache(1)(BrierLoss)


class ScreenResult(NamedTuple):
    losses: tuple[int, ...]
    exclusions: tuple[MergeExclusion, ...]
    accepted_updates: tuple[bytes, ...]


class RoundAggregator:
    def __init__(self, parent_model: Model, validation_set: LabeledRows, gateway_count: int) -> None:
        self._parent_model, self._validation_set = parent_model, validation_set
        # Cache entries hold updates, so a Byzantine leader's proposals must not be able to add many.
        self._load_update = lru_cache(2 * gateway_count)(defence.load_clipped_update)
        self._get_candidate = lru_cache(1)(self._build_candidate)
        self.score_updates = lru_cache(2 * gateway_count)(self._score_updates)
        self.screen_inputs = lru_cache(2)(self._screen_inputs)

    def merge_site_updates(self, updates: Mapping[str, bytes]) -> tuple[bytes, list[MergeExclusion]]:
        """Return the merge of the agents' `updates` that pass the screen (empty if none does), and the exclusions."""
        merged_update, reasons = defence.merge_site_updates(updates, self._parent_model, self._compute_loss)
        data = update_file.encode_update(merged_update) if merged_update else b""
        return data, list(starmap(MergeExclusion, reasons.items()))

    def select_model(self, updates: tuple[bytes, ...], correct_count: int, best_count: int) -> tuple[Model | None, int]:
        """Return the merged model, or None if the round is held, and the new best count of correct rows."""
        is_harmful = exceeds_hold_margin(correct_count, best_count, len(self._validation_set), self._parent_model.spec)
        model = None if is_harmful else self._get_candidate(updates)
        return model, max(best_count, correct_count) if model else best_count

    def _compute_loss(self, weights: Weights) -> int:
        return _get_brier_loss(self._validation_set, self._parent_model.spec).compute_loss(weights)

    def _screen_inputs(
        self, inputs: tuple[tuple[str, bytes], ...], claimed_losses: tuple[int, ...] | None = None
    ) -> ScreenResult:
        """Screen (sender, update) pairs on local losses, or on a leader's `claimed_losses` if within tolerance."""
        losses: list[int] = []

        def record_loss(weights: Weights) -> int:
            loss, index = self._compute_loss(weights), len(losses)
            if claimed_losses is not None:
                if index == len(claimed_losses) or abs(claimed_losses[index] - loss) > LOSS_TOLERANCE_MILLIONTHS:
                    raise RejectedError(f"trial {index + 1} of the screen has a loss of {loss}, unlike the manifest's")
                loss = claimed_losses[index]
            losses.append(loss)
            return loss

        updates = {sender: data for sender, data in inputs if data}
        reasons = defence.find_excluded_senders(updates, self._parent_model, record_loss, self._load_update)
        accepted_updates = tuple(data for sender, data in updates.items() if sender not in reasons)
        return ScreenResult(tuple(losses), tuple(starmap(MergeExclusion, reasons.items())), accepted_updates)

    def _build_candidate(self, updates: tuple[bytes, ...]) -> Model | None:
        """Return the parent model plus the merged `updates`, or None if there are none or a weight overflows."""
        if not updates:
            return None
        try:
            with np.errstate(over="ignore"):
                merged_update = defence.merge_updates(updates, self._parent_model.spec, self._load_update)
                has_server_optimizer = bool(self._parent_model.spec.recipe.server_learning_rate)
                apply_update = fedadam.apply_fedadam if has_server_optimizer else Model.apply_update
                model = apply_update(self._parent_model, merged_update)
        except DataError as error:
            raise RejectedError(f"an input's update is unusable: {error}") from error
        return model if all(np.isfinite(tensor).all() for tensor in model.weights.tensors.values()) else None

    def _score_updates(self, updates: tuple[bytes, ...]) -> int:
        """Return how many validation rows the candidate for `updates` classifies correctly."""
        return count_correct_predictions(self._get_candidate(updates) or self._parent_model, self._validation_set)
