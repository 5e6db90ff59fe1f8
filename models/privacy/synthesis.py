"""Samples differentially private synthetic rows from noised histograms of an agent's rows.

A template is a row of buckets in which some cells are open. Rows are grouped by template, at three levels: no open
cell; every cell open that is neither absent nor 1; all cells open. A row belongs to the first level at which its
template is frequent enough to be released. Each group then releases its class counts, and for each class the bucket
counts of the open cells.

A row affects one count at each level and the counts of one group, so the levels' costs add and the groups' do not.
Everything else in this module reads only released values.
"""

from collections.abc import Iterator

import numpy as np

from models import encoding
from models.arrays import AnyArray
from models.encoding import ABSENT_BUCKET, BUCKETS_PER_FEATURE
from models.privacy import denoising, histogram
from models.privacy.budget import PrivacyCost
from models.rows import LabeledRows
from models.schema import Schema

# The fractions of a release's cost for selecting the templates of the first two levels. A group has the remainder.
LEVEL_COST_FRACTIONS = (0.15, 0.1)
# The fraction of a group's cost for its class counts, if it has open cells.
CLASS_COST_FRACTION = 0.2
# Bounds the number of noise samples. The most frequent templates are retained.
MAX_OPEN_TEMPLATES = 32

_MIN_CLASS_COUNT_SCALES = 2  # A smaller class count, in standard deviations of its noise, is read as 0.
_OPEN_CELL = -2


def synthesize_rows(rows: LabeledRows, cost: PrivacyCost) -> LabeledRows:
    """Return synthetic rows that resemble `rows`, at a privacy cost of `cost` for adding or removing one row."""
    schema, rng = rows.schema, np.random.default_rng()
    buckets = encoding.encode_buckets(schema, np.asarray(rows.x, np.float32))
    group_rho = cost.rho * (1 - sum(LEVEL_COST_FRACTIONS))
    bucket_blocks, label_blocks = [buckets[:0]], [np.empty(0, np.int32)]
    for template, row_indices in _select_groups(schema, buckets, cost):
        class_rho = group_rho * (CLASS_COST_FRACTION if _OPEN_CELL in template else 1)
        scale, labels = histogram.compute_noise_scale(1, class_rho), rows.y[row_indices]
        class_counts = histogram.release_dense_counts(np.bincount(labels, minlength=len(schema.classes)), scale)
        for label in np.flatnonzero(class_counts > _MIN_CLASS_COUNT_SCALES * scale):
            row_count, class_buckets = int(class_counts[label]), buckets[row_indices[labels == label]]
            bucket_blocks.append(_sample_buckets(template, class_buckets, row_count, group_rho - class_rho, rng))
            label_blocks.append(np.full(row_count, label, np.int32))
    sampled = np.concatenate(bucket_blocks)
    x = np.where(sampled == ABSENT_BUCKET, np.float32(0), encoding.decode_buckets(schema, sampled.clip(0)))
    return LabeledRows(schema, x, np.concatenate(label_blocks))


def _select_groups(schema: Schema, buckets: AnyArray, cost: PrivacyCost) -> Iterator[tuple[AnyArray, AnyArray]]:
    """Yield each released template with the indices of its rows. Each row is in exactly one group."""
    # Every present cell of a `presence` feature has the bucket of 1.
    unit_buckets = encoding.encode_buckets(schema, np.ones((1, len(schema.features)), np.float32))
    open_templates = np.where((buckets == ABSENT_BUCKET) | (buckets == unit_buckets), buckets, np.int32(_OPEN_CELL))
    row_indices = np.arange(len(buckets))
    for row_templates, cost_fraction, max_count in zip(
        (buckets, open_templates), LEVEL_COST_FRACTIONS, (None, MAX_OPEN_TEMPLATES), strict=True
    ):
        templates, template_indices, sizes = np.unique(
            row_templates[row_indices], axis=0, return_inverse=True, return_counts=True
        )
        noised_sizes = histogram.release_sparse_counts(sizes, cost * cost_fraction)
        selected = np.argsort(-noised_sizes, kind="stable")[: np.count_nonzero(noised_sizes)][:max_count]
        groups = np.split(row_indices[np.argsort(template_indices, kind="stable")], np.cumsum(sizes))
        yield from ((templates[index], groups[index]) for index in selected)
        row_indices = row_indices[~np.isin(template_indices, selected)]
    yield np.full(len(schema.features), _OPEN_CELL, np.int32), row_indices


def _sample_buckets(
    template: AnyArray, buckets: AnyArray, row_count: int, rho: float, rng: np.random.Generator
) -> AnyArray:
    """Return `row_count` copies of `template`, whose open cells follow the noised counts of `buckets`."""
    sampled = np.tile(template, (row_count, 1))
    open_columns = np.flatnonzero(template == _OPEN_CELL)
    for column in open_columns:
        scale, first_bucket = histogram.compute_noise_scale(len(open_columns), rho), column * BUCKETS_PER_FEATURE
        cells = buckets[:, column]
        counts = np.bincount(cells[cells != ABSENT_BUCKET] - first_bucket, minlength=BUCKETS_PER_FEATURE)
        estimates = denoising.estimate_counts(histogram.release_dense_counts(counts, scale), scale)
        # Systematic sampling adds less variance than independent draws. Rows that no bucket accounts for are absent.
        positions = (np.arange(row_count) + rng.random()) * max(1, estimates.sum() / row_count)
        samples = rng.permutation(np.searchsorted(np.cumsum(estimates), positions, side="right"))
        sampled[:, column] = np.where(samples < BUCKETS_PER_FEATURE, first_bucket + samples, ABSENT_BUCKET)
    return sampled
