"""Sparse float64 storage for a table: 1 bit per cell, and 8 bytes per non-zero cell."""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from models.tables.cells import CellArray


class SparseColumnBlock:
    def __init__(self, columns: Sequence[CellArray]) -> None:
        cells = np.stack(columns)
        is_nonzero = cells != 0
        self.row_count = cells.shape[1]
        self._nonzero_bitmap = np.packbits(is_nonzero, axis=1)
        self._column_offsets = np.concatenate([[0], np.count_nonzero(is_nonzero, axis=1).cumsum()])
        # Unlike heap memory, mapped memory returns to the operating system when the block is freed.
        value_count = int(self._column_offsets[-1])
        self._values = np.frombuffer(
            mmap.mmap(-1, 8 * value_count + 8, access=mmap.ACCESS_COPY), np.float64, value_count
        )
        self._values[:] = cells[is_nonzero]

    def get_column(self, column_index: int) -> CellArray:
        cells = np.zeros(self.row_count)
        is_nonzero = np.unpackbits(self._nonzero_bitmap[column_index], count=self.row_count).view(np.bool_)
        cells[is_nonzero] = self._values[self._column_offsets[column_index] : self._column_offsets[column_index + 1]]
        return cells


class SparseColumnBuffer:
    def __init__(self) -> None:
        self._blocks: list[SparseColumnBlock] = []

    def append_block(self, columns: Sequence[CellArray]) -> None:
        self._blocks.append(SparseColumnBlock(columns))

    def get_column(self, column_index: int) -> CellArray:
        return np.concatenate([block.get_column(column_index) for block in self._blocks])

    def drain_blocks(self) -> Iterator[SparseColumnBlock]:
        """Yield and remove the blocks in order, so that each is freed after use."""
        self._blocks.reverse()
        while self._blocks:
            yield self._blocks.pop()
