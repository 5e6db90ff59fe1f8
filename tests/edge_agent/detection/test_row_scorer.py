from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.detection.row_queue import RowQueue
from edge_agent.detection.row_scorer import RowScorer
from edge_agent.settings import BaselineSettings
from wire.messages import batch


def test_rows_are_counted_as_dropped_if_scoring_raises(tmp_path):
    settings = SimpleNamespace(
        name="pi",
        gateway=SimpleNamespace(name="site"),
        state=tmp_path,
        recent_megabytes=1,
        baseline=BaselineSettings(enabled=False),
    )
    scorer = RowScorer(settings, queue := RowQueue(), None, AlertSuppressor())
    scorer.detector = Mock(baseline=None)
    scorer.detector.column_mapper.get_layout.return_value.absent_features = ()
    scorer.detector.detect_attacks.side_effect = MemoryError
    rows = np.zeros((5, 1), np.float32)
    for sensor in ("door", "yard"):
        queue.put(sensor, batch.encode_batch(7, 0, ["size"], rows, retained=batch.RetainedRows(0, 0)))
    with pytest.raises(MemoryError):
        scorer.score_queued_rows()
    assert list(queue.get_scored_indices().values()) == [5, 5]  # The final checkpoint acknowledges them.
    assert (queue.counters.scored, queue.count_losses()) == (0, (10, 0))
