"""Caches the site's anomaly baseline, and refits it when the labels or the model's features change."""

import threading

from edge_agent.labeling.label_store import LabelStore
from models.anomaly.baseline import AnomalyBaseline
from models.errors import DataError
from models.schema import Schema
from wire.service.error_log import RepeatedErrorLog


class BaselineCache:
    def __init__(self, label_store: LabelStore) -> None:
        self._label_store = label_store
        self._lock = threading.Lock()
        self._cache_key: object = None
        self._baseline: AnomalyBaseline | None = None
        self._error_log = RepeatedErrorLog("The baseline is in use.")

    def get_baseline(self, schema: Schema) -> AnomalyBaseline | None:
        """Return the baseline, or None if there are no baseline labels or they cannot be used."""
        with self._lock:
            try:
                cache_key = (schema.features, [label.id for label in self._label_store.list_labels()])
                if cache_key != self._cache_key:
                    clean_rows = self._label_store.load_baseline_rows(schema)
                    self._cache_key, self._baseline = cache_key, None
                    if clean_rows is not None:
                        self._baseline = AnomalyBaseline.from_clean_rows(schema, clean_rows)
                        self._error_log.log_recovery()
            except (DataError, OSError) as error:
                self._error_log.log_failure(f"No Unknown alerts can be raised. {error}")
                return None
            return self._baseline
