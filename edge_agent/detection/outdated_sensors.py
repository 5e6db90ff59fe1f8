"""Tracks the sensors whose batches lack columns that the model reads."""

import logging
from collections.abc import Sequence

from wire.messages.status import MAX_OUTDATED_SENSORS, MAX_SENSOR_NAME_CHARACTERS

log = logging.getLogger(__name__)


class OutdatedSensorTracker:
    """Retains the first MAX_OUTDATED_SENSORS. One thread at a time may record, and any thread may read `names`."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()

    def record_batch(self, sensor: str, absent_features: Sequence[str]) -> None:
        """Add `sensor` and log one warning if there are `absent_features`; otherwise remove it."""
        name = sensor[:MAX_SENSOR_NAME_CHARACTERS]
        if name in self.names:
            if not absent_features:
                self.names = tuple(other for other in self.names if other != name)
        elif absent_features and len(self.names) < MAX_OUTDATED_SENSORS:
            self.names = tuple(sorted((*self.names, name)))
            log.warning(
                "Sensor %r is too old for some detections: it lacks %d columns that the model reads, such as %s. "
                "Its rows are scored without them. Upgrade Block-HFL on it.",
                name,
                len(absent_features),
                absent_features[0],
            )
