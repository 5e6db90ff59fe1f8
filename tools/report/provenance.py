"""The versions, machine and dataset digest needed to reproduce a run."""

import hashlib
from importlib.metadata import version

import numpy as np

from models.tables import Dataset
from tools.report.machine_info import get_machine_info
from tools.report.run_report import DatasetSummary, RunProvenance

_PACKAGES = ("blockhfl", "numpy", "numba", "pyarrow")


def collect_provenance(command: str) -> RunProvenance:
    return RunProvenance(command, {name: version(name) for name in _PACKAGES}, get_machine_info())


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    rows = dataset.rows
    digest = hashlib.sha256()
    for array in (rows.x, rows.y):
        digest.update(np.ascontiguousarray(array).data)
    return DatasetSummary(
        dataset.rows_read,
        len(rows),
        digest.hexdigest(),
        rows.schema.feature_names,
        rows.schema.classes,
        dataset.site_names,
        dataset.dropped,
        dataset.leaking_columns,
        dataset.test_mask is not None,
    )
