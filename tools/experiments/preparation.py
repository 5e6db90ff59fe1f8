"""Loads the data set of an experiment, with progress output."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from models.tables import Dataset, TableOptions, load_dataset
from models.tables.cells import WIDE_HASH_SUFFIX
from tools.console import console, create_progress_bar
from tools.files.extract import convert_to_tables

_ROWS_PER_PROGRESS_LINE = 500_000


def load_dataset_with_progress(paths: Sequence[Path], options: TableOptions) -> Dataset:
    """Return the dataset in `paths`, and print the dropped items and leaking columns."""
    with create_progress_bar() as progress:
        task = progress.add_task("Reading", total=None)
        reported_row_count = 0

        def report_progress(row_count: int) -> None:
            nonlocal reported_row_count
            progress.update(task, description=f"Read {row_count:,} rows")
            if progress.disable and row_count >= reported_row_count + _ROWS_PER_PROGRESS_LINE:
                reported_row_count = row_count
                console.print(f"Read {row_count:,} rows")

        with (
            convert_to_tables(paths, options.label_column) as tables,
            convert_to_tables(options.test_paths, options.label_column) as test_tables,
        ):
            dataset = load_dataset(tables, replace(options, test_paths=tuple(test_tables)), report_progress)
    schema = dataset.rows.schema
    console.print(
        f"Kept {len(dataset.rows):,} of {dataset.rows_read:,} rows, with {len(schema.features)} features "
        f"and {len(schema.classes)} classes: {', '.join(schema.classes)}"
    )
    for reason in dict.fromkeys(dropped.why for dropped in dataset.dropped):
        console.print(
            f"Dropped {', '.join(item.what for item in dataset.dropped if item.why == reason)}: {reason}", style="dim"
        )
    if dataset.duplicate_count:
        console.print(
            f"{dataset.duplicate_count:,} duplicate rows are kept, so test rows may equal training rows. "
            "--drop-duplicates removes them.",
            style="yellow",
        )
    if hash_features := [name for name in schema.feature_names if name.endswith(WIDE_HASH_SUFFIX)]:
        console.print(
            f"Added {', '.join(hash_features)}, since distinct texts share a code. "
            "A program that sends rows to an agent or an exported model must compute these features too."
        )
    for leak in dataset.leaking_columns:
        console.print(
            f'Column "{leak.column}" alone predicts the label on {leak.accuracy:.1%} of rows. '
            "If it is a leak, exclude it with --drop.",
            style="yellow",
        )
    return dataset
