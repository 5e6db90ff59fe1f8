"""Evaluation of a model on labelled tables, in an agent's inference runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from models import metrics
from models.errors import DataError
from models.model import Model
from models.runtimes.scorer import InferenceRuntime, Scorer
from models.tables import stream_chunks
from tools.files.pipeline import map_in_background


def evaluate_tables(
    model: Model,
    runtime: InferenceRuntime,
    paths: Sequence[Path],
    label_column: str | None,
    normal_classes: Sequence[str],
    column_names: Sequence[str] = (),
) -> metrics.ClassificationMetrics:
    """Return the metrics on all rows. An attack class that the model lacks is appended to its classes."""
    scorer = Scorer(model, runtime)
    classes = model.schema.classes
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    chunks = stream_chunks(
        paths,
        model.schema,
        label_column,
        with_labels=True,
        normal_labels=normal_classes,
        allow_new_classes=True,
        column_names=column_names,
    )
    for chunk, scores in map_in_background(chunks, lambda chunk: scorer(chunk.x)):
        assert chunk.y is not None
        classes = model.schema.classes + chunk.new_classes
        confusion = np.pad(confusion, (0, len(classes) - len(confusion)))
        confusion += metrics.compute_confusion_matrix(chunk.y, scores.argmax(axis=1), len(classes))
    if not confusion.any():
        raise DataError("The data has a header but no rows. Give a table with labelled rows.")
    return metrics.compute_metrics(confusion, replace(model.schema, classes=classes))
