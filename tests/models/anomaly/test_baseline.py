import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from models.anomaly.baseline import MIN_CLEAN_ROWS, AnomalyBaseline
from models.errors import DataError
from models.schema import Feature, Schema, encode_text
from models.tables import TableOptions, load_dataset
from tests.support.environment import require_extra, require_shared_data
from tools.bench.unknown import measure_recalls

FEATURES = (
    Feature("length"),
    Feature("ports"),
    Feature("tcp.seq"),
    Feature("checksum", "presence"),
    Feature("topic", "text"),
)
SCHEMA = Schema(FEATURES, ("Normal", "Attack"), ("Normal",))
TOPIC = encode_text("door")


def make_clean_rows(row_count, seed=0):
    """Return rows of two devices: short packets to 1 port, and long packets to 100 ports."""
    rng = np.random.default_rng(seed)
    x = np.array([[60, 1, 0, 0, TOPIC], [1400, 100, 0, 0, TOPIC]], np.float32)[rng.integers(2, size=row_count)]
    x[:, 0] *= rng.uniform(0.9, 1.1, row_count)
    x[:, 2] = 1 + 20 * np.arange(row_count)
    x[:, 3] = rng.integers(1, 1 << 16, row_count)
    return x


BASELINE = AnomalyBaseline.from_clean_rows(SCHEMA, make_clean_rows(2000))


def test_clean_traffic_scores_below_threshold_despite_large_sequence_numbers():
    later_rows = make_clean_rows(2000, seed=1)
    later_rows[:, 2] += 4e9
    assert BASELINE.compute_scores(later_rows).max() < 1


@pytest.mark.parametrize(
    ("row", "expected_features"),
    [
        ([60, 100, 500, 7, TOPIC], ["length"]),  # each value is normal, but their combination is not
        ([60, 1, 500, 7, encode_text("shell")], ["topic"]),
        ([-60, 1, 500, 0, TOPIC], ["length", "checksum"]),
    ],
)
def test_anomalous_row_exceeds_threshold_and_reports_its_top_features(row, expected_features):
    row = np.array(row, np.float32)
    assert BASELINE.compute_scores(row[None])[0] > 1
    assert BASELINE.find_top_features(row) == expected_features


def test_rare_clean_rows_are_fitted_without_raising_the_threshold():
    x = make_clean_rows(100_000)
    x[50_000:50_002, :2] = 9000, 9000
    baseline = AnomalyBaseline.from_clean_rows(SCHEMA, x)
    assert baseline.compute_scores(x).max() < 1
    assert baseline.threshold == BASELINE.threshold


def test_one_outlier_period_raises_the_threshold_less_than_two():
    x = make_clean_rows(2000)
    x[:100, 1] = 1e9
    single_outlier_threshold = AnomalyBaseline.from_clean_rows(SCHEMA, x).threshold
    x[-100:, 0] = 1e9
    assert BASELINE.threshold < single_outlier_threshold < AnomalyBaseline.from_clean_rows(SCHEMA, x).threshold / 2


def test_too_few_rows_are_rejected():
    with pytest.raises(DataError, match="longer period"):
        AnomalyBaseline.from_clean_rows(SCHEMA, make_clean_rows(MIN_CLEAN_ROWS - 1))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(arrays(np.float32, (MIN_CLEAN_ROWS, len(FEATURES)), elements=st.floats(width=32)))
def test_any_rows_give_finite_scores(x):
    assert np.isfinite(AnomalyBaseline.from_clean_rows(SCHEMA, x).compute_scores(x)).all()
    assert np.isfinite(BASELINE.compute_scores(x)).all()
    assert BASELINE.compute_scores(x[:0]).shape == (0,)


def test_baseline_is_deterministic():
    x = make_clean_rows(100, seed=1) * 2
    assert np.array_equal(
        AnomalyBaseline.from_clean_rows(SCHEMA, make_clean_rows(2000)).compute_scores(x), BASELINE.compute_scores(x)
    )


RT_IOT = TableOptions(
    drop_columns=("id.orig_p", "id.resp_p"),
    normal_labels=("MQTT_Publish", "Thing_Speak", "Wipro_bulb"),
    drop_duplicates=True,
)


@pytest.mark.parametrize(
    ("table", "options", "min_recall"),
    [("edge-iiotset/sample.csv", TableOptions(), 0.57), ("rt-iot2022/RT_IOT2022.zip", RT_IOT, 0.73)],
)
@pytest.mark.slow
def test_recall_on_real_tables_exceeds_isolation_forest(table, options, min_recall):
    require_extra("sklearn", "dev")
    recalls = measure_recalls(load_dataset([require_shared_data(table)], options).rows)
    assert np.mean(recalls.baseline) > max(min_recall, np.mean(recalls.isolation_forest))
