"""Checks that an agent's inference runtime loads on this host."""

from pathlib import Path

from edge_agent.settings import InferenceSettings
from models.errors import DataError
from models.runtimes import selection
from tools.doctor.checks import CheckResult, build_failure_result
from wire.service.shutdown import temporary_directory

INFERENCE_SETTINGS_HINT = "Correct `inference` in the settings; see docs/deploy.md."


def check_runtime(inference: InferenceSettings) -> CheckResult:
    with temporary_directory() as stamp_directory:  # Leaves the agent's stamp file unmodified.
        try:
            runtime = selection.load_runtime(inference.runtime, inference.providers, Path(stamp_directory))
            return CheckResult("ok", f"{runtime.display_name} loads.")
        except DataError as error:
            failure = build_failure_result(error, INFERENCE_SETTINGS_HINT)
            fallback = selection.load_runtime_with_fallback(stamp_directory=Path(stamp_directory))
    detail = f"{failure.detail} The agent would use {fallback.display_name} on the CPU."
    return CheckResult("warn", detail, failure.remedy)
