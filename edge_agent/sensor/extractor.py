"""Converts frames to feature rows: the packet fields, followed by the context features."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray, FrameBatch
from edge_agent.sensor.capture.pcap_reader import read_frames
from edge_agent.sensor.codes import RejectReason
from edge_agent.sensor.content.analyzer import ContentAnalyzer
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.details import DETAILS_DTYPE
from edge_agent.sensor.fields import COLUMN_INDEX_BY_NAME, CONTEXT_FEATURES, PACKET_FEATURES, TSHARK_FEATURES
from edge_agent.sensor.flows.features import FlowTracker
from edge_agent.sensor.parsing import dns, text_spans
from edge_agent.sensor.parsing.messages import MESSAGE_DTYPE
from edge_agent.sensor.parsing.packet import parse_frames
from edge_agent.sensor.parsing.state import create_parser_state
from models.arrays import AnyArray, FloatArray
from models.schema import Feature, encode_text
from wire.messages.annotations import Annotation
from wire.messages.packets import PACKET_DTYPE, PacketRecords

__all__ = ["FEATURES", "FEATURE_NAMES", "ExactFields", "FeatureBlock", "FeatureExtractor", "FrameBatch", "read_capture"]

FEATURES: tuple[Feature, ...] = (*PACKET_FEATURES, *CONTEXT_FEATURES)
FEATURE_NAMES: tuple[str, ...] = tuple(feature.name for feature in FEATURES)

MAX_TEXT_BYTES = 2048  # per text field; longer text is truncated
_TEXT_CACHE_SIZE = 4096
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), 127)}


@dataclass(frozen=True, eq=False)
class ExactFields:
    """The packet fields before rounding and hashing."""

    numbers: AnyArray  # float64, a column for each of TSHARK_FEATURES
    texts: dict[str, dict[int, str]]  # by field, then by row; these replace the field's numbers


@dataclass(frozen=True, eq=False)
class FeatureBlock:
    features: FloatArray
    packets: PacketRecords
    exact_fields: ExactFields | None = None
    annotations: Sequence[Annotation] = ()  # in row order
    unparsed_counts: Counter[str] = field(default_factory=Counter)  # by lower-case RejectReason name
    is_ignored: AnyArray | None = None  # for each frame, whether it has no row; None if all have one
    reject_reasons: AnyArray = field(default_factory=lambda: np.zeros(0, np.uint8))  # each row's RejectReason

    def __len__(self) -> int:
        return len(self.features)


def _decode_text(raw_text: bytes) -> str:
    return raw_text.partition(b"\0")[0].decode(errors="replace").translate(_ESCAPES)


@lru_cache(_TEXT_CACHE_SIZE)
def _encode_raw_text(raw_text: bytes) -> int:
    return encode_text(_decode_text(raw_text))


def _deduplicate_spans(data: ByteArray, spans: AnyArray) -> tuple[list[bytes], AnyArray]:
    """Return the distinct texts of `spans`, and each span's index into that list."""
    _, first_indices, text_indices = np.unique(spans["digest"], return_index=True, return_inverse=True)
    starts = spans["start"][first_indices]
    ends = np.minimum(spans["end"][first_indices], starts + MAX_TEXT_BYTES)
    view = data.data
    return [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)], text_indices


def _build_exact_fields(
    numbers: AnyArray, dns_names: ByteArray, spans: AnyArray, raw_texts: list[bytes], text_indices: AnyArray
) -> ExactFields:
    texts: dict[str, dict[int, str]] = {name: {} for name in text_spans.TEXT_FIELD_NAMES}
    decoded_texts = [_decode_text(raw_text) for raw_text in raw_texts]
    for row, column, text_index in zip(
        spans["row"].tolist(), spans["column"].tolist(), text_indices.tolist(), strict=True
    ):
        texts[FEATURE_NAMES[column]][row] = decoded_texts[text_index]
    query_rows = np.flatnonzero(numbers[:, COLUMN_INDEX_BY_NAME["dns.qry.name"]]).tolist()
    texts["dns.qry.name"] = {row: _decode_text(dns_names[row].tobytes()) or dns.ROOT_NAME for row in query_rows}
    return ExactFields(numbers[:, : len(TSHARK_FEATURES)], texts)


