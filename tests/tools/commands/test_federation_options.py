"""`federate` with boundary values of its options and data."""

import json
import shlex

import click
import numpy as np
import pytest
from click.testing import CliRunner

from models.errors import DataError
from models.model import Model
from tests.support.command import run_failing_command
from tools.commands.federation import federate
from tools.commands.studies import sweep
from tools.errors import RunError


def write_table(path, labels, generate_cell=lambda row, label: len(label)):
    rng = np.random.default_rng(0)
    lines = [
        f"{generate_cell(row, label)},{rng.random()},{rng.random()},plant {row % 3},{label}"
        for row, label in enumerate(labels)
    ]
    path.write_text("\n".join(["size,gap,rate,plant,label", *lines]) + "\n")
    return path


@pytest.fixture
def table_path(tmp_path):
    return write_table(tmp_path / "rows.csv", ["normal"] * 60 + ["flood"] * 30 + ["scan"] * 30, generate_noisy_cell)


def generate_noisy_cell(row, label):
    return 4 ** len(label) + row % 7


def run_federate(data_path, *options):
    """Return the report and the standard error of a one-round run, in this process to avoid the start-up time."""
    output_directory = data_path.parent / "run"
    arguments = [data_path, "--in-process", "--rounds", 1, "--out", output_directory, *options]
    result = CliRunner().invoke(federate, map(str, arguments), standalone_mode=False, catch_exceptions=False)
    assert ">nan<" not in (output_directory / "report.html").read_text()
    return json.loads((output_directory / "report.json").read_text()), result.stderr


def test_paper_preset_uses_two_gateways_and_accepts_overrides(table_path):
    report, _ = run_federate(table_path, "--preset", "paper", "--epochs", 2, "--batch-size", 8, "--learning-rate", 0.01)
    recipe = Model.from_file(table_path.parent / "run" / "model.safetensors").spec.recipe
    assert (recipe.network, recipe.epochs, recipe.batch_size, recipe.learning_rate) == ("cnn", 2, 8, 0.01)
    assert sorted(agent["gateway"] for agent in report["agents"]) == ["site-1"] * 2 + ["site-2"] * 2


def test_reported_command_reproduces_the_model(table_path, tmp_path):
    report, _ = run_federate(
        table_path, "--network", "cnn", "--seed", 7, "--classes", 2, "--drop", "plant", "--no-baselines"
    )
    assert report["baselines"] is None and report["data"]["classes"] == ["Normal", "Attack"]
    arguments = shlex.split(report["origin"]["command"])
    assert arguments[:2] == ["blockhfl", "federate"] and "--out" not in arguments
    CliRunner().invoke(federate, [*arguments[2:], "--out", str(tmp_path / "again")], catch_exceptions=False)
    repeated_report = json.loads((tmp_path / "again" / "report.json").read_text())
    assert repeated_report["rounds"][-1]["cid"] == report["rounds"][-1]["cid"]


def test_partition_column_creates_one_agent_per_value(table_path):
    report, _ = run_federate(table_path, "--partition-by", "Plant")
    assert report["data"]["sites"] == ["plant 0", "plant 1", "plant 2"]
    assert len(report["agents"]) == 3 and "plant" not in report["data"]["features"]


def test_single_row_class_is_reported_as_untested(tmp_path):
    report, stderr = run_federate(
        write_table(tmp_path / "rows.csv", ["normal"] * 30 + ["flood"] * 30 + ["rare"], generate_noisy_cell)
    )
    assert "too few rows to test: rare" in stderr
    assert report["test"]["per_class"]["rare"]["rows"] == 0


@pytest.mark.parametrize("network", ["buckets", "cnn"])
def test_nan_and_infinity_do_not_stop_learning(tmp_path, network):
    def generate_cell(row, label):
        return (["inf", "1e39", "900"] if label == "flood" else ["NaN", "-inf", "3"])[row % 3]

    data_path = write_table(tmp_path / "rows.csv", ["normal"] * 200 + ["flood"] * 200, generate_cell)
    report, _ = run_federate(data_path, "--network", network, "--agents", 1, "--epochs", 30)
    assert report["test"]["accuracy"] > 0.9


def test_agents_without_training_or_held_out_rows_get_no_score(table_path):
    report, stderr = run_federate(table_path, "--agents", 100)
    assert "Agents with no training rows" in stderr and "Agents with no held-out rows" in stderr
    for agent in report["agents"]:
        assert bool(agent["rounds"]) == any(agent["train_rows"])
        assert bool(agent["final"]) == any(agent["held_out_rows"])
    assert len(report["baselines"]["alone"]) == 32


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([], [], "has a label"),
        (["normal"] * 30, [], "class"),
        (["normal", "flood"], [], "Too few distinct rows"),
        (["normal", "flood"] * 5, ["--agents", 50], "Lower --agents"),
        (["normal", "flood"] * 5, ["--classes", 15], "Edge-IIoTset"),
        (["normal", "flood"] * 5, ["--partition-by", "town"], "--partition-by"),
    ],
)
def test_unusable_data_is_rejected(tmp_path, labels, options, message):
    with pytest.raises(DataError, match=message):
        run_federate(write_table(tmp_path / "rows.csv", labels), *options)
    assert not (tmp_path / "run").exists()


def test_empty_file_is_reported(tmp_path):
    (tmp_path / "nothing.csv").touch()
    assert "nothing.csv" in run_failing_command("federate", "nothing.csv", cwd=tmp_path)


@pytest.mark.parametrize("command", [federate, sweep])
@pytest.mark.parametrize("out", ["file", "file/run", "dangling", "new/" + "long" * 100])
def test_unwritable_output_directory_is_rejected_before_reading_data(tmp_path, command, out):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(RunError, match="Give --out another directory"):
        command(["missing.csv", "--out", str(tmp_path / out)], standalone_mode=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dangling", "file"]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (federate, "--epochs 0"),
        (federate, "--batch-size 70000"),
        (federate, "--learning-rate nan"),
        (federate, "--learning-rate 2"),
        (federate, "--classes 3"),
        (federate, "--network gru"),
        (federate, "--agents 4 --partition-by plant"),
        (federate, "--alpha 1 --partition-by plant"),
        (sweep, "--agents 0,4"),
        (sweep, "--agents four"),
        (sweep, "--seeds 4-0"),
        (sweep, "--seeds 0-99999999999"),
    ],
)
def test_invalid_value_is_rejected_with_the_option_name(command, options):
    with pytest.raises(click.UsageError) as error_info:
        command(["missing.csv", *options.split()], standalone_mode=False)
    assert options.split()[0] in error_info.value.format_message()
