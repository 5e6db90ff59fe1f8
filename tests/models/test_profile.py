"""The profiles of release 0.1.0, which are only loaded and summed."""

from dataclasses import replace

import numpy as np
import pytest

from models import profile
from models.aggregation import update_file
from models.errors import DataError
from models.profile import GROUPS_PER_CLASS, MAX_ROWS_PER_CLASS, TrafficProfile
from tests.support import fixtures


def test_full_profile_evicts_the_smallest_counts(monkeypatch):
    monkeypatch.setattr(profile, "MAX_PROFILE_ENTRIES", 2)
    total = TrafficProfile(np.uint32([1, 5]), np.float32([3, 1])) + TrafficProfile(
        np.uint32([2, 5]), np.float32([2, 4])
    )
    assert (total.keys.tolist(), total.counts.tolist()) == ([1, 5], [3, 5])


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        (np.uint32([2, 1]), [1, 1]),
        (np.uint32([1, 1]), [1, 1]),
        (np.uint32([3 * GROUPS_PER_CLASS * (3 * 512 + 1)]), [1]),
        (np.int32([-1]), [1]),
        (np.uint32([1, 2]), [1]),
        (np.uint32([1]), [-1]),
        (np.uint32([1]), [np.nan]),
        (np.uint32([1]), [MAX_ROWS_PER_CLASS + 1]),
    ],
)
def test_update_with_malformed_profile_is_rejected(keys, counts):
    update = replace(fixtures.GENESIS_MODEL.weights, profile=TrafficProfile(keys, np.float32(counts)))
    with pytest.raises(DataError, match="profile"):
        update_file.decode_update(update_file.encode_update(update), fixtures.GENESIS_MODEL.spec)
