"""The parsers' tables of TCP, UDP and DNS state, keyed by a 64-bit hash of a conversation's endpoints."""

import numpy as np

from edge_agent.sensor.hash_table import StructuredRecord, find_or_insert_entry
from models.arrays import AnyArray
from models.kernels.decorators import compile_inline

_HEADER_FIELDS = [("key", "i8"), ("eviction_priority", "i8")]
# What the payloads of a conversation have shown. `client` is 1 plus the client's direction, or 0 if that is unknown.
_SESSION_DTYPE = np.dtype(
    [
        *((name, "u1") for name in ("protocol", "client", "is_login_pending", "is_logged_in")),
        ("payload_counts", "u1", 2),
    ]
)
TCP_ENTRY_DTYPE = np.dtype(
    [
        *_HEADER_FIELDS,
        # Each array has one item per direction.
        ("initial_seq", "u4", 2),
        ("next_seq", "u4", 2),
        ("last_ack", "u4", 2),
        ("next_message_seq", "u4", 2),
        ("valid_fields", "u1", 2),
        ("closed", "u1"),
        ("mqtt_version", "u1"),
        ("session", _SESSION_DTYPE),
    ],
    align=True,
)
UDP_ENTRY_DTYPE = np.dtype(
    [*_HEADER_FIELDS, ("stream", "i8"), ("last_seen", "i8"), ("session", _SESSION_DTYPE)], align=True
)
FRAGMENT_ENTRY_DTYPE = np.dtype([*_HEADER_FIELDS, ("source_port", "u2"), ("destination_port", "u2")], align=True)
DNS_ENTRY_DTYPE = np.dtype([*_HEADER_FIELDS, ("query_frame", "i8"), ("response_frame", "i8")])

TCP_TABLE_SIZE, UDP_TABLE_SIZE, DNS_TABLE_SIZE, FRAGMENT_TABLE_SIZE = 1 << 17, 1 << 15, 1 << 13, 1 << 12


@compile_inline
def reset_session(session: StructuredRecord) -> None:
    session["protocol"] = session["client"] = session["is_login_pending"] = session["is_logged_in"] = 0
    session["payload_counts"][0] = session["payload_counts"][1] = 0


@compile_inline
def find_or_insert_conversation(table: AnyArray, key: int) -> tuple[int, bool]:
    """Return the index of the entry for `key`, and whether it is new. The caller initializes a new entry."""
    return find_or_insert_entry(table, key >> 8, key | 1)  # key 0 marks a free entry
