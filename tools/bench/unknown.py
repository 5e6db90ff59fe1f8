"""Compares the anomaly baseline with scikit-learn's IsolationForest, both fitted on normal rows only.

Run it as `python -m tools.bench.unknown TABLE`. It measures detection, not speed.
"""

from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from models.anomaly.baseline import AnomalyBaseline
from models.arrays import AnyArray
from models.rows import LabeledRows
from models.sampling import split_stratified
from models.tables import TableOptions, load_dataset
from tools.commands import options

FALSE_POSITIVE_RATE = 0.01
SEEDS = range(5)


@dataclass(frozen=True)
class RecallResults:
    """Mean recall per attack class on the test rows, for each seed."""

    baseline: list[float]
    isolation_forest: list[float]


def compute_mean_recall(scores: AnyArray, rows: LabeledRows) -> float:
    """Return the mean recall per attack class, at the threshold that gives FALSE_POSITIVE_RATE on `rows`."""
    is_attack = np.array(rows.schema.is_attack)[rows.y]
    is_detected = scores > np.quantile(scores[~is_attack], 1 - FALSE_POSITIVE_RATE, method="higher")
    return float(np.mean([is_detected[rows.y == label].mean() for label in np.unique(rows.y[is_attack])]))


def measure_recalls(rows: LabeledRows) -> RecallResults:
    from sklearn.ensemble import IsolationForest  # type: ignore[import-untyped]

    recalls = RecallResults([], [])
    for seed in SEEDS:
        split = split_stratified(rows.y, seed)
        train, test = rows.select_rows(split.train), rows.select_rows(split.test)
        normal_features = train.x[~np.array(rows.schema.is_attack)[train.y]]
        recalls.baseline.append(
            compute_mean_recall(
                AnomalyBaseline.from_clean_rows(rows.schema, normal_features).compute_scores(test.x), test
            )
        )
        forest = IsolationForest(random_state=seed).fit(np.arcsinh(normal_features))
        recalls.isolation_forest.append(compute_mean_recall(-forest.score_samples(np.arcsinh(test.x)), test))
    return recalls


@click.command()
@click.argument("table", type=options.EXISTING_FILE_TYPE)
@click.option("--drop", multiple=True, callback=options.parse_name_list, metavar="COLUMNS")
@options.normal_option
def main(table: Path, drop: tuple[str, ...], normal: tuple[str, ...]) -> None:
    """Print mean recall per class at 1% false alarms: the mean and the range over five splits."""
    recalls = measure_recalls(
        load_dataset([table], TableOptions(drop_columns=drop, normal_labels=normal, drop_duplicates=True)).rows
    )
    for name, seed_recalls in (("Baseline", recalls.baseline), ("IsolationForest", recalls.isolation_forest)):
        click.echo(f"{name}: {np.mean(seed_recalls):.2f} ({min(seed_recalls):.2f} to {max(seed_recalls):.2f})")


if __name__ == "__main__":
    main()
