"""Downloads a verified head's model, loads it, writes it durably, and only then swaps it in."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec

from chain.cid import verify_content
from chain.errors import ChainError, RejectedError
from chain.records.certificate import Certificate, Head
from chain.records.roster import Anchor, Roster
from chain.stores.store import BlockSource, fetch_from_sources
from edge_agent.settings import DownloadLimits
from edge_agent.updater.model_age import ModelAgeTracker
from edge_agent.updater.verifier import UpdateVerifier
from models.errors import DataError
from models.model import MAX_MODEL_BYTES, Model
from wire.errors import WireError
from wire.messages.decoding import decode_json
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file
from wire.storage.state_file import StateFile, read_record, write_record

log = logging.getLogger(__name__)

_MODEL_FILE_NAME = "installed.msgpack"


class _StoredModel(msgspec.Struct, frozen=True):
    """The format of installed.msgpack. It is one file, so a power failure cannot separate model and certificate."""

    version: Literal[1]
    certificate: Certificate
    roster: Roster
    model: bytes


class _StoredRoster(msgspec.Struct, frozen=True):
    """The format of roster.json. It repeats the installed head, so that one damaged file permits no rollback."""

    version: Literal[1]
    roster: Roster
    installed: tuple[Certificate, Roster] | None = None
    anchor: Anchor | None = None  # It distinguishes a changed setting from damage.


@dataclass(frozen=True)
class InstalledModel:
    head: Head
    model: Model
    is_published: bool = False  # by the owner, and not the result of a training round


# Loads a model, raising if it does not run, and returns the function that swaps it in.
PrepareCallback = Callable[[InstalledModel], Callable[[], None]]


def load_installed_model(state_directory: Path) -> Model:
    """Return the model that the agent last installed, without verifying it. Raises DataError if there is none."""
    try:
        return Model.from_bytes(
            msgspec.msgpack.decode((state_directory / _MODEL_FILE_NAME).read_bytes(), type=_StoredModel).model
        )
    except FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError:
        raise DataError(
            f"{state_directory} has no model yet. Start the agent, and let it connect to its gateway."
        ) from None


def decode_record[Record: (Certificate, Roster)](
    data: bytes, record_type: type[Record], limits: DownloadLimits
) -> Record:
    """Return the certificate or roster in `data`. Raises RejectedError if it is malformed or above `limits`."""
    try:
        return decode_json(data, record_type, limits.record_bytes)
    except WireError as error:
        raise RejectedError(f"Cannot decode a {record_type.__name__.lower()}: {error}") from None


class ModelUpdater:
    def __init__(
        self,
        anchor: Anchor,
        state_directory: Path,
        sources: Sequence[BlockSource],
        prepare_model: PrepareCallback,
        limits: DownloadLimits | None = None,
    ) -> None:
        max_model_bytes = (limits or DownloadLimits()).model_bytes
        self._anchor, self._verifier = anchor, UpdateVerifier(anchor)
        self._path = state_directory / _MODEL_FILE_NAME
        self._roster_path = state_directory / "roster.json"
        self._saved_roster: _StoredRoster | None = None
        self._installed_records: tuple[Certificate, Roster] | None = None
        self._unsaved_model: _StoredModel | None = None  # installed, but the disk was full
        self.age_tracker = ModelAgeTracker(state_directory / "age.json")
        # The last download is cached, so that a retry after a full disk does not download it again.
        self._fetch_model = lru_cache(1)(lambda cid: fetch_from_sources(sources, cid, max_model_bytes, (WireError,)))
        self._prepare_model = prepare_model
        self._lock = threading.Lock()
        self.installed_model: InstalledModel | None = None

    @property
    def epoch(self) -> int | None:
        """The epoch of the newest roster received."""
        return self._verifier.roster.epoch if self._verifier.roster else None

    def restore_model(self) -> None:
        """Verify and install the model and roster stored before the restart, without network access."""
        if self._is_state_of_other_anchor():
            log.warning("The model in %s is not used, since its `anchor` differs from the settings'.", self._path)
            return
        try:
            if stored := self._read_stored_model():
                self._install_model(stored, is_new=False)
        except (ChainError, DataError, OSError) as error:
            log.warning("Cannot use %s, so its content will be fetched again: %s", self._path, error)
        self._saved_roster = StateFile(self._roster_path, _StoredRoster).load_record(self._restore_roster)

    def _is_state_of_other_anchor(self) -> bool:
        """Such files are intact, and they still prevent a rollback once a wrong setting is corrected."""
        with contextlib.suppress(OSError, ValueError, RecursionError, ChainError):
            stored = read_record(self._roster_path, _StoredRoster)
            if stored and stored.anchor and stored.anchor != self._anchor:
                stored.roster.verify_signatures(stored.anchor)
                return True
        return False

    def _read_stored_model(self) -> _StoredModel | None:
        """Return the stored model. A file that does not decode, or that differs from what was signed, is set aside."""
        try:
            stored = msgspec.msgpack.decode(self._path.read_bytes(), type=_StoredModel)
            self._verifier.verify_head(stored.certificate, stored.roster)
            verify_content(stored.certificate.head.model, stored.model, MAX_MODEL_BYTES)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError, ChainError) as error:
            set_aside_file(self._path, error)
            return None
        return stored

    def _restore_roster(self, stored: _StoredRoster) -> None:
        stored.roster.verify_signatures(self._anchor)
        self._verifier.update_roster(stored.roster)
        if stored.installed and self.installed_model is None:
            self._verifier.set_minimum_head(*stored.installed)
            self._installed_records = stored.installed

    def install_head(self, certificate: Certificate, roster: Roster, newest_roster: Roster | None = None) -> None:
        """Install the head of `certificate`, or raise and keep the running model. Either way, adopt the newest roster.

        The head is processed first: an honest source's head predates its newest roster, and a malicious source
        could have withheld that roster anyway.
        """
        with self._lock:
            try:
                if certificate.head != self._verifier.head:
                    self._verifier.verify_head(certificate, roster)
                    model_bytes = self._fetch_model(certificate.head.model)
                    self._install_model(_StoredModel(1, certificate, roster, model_bytes), is_new=True)
            finally:
                self._verifier.update_roster(newest_roster or roster)
                self._save_state()

    def _save_state(self) -> None:
        if self._unsaved_model:
            write_atomically(self._path, msgspec.msgpack.encode(self._unsaved_model))
            self._unsaved_model = None
        if (roster := self._verifier.roster) is None:
            return
        if (record := _StoredRoster(1, roster, self._installed_records, self._anchor)) != self._saved_roster:
            write_record(self._roster_path, record)
            self._saved_roster = record

    def _install_model(self, stored: _StoredModel, is_new: bool) -> None:
        model = self._verifier.verify_model(stored.certificate, stored.roster, stored.model)
        head = stored.certificate.head
        installed = InstalledModel(head, model, head.is_published(self._anchor, stored.roster))
        swap_model = self._prepare_model(installed)
        if not is_new:
            self.age_tracker.resume_tracking(installed.head.model, self._path.stat().st_mtime)
        else:
            try:
                write_atomically(self._path, msgspec.msgpack.encode(stored))
                self._unsaved_model = None
            except OSError:
                if self.installed_model:
                    raise
                self._unsaved_model = stored  # The agent has no other model to detect with.
            self.age_tracker.start_tracking(installed.head.model)
        self._verifier.record_installation(installed.head, stored.roster)
        self._installed_records, self.installed_model = (stored.certificate, stored.roster), installed
        swap_model()
