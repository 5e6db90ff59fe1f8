"""The format of a backup: a ZIP file with the node's files, and a manifest that lists them."""

import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from tools.errors import RunError

FORMAT_VERSION = 1
MANIFEST_NAME = "blockhfl-backup.json"
FILE_PREFIX = "files/"
MAX_MANIFEST_BYTES = 16 << 20
NODE_SETTINGS_NAMES = ("gateway.toml", "agent.toml", "sensor.toml", "fleet.toml")
# What zipfile raises for a damaged archive. It raises OSError for an offset outside the file.
DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, ValueError),
    *(NotImplementedError, RuntimeError, OverflowError, msgspec.DecodeError),
)


class _ManifestHeader(msgspec.Struct, frozen=True):
    version: int


class BackupManifest(_ManifestHeader, frozen=True):
    """Paths are relative to the node's directory. The file PATH is the member FILE_PREFIX + PATH."""

    time: Annotated[float, Meta(ge=0, le=1 << 37)]
    directories: tuple[str, ...]
    files: tuple[str, ...]


def read_manifest(archive: zipfile.ZipFile) -> BackupManifest:
    """Raises one of DAMAGE_ERRORS or OSError, or RunError for a later format."""
    with archive.open(MANIFEST_NAME) as member:
        content = member.read(MAX_MANIFEST_BYTES)
    if (version := msgspec.json.decode(content, type=_ManifestHeader).version) != FORMAT_VERSION:
        raise RunError(f"{archive.filename} is of format version {version}, from a later release. Upgrade Block-HFL.")
    return msgspec.json.decode(content, type=BackupManifest)


def is_backup_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST_NAME in archive.namelist()
    except (OSError, *DAMAGE_ERRORS):
        return False