def _count_unparsed_packets(reasons: AnyArray) -> Counter[str]:
    counts = np.bincount(reasons[reasons != 0]).tolist()
    return Counter({RejectReason(reason).name.lower(): count for reason, count in enumerate(counts) if count})


class FeatureExtractor:
    """Extracts the rows of one packet stream, with fixed-size state tables.

    `match_ignored` returns a mask of the packets that get no row and do not count in any flow. It cannot be combined
    with `include_exact_fields`.
    """

    def __init__(
        self, include_exact_fields: bool = False, match_ignored: Callable[[PacketRecords], AnyArray] | None = None
    ) -> None:
        self._include_exact_fields, self._match_ignored = include_exact_fields, match_ignored
        self._parser_state = create_parser_state()
        self._content_analyzer = ContentAnalyzer()
        self._flow_tracker = FlowTracker()

    def extract_block(self, frames: FrameBatch) -> FeatureBlock:
        """Return one row per frame, even a malformed one. The block holds no reference to `frames`."""
        frame_count = len(frames)
        # Normalize the argument types, so that one compiled signature serves every caller.
        data = np.ascontiguousarray(frames.data, np.uint8).view()
        data.flags.writeable = False
        arrays = frames.offsets, frames.captured_lengths, frames.wire_lengths, frames.timestamps_ns, frames.link_types
        offsets, lengths, wire_lengths, timestamps, link_types = (np.array(array, np.int64) for array in arrays)
        if any(len(array) != frame_count for array in arrays):
            raise ValueError(f"Each array of the FrameBatch must have {frame_count} items, one per offset.")
        features, packets = np.empty((frame_count, len(FEATURES)), np.float32), np.zeros(frame_count, PACKET_DTYPE)
        spans = np.empty(text_spans.MAX_SPANS_PER_PACKET * frame_count, text_spans.TEXT_SPAN_DTYPE)
        exact_row_count = frame_count if self._include_exact_fields else 1
        numbers = np.empty((exact_row_count, len(COLUMN_INDEX_BY_NAME)))
        dns_names = np.empty((exact_row_count, dns.MAX_NAME_BYTES + 1), np.uint8)
        details, messages = np.zeros(frame_count, DETAILS_DTYPE), np.empty(frame_count, MESSAGE_DTYPE)
        outputs = self._parser_state, features, packets, details, messages, spans, numbers, dns_names
        message_count, span_count = parse_frames(data, offsets, lengths, wire_lengths, timestamps, link_types, *outputs)
        spans = spans[:span_count]
        raw_texts, text_indices = _deduplicate_spans(data, spans)
        text_codes = np.array([_encode_raw_text(raw_text) for raw_text in raw_texts], np.float32)
        features[spans["row"], spans["column"]] = text_codes[text_indices]
        parsed_block = ParsedBlock(data, messages[:message_count], features, packets, details)
        annotations = self._content_analyzer.analyze_block(parsed_block)
        is_ignored = None
        if self._match_ignored and (matches := self._match_ignored(packets)).any():
            is_ignored = matches
            features, packets, details = features[~is_ignored], packets[~is_ignored], details[~is_ignored]
            new_rows = np.cumsum(~is_ignored) - 1
            annotations = [
                Annotation(int(new_rows[item.row]), item.kind, item.text)
                for item in annotations
                if not is_ignored[item.row]
            ]
        self._flow_tracker.compute_features(packets, features, details)
        exact_fields = None
        if self._include_exact_fields:
            exact_fields = _build_exact_fields(numbers, dns_names, spans, raw_texts, text_indices)
        reject_reasons = details["reject_reason"].copy()
        unparsed_counts = _count_unparsed_packets(reject_reasons)
        return FeatureBlock(features, packets, exact_fields, annotations, unparsed_counts, is_ignored, reject_reasons)


def read_capture(source: Path | BinaryIO, include_exact_fields: bool = False) -> Iterator[FeatureBlock]:
    """Yield the rows of a pcap or pcapng capture, optionally gzipped, as packets arrive. Raises DataError."""
    source_name = str(source) if isinstance(source, Path) else "The input"
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as stream:
        yield from map(FeatureExtractor(include_exact_fields).extract_block, read_frames(stream, source_name))
