"""Finds the files of a node: its directory, and a state directory that its settings put elsewhere."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec
import tomlkit

from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from fog_gateway.settings import GatewaySettings
from tools.backup.archive import NODE_SETTINGS_NAMES
from tools.errors import RunError
from tools.site.state_directory import LOCK_FILE_NAME, SITE_RECORD_FILE_NAME
from wire.settings.loader import load_settings
from wire.settings.sections import SettingsSection

log = logging.getLogger(__name__)

_SETTINGS_TYPES: dict[str, type[SettingsSection]] = {
    "gateway": GatewaySettings,
    "agent": AgentSettings,
    "sensor": SensorSettings,
}
# Unfinished writes, and files that describe a running process.
_TRANSIENT_SUFFIXES = (".partial", ".pid", LOCK_FILE_NAME)
_SQLITE_SIDE_FILE_SUFFIXES = ("-wal", "-shm", "-journal")  # A kit's directory may have such a name too.
_CACHE_DIRECTORY = PurePosixPath("cache")  # The systemd units and the images keep compiled kernels there.
_MAX_DEPTH = 16


@dataclass(frozen=True)
class NodeFiles:
    roots: dict[PurePosixPath, Path]  # each directory to copy, by its path in the backup
    rewritten_settings: dict[PurePosixPath, bytes] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, directory: Path, variables: Mapping[str, str]) -> Self:
        """Raises RunError if `directory` is not a node's, and WireError if its settings are invalid."""
        if not any((directory / name).is_file() for name in NODE_SETTINGS_NAMES):
            raise RunError(
                f"{directory} has none of {', '.join(NODE_SETTINGS_NAMES)}. "
                "Name a kit's directory, the owner's directory, or the state directory of blockhfl run."
            )
        node_files = cls({PurePosixPath(): directory})
        # `run` writes the paths of its own state again at each start.
        if not (directory / SITE_RECORD_FILE_NAME).exists():
            roles = [role for role in _SETTINGS_TYPES if (directory / f"{role}.toml").is_file()]
            for role in roles:
                node_files._add_settings(directory, role, variables if len(roles) == 1 else {})
        return node_files

    def _add_settings(self, directory: Path, role: str, variables: Mapping[str, str]) -> None:
        """Make the backup's `state` relative, so that a restored node never shares it with the original."""
        settings_path, directory = directory / f"{role}.toml", Path(os.path.abspath(directory))  # noqa: PTH100
        settings = load_settings(settings_path, _SETTINGS_TYPES[role], variables)
        if isinstance(settings, AgentSettings | GatewaySettings):
            state = settings.state if isinstance(settings, AgentSettings) else settings.state_directory
            state = Path(os.path.normpath(state))
            is_inside = state.is_relative_to(directory)
            backup_path = PurePosixPath(state.relative_to(directory) if is_inside else f"external-{role}-state")
            if not is_inside:
                self.roots[backup_path] = state
            document = tomlkit.parse(settings_path.read_text("utf-8-sig"))
            if (
                not is_inside
                or document.get("state", str(backup_path)) != str(backup_path)
                or "BLOCKHFL_STATE" in variables
            ):
                document["state"] = str(backup_path)
                self.rewritten_settings[PurePosixPath(settings_path.name)] = tomlkit.dumps(document).encode()
        named_paths: set[Path] = set()
        msgspec.to_builtins(settings, enc_hook=lambda path: named_paths.add(Path(os.path.normpath(path))))
        for path in sorted(named_paths):
            if not any(path.is_relative_to(root) for root in (directory, *self.roots.values())):
                log.warning("%s names %s, which is outside %s and not in the backup.", settings_path, path, directory)

    def walk_paths(self) -> Iterator[tuple[PurePosixPath, Path]]:
        """Yield each directory and regular file with its path in the backup, following symbolic links.

        A directory is listed only when it is reached, after its parent's files.
        """
        for backup_path, root in self.roots.items():
            if root.is_dir():
                yield from _walk_directory(backup_path, root, ())


def _walk_directory(
    backup_path: PurePosixPath, directory: Path, ancestors: tuple[Path, ...]
) -> Iterator[tuple[PurePosixPath, Path]]:
    if (real_path := directory.resolve()) in ancestors or backup_path == _CACHE_DIRECTORY:
        return
    if len(ancestors) > _MAX_DEPTH:
        raise RunError(f"{directory} is more than {_MAX_DEPTH} levels deep. Move it out of the node's directory.")
    if backup_path.name:
        yield backup_path, directory
    # Hidden entries are temporary credentials, staging directories, or the mechanics of a mounted secret.
    paths = sorted(
        path
        for path in directory.iterdir()
        if not (path.name.startswith(".") or path.name.endswith(_TRANSIENT_SUFFIXES))
    )
    for path in paths:
        if path.is_file() and not path.name.endswith(_SQLITE_SIDE_FILE_SUFFIXES):
            yield backup_path / path.name, path
    for path in paths:
        if path.is_dir() and path.name != "lost+found":
            yield from _walk_directory(backup_path / path.name, path, (*ancestors, real_path))
