"""Models, labelled rows, tables and sensors of release 0.1.0 work beside the current sensor's columns."""

import csv
import json

import numpy as np
import pytest

from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.labeling.label import PURPOSE_BASELINE
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.fields import CONTEXT_FEATURES, PACKET_FEATURES
from edge_agent.updater.updater import load_installed_model
from models import starter
from models.anomaly.baseline import AnomalyBaseline
from models.errors import DataError
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import Feature, Schema
from models.sensor_columns import ORIGINAL_COLUMNS
from models.tables import stream_chunks
from tests.compatibility.fixtures import (
    RELEASE_DIRECTORY,
    copy_fixture,
    invoke_command,
    read_bytes,
    serve_release_chain,
    update_settings,
)
from tests.support import agent_harness
from tests.support.environment import wait_until
from tests.support.stored_labels import load_training_rows
from tools.fleet.owner import FleetOwner
from tools.fleet.owner_directory import open_fleet
from wire.errors import WireError
from wire.messages import batch

FEATURES = (*PACKET_FEATURES, *CONTEXT_FEATURES)
SCHEMA = Schema(FEATURES, starter.load_model().schema.classes, ("Normal",))
RELEASE_COLUMNS = tuple(next(csv.reader([read_bytes("names/columns.csv").decode()]))[6:])
IS_NEW_COLUMN = ~np.isin(SCHEMA.feature_names, RELEASE_COLUMNS)


@pytest.fixture
def agent_state(owner_directory):
    return owner_directory / "kits/pi/state"


def assert_new_columns_are_absent(features, columns, values):
    """Assert that `features`, in SCHEMA's order, has `values` in `columns` and 0 in the new columns."""
    np.testing.assert_array_equal(features[:, list(map(SCHEMA.feature_names.index, columns))], values)
    assert values.any() and IS_NEW_COLUMN.any() and not features[:, IS_NEW_COLUMN].any()


def write_table(path, columns):
    """Write one row whose values are the 1-based column numbers."""
    path.write_text(f"{','.join(columns)}\n{','.join(map(str, range(1, len(columns) + 1)))}\n")
    return path


def test_original_columns_are_those_of_the_release():
    assert ORIGINAL_COLUMNS == set(RELEASE_COLUMNS) < set(SCHEMA.feature_names)


def test_starter_model_accepts_release_columns():
    ColumnMapper(starter.load_model().schema).get_layout(RELEASE_COLUMNS)


def test_recent_rows_are_read_with_absent_new_columns(agent_state):
    blocks = list(RecentRowStore(agent_state).read_time_range(0, 1 << 62))
    assert len(blocks) == 2
    for rows in blocks:
        features = ColumnMapper(SCHEMA).select_features(rows.columns, rows.values)
        assert_new_columns_are_absent(features, rows.columns, rows.values)


def test_stored_labels_are_training_rows_of_the_new_schema(agent_state):
    old_schema = load_installed_model(agent_state).schema
    old_rows, _ = load_training_rows(LabelStore(agent_state), old_schema)
    rows, incompatible_labels = load_training_rows(LabelStore(agent_state), SCHEMA)
    assert incompatible_labels == []
    assert [SCHEMA.classes[index] for index in rows.y] == [old_schema.classes[index] for index in old_rows.y]
    assert_new_columns_are_absent(rows.x, old_schema.feature_names, old_rows.x)


def test_label_with_only_an_old_models_columns_is_trained_on_but_is_no_baseline(tmp_path):
    """A label that is imported from a table or from JSON rows stores only the features of the model at that time."""
    columns, values = ("tcp.flags", "flow.opens"), np.float32([[2, 1]])
    store = LabelStore(tmp_path)
    store.add_labels("table.csv", {"Normal": [RowBatch.from_values(columns, values, 0)]}, PURPOSE_BASELINE)
    rows, incompatible_labels = load_training_rows(store, SCHEMA)
    assert incompatible_labels == [] and np.count_nonzero(rows.x) == 2
    assert_new_columns_are_absent(rows.x, columns, values)
    assert len(store.load_baseline_rows(SCHEMA)) == 0


def test_new_columns_do_not_change_anomaly_scores_of_a_stored_baseline(agent_state):
    x = LabelStore(agent_state).load_baseline_rows(SCHEMA)
    baseline = AnomalyBaseline.from_clean_rows(SCHEMA, x)
    np.testing.assert_array_equal(
        baseline.compute_scores(x + np.float32(99) * IS_NEW_COLUMN), baseline.compute_scores(x)
    )


