import json
from collections import Counter

import pytest
from pyarrow import parquet
from sklearn import metrics

from tests.support.experiments import invoke_federate
from tests.support.fleet import invoke_cli


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on a table with colliding texts, noisy labels, a rare class and a row without a label."""
    directory = tmp_path_factory.mktemp("export")
    services, labels = ("svcae", "svcaj", "dns", ""), ("Normal", "=Scan", "Normal", "Worm")
    rows = [(services[row % 4], row * 17 % 37, labels[(row + (row % 11 == 0)) % 4]) for row in range(800)]
    rows[5], rows[6] = ("dns", 1, ""), ("dns", 1, "Rare")
    (directory / "rows.csv").write_text("service,bytes,label\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))
    report, _ = invoke_federate(directory, directory / "rows.csv", "--export-data", "--agents", 3, "--rounds", 3)
    assert "service#hash" in report["data"]["features"] and 0.7 < report["test"]["accuracy"] < 1
    tables = {path.stem: parquet.read_table(path).to_pydict() for path in (directory / "splits").iterdir()}
    return directory, report, tables, rows


def test_evaluate_repeats_the_test_and_validation_scores(run):
    directory, report, _, _ = run
    test_score, validation_score = (
        json.loads(invoke_cli(f"evaluate {directory}/model.safetensors {directory}/splits/{name}.parquet --json"))
        for name in ("test", "validation")
    )
    assert test_score == report["test"]
    assert validation_score["accuracy"] == report["rounds"][-1]["validation_accuracy"]


def test_scikit_learn_repeats_the_scores(run):
    _, report, tables, _ = run
    predictions, score = tables["predictions"], report["test"]
    actual, predicted = predictions["Attack_type"], predictions["predicted"]
    assert metrics.confusion_matrix(actual, predicted, labels=report["data"]["classes"]).tolist() == score["confusion"]
    assert metrics.f1_score(actual, predicted, labels=list(set(actual)), average="macro") == pytest.approx(
        score["macro_f1"]
    )
    is_normal = [name == "Normal" for name in actual]
    roc_auc = metrics.roc_auc_score(is_normal, predictions["probability.Normal"])
    assert roc_auc == pytest.approx(report["curves"]["roc_auc"], abs=1e-3)
    assert sum(predictions["unseen"]) == (report["unseen"] or {"rows": 0})["rows"]


def test_splits_partition_the_labelled_rows_like_the_run(run):
    _, report, tables, rows = run
    exported_rows = sorted(
        row
        for name in ("train", "validation", "test")
        for row in zip(*(tables[name][column] for column in ("split.row", "bytes", "Attack_type")), strict=True)
    )
    assert exported_rows == [(number, size, label) for number, (_, size, label) in enumerate(rows, 1) if label]
    assert set(tables["validation"]["split.agent"]) == {None}
    for name, key in (("train", "train_rows"), ("test", "held_out_rows")):
        counts = Counter(zip(tables[name]["split.agent"], tables[name]["Attack_type"], strict=True))
        for agent in report["agents"]:
            assert [counts[agent["name"], label] for label in report["data"]["classes"]] == agent[key]
