"""Plug-ins: the documented example, their errors, and their exclusion from fleets."""

import json
import shlex
import sys

import numpy as np
import pytest

from models.errors import DataError
from models.model import Model
from models.weight_vectors import flatten_weights
from tests.support import fixtures, services
from tests.support.command import write_csv
from tests.support.environment import require_extra
from tests.support.experiments import invoke_federate, read_example
from tests.support.fleet import invoke_cli
from tools.errors import RunError
from tools.federation.plugin_loader import PluginReference, PluginReferences

REFUSAL = "A fleet never loads code from a model"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    write_csv(tmp_path / "rows.csv", fixtures.make_rows(600))


def load_weights(directory):
    return flatten_weights(Model.from_file(directory / "model.safetensors", inference_only=True).weights)


@pytest.mark.slow
def test_documented_example_runs_and_is_reproducible(tmp_path):
    require_extra("tensorflow", "tensorflow")
    source = read_example("Plug-ins", "python")
    assert len(source.splitlines()) < 30
    (tmp_path / "mine.py").write_text(source)
    arguments = shlex.split(read_example("Plug-ins", "sh"))[1:]
    assert "Poisoned run: plugin" in invoke_cli(arguments)
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert report["test"]["accuracy"] > 0.95
    assert "agent-1" in [exclusion["sender"] for exclusion in report["rounds"][0]["excluded"]]
    model_bytes = (tmp_path / "run" / "model.safetensors").read_bytes()
    assert b"mine.py:build_network" in model_bytes and b"Dropout" not in model_bytes
    invoke_cli(arguments)
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == model_bytes
    with pytest.raises(DataError, match=f"network is a plug-in.*{REFUSAL}"):
        invoke_cli("evaluate run/model.safetensors rows.csv")


@pytest.mark.slow
def test_plugins_that_restate_built_in_ones_give_the_same_weights(tmp_path):
    (tmp_path / "plugin_factor.py").write_text("FACTOR = -4")
    (tmp_path / "mine.py").write_text(
        "from plugin_factor import FACTOR\n"
        "def weigh(updates, row_counts): return row_counts @ updates / row_counts.sum()\n"
        "def attack(update, honest_updates, rng): return FACTOR * update\n"
    )
    options = "rows.csv", "--agents", 4, "--gateways", 2, "--attackers", 1, "--liars", 1, "--no-defence"
    invoke_federate(tmp_path / "built-in", *options, "--merge", "by-rows", "--attack", "sign-flip")
    invoke_federate(tmp_path / "plugin", *options, "--merge", "mine.py:weigh", "--attack", "mine.py")
    np.testing.assert_allclose(load_weights(tmp_path / "plugin"), load_weights(tmp_path / "built-in"), atol=1e-6)


@pytest.mark.slow
def test_fleet_refuses_a_model_whose_merge_rule_is_a_plugin(tmp_path):
    (tmp_path / "mine.py").write_text("print('loaded')\ndef aggregate(updates, row_counts): return updates[0]")
    invoke_federate(tmp_path / "run", "rows.csv", "--merge", "mine.py")
    assert "loaded" not in invoke_cli("evaluate run/model.safetensors rows.csv")
    with pytest.raises(RunError, match=REFUSAL):
        invoke_cli("verify run")
    with services.run_anvil() as chain:
        init_command = f"init --chain {chain} --ipfs blocks --site a=127.0.0.1 --fund"
        with pytest.raises(DataError, match=REFUSAL):
            invoke_cli(f"{init_command} --from run --share-validation-rows")
        invoke_cli(init_command)
        for arguments in ("--from run --share-validation-rows", "run/model.safetensors --validation rows.csv"):
            with pytest.raises(DataError, match=REFUSAL):
                invoke_cli(f"publish {arguments}")


def test_nondeterministic_merge_rule_is_reported(tmp_path):
    source = "import random\ndef aggregate(updates, row_counts): return updates[0] * random.uniform(0.9, 1)"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RunError, match="must be deterministic"):
        invoke_federate(tmp_path / "run", "rows.csv", "--merge", "mine.py", "--gateways", 2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def aggregate(:", "raised SyntaxError.*line 1"),
        ("\nimport missing_module", "raised ModuleNotFoundError at line 2"),
        ("aggregate = 1", "defines no function aggregate"),
        ("def aggregate(updates): pass", "raised TypeError.*argument"),
        ("def aggregate(updates, counts):\n    return 1 / 0", "raised ZeroDivisionError at line 2"),
        ("def aggregate(updates, counts): return updates", r"shape \(2, 3\); expected \(3,\)"),
        ("def aggregate(updates, counts): return {}", "returned a dict"),
        ("def aggregate(updates, counts): return updates[0] * 1e39", "beyond the range"),
    ],
)
def test_faulty_plugin_is_reported(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RunError, match=message):
        PluginReference.from_argument("mine.py", "aggregate").load_update_function()(np.ones((2, 3)), np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("None", "returned a NoneType"),
        ("Sequential([Dense(classes, 'softmax')])", "ends in a softmax"),
        ("Sequential([Dense(classes + 1)])", r"shape \(4,\)"),
        ("Sequential([Input((features + 1,)), Dense(classes)])", "fails on a batch"),
    ],
)
def test_unusable_network_is_reported(tmp_path, expression, message):
    require_extra("tensorflow", "tensorflow")
    imports = "from keras import Input, Sequential\nfrom keras.layers import Dense\n"
    (tmp_path / "mine.py").write_text(f"{imports}def build(features, classes): return {expression}")
    network = PluginReferences(network=PluginReference(tmp_path / "mine.py", "build")).load_plugins().network
    with pytest.raises(DataError, match=message):
        network.initialize_weights(fixtures.SCHEMA, seed=0)
