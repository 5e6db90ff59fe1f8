"""Collects the raw bytes of a block's annotations, without repeats and at a bounded rate."""

from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.hash_table import StructuredRecord, find_or_insert_entry
from edge_agent.sensor.parsing.byte_readers import copy_bytes, hash_bytes, mix_hash
from edge_agent.sensor.protocols import IPV6_ADDRESS_BYTES
from models.arrays import AnyArray, CountArray
from models.kernels.decorators import compile_helper, compile_inline

MAX_RAW_BYTES = 2048  # of one annotation
MAX_BLOCK_ANNOTATIONS = 8192
REPEAT_INTERVAL_NS = 5 * 10**9  # for one text between two hosts
MAX_SOURCE_RATE = 16  # annotations a second, for each source and kind
# Added to the kind of a request with attack tokens, so that ordinary requests do not use up its rate.
HAS_TOKENS = 0x100

RECORD_COUNT, BYTE_COUNT = range(2)  # indices into AnnotationLog.counts
_MAX_BLOCK_BYTES, _RECENT_TABLE_SIZE = 1 << 20, 1 << 13
_RECENT_DTYPE = np.dtype([("key", "i8"), ("eviction_priority", "i8"), ("count", "i8")])


class AnnotationLog(NamedTuple):
    records: CountArray  # rows of (row index, kind, start, end), with offsets into `text`
    text: ByteArray
    counts: CountArray
    draft: ByteArray  # the annotation being written
    recent: AnyArray


def create_annotation_log() -> AnnotationLog:
    return AnnotationLog(
        np.zeros((MAX_BLOCK_ANNOTATIONS, 4), np.int64),
        np.zeros(_MAX_BLOCK_BYTES, np.uint8),
        np.zeros(2, np.int64),
        np.zeros(MAX_RAW_BYTES, np.uint8),
        np.zeros(_RECENT_TABLE_SIZE, _RECENT_DTYPE),
    )


@compile_inline
def _find_recent_entry(table: AnyArray, key: int, timestamp_ns: int, interval_ns: int) -> StructuredRecord:
    """Return the entry for `key`. Its count restarts at 0 after `interval_ns`."""
    index, is_new = find_or_insert_entry(table, key >> 8, key | 1)
    entry = table[index]
    if is_new or abs(timestamp_ns - entry["eviction_priority"]) >= interval_ns:
        entry["eviction_priority"], entry["count"] = timestamp_ns, 0
    return entry


@compile_inline
def append_to_draft(log: AnnotationLog, length: int, data: ByteArray, offset: int, end: int) -> int:
    """Append as much of `data[offset:end]` as fits to the first `length` bytes of the draft. Return the new length."""
    byte_count = max(min(end - offset, MAX_RAW_BYTES - length), 0)
    copy_bytes(data, offset, byte_count, log.draft, length)
    return length + byte_count


@compile_helper
def commit_draft(log: AnnotationLog, length: int, kind: int, row_index: int, packet: StructuredRecord) -> None:
    """Record the first `length` bytes of the draft, unless they are a repeat or exceed a limit."""
    record_count, start = log.counts[RECORD_COUNT], log.counts[BYTE_COUNT]
    if record_count == MAX_BLOCK_ANNOTATIONS or start + length > len(log.text):
        return
    source_key = mix_hash(hash_bytes(packet["source"], 0, IPV6_ADDRESS_BYTES), kind)
    source = _find_recent_entry(log.recent, source_key, packet["time"], 10**9)
    if source["count"] >= MAX_SOURCE_RATE:
        return
    text_key = mix_hash(source_key, hash_bytes(packet["destination"], 0, IPV6_ADDRESS_BYTES))
    text_key = mix_hash(text_key, hash_bytes(log.draft, 0, length))
    text = _find_recent_entry(log.recent, text_key, packet["time"], REPEAT_INTERVAL_NS)
    if text["count"]:
        return
    source["count"] += 1
    text["count"] = 1
    copy_bytes(log.draft, 0, length, log.text, start)
    record = log.records[record_count]
    record[0], record[1], record[2], record[3] = row_index, kind, start, start + length
    log.counts[RECORD_COUNT], log.counts[BYTE_COUNT] = record_count + 1, start + length
