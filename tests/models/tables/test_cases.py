"""Generated tables in the formats and label conventions of published data sets."""

from pathlib import Path

import numpy as np
import pytest

from models.errors import DataError
from models.runtimes.selection import load_runtime
from models.tables import TableOptions, load_dataset, stream_chunks
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.simulation import simulate_federation
from tools.files.evaluate import evaluate_tables
from tools.files.extract import convert_to_tables
from tools.report.scores import evaluate_model

CASES = Path(__file__).parent / "cases"


def load_case(name, **options):
    return load_dataset([CASES / name], TableOptions(**options))


def train_and_evaluate(name, test_name=None):
    model = simulate_federation(prepare_experiment(load_case(name).rows, ExperimentPlan()))
    return evaluate_tables(model, load_runtime("onnx"), [CASES / (test_name or name)], None, ())


@pytest.mark.parametrize(
    "name", ["repeats.csv", "text-collision.csv", "close-codes.csv", "feature-taken-for-label.csv"]
)
def test_separable_table_is_learnt(name):
    assert train_and_evaluate(name).accuracy >= 0.97


def test_duplicates_are_kept_and_counted():
    dataset = load_case("repeats.csv")
    assert (len(dataset.rows), dataset.duplicate_count) == (1000, 960)


@pytest.mark.parametrize("drop_duplicates", [False, True])
def test_every_site_keeps_its_rows(drop_duplicates):
    dataset = load_case("sites-share-rows.csv", partition_by="site", drop_duplicates=drop_duplicates)
    assert dataset.site_names == ("a", "b", "c")
    assert all(set(dataset.rows.y[dataset.site_indices == index]) == {0, 1} for index in range(3))


def test_perfect_predictors_are_kept_and_reported():
    leaking_columns = load_case("feature-taken-for-label.csv").leaking_columns
    assert {leak.column for leak in leaking_columns} == {"l4_dst_port", "tcp_flags"}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("date-leak.csv", {}, {"date"}),
        ("date-leak.csv", {"keep_columns": ("Date",)}, set()),
        ("address-leak.csv", {}, {"source ip"}),
        ("wireshark.csv", {}, {"no.", "time", "source", "destination", "info"}),
        ("ton-two-labels.csv", {}, {"label"}),
        ("ton-two-labels.csv", {"normal_labels": ("0",)}, {"type"}),
        ("botiot-subcategory.csv", {}, {"pkseqid", "attack", "subcategory"}),
        ("netflow-two-labels.csv", {}, {"label"}),
        ("blank-attack-cat.csv", {}, {"label"}),
        ("blank-attack-cat-mixed.csv", {}, {"label"}),
        ("zeek-conn.log", {}, {"ts", "uid", "id.orig_h"}),
        ("iot23-conn.log.labeled", {}, {"ts", "uid", "id.orig_h", "detailed-label"}),
        ("iot23-conn.log.labeled", {"label_column": "detailed-label"}, {"ts", "uid", "id.orig_h", "label"}),
    ],
)
def test_leaking_columns_are_dropped(name, options, expected):
    assert {item.what for item in load_case(name, **options).dropped} == expected


@pytest.mark.parametrize(
    "value",
    [
        "2021-03-02T10:00:00Z",
        "2/3/2021 8:55",
        "02-Mar-21",
        "Mar 2 2021",
        "10:15:02",
        "fe80::1",
        "10.0.0.1",
        "0a:1b:2c:3d:4e:5f",
        "1600000000123",
    ],
)
def test_times_and_addresses_are_detected_by_value(write_table_file, value):
    path = write_table_file(f"seen,size,label\n{value},1,normal\n{value},2,dos\n")
    assert load_dataset([path]).rows.schema.feature_names == ("size",)


@pytest.mark.parametrize(
    ("name", "options", "feature_count"),
    [
        ("cp1252-label.csv", {}, 3),
        ("utf16.csv", {}, 4),
        ("book.xlsx", {}, 4),
        ("zeek-conn.log", {}, 5),
        ("iot23-conn.log.labeled", {}, 5),
        ("zeek-json.log", {}, 3),
        ("weka.arff", {}, 4),
        ("ctu-labels.csv", {"normal_labels": ("flow=From-Normal*",)}, 3),
    ],
)
def test_published_format_loads_every_row(name, options, feature_count):
    assert load_case(name, **options).rows.x.shape == (120, feature_count)


@pytest.mark.parametrize("name", ["cp1252-label.csv", "cp1252-late.csv"])
def test_windows_1252_label_is_decoded(name):
    assert "Probe \u2013 Slow" in load_case(name).rows.schema.classes


@pytest.mark.parametrize("name", ["no-header.csv", "no-header-distinct.csv"])
def test_missing_header_is_reported(name):
    with pytest.raises(DataError, match=r"no header.*--columns"):
        load_case(name, label_column="normal")


def test_column_names_keep_the_first_row():
    rows = load_case("no-header-distinct.csv", column_names=("dur", "bytes", "pkts", "proto", "label")).rows
    assert (len(rows), rows.x[0, rows.schema.feature_names.index("bytes")]) == (121, 1809)


def test_json_fields_may_be_absent_or_lists(write_table_file):
    text = '{"size":1,"label":"Benign"}\n{"size":2,"ports":[80],"label":"dos"}\n'
    assert load_dataset([write_table_file(text, "conn.log")]).rows.x.tolist() == [[0, 1], [80, 2]]


def test_table_takes_a_class_argument():
    arguments = [CASES / "per-class/1.benign.csv=Normal", CASES / "per-class/1.mirai.scan.csv=Mirai"]
    with convert_to_tables(arguments) as paths:
        rows = load_dataset(paths).rows
    assert (rows.schema.classes, rows.count_rows_by_class().tolist()) == (("Normal", "Mirai"), [30, 30])


@pytest.mark.parametrize("name", ["text-collision.csv", "netflow-two-labels.csv", "blank-attack-cat.csv", "weka.arff"])
def test_streamed_rows_equal_loaded_rows(name):
    rows = load_case(name).rows
    (chunk,) = stream_chunks([CASES / name], rows.schema, with_labels=True)
    assert np.array_equal(chunk.x, rows.x)
    assert np.array_equal(chunk.y, rows.y)


def test_unseen_attack_counts_in_the_detection_rate(caplog):
    score = train_and_evaluate("base.csv", "unseen-attack-test.csv")
    assert list(score.per_class) == ["Normal", "Scan", "Worm"]
    attack_rows = np.array(score.confusion)[1:]
    assert score.detection_rate == attack_rows[:, 1].sum() / attack_rows.sum() > 0
    assert 'no class "Worm"' in caplog.text


def test_binary_model_scores_its_training_table():
    rows = load_case("base.csv", class_count=2).rows
    model = simulate_federation(prepare_experiment(rows, ExperimentPlan(rounds=3)))
    score = evaluate_tables(model, load_runtime("onnx"), [CASES / "base.csv"], None, ())
    assert {name: metrics.rows for name, metrics in score.per_class.items()} == {"Normal": 80, "Attack": 40}
    assert score == evaluate_model(model, rows)


def test_nul_character_is_reported_with_its_line(write_table_file):
    with pytest.raises(DataError, match="NUL character in line 3"):
        load_dataset([write_table_file("size,label\n1,normal\n2,dos\0\n")])


def test_directory_of_one_file_for_each_class_needs_no_option():
    rows = load_case("per-class").rows
    assert (rows.schema.classes, set(rows.count_rows_by_class())) == (("Normal", "gafgyt.udp", "mirai.scan"), {60})
