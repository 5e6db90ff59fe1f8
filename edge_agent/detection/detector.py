"""Classifies rows with one model. A hot swap replaces the detector between two batches."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chain.cid import Cid
from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import IcsOperation
from models.anomaly.baseline import AnomalyBaseline
from models.arrays import AnyArray, FloatArray, IndexArray
from models.command_rules import remove_command_rules
from models.encoding import EmbeddingTable
from models.model import Model
from models.runtimes.scorer import InferenceRuntime, Scorer

UNKNOWN_CLASS = "Unknown"
TOP_FEATURE_COUNT = 3
CONFIDENCE_THRESHOLD = 0.8

_MIN_PROBABILITY = np.finfo(np.float32).tiny


@dataclass(frozen=True, eq=False)
class Detections:
    """The rows that are classified as attacks. `class_indices` index `Detector.classes`."""

    row_indices: IndexArray
    class_indices: IndexArray
    confidences: FloatArray
    is_confident: NDArray[np.bool_]  # whether the attack classes together reach CONFIDENCE_THRESHOLD

    def select_rows(self, selector: AnyArray) -> Detections:
        return Detections(
            self.row_indices[selector],
            self.class_indices[selector],
            self.confidences[selector],
            self.is_confident[selector],
        )

    def expand_groups(self, group_indices: IndexArray, group_count: int) -> Detections:
        """Given the detections of one row per group, return those of all rows. `group_indices` has each row's group."""
        if not len(self.row_indices):
            return self
        index_by_group = np.full(group_count, -1)
        index_by_group[self.row_indices] = np.arange(len(self.row_indices))
        detection_indices = index_by_group[group_indices]
        row_indices = np.flatnonzero(detection_indices >= 0)
        return replace(self.select_rows(detection_indices[row_indices]), row_indices=row_indices)


