import sys
from pathlib import Path

import pytest

from edge_agent.labeling.label_store import LabelStore
from edge_agent.training.process import TrainingProcess
from edge_agent.training.worker import TrainingJob
from models.errors import DataError
from tests.support import command, fixtures
from tests.support.agent_harness import open_agent_harness
from tests.support.environment import wait_until
from tests.support.row_batches import make_row_batch


def test_training_error_is_raised_and_the_process_serves_the_next_job(tmp_path):
    process, model_bytes = TrainingProcess(), fixtures.GENESIS_MODEL.to_bytes()
    try:
        with pytest.raises(DataError, match=r"Cannot train.*missing"):
            process.run_job(TrainingJob(model_bytes, tmp_path, tmp_path / "missing", 0, 1, "numba"))
        assert process.run_job(TrainingJob(model_bytes, tmp_path, None, 0, 1, "numba")).row_count == 0
    finally:
        process.close()


@pytest.mark.slow
def test_trainer_ignores_modules_in_the_working_directory_and_exits_with_a_killed_agent(tmp_path, monkeypatch):
    for module_name in ("models", "signal"):
        (tmp_path / f"{module_name}.py").write_text("raise SystemExit(3)")
    # The installed script, which lacks the -P flag that multiprocessing would pass on.
    monkeypatch.setattr(command, "COMMAND", [Path(sys.executable).with_name("blockhfl")])
    monkeypatch.chdir(tmp_path)
    rows = make_row_batch("Scan", [("10.0.0.1", "10.0.0.2")] * 50)
    LabelStore(tmp_path / "state").add_labels("subject", {"Scan": [rows]})
    with open_agent_harness(tmp_path) as harness:
        harness.gateway.publish_round(1)
        harness.gateway.view.accepting = True
        with harness.run_agent() as agent:
            if '"trained"' not in harness.startup_output:
                assert '"failed"' not in command.read_until(agent, '"trained"')
            descendants = agent.children(recursive=True)
            assert descendants
            agent.kill()
            wait_until(lambda: not command.filter_running_processes(descendants))
