from pathlib import Path

import pytest
from click.testing import CliRunner

from models import starter
from models.errors import DataError
from models.model import Model
from models.training.labels import predict_classes
from tests.support.command import run_failing_command
from tools.cli import blockhfl
from tools.files.finetune import load_capture_labels
from tools.traffic import attack

DATA_DIRECTORY = Path(__file__).parent / "data"
WRITES, READS = DATA_DIRECTORY / "modbus-rogue-writes.pcap", DATA_DIRECTORY / "modbus-reads.pcap"


def run_finetune(*arguments):
    return CliRunner().invoke(blockhfl, ["finetune", *map(str, arguments)], catch_exceptions=False).stdout


def count_flagged_rows(model, path, class_name):
    (label,) = load_capture_labels([Path(f"{path}={class_name}")], model.schema)
    return (predict_classes(model, label.x) == label.class_index).sum()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("finetune") / "model.safetensors"
    assert run_finetune(f"{WRITES}=injection", f"{READS}=Normal", "-o", path).count(": learnt, recall") == 2
    return path


@pytest.mark.parametrize("name", ["modbus-rogue-writes-fc16.pcap", "modbus-rogue-writes-port-5020.pcap"])
def test_label_on_writes_covers_other_function_codes_and_ports(model_path, name):
    assert count_flagged_rows(starter.load_model(), DATA_DIRECTORY / name, "Injection") == 0
    assert count_flagged_rows(Model.from_file(model_path), DATA_DIRECTORY / name, "Injection") == 200
    assert count_flagged_rows(Model.from_file(model_path), READS, "Injection") == 0


def test_bad_label_is_rejected_alone_and_earlier_labels_are_kept(model_path, tmp_path):
    attack("mining_pool", seconds=120).write(mining_path := tmp_path / "mining.pcap")
    labels = f"{READS}=Malware", f"{READS}=Normal", f"{mining_path}=Other"
    lines = run_finetune(*labels, "--model", model_path, "-o", tmp_path / "model").splitlines()
    assert [": rejected. " in line for line in lines] == [True, False, False]
    model = Model.from_file(tmp_path / "model")
    assert count_flagged_rows(model, mining_path, "Other") and count_flagged_rows(model, WRITES, "Injection")


def test_no_model_is_written_if_no_attack_label_is_learnt(tmp_path):
    with pytest.raises(DataError, match="No label was learnt"):
        run_finetune(f"{READS}=Malware", f"{READS}=Normal", "-o", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [(f"{WRITES}=Worm", "no class 'Worm'"), (WRITES, "Give its class"), ("missing.pcap=Other", "missing.pcap")],
)
def test_invalid_argument_fails_with_its_cause(argument, message, tmp_path):
    assert message in run_failing_command("finetune", argument, "-o", tmp_path / "model")
