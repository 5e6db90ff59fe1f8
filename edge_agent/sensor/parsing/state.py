"""The parsers' state."""

from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing import conversations, text_spans
from models.arrays import AnyArray, CountArray


class ParserState(NamedTuple):
    """The parser state that persists between packets, and scratch arrays."""

    tcp: AnyArray
    udp: AnyArray
    dns: AnyArray
    fragments: AnyArray
    counters: CountArray
    spans: text_spans.PacketSpans
    byte_counts: ByteArray
    label_starts: ByteArray


def create_parser_state() -> ParserState:
    return ParserState(
        np.zeros(conversations.TCP_TABLE_SIZE, conversations.TCP_ENTRY_DTYPE),
        np.zeros(conversations.UDP_TABLE_SIZE, conversations.UDP_ENTRY_DTYPE),
        np.zeros(conversations.DNS_TABLE_SIZE, conversations.DNS_ENTRY_DTYPE),
        np.zeros(conversations.FRAGMENT_TABLE_SIZE, conversations.FRAGMENT_ENTRY_DTYPE),
        np.zeros(2, np.int64),
        np.zeros((text_spans.MAX_SPANS_PER_PACKET, 3), np.int64),
        *np.zeros((2, 256), np.uint8),
    )
