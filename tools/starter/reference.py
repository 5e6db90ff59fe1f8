"""Rebuild the reference rows from generated traffic: `python -m tools.starter.reference`."""

import io
import lzma
from collections.abc import Iterator

import numpy as np

from edge_agent.sensor.extractor import FEATURES, read_capture
from models import starter
from models.arrays import AnyArray
from models.encoding import encode_buckets
from models.rows import LabeledRows
from models.schema import Schema
from tools.starter.schema import STARTER_CLASSES
from tools.traffic import ATTACKS, NORMAL_LABEL, Capture, attack, sample_endpoints, site

REFERENCE_SCHEMA = Schema(FEATURES, STARTER_CLASSES, (NORMAL_LABEL,))
SITE_SEEDS, ATTACK_SEEDS = range(5000, 5060), range(5000, 5002)
_SITE_SECONDS = (60, 300, 900)
_MAX_ROWS_PER_SITE, _MAX_ROWS_PER_ATTACK = 400, 50


def iter_captures() -> Iterator[tuple[Capture, bool]]:
    """Yield each capture, and whether it is of an attack."""
    for seed in SITE_SEEDS:
        yield site(seed, _SITE_SECONDS[seed % len(_SITE_SECONDS)], extended=True), False
    for name, definition in ATTACKS.items():
        for seed in () if definition.held_out else ATTACK_SEEDS:
            yield attack(name, *sample_endpoints(name, seed), seconds=definition.seconds, seed=seed), True


def generate_reference_rows() -> LabeledRows:
    """Return a sample of each capture's rows, with all of the sensor's columns."""
    rng, samples = np.random.default_rng(0), []
    for capture, is_attack in iter_captures():
        x = np.concatenate([block.features.copy() for block in read_capture(io.BytesIO(capture.to_bytes()))])
        rows = LabeledRows(REFERENCE_SCHEMA, x, np.array(list(map(STARTER_CLASSES.index, capture.labels)), np.int32))
        rows = rows.select_rows((rows.y > 0) == is_attack)
        max_rows = _MAX_ROWS_PER_ATTACK if is_attack else _MAX_ROWS_PER_SITE
        samples.append(rows.select_rows(_sample_diverse_rows(rows, max_rows, rng)))
    x = np.concatenate([sample.x for sample in samples])
    # Only the presence of these columns is read, and their values do not compress.
    is_presence = np.array([feature.kind == "presence" for feature in FEATURES])
    x[:, is_presence] = x[:, is_presence] != 0
    return LabeledRows(REFERENCE_SCHEMA, x, np.concatenate([sample.y for sample in samples]))


def _sample_diverse_rows(rows: LabeledRows, max_rows: int, rng: np.random.Generator) -> AnyArray:
    """Return row indices, in which each combination of categories and present features is about equally frequent."""
    buckets = encode_buckets(rows.schema, rows.x)
    is_category = np.array([feature.kind == "category" for feature in rows.schema.features])
    keys = np.where(is_category, buckets, buckets >= 0) @ rng.integers(1 << 40, size=len(is_category))
    _, key_indices, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.sort(np.argsort(rng.exponential(size=len(rows)) * key_counts[key_indices])[:max_rows])


def main() -> None:
    rows = generate_reference_rows()
    starter.REFERENCE_PATH.write_bytes(lzma.compress(rows.to_bytes(), preset=1))
    print(f"Wrote {len(rows):,} generated reference rows.")


if __name__ == "__main__":
    main()
