import json
import signal
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest

from chain.cid import compute_cid
from tests.support import services
from tests.support.command import (
    filter_running_processes,
    read_until,
    run_command,
    run_failing_command,
    start_command,
    write_csv,
)
from tests.support.environment import require_extra, require_shared_data, wait_until
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("data") / "rows.csv", generate_rows(1500, seed=0))


def test_embedded_external_and_in_process_runs_give_the_same_model(tmp_path):
    sample_path = require_shared_data("edge-iiotset/sample.csv")
    with services.run_kubo(tmp_path / "kubo") as ipfs, services.run_anvil() as chain, ThreadPoolExecutor() as pool:
        options_by_mode = {"in-process": ["--in-process"], "embedded": [], "real": ["--chain", chain, "--ipfs", ipfs]}
        # Concurrent runs also show that federations on one host do not conflict.
        list(
            pool.map(
                lambda mode: run_command("federate", sample_path, "--out", tmp_path / mode, *options_by_mode[mode]),
                options_by_mode,
            )
        )
        model = (tmp_path / "real" / "model.safetensors").read_bytes()
        assert services.run_ipfs_command(tmp_path / "kubo", "cat", compute_cid(model)) == model
    for mode in options_by_mode:
        report = json.loads((tmp_path / mode / "report.json").read_text())
        assert (tmp_path / mode / "model.safetensors").read_bytes() == model
        assert report["test"]["accuracy"] >= 0.95
        assert [round["round"] for round in report["rounds"]] == list(range(1, 11))
        assert report["rounds"][-1]["cid"] == compute_cid(model)
        assert max(round["gas"] for round in report["rounds"]) <= 65_000
    assert len(list((tmp_path / "embedded" / "logs").iterdir())) == 7


def test_private_run_reports_its_guarantee_and_cost(tmp_path, table_path):
    options = "--epsilon", 4, "--agents", 2, "--gateways", 1, "--rounds", 2, "--no-baselines", "--out", tmp_path
    summary = run_command("federate", table_path, *options)
    report = json.loads((tmp_path / "report.json").read_text())
    privacy = report["privacy"]
    assert (privacy["epsilon"], privacy["delta"], privacy["unit"]) == (4, 1e-5, "one training row of one agent")
    assert privacy["accuracy_cost"] == privacy["test_without_privacy"]["accuracy"] - report["test"]["accuracy"]
    for text in (summary, (tmp_path / "report.html").read_text()):
        assert "epsilon 4, delta 1e-05, for one training row of one agent" in text
        assert f"privacy costs {100 * privacy['accuracy_cost']:.2f} points" in text
    assert (tmp_path / "logs" / "agent-1.log").read_text().count("Privacy release") == 1


def test_trained_model_works_with_evaluate_detect_and_export(tmp_path, table_path):
    (tmp_path / "report.json").write_text("earlier")
    run_command("federate", table_path, "--in-process", "--rounds", 3, "--agents", 2, "--out", tmp_path)
    assert (tmp_path / "earlier-1" / "report.json").read_text() == "earlier"
    model = tmp_path / "model.safetensors"

    score = json.loads(run_command("evaluate", model, table_path, "--json"))
    assert score["rows"] == 1500 and score["accuracy"] > 0.85
    alerts = [json.loads(line)["blockhfl"] for line in run_command("detect", table_path, "--model", model).splitlines()]
    assert len(alerts) == sum(sum(row[1:]) for row in score["confusion"])
    assert {alert["cid"] for alert in alerts} == {compute_cid(model.read_bytes())}
    labels = [line.rpartition(",")[2] for line in table_path.read_text().splitlines()]
    correct_count = sum(labels[alert["row"]] == alert["class"] for alert in alerts)
    assert correct_count == sum(row[index] for index, row in enumerate(score["confusion"]) if index)

    run_command("export", model, "--format", "onnx", "-o", tmp_path / "model.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()[0].shape == ["rows", 34]

    (tmp_path / "narrow.csv").write_text("tcp.len,Attack_type\n1,Normal\n")
    assert "is missing columns that the model reads" in run_failing_command("evaluate", model, tmp_path / "narrow.csv")
    assert "not a Block-HFL model" in run_failing_command("detect", table_path, "--model", table_path)


def test_missing_file_or_column_is_reported(tmp_path, table_path):
    assert "nowhere.csv" in run_failing_command("federate", "nowhere.csv", cwd=tmp_path)
    assert '"verdict"' in run_failing_command("federate", table_path, "--label", "verdict", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("service", ["--chain", "--ipfs"])
def test_unreachable_service_is_reported(tmp_path, table_path, closed_port, service):
    assert f"127.0.0.1:{closed_port}" in run_failing_command(
        "federate", table_path, service, f"http://127.0.0.1:{closed_port}", cwd=tmp_path
    )


@pytest.mark.parametrize("termination", ["ctrl-c", "killed parent", "killed child", "killed fork server"])
def test_no_process_outlives_the_command(tmp_path, table_path, termination):
    with start_command(
        "federate", table_path, "--agents", 1, "--gateways", 1, "--rounds", 100_000, "--out", tmp_path
    ) as process:
        read_until(process, "Round 1:")
        descendants = process.children(recursive=True)
        agent = next(child for child in descendants if child.name() == "agent-1")
        server = agent.parent()
        assert server.ppid() == process.pid
        assert server.num_threads() == 1  # A process with threads must not fork.
        if termination == "killed child":
            agent.kill()
        else:
            if termination == "killed fork server":
                server.kill()
            process.send_signal(signal.SIGKILL if termination == "killed parent" else signal.SIGINT)
        output = process.stdout.read()
        assert process.wait() != 0
    assert "Traceback" not in output
    assert ("agent-1 was killed by signal 9" in output) == (termination == "killed child")
    wait_until(lambda: not filter_running_processes(descendants))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_forkserver_exits_with_the_command_while_it_preloads(tmp_path, table_path, signal_number):
    with start_command("federate", table_path, "--out", tmp_path) as process:
        wait_until(lambda: any("forkserver" in " ".join(child.cmdline()) for child in process.children()))
        descendants = process.children(recursive=True)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stdout.read()
    wait_until(lambda: not filter_running_processes(descendants))


def test_agents_can_train_with_keras(tmp_path, table_path):
    require_extra("tensorflow", "tensorflow")
    models = []
    for trainer in ("keras", "numba"):
        options = ["--agents", 1, "--gateways", 1, "--rounds", 1, "--no-baselines", "--in-process"]
        run_command("federate", table_path, *options, "--trainer", trainer, "--out", tmp_path / trainer)
        assert json.loads((tmp_path / trainer / "report.json").read_text())["test"]["accuracy"] > 0.85
        models.append((tmp_path / trainer / "model.safetensors").read_bytes())
    assert models[0] != models[1]
