"""The weight of a flagged row towards the minimum that an incident needs before it is reported."""

import numpy as np

from edge_agent.detection.detector import Detections
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import IcsOperation
from models.arrays import FloatArray

# A single packet may be a false positive, unless its content is the attack: an exploit or an industrial command may be
# one request.
MIN_INCIDENT_ROWS = 3

# Each group of columns, and the value from which one flagged row is an attack.
_MIN_DECISIVE_VALUES = {
    frozenset(f"http.{kind}_tokens" for kind in ("sql", "script", "traversal", "shell", "code")): 3,
    frozenset({"telnet.shell_tokens"}): 4,
    frozenset({"ics.operation"}): IcsOperation.WRITE.value,
}


def compute_row_weights(row_batch: RowBatch, detections: Detections) -> FloatArray:
    """Return 0 for a low-confidence detection, MIN_INCIDENT_ROWS for attack tokens or a command, and otherwise 1."""
    weights = detections.is_confident.astype(np.float32)
    for names, min_value in _MIN_DECISIVE_VALUES.items():
        for column in row_batch.find_columns(names):
            values = row_batch.values[:, column][detections.row_indices]
            weights[(values >= min_value) & detections.is_confident] = MIN_INCIDENT_ROWS
    return weights
