"""Reads the frames of a pcap or pcapng stream in constant memory."""

import logging
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from edge_agent.sensor.capture import file_format, pcap_index
from edge_agent.sensor.capture.frames import LINKTYPE_RAW, SUPPORTED_LINK_TYPES, FrameBatch
from edge_agent.sensor.capture.pcap_index import BLOCK_BODY, BLOCK_LENGTH, WORD_BYTES
from edge_agent.sensor.capture.timestamps import TimestampFiller
from models.errors import DataError

log = logging.getLogger(__name__)

MAX_BATCH_FRAMES = 4096
MAX_INTERFACES = 4096  # per section

_BYTE_ORDERS_BY_MAGIC = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_OPTION_TSRESOL, _OPTION_TSOFFSET = 9, 14  # option codes of an interface description block
_PCAP_LINK_TYPE_OFFSET, _PCAP_HEADER_BYTES = 20, 24
_RECORD_HEADER_BYTES, _MODIFIED_RECORD_HEADER_BYTES = 16, 24
_DLT_RAW = 12  # Some programs write this platform-specific value instead of LINKTYPE_RAW.
_INTERFACE_OPTIONS_OFFSET, _OPTION_HEADER_BYTES, _MIN_METADATA_BLOCK_BYTES = 8, 4, 20


class _CorruptCaptureError(Exception):
    pass


