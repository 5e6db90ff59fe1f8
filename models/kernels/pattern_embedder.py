"""The compiled equivalent of `Embedder`, for a process that loads Numba anyway. It embeds each pattern once."""

import numpy as np

from models.arrays import FloatArray, IndexArray
from models.encoding import EmbeddingTable
from models.kernels.bucket_network import SparseRows
from models.kernels.decorators import compile_kernel
from models.kernels.inputs import PatternEncoder


@compile_kernel
def _sum_embeddings(table: EmbeddingTable, rows: SparseRows, sums: FloatArray) -> None:
    for pattern in range(len(sums)):
        total = sums[pattern]
        for unit in range(len(total)):
            total[unit] = table.bias[unit]
        for offset in range(rows.pattern_offsets[pattern], rows.pattern_offsets[pattern + 1]):
            embedding = table.embeddings[table.index_by_bucket[rows.embedding_indices[offset]]]
            for unit in range(len(total)):
                total[unit] += embedding[unit]


def embed_patterns(table: EmbeddingTable, encoder: PatternEncoder, x: FloatArray) -> tuple[FloatArray, IndexArray]:
    """Return the first layer's sums for each bucket pattern of `x`, and each row's pattern index."""
    rows, pattern_count = encoder.encode_rows(x)
    sums = np.empty((pattern_count, len(table.bias)), np.float32)
    _sum_embeddings(table, rows, sums)
    return sums, rows.pattern_indices
