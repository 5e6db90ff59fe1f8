"""A fixed-size, 4-way set-associative hash table in a structured array.

Entries start with the fields `key` and `eviction_priority`. The length is a power of two, plus at most 3 spare entries.
"""

from typing import Any

from models.arrays import AnyArray
from models.kernels.decorators import compile_inline
from models.kernels.simd import prefetch_item

ASSOCIATIVITY = 4

StructuredRecord = Any


@compile_inline
def _get_bucket_start(table: AnyArray, bucket_hash: int) -> int:
    return bucket_hash & (len(table) - ASSOCIATIVITY) & -ASSOCIATIVITY


@compile_inline
def prefetch_entries(table: AnyArray, bucket_hash: int) -> None:
    """Start loading a bucket into the CPU cache. Under a spoofed flood, every lookup would otherwise miss."""
    bucket_start = _get_bucket_start(table, bucket_hash)
    for way in range(ASSOCIATIVITY):
        prefetch_item(table, bucket_start + way)


@compile_inline
def find_or_insert_entry(table: AnyArray, bucket_hash: int, key: int) -> tuple[int, bool]:
    """Return the index of the entry for `key`, and whether it is new. The caller initializes a new entry.

    A new entry replaces the one in its bucket that has the lowest `eviction_priority`.
    """
    evicted_index = bucket_start = _get_bucket_start(table, bucket_hash)
    for index in range(bucket_start, bucket_start + ASSOCIATIVITY):
        if table[index]["key"] == key:
            return index, False
        if table[index]["eviction_priority"] < table[evicted_index]["eviction_priority"]:
            evicted_index = index
    table[evicted_index]["key"] = key
    return evicted_index, True