class _CaptureParser:
    """Parses chunks of any size, and buffers the incomplete last record in `pending_bytes`."""

    def __init__(self, source_name: str, magic: bytes) -> None:
        self._source_name = source_name
        self._is_pcap = magic in file_format.PCAP_FORMATS_BY_MAGIC
        self._byte_order, self._ticks_per_second = file_format.PCAP_FORMATS_BY_MAGIC.get(magic, ("<", 0))
        is_modified = magic in file_format.MODIFIED_PCAP_MAGICS
        self._record_header_bytes = _MODIFIED_RECORD_HEADER_BYTES if is_modified else _RECORD_HEADER_BYTES
        self._interfaces = np.empty((0, pcap_index.INTERFACE_COLUMN_COUNT), np.int64)
        self.pending_bytes = b""
        self.packet_count = 0

    def parse_chunk(self, chunk: bytes) -> Iterator[FrameBatch]:
        buffer, offset = self.pending_bytes + chunk, 0
        if self._is_pcap and not len(self._interfaces):
            if len(buffer) < _PCAP_HEADER_BYTES:
                self.pending_bytes = buffer
                return
            # The upper 16 bits describe the frame check sequence.
            link_type = struct.unpack_from(self._byte_order + "I", buffer, _PCAP_LINK_TYPE_OFFSET)[0] & 0xFFFF
            self._add_interface(self._ticks_per_second, 0, 0, link_type)
            offset = _PCAP_HEADER_BYTES
        data = np.frombuffer(buffer, np.uint8)
        index_records = pcap_index.index_pcap if self._is_pcap else pcap_index.index_pcapng
        while True:
            index = np.empty((5, MAX_BATCH_FRAMES), np.int64)
            frame_count, offset, stop_reason = index_records(
                data, offset, self._byte_order == ">", self._interfaces, index
            )
            if frame_count:
                self._check_link_types(index[pcap_index.INDEX_LINK_TYPE, :frame_count])
                self.packet_count += frame_count
                yield FrameBatch(data, *index[:, :frame_count])
            if stop_reason == pcap_index.STOP_CORRUPT_RECORD:
                raise _CorruptCaptureError
            if stop_reason == pcap_index.STOP_METADATA_BLOCK and (
                block_length := self._parse_metadata_block(buffer, offset)
            ):
                offset += block_length
            elif stop_reason != pcap_index.STOP_INDEX_FULL:
                self.pending_bytes = buffer[offset:]
                return

    def _check_link_types(self, used_link_types: np.ndarray) -> None:
        for link_type in set(self._interfaces[:, pcap_index.INTERFACE_LINK_TYPE].tolist()).difference(
            SUPPORTED_LINK_TYPES
        ):
            if link_type in used_link_types:
                raise DataError(
                    f"{self._source_name} has link type {link_type}, which the sensor cannot read. "
                    "Capture on an Ethernet or raw IP interface, or on Linux's `any`."
                )

    def _parse_metadata_block(self, buffer: bytes, offset: int) -> int:
        """Parse a section or interface block. Return its length, or 0 if `buffer` holds only part of it."""
        is_section = buffer.startswith(file_format.PCAPNG_MAGIC, offset)
        body_offset = offset + BLOCK_BODY
        magic = buffer[body_offset : body_offset + WORD_BYTES]
        byte_order = _BYTE_ORDERS_BY_MAGIC.get(magic) if is_section else self._byte_order
        if byte_order is None:
            raise _CorruptCaptureError
        block_length: int = struct.unpack_from(byte_order + "I", buffer, offset + BLOCK_LENGTH)[0]
        if not _MIN_METADATA_BLOCK_BYTES <= block_length <= pcap_index.MAX_RECORD_BYTES:
            raise _CorruptCaptureError
        if offset + block_length > len(buffer):
            return 0
        if is_section:
            self._byte_order, self._interfaces = byte_order, self._interfaces[:0]
        else:
            self._parse_interface_block(buffer[body_offset : offset + block_length - WORD_BYTES])
        return block_length

    def _parse_interface_block(self, body: bytes) -> None:
        link_type, snap_length = struct.unpack_from(self._byte_order + "HxxI", body)
        ticks_per_second, offset_seconds, offset = 10**6, 0, _INTERFACE_OPTIONS_OFFSET
        while offset + _OPTION_HEADER_BYTES <= len(body):
            option_code, length = struct.unpack_from(self._byte_order + "HH", body, offset)
            value = body[offset + _OPTION_HEADER_BYTES : offset + _OPTION_HEADER_BYTES + length]
            if option_code == _OPTION_TSRESOL and len(value) == 1:
                ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif option_code == _OPTION_TSOFFSET and len(value) == 8:
                (offset_seconds,) = struct.unpack(self._byte_order + "q", value)
            offset += _OPTION_HEADER_BYTES + length + -length % WORD_BYTES
        self._add_interface(ticks_per_second, offset_seconds, snap_length, link_type)

    def _add_interface(self, ticks_per_second: int, offset_seconds: int, snap_length: int, link_type: int) -> None:
        if ticks_per_second >> 63 or len(self._interfaces) == MAX_INTERFACES:
            raise _CorruptCaptureError
        snap_length = snap_length or pcap_index.MAX_RECORD_BYTES
        link_type = LINKTYPE_RAW if link_type == _DLT_RAW else link_type
        interface = [ticks_per_second, offset_seconds, snap_length, link_type, self._record_header_bytes]
        self._interfaces = np.vstack([self._interfaces, interface])


def read_frames(stream: BinaryIO, source_name: str) -> Iterator[FrameBatch]:
    """Yield each complete packet as soon as it arrives, and log a warning if the capture is truncated.

    Raises DataError if the stream is not a capture, is corrupt, or uses an unsupported link type.
    """
    try:
        magic, chunks = file_format.read_magic_and_chunks(stream)
    except (EOFError, zlib.error) as error:
        raise file_format.make_format_error(source_name) from error
    if magic != file_format.PCAPNG_MAGIC and magic not in file_format.PCAP_FORMATS_BY_MAGIC:
        raise file_format.make_format_error(source_name)
    parser, timestamp_filler = _CaptureParser(source_name, magic), TimestampFiller(source_name)
    try:
        for chunk in chunks:
            yield from map(timestamp_filler.fill_timestamps, parser.parse_chunk(chunk))
        if parser.pending_bytes:
            raise EOFError
    except EOFError:
        log.warning("%s is truncated. Its %d complete packets were read.", source_name, parser.packet_count)
    except (_CorruptCaptureError, zlib.error) as error:
        raise DataError(
            f"{source_name} is damaged after {parser.packet_count:,} packets. Copy it again, or repair it with pcapfix."
        ) from error
