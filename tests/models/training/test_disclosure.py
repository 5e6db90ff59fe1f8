"""An observer who guesses a site's topics, names and function codes learns nothing from its updates or the models."""

from pathlib import Path

import numpy as np
import pytest

from models import encoding
from models.aggregation import update_file
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import MAX_TEXT_CODE
from models.tables import load_dataset
from models.training.disclosure import PRIVATE_COLUMNS
from models.training.local_update import train_local_update
from models.training.numba_trainer import train_update
from tests.compatibility.fixtures import RELEASE_DIRECTORY, read_bytes
from tools.files.extract import convert_to_tables
from tools.files.readers import read_capture_batches

RELEASE_MODEL = Model.from_bytes(read_bytes("run/model.safetensors"))
# Part of the traffic on which release 0.1.0 trained RELEASE_MODEL. Its schema has the free-text columns.
RELEASE_ROWS = LabeledRows.from_bytes(
    read_bytes("run/blocks/bafkreidviwkojkerv23ehrf65p5pvmqiqxfjlfwaholpdtpag5hyn62qzy")
)
SCHEMA = RELEASE_MODEL.schema
GENESIS_MODEL = Model.create_genesis(Recipe(), RELEASE_ROWS, seed=0)
PRIVATE_NAMES = sorted(PRIVATE_COLUMNS.intersection(SCHEMA.feature_names))
SITE_VALUES = (3, 16)


def score_guess(weights, names, value):
    """Return the norm of the embedding rows for `value` in the columns `names`."""
    row = np.float32([[value * (name in names) for name in SCHEMA.feature_names]])
    is_guessed = np.isin(weights.buckets, encoding.encode_buckets(SCHEMA, row))
    return np.linalg.norm(weights.tensors["embedding"][is_guessed])


def make_site_rows(value, names=PRIVATE_NAMES):
    """Return rows of which the normal ones have `value` in the columns `names`."""
    x = RELEASE_ROWS.x.copy()
    x[np.ix_(RELEASE_ROWS.y == 0, [SCHEMA.feature_names.index(name) for name in names])] = value
    return LabeledRows(SCHEMA, x, RELEASE_ROWS.y)


def train_agent_update(model, rows, seed):
    return update_file.decode_update(train_local_update(model, rows, seed, 1)[0], model.spec)


def test_guessing_confirms_the_topics_in_a_release_0_1_0_model():
    batches = read_capture_batches(RELEASE_DIRECTORY / "traffic/normal.pcap", SCHEMA)
    topics = {code for rows in batches for code in rows.values[:, rows.columns.index("mqtt.topic")].tolist()} - {0}
    confirmed = {
        code for code in range(1, MAX_TEXT_CODE + 1) if score_guess(RELEASE_MODEL.weights, ["mqtt.topic"], code)
    }
    assert confirmed <= topics and len(confirmed) > len(topics) / 2


def test_guessing_confirms_no_topic_in_a_model_of_the_same_traffic():
    weights = GENESIS_MODEL.apply_update(train_agent_update(GENESIS_MODEL, RELEASE_ROWS, 0)).weights
    assert len(weights.buckets) and not len(weights.profile.keys)
    assert not any(score_guess(weights, ["mqtt.topic"], code) for code in range(1, MAX_TEXT_CODE + 1))


@pytest.mark.parametrize(("train", "expected_rate"), [(train_agent_update, 0.5), (train_update, 1.0)])
def test_guessing_tells_two_sites_apart_only_with_unrestricted_training(train, expected_rate):
    is_correct = []
    for seed in range(5):
        for value in SITE_VALUES:
            update = train(GENESIS_MODEL, make_site_rows(value), seed)
            is_correct.append(max(SITE_VALUES, key=lambda guess: score_guess(update, PRIVATE_NAMES, guess)) == value)
    assert np.mean(is_correct) == expected_rate


@pytest.mark.parametrize("model", [GENESIS_MODEL, RELEASE_MODEL])
def test_update_does_not_depend_on_the_private_cells_even_if_attacks_share_them(model):
    updates = set()
    for value in SITE_VALUES:
        rows = make_site_rows(value)
        rows.x[rows.y == 1, SCHEMA.feature_names.index("modbus.func_code")] = SITE_VALUES[0]
        updates.add(train_local_update(model, rows, 0, 1)[0])
    assert len(updates) == 1


def test_update_has_only_the_buckets_of_attack_rows():
    rows = make_site_rows(3333, ["tcp.len", "mqtt.len"])
    update = train_agent_update(GENESIS_MODEL, rows, 0)
    assert len(update.buckets) and np.isin(update.buckets, encoding.encode_buckets(SCHEMA, rows.x[rows.y == 1])).all()


def test_site_without_attack_rows_uploads_no_embedding_row():
    assert not len(train_agent_update(RELEASE_MODEL, RELEASE_ROWS.select_rows(RELEASE_ROWS.y == 0), 0).buckets)


def test_free_text_is_no_input_of_a_model_trained_on_captures():
    captures = [
        Path(__file__).parent / "data/private-topics.pcap=Normal",
        RELEASE_DIRECTORY / "traffic/scan.pcap=Scanning",
    ]
    with convert_to_tables(captures) as tables:
        dataset = load_dataset(tables)
    assert {"mqtt.topic", "http.referer"} <= {item.what for item in dataset.dropped if "free text" in item.why}
    assert {"mqtt.topic", "http.referer"}.isdisjoint(dataset.rows.schema.feature_names)
