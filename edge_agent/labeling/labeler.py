"""Converts an operator's verdicts on incidents and periods to labelled rows."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.detection.detector import UNKNOWN_CLASS, Detector
from edge_agent.labeling.flow_replies import load_first_replies
from edge_agent.labeling.label import (
    INCIDENT_SUBJECT_PREFIX,
    PURPOSE_ATTACK,
    PURPOSE_BASELINE,
    PURPOSE_CLEAN,
    PURPOSE_DISMISSED,
    PURPOSE_FALSE_ALARM,
    Label,
)
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.normal_rows import FLAGGED_MARGIN_NS, match_flagged_conversations
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.packet_filter import PacketFilter
from edge_agent.row_batch import ReservoirSample, RowBatch
from edge_agent.updater.updater import load_installed_model
from models.anomaly.baseline import MIN_CLEAN_ROWS
from models.errors import DataError
from models.runtimes import selection
from models.schema import normalize_name
from wire.errors import WireError
from wire.messages.alerts import format_timestamp

log = logging.getLogger(__name__)

# Per label command. A reservoir sample is taken of any excess.
MAX_ROWS_PER_CLASS = 50_000
_RETENTION_TOLERANCE_NS = 60 * 10**9
_INCIDENT_BATCH_SIZE = 2000  # samples in memory at once


class MissingIncidentError(DataError):
    """The agent has no rows of an incident."""


class Labeler:
    def __init__(self, state_directory: Path) -> None:
        self._model = load_installed_model(state_directory)
        self.schema = self._model.schema
        self._label_store, self._recent_rows = LabelStore(state_directory), RecentRowStore(state_directory)

    @property
    def normal_class(self) -> str:
        if not self.schema.normal:
            raise DataError("The model has no normal class, so no traffic can be labelled clean.")
        return self.schema.normal[0]

    def confirm_incident(self, incident_id: str) -> list[Label]:
        attack_class = self._get_incident(incident_id).attack_class
        if attack_class == UNKNOWN_CLASS and UNKNOWN_CLASS not in self.schema.classes:
            raise DataError(f"An Unknown alert needs a class. Use: blockhfl label correct {incident_id} CLASS")
        return self.correct_incident(incident_id, attack_class)

    def correct_incident(self, incident_id: str, class_name: str) -> list[Label]:
        """Label the incident as an attack of `class_name`. A normal class dismisses it."""
        if (class_name := self.resolve_class_name(class_name)) in self.schema.normal:
            return self.dismiss_incident(incident_id)
        incident = self._get_incident(incident_id)
        replies = load_first_replies(self._recent_rows, incident) if incident.attack_class == UNKNOWN_CLASS else []
        batches_by_class = {class_name: [incident.rows, *replies]}
        return self._label_store.add_labels(INCIDENT_SUBJECT_PREFIX + incident_id, batches_by_class)

    def dismiss_incident(self, incident_id: str, expiry_time: float | None = None) -> list[Label]:
        """Allow the incident's traffic at this site, until `expiry_time` in Unix seconds. Nothing is trained."""
        return self._allow_incident(self._get_incident(incident_id), PURPOSE_DISMISSED, expiry_time)

    def report_false_alarm(self, incident_id: str) -> list[Label]:
        """Label the incident as normal traffic for every site. At this site it is also an exception."""
        if (incident := self._get_incident(incident_id)).attack_class == UNKNOWN_CLASS:
            raise DataError("An Unknown alert comes from this site's baseline, not from the model. Dismiss it instead.")
        return self._allow_incident(incident, PURPOSE_FALSE_ALARM, None)

    def add_exception(self, subject: str, rule: ExceptionRule | None, expiry_time: float | None) -> list[Label]:
        """Store a dismissal without rows. Without `rule`, it accepts the conversations of the incident `subject`."""
        return self._label_store.add_labels(
            subject, {self.normal_class: []}, PURPOSE_DISMISSED, exception=rule, expiry_time=expiry_time
        )

    def withdraw_verdict(self, incident_id: str) -> list[Label]:
        """Remove and return the incident's labels, if it has any."""
        labels = self._label_store.list_labels(include_expired=True)
        return [self._label_store.remove_label(label.id) for label in labels if label.incident_id == incident_id]

    def _allow_incident(self, incident: IncidentSample, purpose: str, expiry_time: float | None) -> list[Label]:
        is_unknown = incident.attack_class == UNKNOWN_CLASS
        return self._label_store.add_labels(
            INCIDENT_SUBJECT_PREFIX + incident.id,
            {self.normal_class: [incident.rows]},
            purpose,
            exception=None if is_unknown else ExceptionRule.from_incident(incident.attack_class, incident.rows),
            expiry_time=expiry_time,
        )

    def label_period(
        self, class_name: str, start_ns: int, end_ns: int, packet_filter: PacketFilter, is_baseline: bool = False
    ) -> list[Label]:
        subject = f"{format_timestamp(start_ns)} to {format_timestamp(end_ns)}{packet_filter}"
        class_name = self.resolve_class_name(class_name)
        oldest_ns = self._recent_rows.get_oldest_time_ns()
        if oldest_ns and start_ns + _RETENTION_TOLERANCE_NS < oldest_ns <= end_ns:
            oldest = format_timestamp(oldest_ns)
            log.warning("The agent has rows only from %s on. `recent_megabytes` sets the retention.", oldest)
            subject = f"{oldest} to {format_timestamp(end_ns)}{packet_filter}"
        batches = self._recent_rows.read_time_range(start_ns, end_ns)
        rows = ((class_name, packet_filter.select_rows(batch)) for batch in batches)
        hint = "The agent records rows a few seconds late, by the sensor's clock, and keeps only recent ones."
        return self.add_sampled_labels(subject, rows, is_baseline, hint)

    def add_sampled_labels(
        self,
        subject: str,
        rows: Iterable[tuple[str, RowBatch]],
        is_baseline: bool,
        hint: str,
        digest: str | None = None,
        keep_flagged: bool = False,
    ) -> list[Label]:
        """Store a sample of each class in `rows`. Raises DataError, with `hint`, if `rows` is empty.

        Flagged rows are left out of a normal class, unless `keep_flagged`. `digest` identifies a file's content.
        """
        samples: defaultdict[tuple[str, tuple[str, ...]], ReservoirSample] = defaultdict(
            lambda: ReservoirSample(MAX_ROWS_PER_CLASS)
        )
        for name, batch in rows:
            samples[name, batch.columns].add_rows(batch)
        batches_by_class: defaultdict[str, list[RowBatch]] = defaultdict(list)
        for (name, _), sample in samples.items():
            if sampled_rows := sample.get_rows():
                batches_by_class[name].append(sampled_rows)
        if not batches_by_class:
            raise DataError(f"No rows match {subject}. {hint}")
        normal_classes = [name for name in batches_by_class if name in self.schema.normal]
        if is_baseline and len(normal_classes) < len(batches_by_class):
            raise DataError(f"Only {self.normal_class} traffic can be a baseline. Omit --baseline.")
        note = ""
        for name in [] if keep_flagged else normal_classes:
            batches_by_class[name], note = self._remove_flagged_rows(batches_by_class[name])
        row_count = sum(len(batch) for batches in batches_by_class.values() for batch in batches)
        if not row_count:
            raise DataError(f"No row of {subject} is clean. {note}")
        if is_baseline and row_count < MIN_CLEAN_ROWS:
            raise DataError(f"A baseline needs {MIN_CLEAN_ROWS} rows, and these are {row_count}. Give a longer period.")
        normal_purpose = PURPOSE_BASELINE if is_baseline else PURPOSE_CLEAN
        purposes = {name: normal_purpose if name in normal_classes else PURPOSE_ATTACK for name in batches_by_class}
        return self._label_store.add_labels(subject, batches_by_class, purposes, digest=digest, note=note)

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self._model, selection.load_runtime_with_fallback(), cid="")

    def _remove_flagged_rows(self, batches: list[RowBatch]) -> tuple[list[RowBatch], str]:
        """Return `batches` without the conversations that the model or an incident flags, and a note on those."""
        detector, clean_batches = self._detector, []
        class_names: set[str] = set()
        for batch in batches:
            try:
                features = detector.column_mapper.select_features(batch.columns, batch.values)
            except WireError as error:
                raise DataError(f"Cannot check the period for attacks: {error}. Give a later period.") from None
            detections = detector.detect_deduplicated(features)
            class_names.update(detector.classes[index] for index in np.unique(detections.class_indices))
            flagged_packets = batch.packets[detections.row_indices[detections.is_confident]]
            is_flagged, times = match_flagged_conversations(batch.packets, [flagged_packets]), batch.packets["time"]
            start_ns, end_ns = int(times.min()) - FLAGGED_MARGIN_NS, int(times.max()) + FLAGGED_MARGIN_NS
            samples = self._recent_rows.read_incident_packets(start_ns, end_ns)
            for incident_packets in batched(samples, _INCIDENT_BATCH_SIZE, strict=False):
                is_flagged |= match_flagged_conversations(batch.packets, incident_packets)
            is_flagged[detections.row_indices] = True
            clean_batches.append(batch.select_rows(~is_flagged))
        removed_count = sum(map(len, batches)) - sum(map(len, clean_batches))
        classes = f" ({', '.join(sorted(class_names))})" if class_names else ""
        note = f"Left out {removed_count:,} rows of flagged traffic{classes}. Give its incidents their own verdicts."
        return clean_batches, note if removed_count else ""

    def _get_incident(self, incident_id: str) -> IncidentSample:
        if (incident := self._recent_rows.find_incident(incident_id)) is None:
            raise MissingIncidentError(
                f"This agent has no incident {incident_id!r}: it is another agent's, or newer ones have replaced its "
                "rows. Pass an alert's blockhfl.incident, on its host, or label a recent incident of the same kind."
            )
        return incident

    def resolve_class_name(self, name: str) -> str:
        for class_name in self.schema.classes:
            if normalize_name(class_name) == normalize_name(name):
                return class_name
        raise DataError(f"The model has no class {name!r}. Choose from: {', '.join(self.schema.classes)}.")
