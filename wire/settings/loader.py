"""Decoding and encoding of TOML settings files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from wire.errors import WireError
from wire.settings.environment import describe_error, read_overrides
from wire.settings.sections import SettingsSection


def load_settings[S: SettingsSection](
    path: Path, settings_type: type[S], environment: Mapping[str, str] | None = None
) -> S:
    """Return the settings in `path`, with the overrides in `environment`. Raises WireError if they are invalid.

    Paths are relative to the file, so a node's directory can be moved. A command that rewrites the file must
    not pass `environment`.
    """
    return parse_settings(path.read_bytes(), path, settings_type, environment)


def parse_settings[S: SettingsSection](
    content: bytes, path: Path, settings_type: type[S], environment: Mapping[str, str] | None = None
) -> S:
    """Like `load_settings`, with `content` in place of the file's."""

    def resolve_path(_: type, value: str) -> Path:
        if not isinstance(value, str):
            raise TypeError("Expected a path in quotes")
        return path.absolute().parent / value

    overrides = read_overrides(environment or {}, settings_type)
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
        for override in overrides:
            override.apply_to_table(table)
        return msgspec.convert(table, settings_type, dec_hook=resolve_path)
    except (msgspec.ValidationError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        override_message = isinstance(error, msgspec.ValidationError) and describe_error(error, overrides)
        hint = "Correct the setting; docs/settings.md lists the keys."
        raise WireError(override_message or f"{path}: {error}.", hint=hint) from None


def encode_settings(settings: SettingsSection) -> bytes:
    import tomlkit  # Imported here, since the services only read settings.

    return tomlkit.dumps(msgspec.to_builtins(settings, enc_hook=str)).encode()
