"""Writes a run's splits, shards and predictions as Parquet files, from which other programs can repeat its figures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from models.arrays import AnyArray
from models.model import Model
from models.tables import Dataset
from models.tables.cells import TEXT_CODE_SUFFIX
from models.tables.known_formats import EXTRACTED_LABEL_COLUMN
from models.training.backends import predict_probabilities
from tools.federation.experiment import Experiment, assign_rows
from tools.report.scores import mask_unseen_rows
from wire.service.shutdown import temporary_directory

DATA_DIRECTORY_NAME = "splits"


def export_run_data(output_directory: Path, dataset: Dataset, experiment: Experiment, model: Model) -> None:
    """Write the subdirectory DATA_DIRECTORY_NAME, completely or not at all. `experiment` must be of `dataset`."""
    rows, schema = dataset.rows, dataset.rows.schema
    split, agent_indices = assign_rows(rows, experiment.plan, dataset.site_indices, dataset.test_mask)
    class_names, agent_names = pa.array(schema.classes), pa.array([shard.agent for shard in experiment.shards])
    # A text feature holds a code, which a reader must not hash again.
    feature_names = [feature.name + TEXT_CODE_SUFFIX * (feature.kind == "text") for feature in schema.features]
    label_column = "split.class" if EXTRACTED_LABEL_COLUMN.lower() in feature_names else EXTRACTED_LABEL_COLUMN

    def build_table(indices: AnyArray, columns: Mapping[str, object]) -> pa.Table:
        is_shared = indices is split.validation
        agents = pa.nulls(len(indices), pa.string()) if is_shared else agent_names.take(agent_indices[indices])
        labels = class_names.take(rows.y[indices])
        return pa.table(
            {"split.row": dataset.row_numbers[indices], "split.agent": agents, label_column: labels, **columns}
        )

    probabilities = predict_probabilities(model, experiment.test.x)
    predictions = {
        "unseen": mask_unseen_rows(model, experiment.test, (shard.train for shard in experiment.shards)),
        "predicted": class_names.take(probabilities.argmax(axis=1)),
        **{
            f"probability.{name}": np.array(column)
            for name, column in zip(schema.classes, probabilities.T, strict=True)
        },
    }
    with temporary_directory(prefix=".", parent=output_directory) as staging_directory:
        (directory := Path(staging_directory, DATA_DIRECTORY_NAME)).mkdir()
        for name, indices in (("train", split.train), ("validation", split.validation), ("test", split.test)):
            features = {feature_name: rows.x[indices, column] for column, feature_name in enumerate(feature_names)}
            parquet.write_table(build_table(indices, features), directory / f"{name}.parquet")
        parquet.write_table(build_table(split.test, predictions), directory / "predictions.parquet")
        directory.rename(output_directory / DATA_DIRECTORY_NAME)
