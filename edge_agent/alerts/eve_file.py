"""The local alert log, with one EVE JSON object per line."""

import logging.handlers
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import override

from wire.service.error_log import RepeatedErrorLog


class EveFile(logging.handlers.RotatingFileHandler):
    """The file and its one rotated predecessor total at most `max_bytes`. A write error is logged, not raised."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        super().__init__(path, maxBytes=max_bytes // 2, backupCount=1, encoding="utf-8", delay=True)
        self._error_log = RepeatedErrorLog("")
        with suppress(OSError), path.open("r+b") as file:  # A truncated last line must not spoil the next alert.
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")

    def write_alert(self, payload: bytes) -> None:
        self.emit(logging.makeLogRecord({"msg": payload.decode()}))

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        self._error_log.log_failure(f"Cannot write alerts to {self.baseFilename}: {sys.exception()}")
