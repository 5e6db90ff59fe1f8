"""Measures the entropy, printable share and signature of a payload's first bytes."""

import string

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol
from edge_agent.sensor.details import SHAPE_SAMPLE_BYTES
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import read_u8
from models.kernels.decorators import compile_helper, compile_inline

_COUNTS = np.arange(257)
_LOG2 = np.log2(np.maximum(_COUNTS, 1))
# What one more occurrence of a byte adds to the sum of count * log2(count). Integers make the sum exact.
_FIXED_POINT_SCALE = 1 << 16
_COUNT_INCREMENTS = np.diff(np.rint(_COUNTS * _LOG2 * _FIXED_POINT_SCALE).astype(np.int64))

IS_PRINTABLE = np.isin(np.arange(256), list(string.printable.encode())).astype(np.uint8)
# Zero, control, digit, upper case, lower case, other printable and non-ASCII.
_BYTE_CLASSES = np.digitize(np.arange(256), [1, 32, 48, 58, 65, 91, 97, 123, 128]).choose(
    [0, 1, 5, 2, 5, 3, 5, 4, 5, 6]
)
_FIRST_PROTOCOL_SIGNATURE = 4097
_TEXT_PREFIX_BYTES = 8
# These start with a transaction ID or a length, so the protocol is their signature.
_STARTS_WITH_VARIABLE_BYTES = np.isin(
    np.arange(len(AppProtocol)),
    [
        AppProtocol[name]
        for name in ("DNS", "MDNS", "LLMNR", "NETBIOS", "MODBUS", "MYSQL", "MEMCACHED", "RPC", "IKE", "QUIC")
    ],
)


@compile_inline
def compute_entropy(data: ByteArray, offset: int, end: int, byte_counts: ByteArray) -> float:
    """Return the entropy, in bits a byte, of 1 to 255 bytes. `byte_counts` is all zero before and after the call."""
    total = 0
    for index in range(offset, end):
        value = read_u8(data, index)
        total += _COUNT_INCREMENTS[byte_counts[value]]
        byte_counts[value] += 1
    for index in range(offset, end):
        byte_counts[read_u8(data, index)] = 0
    return float(max(_LOG2[end - offset] - total / (_FIXED_POINT_SCALE * (end - offset)), 0.0))


@compile_inline
def count_printable_bytes(data: ByteArray, offset: int, end: int) -> int:
    printable_count = 0
    for index in range(offset, end):
        printable_count += IS_PRINTABLE[read_u8(data, index)]
    return printable_count


@compile_helper
def measure_payload(
    data: ByteArray, offset: int, end: int, protocol: int, byte_counts: ByteArray, details: StructuredRecord
) -> None:
    """Fill the shape fields of `details` for a payload with `offset < end`.

    The signature holds the first byte, the class of the second, and whether the first eight are text.
    """
    end = min(end, offset + SHAPE_SAMPLE_BYTES)
    byte_count = end - offset
    if byte_count > 1:
        details["payload_entropy"] = int(
            100 * compute_entropy(data, offset, end, byte_counts) / _LOG2[byte_count] + 0.5
        )
    details["payload_printable"] = 100 * count_printable_bytes(data, offset, end) // byte_count
    if _STARTS_WITH_VARIABLE_BYTES[protocol]:
        details["payload_signature"] = _FIRST_PROTOCOL_SIGNATURE + protocol
        return
    prefix_length = min(byte_count, _TEXT_PREFIX_BYTES)
    is_text = count_printable_bytes(data, offset, offset + prefix_length) == prefix_length
    # A short text, such as a keystroke or a password, must not disclose its first character.
    is_short_text = is_text and (
        protocol == AppProtocol.TELNET.value or (not protocol and byte_count < SHAPE_SAMPLE_BYTES // 2)
    )
    first_byte = ord("a") if is_short_text else read_u8(data, offset)
    second_class = _BYTE_CLASSES[read_u8(data, offset + 1)] if byte_count > 1 and not is_short_text else 7
    details["payload_signature"] = 1 + (first_byte << 4 | second_class << 1 | is_text)
