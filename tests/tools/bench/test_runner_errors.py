import json

import pytest

from tools.bench import peers, runner, train
from tools.errors import RunError


def test_missing_peer_is_reported_and_other_benchmarks_still_run(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv(peers.PYTHON_ENVIRONMENT_VARIABLE, str(tmp_path / "absent"))
    monkeypatch.setattr(train, "run_benchmark", lambda data: [])
    with pytest.raises(RunError, match=r"federate was not measured.*make peers"):
        runner.run_benchmarks(["federate", "train"], True, [])
    assert list(json.loads(capsys.readouterr().out)["benchmarks"]) == ["train"]
