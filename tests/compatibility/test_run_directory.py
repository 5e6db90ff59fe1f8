"""The run directory, model, update and rows files of release 0.1.0 load without loss."""

import json

import pytest

from chain.records.manifest import Manifest
from models.aggregation import update_file
from models.model import Model
from models.rows import LabeledRows
from tests.compatibility.fixtures import (
    RELEASE_DIRECTORY,
    assert_values_preserved,
    copy_fixture,
    invoke_command,
    read_bytes,
    read_json,
)

MANIFEST_FILE = "run/blocks/bafkreid4kjtyljz2vmbrsgc65xugw5y5onsvuurcalfaurpdpgqsy65uta"
UPDATE_FILE = "run/blocks/bafkreiemmqfwq5srqycdfj6pojgmqbmvwblawwrr66olxccbpeph3vabs4"
ROWS_FILE = "run/blocks/bafkreidviwkojkerv23ehrf65p5pvmqiqxfjlfwaholpdtpag5hyn62qzy"


def test_run_directory_verifies(tmp_path):
    assert "Verified rounds 0 to 2" in invoke_command("verify", copy_fixture("run", tmp_path))


def test_model_evaluates_to_release_metrics():
    traffic = RELEASE_DIRECTORY / "traffic"
    captures = f"{traffic}/normal.pcap=Normal", f"{traffic}/scan.pcap=Scanning"
    output = invoke_command("evaluate", RELEASE_DIRECTORY / "run/model.safetensors", *captures, "--json")
    assert_values_preserved(read_json("names/evaluate.json"), json.loads(output))


def test_bucket_model_round_trips():
    data = read_bytes("run/model.safetensors")
    model = Model.from_bytes(data)
    assert (len(model.schema.features), model.schema.classes) == (86, ("Normal", "Scanning"))
    assert (model.spec.recipe.network, model.spec.recipe.epochs) == ("buckets", 20)
    assert (len(model.weights.buckets), model.weights.l2_norm) == (322, pytest.approx(7.582819314993174))
    assert model.to_bytes() == data


def test_cnn_model_round_trips():
    data = read_bytes("experiments/cnn.safetensors")
    model = Model.from_bytes(data)
    assert (model.spec.recipe.network, model.schema.feature_names) == ("cnn", ("flags", "size", "ttl"))
    assert (model.spec.low, model.spec.high) == ((0, 1, 0), (4, 107, 100))
    assert model.weights.l2_norm == pytest.approx(6.958363575917287)
    assert model.to_bytes() == data


def test_update_round_trips():
    data = read_bytes(UPDATE_FILE)
    weights = update_file.decode_update(data, Model.from_bytes(read_bytes("run/model.safetensors")).spec)
    assert (len(weights.buckets), weights.l2_norm) == (254, pytest.approx(2.457284046885713))
    assert update_file.encode_update(weights) == data


def test_quantized_update_matches_golden_bytes():
    spec = Model.from_bytes(read_bytes("run/model.safetensors")).spec
    golden = read_bytes("experiments/quantized_update.safetensors")
    assert update_file.decode_update(golden, spec).l2_norm == pytest.approx(2.457284046885713, rel=1e-3)
    assert update_file.encode_update(update_file.decode_update(read_bytes(UPDATE_FILE), spec), quantize=True) == golden


def test_rows_file_round_trips():
    data = read_bytes(ROWS_FILE)
    rows = LabeledRows.from_bytes(data)
    assert (rows.count_rows_by_class().tolist(), rows.x[:, 0].sum()) == ([27, 15], 5236)
    assert rows.to_bytes() == data


def test_manifest_round_trips():
    manifest = Manifest.from_bytes(read_bytes(MANIFEST_FILE))
    assert (manifest.round, manifest.kind, manifest.scores) == (2, "merged", (42, 42))
    assert manifest.cid == MANIFEST_FILE.removeprefix("run/blocks/")
