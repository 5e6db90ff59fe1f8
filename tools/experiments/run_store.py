"""The finished runs of a sweep, each stored under a digest of everything that determines its result."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np

from models.tables import Dataset
from tools.experiments.job import ExperimentJob
from tools.report import provenance
from tools.report.machine_info import get_machine_info
from tools.report.run_report import RunReport
from wire.storage.atomic_file import write_atomically

STORE_NAME = "sweep-runs"

_KEY_LENGTH = 32
_SOURCE_PACKAGES = ("chain", "edge_agent", "fog_gateway", "models", "tools", "wire")
_TRAINING_LIBRARIES = ("numpy", "numba", "pyarrow", "tensorflow", "keras")


class RunStore:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._code_digest = _compute_code_digest()
        self._initial_plugin_digests: dict[Path, str] = {}

    def compute_run_directory(self, job: ExperimentJob, dataset_digest: str, in_process: bool) -> str:
        """Return the directory of `job`'s report, relative to the output directory."""
        # A run in separate processes is timed, so its result also depends on the machine.
        machine = None if in_process else str(get_machine_info())
        inputs = job.command_line, job.plan, job.table_options, dataset_digest, self._code_digest, machine
        digest = hashlib.sha256(repr((inputs, self._compute_plugin_digests(job))).encode())
        return f"{STORE_NAME}/{digest.hexdigest()[:_KEY_LENGTH]}"

    def load_report(self, run_directory: str) -> RunReport | None:
        """Return the stored report, or None if it is missing or damaged."""
        try:
            data = (self._output_directory / run_directory / "report.json").read_bytes()
            return msgspec.json.decode(data, type=RunReport)
        except FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError:
            return None

    def save_report(self, run_directory: str, report: RunReport) -> None:
        write_atomically(self._output_directory / run_directory / "report.json", msgspec.json.encode(report))

    def _compute_plugin_digests(self, job: ExperimentJob) -> list[tuple[str, str]]:
        """A plug-in can import the files beside it. They are imported once, so their initial content counts too."""
        digests = []
        for path, _ in filter(None, astuple(job.plugins)):
            directory = path.resolve().parent
            digest = _hash_files(directory, directory.glob("*.py"))
            digests.append((self._initial_plugin_digests.setdefault(directory, digest), digest))
        return digests


def compute_dataset_digest(dataset: Dataset) -> str:
    """Return a digest of the rows, their schema, and their assignment to sites and to the test split."""
    digest = hashlib.sha256(repr((provenance.summarize_dataset(dataset), dataset.rows.schema)).encode())
    for array in (dataset.site_indices, dataset.test_mask):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _compute_code_digest() -> str:
    """The source counts, because an edit in a clone does not change the version."""
    root = Path(__file__).parents[2]
    versions = []
    for name in _TRAINING_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    source_paths = (path for package in _SOURCE_PACKAGES for path in (root / package).rglob("*.py"))
    return f"{_hash_files(root, source_paths)} {versions}"


def _hash_files(root: Path, paths: Iterable[Path]) -> str:
    digests = [
        (path.relative_to(root), hashlib.sha256(path.read_bytes()).digest()) for path in sorted(paths) if path.is_file()
    ]
    return hashlib.sha256(repr(digests).encode()).hexdigest()
