"""Scores a TFLite export with tflite-runtime 2.14, which has its own environment."""

import subprocess

import numpy as np

from models.export import export_model
from tests.support.environment import REPOSITORY_ROOT, require_extra, skip_or_fail

LEGACY_RUNTIME_SCRIPT = """
import numpy as np, tflite_runtime
from tflite_runtime.interpreter import Interpreter
assert tflite_runtime.__version__.startswith("2.14")
run, x = Interpreter("model.tflite").get_signature_runner("serving_default"), np.load("x.npy")
np.save("scores.npy", np.concatenate([run(features=part)["probabilities"] for part in (x[:1], x[1:])]))
"""


def score_with_legacy_tflite(model, x, directory):
    require_extra("ai_edge_litert", "tflite")
    python = REPOSITORY_ROOT / ".tools" / "tflite-runtime" / "bin" / "python"
    if not python.exists():
        skip_or_fail("needs tflite-runtime 2.14 in a separate environment; .ci/install creates it")
    (directory / "model.tflite").write_bytes(export_model(model, "tflite"))
    np.save(directory / "x.npy", x)
    subprocess.run([python, "-I", "-c", LEGACY_RUNTIME_SCRIPT], cwd=directory, check=True)
    return np.load(directory / "scores.npy")
