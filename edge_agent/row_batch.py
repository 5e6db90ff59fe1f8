"""Batches of rows with all of a sensor's columns, and bounded samples of them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from models.arrays import AnyArray, FloatArray, IndexArray
from wire.errors import WireError
from wire.messages import batch
from wire.messages.annotations import Annotation
from wire.messages.packets import PACKET_DTYPE, PacketRecords

# NumPy copies records field by field, which is ten times slower than copying their bytes.
_RAW_PACKET_DTYPE = np.dtype((np.void, PACKET_DTYPE.itemsize))


@dataclass(frozen=True, eq=False)
class RowBatch:
    columns: tuple[str, ...]
    values: FloatArray
    packets: PacketRecords
    annotations: Sequence[Annotation] = ()  # omitted from a selection of rows, and from the storage format

    @classmethod
    def from_values(cls, columns: tuple[str, ...], values: FloatArray, time_ns: int) -> RowBatch:
        """Return a batch whose packet records have the time `time_ns` and no addresses."""
        packets = np.zeros(len(values), PACKET_DTYPE)
        packets["time"] = time_ns
        return cls(columns, values, packets)

    @classmethod
    def from_batches(cls, batches: list[RowBatch]) -> RowBatch:
        if len(batches) == 1:
            return batches[0]
        packets = np.concatenate([row_batch.packets.view(_RAW_PACKET_DTYPE) for row_batch in batches]).view(
            PACKET_DTYPE
        )
        annotations: list[Annotation] = []
        offset = 0
        for row_batch in batches:
            annotations += (Annotation(item.row + offset, item.kind, item.text) for item in row_batch.annotations)
            offset += len(row_batch)
        values = np.concatenate([row_batch.values for row_batch in batches])
        return cls(batches[0].columns, values, packets, annotations)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_addresses(self) -> bool:
        """Whether the rows come from packets with hosts, unlike those of a table or of a JSON sensor."""
        return bool(self.packets["source"].any() or self.packets["source_mac"].any())

    def find_columns(self, names: frozenset[str]) -> list[int]:
        """Return the indices of those of `names` that the batch has."""
        return _find_columns(self.columns, names)

    def get_column(self, name: str) -> FloatArray:
        """Return the column `name`, or zeros if the sensor does not have it."""
        indices = self.find_columns(frozenset([name]))
        return self.values[:, indices[0]] if indices else np.zeros(len(self), np.float32)

    def get_integers(self, name: str, max_value: int) -> AnyArray:
        """Return the column `name` as uint16, with each value limited to the range from 0 to `max_value`."""
        return np.fmin(np.fmax(self.get_column(name), 0), max_value).astype(np.uint16)

    def find_annotations(self, row_indices: IndexArray, limit: int) -> list[Annotation]:
        """Return at most `limit` annotations of the rows `row_indices`, one for each row."""
        if not self.annotations:
            return []
        indices = self._annotation_indices[row_indices]
        return [self.annotations[index] for index in indices[indices >= 0][:limit].tolist()]

    @cached_property
    def _annotation_indices(self) -> IndexArray:
        indices = np.full(len(self), -1)
        indices[[annotation.row for annotation in self.annotations]] = np.arange(len(self.annotations))
        return indices

    def select_rows(self, selector: AnyArray) -> RowBatch:
        packets = self.packets.view(_RAW_PACKET_DTYPE)[selector].view(PACKET_DTYPE)
        return RowBatch(self.columns, self.values[selector], packets)

    def to_bytes(self) -> bytes:
        """Return the storage format: a compressed batch message, whose first bytes are its version."""
        return zlib.compress(batch.encode_batch(0, 0, self.columns, self.values, self.packets), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> RowBatch:
        """Raises zlib.error or WireError if `data` is damaged."""
        message = batch.decode_rows(zlib.decompress(data))
        if not isinstance(message, batch.BatchMessage) or message.packets is None:
            raise WireError("the block has no packet records")
        return cls(message.columns, message.values, message.packets)


@lru_cache(256)
def _find_columns(columns: tuple[str, ...], names: frozenset[str]) -> list[int]:
    return [index for index, name in enumerate(columns) if name in names]


class ReservoirSample:
    """A uniform random sample of at most `max_rows` rows, in their original order."""

    def __init__(self, max_rows: int, seed: int = 0) -> None:
        self._max_rows = max_rows
        # Taking every n-th row would miss periodic traffic.
        self._rng = np.random.default_rng(seed)
        self._threshold = 1.0
        self._batches: list[RowBatch] = []
        self._priorities: list[AnyArray] = []
        self._row_count = 0

    def add_rows(self, row_batch: RowBatch, row_indices: IndexArray | None = None) -> None:
        """Sample `row_indices`, by default all rows. A batch with other columns than the first is ignored."""
        priorities = self._rng.random(len(row_batch if row_indices is None else row_indices))
        if self._batches and row_batch.columns != self._batches[0].columns:
            return
        if len(indices := self._select_lowest(priorities)):
            self._batches.append(row_batch.select_rows(indices if row_indices is None else row_indices[indices]))
            self._priorities.append(priorities[indices])
            self._row_count += len(indices)
            if self._row_count > 2 * self._max_rows:
                self._compact_sample()

    def get_rows(self) -> RowBatch | None:
        if not self._batches:
            return None
        self._compact_sample()
        return self._batches[0]

    def _select_lowest(self, priorities: AnyArray) -> IndexArray:
        """Return the indices of the `priorities` that can still be among the `max_rows` lowest."""
        (indices,) = (priorities <= self._threshold).nonzero()
        if len(indices) > self._max_rows:
            self._threshold = np.partition(priorities[indices], self._max_rows - 1)[self._max_rows - 1]
            indices = indices[priorities[indices] <= self._threshold]
        return indices

    def _compact_sample(self) -> None:
        priorities = np.concatenate(self._priorities)
        indices = self._select_lowest(priorities)
        self._batches = [RowBatch.from_batches(self._batches).select_rows(indices)]
        self._priorities, self._row_count = [priorities[indices]], len(indices)
