"""Row batches in the schema of `fixtures`, with packet records for the address pairs of a test."""

import numpy as np

from edge_agent.row_batch import RowBatch
from tests.support import fixtures
from wire.messages.packets import PACKET_DTYPE, pack_address

NANOSECONDS_PER_SECOND = 10**9
FEATURES_BY_CLASS = {"Normal": [100, 1, 1], "Flood": [1, 100, 1], "Scan": [1, 1, 100]}


def make_row_batch(class_name, address_pairs, start_seconds=1000.0, interval_seconds=0.001, port=80):
    packets = np.zeros(len(address_pairs), PACKET_DTYPE)
    packets["time"] = (start_seconds + interval_seconds * np.arange(len(address_pairs))) * NANOSECONDS_PER_SECOND
    for index, address_field in enumerate(("source", "destination")):
        packets[address_field] = [list(pack_address(pair[index])) for pair in address_pairs]
    packets["destination_port"], packets["protocol"] = port, 6
    return RowBatch(
        fixtures.SCHEMA.feature_names,
        np.tile(np.float32(FEATURES_BY_CLASS[class_name]), (len(address_pairs), 1)),
        packets,
    )


def add_columns(rows, value_by_column):
    extra_values = np.tile(np.float32(list(value_by_column.values())), (len(rows), 1))
    return RowBatch((*rows.columns, *value_by_column), np.hstack([rows.values, extra_values]), rows.packets)


def make_addresses(count, prefix="10.9"):
    return [f"{prefix}.{index // 250}.{index % 250 + 1}" for index in range(count)]
