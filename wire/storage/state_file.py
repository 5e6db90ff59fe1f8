"""A JSON record that a service persists across restarts. A full or corrupt disk is logged, and is not fatal."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from wire.errors import BlockHflError
from wire.service.error_log import RepeatedErrorLog
from wire.storage import damage
from wire.storage.atomic_file import write_atomically

log = logging.getLogger(__name__)


def read_record[Record: msgspec.Struct](path: Path, record_type: type[Record]) -> Record | None:
    """Return the record in `path`, or None if the file is missing. Raises OSError, or ValueError if it is corrupt."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=record_type)
    except FileNotFoundError:
        return None


def write_record(path: Path, record: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.encode(record))


class StateFile[Record: msgspec.Struct]:
    """If `path` is None, nothing is persisted."""

    def __init__(self, path: Path | None, record_type: type[Record]) -> None:
        self.path = path
        self._record_type = record_type
        self._saved_record: Record | None = None
        self._error_log = RepeatedErrorLog(f"{path} can be written again.")

    @property
    def was_damaged(self) -> bool:
        """Whether a damaged copy of the file is set aside, so that its content may have been reset."""
        return self.path is not None and damage.has_damaged_copy(self.path)

    def load_record(self, validate: Callable[[Record], object] = lambda record: None) -> Record | None:
        """Return the record on disk, or None if there is none or it cannot be read.

        The file is set aside if it does not decode, or if `validate` raises BlockHflError.
        """
        if self.path is None:
            return None
        try:
            try:
                if record := read_record(self.path, self._record_type):
                    validate(record)
                self._saved_record = record
            except (ValueError, RecursionError, BlockHflError) as error:
                damage.set_aside_file(self.path, error)
        except OSError as error:
            log.warning("Cannot use %s, so its content is ignored: %s", self.path, error)
        return self._saved_record

    def save_record(self, record: Record) -> None:
        """Write `record` unless it is already on disk, so calling this again retries a failed write."""
        if self.path is None or record == self._saved_record:
            return
        try:
            write_record(self.path, record)
        except OSError as error:
            self._error_log.log_failure(
                f"Cannot write {self.path}: {error.strerror}. Free some space, or change `state`. "
                "Until then a restart loses this state."
            )
        else:
            self._saved_record = record
            self._error_log.log_recovery()
