"""Builds the starter model's training rows by extracting features from generated captures."""

import io
from collections.abc import Iterable

import numpy as np

from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.sensor.fields import COUNTER_FEATURES, EVIDENCE_FEATURES, TSHARK_FEATURES
from models.arrays import AnyArray, FloatArray
from models.rows import LabeledRows
from tools.starter.rules import classify_rows
from tools.starter.schema import STARTER_CLASSES, STARTER_SCHEMA
from tools.traffic import ATTACKS, Capture, attack, sample_endpoints, site

TRAINING_ATTACKS = [name for name, definition in ATTACKS.items() if not definition.held_out]

_IS_COUNT = np.array([feature in (*COUNTER_FEATURES, *EVIDENCE_FEATURES) for feature in STARTER_SCHEMA.features])
_IS_RELEASE_0_1_COLUMN = np.array(
    [feature in (*TSHARK_FEATURES, *COUNTER_FEATURES) for feature in STARTER_SCHEMA.features]
)
# Row limits per capture.
_MAX_ROWS_WITHOUT_COUNTS, _MAX_ROWS_WITH_COUNTS, _MAX_ATTACK_ROWS, _MAX_HARD_NEGATIVES = 200, 300, 300, 80


def extract_labeled_rows(capture: Capture) -> LabeledRows:
    """Return one labelled row per frame of `capture`."""
    columns = [FEATURE_NAMES.index(name) for name in STARTER_SCHEMA.feature_names]
    blocks = [block.features[:, columns] for block in read_capture(io.BytesIO(capture.to_bytes()))]
    features = np.concatenate([np.empty((0, len(columns)), np.float32), *blocks])
    labels = np.array([STARTER_CLASSES.index(label) for label in capture.labels], np.int32)
    return LabeledRows(STARTER_SCHEMA, features, labels)


def remove_later_columns(features: FloatArray) -> FloatArray:
    """Return `features` as a 0.1.0 sensor gives them, with 0 in each column that it lacks."""
    return np.where(_IS_RELEASE_0_1_COLUMN, features, np.float32(0))


def generate_attacked_site(name: str, seed: int, held_out_variant: bool = False) -> Capture:
    """Return 30 seconds of a benign site, and the attack `name` for as long as it needs."""
    attacker, target = sample_endpoints(name, seed)
    seconds = max(ATTACKS[name].seconds, 120)
    return site(seed, 30, extended=True).merged(attack(name, attacker, target, 5, seconds, seed, held_out_variant))


def generate_dataset(seeds: Iterable[int], include_hard_negatives: bool = False) -> LabeledRows:
    """Return rows sampled from one site per seed. A site with an even seed is attacked.

    An attack's row is included only if the rules give it the attack's class, since a scan's first probe, for one,
    looks benign. `include_hard_negatives` adds the rows that precede any evidence, with the normal label, so that the
    model does not learn to flag a packet type.
    """
    samples = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        if seed % 2:
            capture = site(seed, float(rng.choice((20, 60, 300))), cooked=rng.random() < 0.1, extended=True)
        else:
            capture = generate_attacked_site(TRAINING_ATTACKS[seed // 2 % len(TRAINING_ATTACKS)], seed)
        rows = extract_labeled_rows(capture)
        rule_labels = classify_rows(rows.x)
        is_consistent, has_counts = rule_labels == rows.y, rows.x[:, _IS_COUNT].any(axis=1)
        is_normal = is_consistent & (rows.y == 0)
        strata = (
            (is_normal & ~has_counts, _MAX_ROWS_WITHOUT_COUNTS),
            (is_normal & has_counts, _MAX_ROWS_WITH_COUNTS),
            (is_consistent & ~is_normal, _MAX_ATTACK_ROWS),
            (~is_consistent & (rule_labels == 0), _MAX_HARD_NEGATIVES * include_hard_negatives),
        )
        indices = np.concatenate([_sample_row_indices(rows.x, mask, max_count, rng) for mask, max_count in strata])
        samples.append((rows.x[indices], rule_labels[indices]))
    feature_blocks, label_blocks = zip(*samples, strict=True)
    return LabeledRows(STARTER_SCHEMA, np.concatenate(feature_blocks), np.concatenate(label_blocks))


def _sample_row_indices(features: FloatArray, mask: AnyArray, max_count: int, rng: np.random.Generator) -> AnyArray:
    """Sample indices where `mask` is set. Rare feature patterns are favoured, or the largest flow would dominate."""
    candidates = np.flatnonzero(mask)
    presence_bits = np.packbits(features[candidates] != 0, axis=1)
    patterns = presence_bits.view(f"V{presence_bits.shape[1]}")[:, 0]
    _, pattern_indices, pattern_counts = np.unique(patterns, return_inverse=True, return_counts=True)
    sort_keys = rng.exponential(size=len(candidates)) * pattern_counts[pattern_indices] ** 0.7
    indices: AnyArray = candidates[np.argsort(sort_keys)[:max_count]]
    return indices
