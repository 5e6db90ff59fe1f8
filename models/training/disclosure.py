"""Limits what a gradient update discloses about a site's normal rows.

Only the embedding rows of attack rows' buckets are trained, so the set of rows in an update does not depend on the
normal rows. The cells that name something at the site are replaced before training, so no weight depends on them.
"""

import numpy as np

from models import encoding
from models.arrays import IntArray
from models.kernels.inputs import encode_sparse_rows
from models.rows import LabeledRows

# The sensor's and Edge-IIoTset's columns for topics, names and function codes.
PRIVATE_COLUMNS = frozenset(
    ("mqtt.topic", "mqtt.topic_len", "http.referer", "dns.qry.name.len", "modbus.func_code", "ics.function")
)


def find_attack_buckets(rows: LabeledRows) -> IntArray:
    """Return the ascending buckets that the attack rows of `rows` have."""
    return encode_sparse_rows(rows.schema, rows.x[np.array(rows.schema.is_attack)[rows.y]])[1]


def replace_private_cells(rows: LabeledRows, rng: np.random.Generator) -> LabeledRows:
    """Return `rows` with each present cell of PRIVATE_COLUMNS in a normal row replaced by a random attack row's.

    Clearing the cells instead would teach the model that any value is an attack. They are cleared only in a column
    that no attack row has.
    """
    columns = [index for index, name in enumerate(rows.schema.feature_names) if name in PRIVATE_COLUMNS]
    if not columns:
        return rows
    x, is_attack = np.array(rows.x, np.float32), np.array(rows.schema.is_attack)[rows.y]
    for column in columns:
        is_present = np.abs(x[:, column]) >= encoding.MIN_PRESENT_MAGNITUDE
        attack_values, is_private = x[is_present & is_attack, column], is_present & ~is_attack
        x[is_private, column] = rng.choice(attack_values, is_private.sum()) if len(attack_values) else 0
    return LabeledRows(rows.schema, x, rows.y)