class Detector:
    """If `runtime` is None, only the anomaly baseline classifies rows."""

    def __init__(self, model: Model, runtime: InferenceRuntime | None, cid: Cid, round: int | None = None) -> None:
        self.schema = model.schema
        self.classes = (*model.schema.classes, UNKNOWN_CLASS)
        self.cid = cid
        self.round = round
        self.column_mapper = ColumnMapper(model.schema)
        self.baseline: AnomalyBaseline | None = None
        self._scorer = Scorer(model, runtime) if runtime else None
        self._is_attack = np.array([*model.schema.is_attack, True])
        self.unknown_index = len(model.schema.classes)
        reduced_model = remove_command_rules(model)
        self._reduced_scorer = Scorer(reduced_model, runtime) if runtime and reduced_model else None

    @property
    def embedding_table(self) -> EmbeddingTable | None:
        """The model's first layer, or None if detection needs raw values, as the CNN and the anomaly baseline do."""
        return self._scorer.embedding_table if self._scorer and not self.baseline else None

    def detect_attacks(self, features: FloatArray, has_addresses: bool = False) -> Detections:
        """Return the flagged rows. A row is Unknown if the model predicts no attack and its anomaly score exceeds 1.

        If the rows have addresses, the conversation baseline checks what they contain, so only their volume is scored.
        """
        class_indices, confidences = np.zeros(len(features), np.intp), np.zeros(len(features), np.float32)
        is_flagged, is_confident = np.zeros(len(features), np.bool_), np.zeros(len(features), np.bool_)
        if self._scorer:
            class_indices, confidences, is_flagged, is_confident = self._classify_scores(self._scorer(features))
        if baseline := self.baseline:
            anomaly_scorer = baseline.volume_limits if has_addresses and baseline.volume_limits else baseline
            anomaly_scores = anomaly_scorer.compute_scores(features)
            is_unknown = (anomaly_scores > 1) & ~is_flagged
            class_indices[is_unknown], confidences[is_unknown] = (
                self.unknown_index,
                1 - 0.5 / anomaly_scores[is_unknown],
            )
            is_flagged, is_confident = is_flagged | is_unknown, is_confident | is_unknown
        row_indices = np.flatnonzero(is_flagged)
        return Detections(row_indices, class_indices[row_indices], confidences[row_indices], is_confident[row_indices])

    def detect_embedded(self, sums: FloatArray) -> Detections:
        """Like `detect_attacks`, for rows that were already embedded with `embedding_table`."""
        assert self._scorer
        class_indices, confidences, is_flagged, is_confident = self._classify_scores(
            self._scorer(sums, is_embedded=True)
        )
        return Detections(np.arange(len(sums)), class_indices, confidences, is_confident).select_rows(is_flagged)

    def _classify_scores(self, scores: FloatArray) -> tuple[IndexArray, FloatArray, AnyArray, AnyArray]:
        """Return each row's class index and confidence, whether it is flagged, and whether confidently."""
        class_indices = scores.argmax(axis=1)
        is_confident = scores @ self._is_attack[:-1].astype(np.float32) >= CONFIDENCE_THRESHOLD
        confidences = scores[np.arange(len(scores)), class_indices]
        return class_indices, confidences, self._is_attack[class_indices], is_confident

    def detect_deduplicated(self, features: FloatArray, has_addresses: bool = False) -> Detections:
        """Like `detect_attacks`, but score each distinct row once, since most rows of a site are duplicates."""
        representatives = _find_representatives(features)
        distinct_indices = np.flatnonzero(representatives == np.arange(len(features)))
        detections = self.detect_attacks(features.take(distinct_indices, axis=0), has_addresses)
        detections = replace(detections, row_indices=distinct_indices[detections.row_indices])
        return detections.expand_groups(representatives, len(features))

    def match_command_detections(self, row_batch: RowBatch, detections: Detections) -> NDArray[np.bool_]:
        """Return a mask of the `detections` whose rows the model would pass if it had no command rules."""
        if self._reduced_scorer is None or not len(detections.row_indices):
            return np.zeros(len(detections.row_indices), np.bool_)
        is_command: NDArray[np.bool_] = detections.class_indices != self.unknown_index
        is_command &= row_batch.get_column("ics.operation")[detections.row_indices] >= IcsOperation.WRITE
        indices = np.flatnonzero(is_command)
        values = row_batch.values[detections.row_indices[indices]]
        scores = self._reduced_scorer(self.column_mapper.select_features(row_batch.columns, values))
        is_command[indices] = ~self._is_attack[scores.argmax(axis=1)]
        return is_command

    def flag_as_unknown(self, row_count: int) -> Detections:
        """Return a confident Unknown detection for each of `row_count` rows."""
        class_indices, confidences = np.full(row_count, self.unknown_index), np.ones(row_count, np.float32)
        return Detections(np.arange(row_count), class_indices, confidences, np.ones(row_count, np.bool_))

    def compute_top_features(self, row: FloatArray, class_index: int) -> dict[str, float]:
        """Return the features of `row` whose removal lowers the odds of `class_index` most, with their values."""
        names = self.schema.feature_names
        if class_index == self.unknown_index or self._scorer is None:
            top_indices = [names.index(name) for name in self.baseline.find_top_features(row)] if self.baseline else []
        else:
            nonzero_indices = np.flatnonzero(row)
            ablated_rows = np.tile(row, (len(nonzero_indices), 1))
            ablated_rows[np.arange(len(nonzero_indices)), nonzero_indices] = 0
            scores = np.maximum(self._scorer(ablated_rows), _MIN_PROBABILITY)
            log_odds = np.log(scores[:, class_index]) - np.log(np.delete(scores, class_index, axis=1).sum(axis=1))
            top_indices = nonzero_indices[log_odds.argsort(kind="stable")[:TOP_FEATURE_COUNT]].tolist()
        values = np.nan_to_num(row)
        return {names[index]: float(f"{values[index]:.7g}") for index in top_indices}


def _find_representatives(features: FloatArray) -> IndexArray:
    """Return, for each row, the index of its representative: an equal row, or itself."""
    row_indices = np.arange(len(features))
    with np.errstate(all="ignore"):
        coefficients = np.sin(np.arange(1, features.shape[1] + 1, dtype=np.float32))
        checksums, checksum_indices = np.unique(features @ coefficients, return_inverse=True)
    row_by_checksum = np.empty(len(checksums), np.intp)
    row_by_checksum[checksum_indices] = row_indices
    representatives = row_by_checksum[checksum_indices]
    # Different rows may have equal checksums.
    collisions = np.flatnonzero(features.take(representatives, axis=0) != features) // features.shape[1]
    representatives[collisions] = collisions
    return representatives
