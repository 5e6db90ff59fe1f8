"""Rows on MQTT: a binary batch, or one JSON object from a simple sensor. docs/api.md gives both formats."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from wire.errors import WireError
from wire.messages.acknowledgements import RowIndex
from wire.messages.annotations import MAX_BATCH_ANNOTATIONS, Annotation
from wire.messages.packets import PACKET_DTYPE, PacketRecords

MAX_PAYLOAD_BYTES = 8 << 20
MAX_JSON_BYTES = 256 << 10
MAX_COLUMNS = 2048
MAX_CANARY_ROWS = 64
JSON_STREAM_KEY, JSON_INDEX_KEY = "blockhfl.stream", "blockhfl.row"

_MAGIC = b"BHF1"
_CELL_DTYPE = np.dtype("<f4")

JsonRow = dict[str, Any]


class CanaryRows(msgspec.Struct, frozen=True, array_like=True):
    """A synthetic attack, in the batch's columns. An agent of release 0.1.0 ignores it, and sees an empty batch."""

    cells: bytes
    packet_records: bytes


class RetainedRows(msgspec.Struct, frozen=True, array_like=True):
    """A sensor that sends this retains its rows until an agent acknowledges them."""

    oldest: RowIndex  # the first row that it can send again
    acknowledged: RowIndex  # An agent has acknowledged the rows before this one.
    flush: bool = False  # The sensor waits for an acknowledgement before it exits.


class BatchMessage(msgspec.Struct, frozen=True, array_like=True):
    """`stream` identifies one run of a sensor, and `first` is the first row's index in it. They reveal duplicates."""

    stream: Annotated[int, Meta(ge=0)]
    first: RowIndex
    columns: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_COLUMNS)]
    cells: bytes
    packet_records: bytes = b""  # one for each row, or none
    annotations: Annotated[tuple[Annotation, ...], Meta(max_length=MAX_BATCH_ANNOTATIONS)] = ()
    canary: CanaryRows | None = None
    retained: RetainedRows | None = None

    def __post_init__(self) -> None:
        if len(self.cells) % (len(self.columns) * _CELL_DTYPE.itemsize):
            raise ValueError(
                f"the cells are not an integer number of rows: {len(self.cells)} bytes, {len(self.columns)} columns"
            )
        if len(self.packet_records) not in (0, len(self.values) * PACKET_DTYPE.itemsize):
            raise ValueError(
                "there is not one packet record for each row: "
                f"{len(self.packet_records)} bytes, {len(self.values)} rows"
            )
        if self.annotations and max(annotation.row for annotation in self.annotations) >= len(self.values):
            raise ValueError("an annotation refers to a row that is not in the batch")

    @property
    def values(self) -> NDArray[np.float32]:
        return np.frombuffer(self.cells, _CELL_DTYPE).reshape(-1, len(self.columns))

    @property
    def packets(self) -> PacketRecords | None:
        return np.frombuffer(self.packet_records, PACKET_DTYPE) if self.packet_records else None

    def get_canary_rows(self) -> BatchMessage:
        """Return the canary as a batch with packet records. Raises WireError if it is malformed."""
        if not (self.canary and 0 < len(self.canary.packet_records) <= MAX_CANARY_ROWS * PACKET_DTYPE.itemsize):
            raise WireError(f"a canary must have 1 to {MAX_CANARY_ROWS} rows")
        try:
            return BatchMessage(0, 0, self.columns, self.canary.cells, self.canary.packet_records)
        except ValueError as error:
            raise WireError(f"in the canary, {error}") from None

    def select_range(self, start_index: int, end_index: int) -> BatchMessage:
        """Return the rows from `start_index` to `end_index`, which are positions in the stream."""
        rows, packets = slice(start_index - self.first, end_index - self.first), self.packets
        if (rows.start, rows.stop) == (0, len(self.values)):
            return self
        return msgspec.structs.replace(
            self,
            first=start_index,
            cells=self.values[rows].tobytes(),
            packet_records=b"" if packets is None else packets[rows].tobytes(),
            annotations=tuple(
                Annotation(item.row - rows.start, item.kind, item.text)
                for item in self.annotations
                if rows.start <= item.row < rows.stop
            ),
        )


_BATCH_DECODER = msgspec.msgpack.Decoder(BatchMessage)
_JSON_ROW_DECODER = msgspec.json.Decoder(JsonRow)


def encode_batch(
    stream_id: int,
    first_row_index: int,
    columns: Sequence[str],
    values: NDArray[np.float32],
    packets: PacketRecords | None = None,
    annotations: Sequence[Annotation] = (),
    retained: RetainedRows | None = None,
) -> bytes:
    cells = values.astype(_CELL_DTYPE, copy=False).tobytes()
    items = stream_id, first_row_index, tuple(columns), cells, b"" if packets is None else packets.tobytes()
    if retained:
        return _MAGIC + msgspec.msgpack.encode((*items, annotations, None, retained))
    return _MAGIC + msgspec.msgpack.encode((*items, annotations) if annotations else items)


def encode_canary(columns: Sequence[str], values: NDArray[np.float32], packets: PacketRecords) -> bytes:
    canary = CanaryRows(values.astype(_CELL_DTYPE, copy=False).tobytes(), packets.tobytes())
    return _MAGIC + msgspec.msgpack.encode(BatchMessage(0, 0, tuple(columns), b"", canary=canary))


def count_rows(message: BatchMessage | JsonRow) -> int:
    return len(message.values) if isinstance(message, BatchMessage) else 1


def get_position(message: BatchMessage | JsonRow) -> tuple[int, int] | None:
    """Return the stream and the first row's index, or None if `message` is in no stream. Raises WireError."""
    if isinstance(message, BatchMessage):
        return (message.stream, message.first) if message.cells or message.retained else None
    if JSON_INDEX_KEY not in message:
        return None
    try:
        return msgspec.convert((message.get(JSON_STREAM_KEY), message[JSON_INDEX_KEY]), tuple[RowIndex, RowIndex])
    except msgspec.ValidationError:
        raise WireError(f"{JSON_STREAM_KEY} and {JSON_INDEX_KEY} must both be integers from 0 to 2^62") from None


def decode_rows(payload: bytes) -> BatchMessage | JsonRow:
    """Return the batch or JSON row in `payload`. Raises WireError if it is malformed or too large."""
    is_binary = payload.startswith(_MAGIC)
    if not is_binary and payload.startswith(_MAGIC[:-1]):
        raise WireError(
            f"the batch has format {payload[: len(_MAGIC)].decode('latin-1')!a}, and this agent reads "
            f"{_MAGIC.decode()!a}. Run one release of Block-HFL on the sensor and the agent"
        )
    max_bytes = MAX_PAYLOAD_BYTES if is_binary else MAX_JSON_BYTES
    if len(payload) > max_bytes:
        raise WireError(f"the message is over {max_bytes >> 10} KiB")
    try:
        return (
            _BATCH_DECODER.decode(memoryview(payload)[len(_MAGIC) :])
            if is_binary
            else _JSON_ROW_DECODER.decode(payload)
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"the message is neither a batch nor a JSON object: {error}") from error
