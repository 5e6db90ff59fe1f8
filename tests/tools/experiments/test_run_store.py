"""A stored run is reused only if nothing that determines its result has changed."""

import pytest

from models.tables import load_dataset
from tools.commands.federation import build_federate_job, federate
from tools.experiments import run_store
from tools.experiments.run_store import RunStore, compute_dataset_digest

TABLE = "size,time,site,label\n" + "".join(
    f"{row % 7},{row},s{row % 2},{'Scan' if row % 3 else 'Normal'}\n" for row in range(60)
)
OPTIONS = "--partition-by site --split-by time --attack attack.py --attackers 1"


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(TABLE)
    (tmp_path / "attack.py").write_text("from helper import attack")
    (tmp_path / "helper.py").write_text("attack = min")


def compute_directory(options=OPTIONS, in_process=True):
    job = build_federate_job(federate.make_context("federate", ["rows.csv", *options.split()]))
    dataset_digest = compute_dataset_digest(load_dataset(job.data_paths, job.table_options))
    return RunStore(job.output_directory).compute_run_directory(job, dataset_digest, in_process)


def test_same_inputs_give_the_same_directory():
    assert compute_directory(f"{OPTIONS} --seed 1") == compute_directory(f"--seed 1 {OPTIONS}")


def test_other_options_give_another_directory():
    changes = ("", "--seed 1", "--epochs 2", "--rounds 2", "--no-defence", "--drop-duplicates", "--liars 1")
    directories = [compute_directory(f"{OPTIONS} {change}") for change in changes]
    assert len({*directories, compute_directory(in_process=False)}) == len(changes) + 1


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        ("rows.csv", "\n1,1,s1,Scan", "\n2,1,s1,Scan"),
        ("rows.csv", "\n1,1,s1,Scan", "\n1,1,s1,Normal"),
        ("rows.csv", "\n3,3,s1", "\n3,3,s0"),
        ("rows.csv", "\n3,3,s1", "\n3,999,s1"),
        ("rows.csv", "Scan", "Flood"),
        ("attack.py", "import", "import  "),
        ("helper.py", "min", "max"),
    ],
    ids=["feature", "label", "site", "test split", "class name", "plug-in", "imported file"],
)
def test_edited_file_gives_another_directory(tmp_path, file_name, old_text, new_text):
    original_directory, path = compute_directory(), tmp_path / file_name
    path.write_text(path.read_text().replace(old_text, new_text))
    assert compute_directory() != original_directory


def test_other_source_code_gives_another_directory(tmp_path, monkeypatch):
    source_path = tmp_path / "tools" / "experiments" / "run_store.py"
    source_path.parent.mkdir(parents=True)
    source_path.write_text("first")
    monkeypatch.setattr(run_store, "__file__", str(source_path))
    original_directory = compute_directory()
    source_path.write_text("second")
    assert compute_directory() != original_directory


@pytest.mark.parametrize("content", [b"", b'{"version": 1', b"{}", b"\xff"])
def test_damaged_report_is_not_reused(tmp_path, content):
    (tmp_path / "report.json").write_bytes(content)
    assert RunStore(tmp_path).load_report(".") is None
