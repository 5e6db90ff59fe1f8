from collections import Counter, defaultdict

from models.encoding import encode_buckets
from tools.traffic.synthetic_rows import generate_rows


def test_rows_are_deterministic_for_a_seed():
    assert generate_rows(500, 1).to_bytes() == generate_rows(500, 1).to_bytes() != generate_rows(500, 2).to_bytes()


def test_rows_are_as_sparse_as_packets_and_cover_every_class():
    rows = generate_rows(5000, 0)
    assert rows.x.shape == (5000, 34)
    assert 5 < (rows.x != 0).sum(axis=1).mean() < 8
    assert rows.count_rows_by_class().min() > 20


def test_class_overlap_limits_the_achievable_accuracy():
    rows = generate_rows(10_000, 0)
    labels_by_encoding = defaultdict(Counter)
    for row, label in zip(encode_buckets(rows.schema, rows.x), rows.y, strict=True):
        labels_by_encoding[row.tobytes()][label] += 1
    assert 0.95 < sum(max(counts.values()) for counts in labels_by_encoding.values()) / len(rows) < 0.995