def test_extracted_table_is_read_with_absent_new_columns_and_one_warning(tmp_path, caplog):
    path = write_table(tmp_path / "old.csv", RELEASE_COLUMNS)
    old_schema = Schema(tuple(f for f in FEATURES if f.name in RELEASE_COLUMNS), SCHEMA.classes, ())
    (expected,), (actual,) = stream_chunks([path], old_schema), stream_chunks([path], SCHEMA)
    assert_new_columns_are_absent(actual.x, old_schema.feature_names, expected.x)
    (message,) = caplog.messages
    assert "old.csv is from a sensor that is too old for some detections" in message


@pytest.mark.parametrize(
    ("features", "columns", "missing_name"),
    [
        pytest.param(FEATURES, RELEASE_COLUMNS, "tcp.flags", id="old-rows-lack-an-old-column"),
        pytest.param(FEATURES, SCHEMA.feature_names, "dns.entropy", id="new-rows-lack-a-new-column"),
        pytest.param(tuple(map(Feature, (*RELEASE_COLUMNS, "rssi"))), RELEASE_COLUMNS, "rssi", id="custom-column"),
    ],
)
def test_other_missing_column_is_an_error(features, columns, missing_name, tmp_path):
    schema, columns = Schema(features, SCHEMA.classes, ()), tuple(name for name in columns if name != missing_name)
    with pytest.raises(WireError, match=f"reads: {missing_name}$"):
        ColumnMapper(schema).get_layout(columns)
    with pytest.raises(DataError, match=rf"reads: {missing_name}\. "):
        list(stream_chunks([write_table(tmp_path / "table.csv", columns)], schema))


def test_release_model_detects_a_scan_in_the_current_sensors_rows():
    def detect_classes(name):
        model_path = RELEASE_DIRECTORY / "run/model.safetensors"
        output = invoke_command("detect", RELEASE_DIRECTORY / "traffic" / name, "--model", model_path)
        return {json.loads(line)["blockhfl"]["class"] for line in output.splitlines()}

    assert (detect_classes("scan.pcap"), detect_classes("normal.pcap")) == ({"Scanning"}, set())


@pytest.mark.slow
def test_agent_scores_and_reports_an_outdated_sensor_until_it_is_upgraded(tmp_path, monkeypatch):
    validation = LabeledRows(SCHEMA, np.zeros((1, len(FEATURES)), np.float32), np.int32([0]))
    model_bytes = Model.create_genesis(Recipe(), validation, seed=0).to_bytes()
    monkeypatch.setattr(agent_harness, "make_model_bytes", lambda _round: model_bytes)
    with agent_harness.open_agent_harness(tmp_path) as harness:
        harness.gateway.publish_round(1)
        with harness.run_agent():
            cases = [(RELEASE_COLUMNS, ["probe"]), (SCHEMA.feature_names, [])]
            for row_count, (columns, expected_sensors) in enumerate(cases, 1):
                values = np.ones((1, len(columns)), np.float32)
                harness.publish_rows(batch.encode_batch(row_count, 0, columns, values, None))
                wait_until(lambda row_count=row_count: harness.status.get("scored") == row_count)
                wait_until(lambda expected=expected_sensors: harness.status["outdated_sensors"] == expected)
            assert harness.status["malformed"] == 0


def test_publish_moves_a_release_fleet_to_the_starter_model(owner_directory, agent_state, tmp_path):
    store_directory, gateway_settings = copy_fixture("store", tmp_path), owner_directory / "kits/north/gateway.toml"
    with serve_release_chain() as url:
        for path in (owner_directory / "fleet.toml", gateway_settings):
            update_settings(path, chain=url, store=str(store_directory))
        invoke_command("rotate", "--fleet", owner_directory)  # The fixture has an interrupted key rotation.
        invoke_command("publish", "--starter", "--fleet", owner_directory)
        assert "Verified rounds 0 to 7" in invoke_command("verify", gateway_settings)
        with open_fleet(owner_directory) as (directory, fleet):
            release = FleetOwner(directory, fleet).fetch_release()
    assert release.model.to_bytes() == starter.load_model().to_bytes()
    assert release.validation.to_bytes() == starter.VALIDATION_PATH.read_bytes()
    rows, incompatible_labels = load_training_rows(LabelStore(agent_state), release.model.schema)
    assert (len(rows), incompatible_labels) == (510, [])  # without the dismissal


def test_starter_option_excludes_another_model():
    invoke_command("publish", "--starter", RELEASE_DIRECTORY / "run/model.safetensors", exit_code=2)
