"""Locates a packet's text fields. Compiled code records their spans, and Python decodes each distinct text once."""

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import hash_bytes
from models.arrays import AnyArray, CountArray
from models.kernels.decorators import compile_inline

TEXT_SPAN_DTYPE = np.dtype([(name, np.int64) for name in ("row", "column", "start", "end", "digest")])
TEXT_FIELD_NAMES = ("http.request.method", "http.request.version", "http.referer", "mqtt.protoname", "mqtt.topic")
MAX_SPANS_PER_PACKET = 3  # HTTP's method, version and referer

# One packet's spans, as rows of (column, start, end). Column 0 is not a text field, so it marks a free row.
PacketSpans = CountArray


@compile_inline
def record_span(spans: PacketSpans, column: int, start: int, end: int) -> None:
    for index in range(MAX_SPANS_PER_PACKET):
        if spans[index, 0] == column:
            return
        if spans[index, 0] == 0:
            spans[index, 0], spans[index, 1], spans[index, 2] = column, start, end
            return


@compile_inline
def collect_spans(data: ByteArray, spans: PacketSpans, row_index: int, text_spans: AnyArray, span_count: int) -> int:
    """Move a packet's `spans` to `text_spans[span_count:]`, and return the new span count."""
    for index in range(MAX_SPANS_PER_PACKET):
        if spans[index, 0]:
            span_record = text_spans[span_count]
            span_record["row"], span_record["column"] = row_index, spans[index, 0]
            span_record["start"], span_record["end"] = spans[index, 1], spans[index, 2]
            span_record["digest"] = hash_bytes(data, spans[index, 1], spans[index, 2])
            spans[index, 0] = 0
            span_count += 1
    return span_count
