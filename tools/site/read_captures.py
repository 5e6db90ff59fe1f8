"""Remembers which captures a site has read, so that a restart does not repeat their incidents."""

import hashlib
import os
import stat
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from wire.storage.state_file import StateFile

MAX_REMEMBERED_CAPTURES = 10_000

_SAMPLE_BYTES = 1 << 20


class _ReadCaptures(msgspec.Struct, frozen=True):
    fingerprints: tuple[str, ...] = ()  # oldest first
    version: Literal[1] = 1


class ReadCaptureLog:
    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, _ReadCaptures)
        self._fingerprints = (self._file.load_record() or _ReadCaptures()).fingerprints

    def __contains__(self, fingerprint: str | None) -> bool:
        return fingerprint in self._fingerprints

    def add_fingerprint(self, fingerprint: str) -> None:
        if fingerprint not in self:
            self._fingerprints = (*self._fingerprints, fingerprint)[-MAX_REMEMBERED_CAPTURES:]
            self._file.save_record(_ReadCaptures(self._fingerprints))


def compute_fingerprint(stream: BinaryIO) -> str | None:
    """Return a hash of a file's size, start and end, or None for a pipe. Hashing all of it would delay detection."""
    file_stat = os.fstat(descriptor := stream.fileno())
    if not stat.S_ISREG(file_stat.st_mode):
        return None
    samples = (os.pread(descriptor, _SAMPLE_BYTES, max(offset, 0)) for offset in (0, file_stat.st_size - _SAMPLE_BYTES))
    return hashlib.sha256(b"".join([file_stat.st_size.to_bytes(8), *samples])).hexdigest()[:32]
