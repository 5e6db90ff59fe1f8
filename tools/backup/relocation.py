"""Points a restored site of `blockhfl run` at its own registry and blocks, which its settings name by absolute path."""

from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from tools.site.state_directory import SITE_RECORD_FILE_NAME
from wire.storage.atomic_file import write_atomically


def relocate_site_settings(staging_directory: Path, directory: Path) -> None:
    """Rewrite `chain` and `store` of the site in `staging_directory`, which is about to be moved to `directory`.

    `run` rewrites them at its start, but until then `verify` and `doctor` would check the original's files.
    """
    settings_path = staging_directory / "gateway.toml"
    if not ((staging_directory / SITE_RECORD_FILE_NAME).exists() and settings_path.is_file()):
        return
    try:
        document = tomlkit.parse(settings_path.read_text("utf-8-sig"))
    except TOMLKitError, UnicodeDecodeError:
        return  # `run` reports it.
    for key in ("chain", "store"):
        scheme, _, location = str(document.get(key, "")).partition("/")
        relative_path = Path(*Path(location).parts[-2:])  # such as standalone/blocks
        if len(relative_path.parts) == 2 and (staging_directory / relative_path).exists():
            document[key] = f"{scheme}{directory.absolute() / relative_path}"
    write_atomically(settings_path, tomlkit.dumps(document).encode(), 0o600)
