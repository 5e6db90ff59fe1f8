"""A run's output directory, which suffices to use its model and to verify any round without the chain.

model.safetensors                the last round's model
report.json, report.html         the metrics
report-export/                   after `blockhfl report`, the figures and tables
federation.json                  the anchor and the roster
rounds/N.json, N.safetensors     each round's certificate and model
blocks/CID                       manifests, inputs, models and the validation set
logs/NAME.log                    each process's log
splits/NAME.parquet              with --export-data, the splits, shards and predictions
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.records.roster import Anchor, Roster
from tools.console import console
from tools.errors import RunError
from tools.federation.bootstrap import Federation
from tools.report.run_report import write_json
from wire.protocol import MAX_CONTENT_BYTES
from wire.service.shutdown import defer_exit, temporary_directory

_ENTRY_NAMES = (
    "model.safetensors",
    "report.json",
    "report.html",
    "report-export",
    "federation.json",
    "rounds",
    "blocks",
    "logs",
    "splits",
)


class FederationRecord(msgspec.Struct, frozen=True):
    anchor: Anchor
    rosters: tuple[Roster, ...]
    version: Literal[1] = 1


@dataclass(frozen=True)
class ArchivedRound:
    certificate: Certificate
    manifest: Manifest
    model_path: Path


class RunArchive:
    def __init__(self, directory: Path, federation: Federation) -> None:
        self.directory = directory
        self._federation = federation
        directory.mkdir(parents=True, exist_ok=True)
        move_previous_run(directory, _ENTRY_NAMES)
        for name in ("rounds", "blocks"):
            (directory / name).mkdir()
        self._roster = federation.registry.get_roster()
        write_json(directory / "federation.json", FederationRecord(federation.registry.anchor, (self._roster,)))
        self.rounds: list[ArchivedRound] = []
        self.archive_through_round(0)

    def archive_through_round(self, round: int) -> ArchivedRound:
        """Copy every round up to `round` from the chain and the store, and return that round."""
        registry = self._federation.registry
        while len(self.rounds) <= round:
            certificate = registry.get_certificate(len(self.rounds))
            certificate.verify_signatures(registry.anchor, self._roster)
            manifest = Manifest.from_bytes(self._archive_block(certificate.head.manifest))
            for cid in (manifest.validation, *(signed_input.update for signed_input in manifest.inputs)):
                if cid and not (self.directory / "blocks" / cid).exists():
                    self._archive_block(cid)
            model_path = self.directory / "rounds" / f"{manifest.round}.safetensors"
            model_bytes = self._archive_block(manifest.model)
            with defer_exit():
                model_path.write_bytes(model_bytes)
                write_json(model_path.with_suffix(".json"), certificate)
            self.rounds.append(ArchivedRound(certificate, manifest, model_path))
        return self.rounds[round]

    def _archive_block(self, cid: str) -> bytes:
        data = self._federation.store.get_block(cid, MAX_CONTENT_BYTES)
        with defer_exit():
            (self.directory / "blocks" / cid).write_bytes(data)
        return data


def check_writable(directory: Path) -> None:
    """Raise RunError if `directory` cannot be created or written. The check leaves no file."""
    try:
        existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists() or path.is_symlink())
        with temporary_directory(parent=existing_ancestor) as probe_directory:
            if existing_ancestor != directory:
                (Path(probe_directory) / directory.name).mkdir(exist_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write to {directory}: {error.strerror}. Give --out another directory.") from error


def move_previous_run(directory: Path, names: Iterable[str]) -> None:
    """Move the entries `names` of `directory` to a new `earlier-N` subdirectory, so that none is overwritten."""
    if existing_names := [name for name in names if (directory / name).exists()]:
        backup_directory = next(
            path for index in itertools.count(1) if not (path := directory / f"earlier-{index}").exists()
        )
        with defer_exit():
            backup_directory.mkdir()
            for name in existing_names:
                (directory / name).rename(backup_directory / name)
        console.print(f"Moved the earlier run to {backup_directory}")
