"""Scores sensors' canaries with the installed model. The outcomes go into the status, and nowhere else."""

import math

from edge_agent.alerts.incident_tracker import IncidentTracker
from edge_agent.detection.detector import Detector
from edge_agent.row_batch import RowBatch
from models.schema import normalize_name
from wire.errors import WireError
from wire.messages import mitre
from wire.messages.batch import BatchMessage
from wire.messages.health import MAX_REPORTED_SENSORS, CanaryOutcome, CanaryResult
from wire.settings.sections import NAME_PATTERN

_CANARY_TECHNIQUES = {mitre.SERVICE_DISCOVERY, mitre.DENIAL_OF_SERVICE}
_CONTEXT_COLUMN = "flow.opens"  # Only a model that was trained on a sensor's rows reads it.


class CanaryScorer:
    """One thread at a time may score, and another may drain."""

    def __init__(self) -> None:
        self._outcomes: dict[str, CanaryOutcome] = {}

    def score_canary(self, detector: Detector, sensor: str, message: BatchMessage) -> None:
        """Raises WireError if the canary of `message` is malformed."""
        rows = message.get_canary_rows()
        if NAME_PATTERN.match(sensor):
            assert rows.packets is not None
            self._outcomes[sensor] = _compute_outcome(detector, RowBatch(rows.columns, rows.values, rows.packets))

    def drain_results(self) -> tuple[CanaryResult, ...]:
        """Remove and return the oldest MAX_REPORTED_SENSORS results."""
        sensors = list(self._outcomes)[:MAX_REPORTED_SENSORS]
        return tuple(CanaryResult(sensor, self._outcomes.pop(sensor)) for sensor in sensors)


def _compute_outcome(detector: Detector, rows: RowBatch) -> CanaryOutcome:
    try:
        features = detector.column_mapper.select_features(rows.columns, rows.values)
    except WireError:
        return "rejected"
    tracker = IncidentTracker()  # Its incidents are discarded.
    tracker.add_detections(detector, None, rows, detector.detect_attacks(features, has_addresses=True), 0.0)
    # The baseline flags whatever is unlike the site, so it says nothing about the model.
    reported_classes = {incident.attack_class for incident, _ in tracker.collect_due_reports(math.inf)}
    if reported_classes & set(detector.schema.classes):
        return "detected"
    if _CANARY_TECHNIQUES.isdisjoint(map(mitre.find_technique, detector.schema.classes)):
        return "unclassified"
    return "missed" if _CONTEXT_COLUMN in map(normalize_name, detector.schema.feature_names) else "unrecognized"
