import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.detection.detector import Detections, Detector

# 1e30 absorbs the other cells in a row's checksum, so different rows collide.
CELLS = st.sampled_from([0, 1, 2, 1e30, 3e38, float("inf"), float("nan")])


class LastColumnDetector(Detector):
    """Flags a row by its last cell."""

    def __init__(self):
        self.scored_count = 0

    def detect_attacks(self, features, has_addresses=False):
        self.scored_count = len(features)
        rows = np.flatnonzero(features[:, -1] >= 1)
        return Detections(rows, (features[rows, -1] == 2).astype(np.intp), features[rows, -1], features[rows, 0] > 0)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=40))
def test_deduplicated_detection_equals_plain_detection(rows):
    detector = LastColumnDetector()
    features = np.array(rows, np.float32).reshape(-1, 3)
    np.testing.assert_equal(vars(detector.detect_deduplicated(features)), vars(detector.detect_attacks(features)))


def test_equal_rows_are_scored_once():
    detector = LastColumnDetector()
    detections = detector.detect_deduplicated(np.tile(np.eye(3, dtype=np.float32), (100, 1)))
    assert (detector.scored_count, len(detections.row_indices)) == (3, 100)
