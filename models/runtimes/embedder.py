"""The default network's first layer, computed over only the present features.

A packet has few present features, but an exported graph must encode and sum every cell, which takes 90% of its time.
"""

import numpy as np

from models import encoding
from models.arrays import FloatArray
from models.categories import NOT_A_CATEGORY, build_category_tables
from models.export.graph import build_embedding_lookup
from models.export.rule_units import expand_rules
from models.model import Model


class Embedder:
    """Maps each raw row to the sum of its embeddings and the bias."""

    def __init__(self, model: Model) -> None:
        model = expand_rules(model)
        features = model.schema.features
        self._is_text = np.array([feature.kind == "text" for feature in features])
        self._category_tables = build_category_tables(features)
        self._is_category = self._category_tables.offsets != NOT_A_CATEGORY
        bias = model.weights.tensors["embedding_bias"].copy()
        self.table = encoding.EmbeddingTable(*build_embedding_lookup(model), bias)
        self._table_indices = self.table.index_by_bucket.take(encoding.build_bucket_lookup(features))

    def __call__(self, x: FloatArray) -> FloatArray:
        cell_indices = (np.abs(x) >= encoding.MIN_PRESENT_MAGNITUDE).ravel().nonzero()[0]
        row_indices = cell_indices // x.shape[1]
        feature_indices = cell_indices - row_indices * x.shape[1]
        cells = x.take(cell_indices)
        keys = encoding.compute_lookup_keys(cells, self._is_text.take(feature_indices))
        if len(self._category_tables.codes):
            indices = self._is_category.take(feature_indices).nonzero()[0]
            keys[indices] = self._category_tables.encode_cells(cells.take(indices), feature_indices.take(indices))
        table_indices = self._table_indices.take(feature_indices * encoding.LOOKUP_KEY_COUNT + keys)

        # With rows sorted by descending feature count, those that have an n-th feature form a prefix.
        feature_counts = np.bincount(row_indices, minlength=len(x))
        order = (~feature_counts.astype(np.uint16)).argsort(kind="stable")
        row_offsets = (feature_counts.cumsum() - feature_counts).take(order)
        sums = self.table.bias[None].repeat(len(x), axis=0)
        for n, row_count in enumerate((len(x) - np.bincount(feature_counts).cumsum()[:-1]).tolist()):
            sums[:row_count] += self.table.embeddings.take(table_indices[n:].take(row_offsets[:row_count]), axis=0)
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(x))
        return sums.take(inverse_order, axis=0)
