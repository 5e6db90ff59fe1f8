"""Loads an inference runtime that works on this device.

Some builds crash on import with an illegal instruction, which `except` cannot catch, so a child process imports the
runtime first. A stamp file records the success, and later starts skip this probe until the package, Python or the
system changes.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from models.errors import DataError
from models.runtimes import RuntimeName
from models.runtimes.scorer import InferenceRuntime
from wire.extras import format_install_hint

log = logging.getLogger(__name__)

PROBE_TIMEOUT_SECONDS = 120
_STAMP_VERSION = 1


@dataclass(frozen=True)
class _RuntimePackage:
    display_name: str
    module: str
    extra: str
    adapter_module: str
    adapter_class: str


_PACKAGES: dict[RuntimeName, _RuntimePackage] = {
    "onnx": _RuntimePackage("ONNX Runtime", "onnxruntime", "agent", "models.runtimes.onnx_runtime", "OnnxRuntime"),
    "tflite": _RuntimePackage("LiteRT", "ai_edge_litert", "tflite", "models.runtimes.litert_runtime", "LiteRtRuntime"),
}


def load_runtime(
    name: RuntimeName, providers: Sequence[str] = (), stamp_directory: Path | None = None
) -> InferenceRuntime:
    """Return the runtime `name`, or raise DataError. `stamp_directory` defaults to the user's cache directory."""
    module = _import_adapter(name, stamp_directory or _get_user_cache_directory())
    runtime: InferenceRuntime = getattr(module, _PACKAGES[name].adapter_class)(providers)
    return runtime


def load_runtime_with_fallback(
    name: RuntimeName = "onnx", providers: Sequence[str] = (), stamp_directory: Path | None = None
) -> InferenceRuntime:
    """Return the runtime `name` or, with a warning, the first that loads with its default providers.

    Raises DataError if none loads.
    """
    choices = [(name, tuple(providers)), *((fallback_name, ()) for fallback_name in _PACKAGES)]
    reasons: dict[str, None] = {}
    for choice in dict.fromkeys(choices):
        try:
            runtime = load_runtime(*choice, stamp_directory)
        except DataError as error:
            reasons[str(error)] = None
            continue
        if reasons:
            log.warning("%s\nScoring with %s on the CPU instead.", "\n".join(reasons), runtime.display_name)
        return runtime
    raise DataError("No inference runtime works here.", hint="\n".join(reasons))


def _get_user_cache_directory() -> Path:
    # `Path.expanduser` raises for a user with no home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "blockhfl"  # noqa: PTH111


def _import_adapter(name: RuntimeName, stamp_directory: Path) -> ModuleType:
    package, adapter_module = _PACKAGES[name], _PACKAGES[name].adapter_module
    if adapter_module in sys.modules:
        return import_module(adapter_module)
    spec = find_spec(package.module)
    if spec is None or spec.origin is None:
        raise DataError(f"{package.display_name} is not installed.", hint=format_install_hint(package.extra))
    file_stat = Path(spec.origin).stat()
    package_identity = spec.origin, file_stat.st_mtime_ns, file_stat.st_size
    fingerprint = ascii((_STAMP_VERSION, *package_identity, sys.version, *os.uname()))
    stamp_path = stamp_directory / f"{name}.loads"
    if _pop_stamp(stamp_path) != fingerprint.encode():
        _probe_import(package, adapter_module)
    try:
        module = import_module(adapter_module)
    except Exception as error:  # A broken build may raise anything.
        raise _build_load_error(package, f"does not load ({error})") from error
    with contextlib.suppress(OSError):  # With a read-only directory, the next start probes again.
        stamp_directory.mkdir(parents=True, exist_ok=True)
        stamp_path.write_bytes(fingerprint.encode())
    return module


def _pop_stamp(stamp_path: Path) -> bytes | None:
    """Read and delete the stamp, so that if the import crashes, the next start probes again."""
    try:
        fingerprint = stamp_path.read_bytes()
        stamp_path.unlink()
    except OSError:
        return None
    return fingerprint


def _probe_import(package: _RuntimePackage, module: str) -> None:
    """Raise DataError if importing `module` crashes or hangs a child process. The caller handles exceptions."""
    code = f"try: import {module}\nexcept Exception: pass"
    try:
        exit_status = subprocess.run(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=PROBE_TIMEOUT_SECONDS,
        ).returncode
    except subprocess.TimeoutExpired:
        raise _build_load_error(package, f"did not load within {PROBE_TIMEOUT_SECONDS} seconds") from None
    if exit_status:
        cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
        raise _build_load_error(package, f"crashes on import ({cause})")


def _build_load_error(package: _RuntimePackage, problem: str) -> DataError:
    return DataError(
        f"{package.display_name} {problem}.",
        hint=f"Install a release of {package.module} that suits this device, or use another runtime.",
    )
