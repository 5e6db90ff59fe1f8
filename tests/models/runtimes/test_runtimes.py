import json
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import DataError
from models.runtimes import selection
from models.runtimes.scorer import MAX_ROWS_PER_CALL, Scorer
from tests.support import fixtures
from tests.support.command import COMMAND, run_command, run_failing_command, write_csv
from tests.support.environment import require_extra
from tests.support.networks import NETWORK_NAMES, compute_reference_probabilities, make_random_model, make_random_rows
from tests.support.stub_modules import SIGILL_MODULE_SOURCE, create_stub_environment


@pytest.fixture
def evaluate_arguments(tmp_path):
    """The arguments of `evaluate`, for a model and 30 labelled rows."""
    (tmp_path / "model").write_bytes(make_random_model("buckets", fixtures.make_rows(30)).to_bytes())
    return "evaluate", tmp_path / "model", write_csv(tmp_path / "rows.csv", fixtures.make_rows(30)), "--json"


def run_unchecked(*arguments, env):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=env)


@pytest.mark.parametrize("network", NETWORK_NAMES)
@pytest.mark.parametrize("name", ["onnx", "tflite"])
def test_scorer_accepts_batches_of_any_size_in_any_order(name, network, tmp_path):
    if name == "tflite":
        require_extra("ai_edge_litert", "tflite")
    rows = make_random_rows(2 * MAX_ROWS_PER_CALL + 1)
    model = make_random_model(network, rows)
    scorer, expected = (
        Scorer(model, selection.load_runtime(name, stamp_directory=tmp_path)),
        compute_reference_probabilities(model, rows.x),
    )

    @given(st.slices(len(rows)))
    def assert_slice_matches(row_slice):
        np.testing.assert_allclose(scorer(rows.x[row_slice]), expected[row_slice], atol=1e-5)

    assert_slice_matches()


def test_detect_finds_the_same_rows_in_both_runtimes(evaluate_arguments, tmp_path):
    require_extra("ai_edge_litert", "tflite")
    _, model, table, _ = evaluate_arguments

    def detect_rows(runtime):
        lines = run_command(
            "detect", table, "--model", model, "--runtime", runtime, env=create_stub_environment(tmp_path)
        )
        return [(alert["blockhfl"]["row"], alert["blockhfl"]["class"]) for alert in map(json.loads, lines.splitlines())]

    assert detect_rows("onnx") == detect_rows("tflite") != []


def test_missing_provider_error_lists_the_available_providers(tmp_path, caplog):
    with pytest.raises(DataError, match=r"no AbsentExecutionProvider \(it has .*CPUExecutionProvider"):
        selection.load_runtime("onnx", ["AbsentExecutionProvider", "CPUExecutionProvider"], tmp_path)
    assert (
        selection.load_runtime_with_fallback("onnx", ["AbsentExecutionProvider"], tmp_path).display_name
        == "ONNX Runtime"
    )
    assert "no AbsentExecutionProvider" in caplog.text


def test_crashing_runtime_fails_if_explicit_and_otherwise_falls_back(evaluate_arguments, tmp_path):
    require_extra("ai_edge_litert", "tflite")
    env = create_stub_environment(tmp_path, onnxruntime=SIGILL_MODULE_SOURCE)
    assert "crashes on import (Illegal instruction" in run_failing_command(
        *evaluate_arguments, "--runtime", "onnx", env=env
    )
    result = run_unchecked(*evaluate_arguments, env=env)
    assert json.loads(result.stdout)["rows"] == 30
    assert "Scoring with LiteRT" in result.stderr


def test_error_lists_each_cause_when_no_runtime_loads(evaluate_arguments, tmp_path):
    env = create_stub_environment(
        tmp_path, onnxruntime="raise OSError('no libcudnn')", ai_edge_litert=SIGILL_MODULE_SOURCE
    )
    result = run_unchecked(*evaluate_arguments, env=env)
    assert result.returncode == 1
    assert "ONNX Runtime does not load (no libcudnn)" in result.stderr
    assert "LiteRT crashes on import" in result.stderr


def test_missing_extra_error_includes_the_install_command(evaluate_arguments, tmp_path):
    import_blocker = "import sys; sys.modules.update(ai_edge_litert=None, tensorflow=None)"
    env = create_stub_environment(tmp_path, sitecustomize=import_blocker)
    assert 'pip install ".[tflite]"' in run_failing_command(*evaluate_arguments, "--runtime", "tflite", env=env)
    for suffix, name in (("tflite", "tflite"), ("keras", "tensorflow")):
        output = tmp_path / f"out.{suffix}"
        assert f'pip install ".[{name}]"' in run_failing_command("export", evaluate_arguments[1], "-o", output, env=env)


def test_probe_runs_on_first_start_and_after_an_import_crash(evaluate_arguments, tmp_path):
    require_extra("ai_edge_litert", "tflite")
    start_log = tmp_path / "starts"
    env = create_stub_environment(
        tmp_path, sitecustomize=f"with open({str(start_log)!r}, 'a') as file: file.write('.')"
    )
    arguments = (*evaluate_arguments, "--runtime", "tflite")
    for expected_process_count in (2, 3):
        run_command(*arguments, env=env)
        assert len(start_log.read_text()) == expected_process_count

    create_stub_environment(tmp_path, flatbuffers=SIGILL_MODULE_SOURCE)  # The stamp does not cover this package.
    assert run_unchecked(*arguments, env=env).returncode < 0
    assert "LiteRT crashes on import" in run_failing_command(*arguments, env=env)


def test_a_changed_package_is_probed_again(evaluate_arguments, tmp_path):
    require_extra("ai_edge_litert", "tflite")
    run_command(*evaluate_arguments, "--runtime", "tflite", env=create_stub_environment(tmp_path))
    env = create_stub_environment(tmp_path, ai_edge_litert=SIGILL_MODULE_SOURCE)
    assert "LiteRT crashes on import" in run_failing_command(*evaluate_arguments, "--runtime", "tflite", env=env)
