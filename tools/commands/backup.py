"""The `backup` and `restore` commands."""

import os
from datetime import datetime
from pathlib import Path

import click

from tools.commands.options import EXISTING_FILE_TYPE

_DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The ZIP file to write. An earlier backup is replaced.",
)
def backup(directory: Path | None, output_path: Path) -> None:
    """Back up a node, which may be running: its settings, keys, history, labels and baseline.

    DIRECTORY is a kit, the owner's directory, or the state directory of `run`. The default is the current directory
    if it is one of those, and otherwise the default state directory of `run`.
    """
    from tools.backup.archive import NODE_SETTINGS_NAMES
    from tools.backup.create import create_backup
    from tools.site.state_directory import StateDirectory

    if directory is None:
        is_in_node = any(Path(name).exists() for name in NODE_SETTINGS_NAMES)
        directory = Path.cwd() if is_in_node else StateDirectory.from_option(None).path
    manifest = create_backup(directory, output_path, os.environ)
    click.echo(
        f"Wrote {len(manifest.files):,} files of {directory} to {output_path} ({output_path.stat().st_size:,} bytes). "
        "It holds keys, so keep it secret."
    )


@click.command()
@click.argument("backup_path", metavar="BACKUP", type=EXISTING_FILE_TYPE)
@click.argument("directory", type=_DIRECTORY_TYPE)
def restore(backup_path: Path, directory: Path) -> None:
    """Restore a node's backup into DIRECTORY, which must be new or empty."""
    from tools.backup.restore import restore_backup

    manifest = restore_backup(backup_path, directory)
    backup_time = datetime.fromtimestamp(manifest.time).astimezone().isoformat(" ", "seconds")
    click.echo(f"Restored {len(manifest.files):,} files of {backup_time} to {directory}.")
    for name in manifest.files:
        if Path(name).name == "privacy.json":  # The module that defines this name needs OpenDP.
            click.echo(
                f"Warning: {directory / name} has the spent privacy budget of {backup_time}, so the agent can spend "
                "again what it spent since. If you have a newer copy of that file, copy it there before you start it.",
                err=True,
            )


COMMANDS = (backup, restore)
