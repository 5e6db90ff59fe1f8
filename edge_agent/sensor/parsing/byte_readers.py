"""Reads integers, big-endian by default, and hashes from a byte array. The caller checks the bounds."""

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from models.kernels.decorators import compile_inline

_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x2545F4914F6CDD1D), np.uint64(32)


@compile_inline
def read_u8(data: ByteArray, offset: int) -> int:
    # An unsigned index skips Numba's negative-index check. A signed result keeps sums from becoming floats.
    return np.int64(data[np.uint64(offset)])  # type: ignore[return-value]


@compile_inline
def read_u16(data: ByteArray, offset: int) -> int:
    return read_u8(data, offset) << 8 | read_u8(data, offset + 1)


@compile_inline
def read_u32(data: ByteArray, offset: int) -> int:
    return read_u16(data, offset) << 16 | read_u16(data, offset + 2)


@compile_inline
def read_little_endian(data: ByteArray, offset: int, byte_count: int) -> int:
    value = 0
    for index in range(byte_count):
        value |= read_u8(data, offset + index) << 8 * index
    return value


@compile_inline
def mix_hash(state: int, value: int) -> int:
    # Unsigned, since the compiler may assume that a signed product never overflows.
    product = np.uint64(state ^ value) * _HASH_MULTIPLIER
    product = (product ^ product >> _HASH_SHIFT) * _HASH_MULTIPLIER
    return np.int64(product ^ product >> _HASH_SHIFT)  # type: ignore[return-value]


@compile_inline
def hash_bytes(data: ByteArray, offset: int, end: int) -> int:
    state = mix_hash(0, end - offset)
    while offset + 4 <= end:
        state = mix_hash(state, read_u32(data, offset))
        offset += 4
    while offset < end:
        state = mix_hash(state, read_u8(data, offset))
        offset += 1
    return state


@compile_inline
def copy_bytes(data: ByteArray, offset: int, byte_count: int, target: ByteArray, target_offset: int) -> None:
    for index in range(byte_count):
        target[np.uint64(target_offset + index)] = read_u8(data, offset + index)
