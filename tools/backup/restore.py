"""Unpacks a backup into a new or empty directory. It never replaces a file, and creates only files and directories."""

import contextlib
import errno
import os
import shutil
import zipfile
from pathlib import Path, PurePosixPath

from tools.backup.archive import DAMAGE_ERRORS, FILE_PREFIX, NODE_SETTINGS_NAMES, BackupManifest, read_manifest
from tools.backup.relocation import relocate_site_settings
from tools.errors import RunError
from wire.service import shutdown

_STAGING_PREFIX = ".restore-"


def restore_backup(backup_path: Path, directory: Path) -> BackupManifest:
    """Restore `backup_path` into `directory`, which is unchanged if RunError or OSError is raised."""
    _check_is_empty(directory)
    is_new = not directory.exists()
    with backup_path.open("rb") as backup_file:
        try:
            with zipfile.ZipFile(backup_file) as archive:
                manifest = read_manifest(archive)
                _check_paths(backup_path, manifest)
                directory.mkdir(0o700, parents=True, exist_ok=True)
                _unpack_archive(archive, manifest, directory)
        except (OSError, *DAMAGE_ERRORS) as error:
            # An invalid offset fails with EINVAL, and an invalid bzip2 stream with no number.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise RunError(
                f"{backup_path} is damaged or is not a backup, so nothing was restored: {str(error)[:200]!r}. "
                "Copy it again, or use another backup."
            ) from None
        finally:
            if is_new:
                with contextlib.suppress(OSError):  # It is empty only after a failure.
                    directory.rmdir()
    return manifest


def _check_is_empty(directory: Path) -> None:
    """A new file system has lost+found, and a killed restore leaves its staging directory."""
    paths = directory.iterdir() if directory.exists() else ()
    if any(path.name != "lost+found" and not path.name.startswith(_STAGING_PREFIX) for path in paths):
        raise RunError(
            f"{directory} is not empty, and restore replaces nothing. "
            "Name a new directory, or stop the node and move this one aside."
        )


def _check_paths(backup_path: Path, manifest: BackupManifest) -> None:
    for name in (*manifest.directories, *manifest.files):
        path = PurePosixPath(name)
        if path.is_absolute() or not path.parts or any(part.startswith(".") for part in path.parts):
            raise RunError(f"{backup_path} has the unsafe path {name[:200]!r}, so nothing was restored.")


def _unpack_archive(archive: zipfile.ZipFile, manifest: BackupManifest, directory: Path) -> None:
    """Stage inside `directory`, which may be a mount point. zipfile checks each member's size and CRC."""
    members = {name: archive.getinfo(f"{FILE_PREFIX}{name}") for name in manifest.files}
    if (required_bytes := sum(member.file_size for member in members.values())) > shutil.disk_usage(directory).free:
        raise RunError(f"The backup unpacks to {required_bytes:,} bytes, more than {directory} has free.")
    with shutdown.temporary_directory(_STAGING_PREFIX, directory) as staging_name:
        staging_directory = Path(staging_name)
        for name in manifest.directories:
            (staging_directory / name).mkdir(0o700, parents=True, exist_ok=True)
        for name, member in members.items():
            with archive.open(member) as source, (staging_directory / name).open("xb") as target:
                os.fchmod(target.fileno(), 0o600)
                shutil.copyfileobj(source, target)
                target.flush()
                os.fsync(target.fileno())
        relocate_site_settings(staging_directory, directory)
        with shutdown.defer_exit():
            _check_is_empty(directory)
            # The settings come last, so that no service starts on a part of its state.
            for path in sorted(staging_directory.iterdir(), key=lambda path: path.name in NODE_SETTINGS_NAMES):
                path.rename(directory / path.name)
