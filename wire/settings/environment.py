"""Settings from environment variables: `BLOCKHFL_BROKER__PORT` overrides `broker.port`.

A value may be a secret, so no error message includes one.
"""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import ValidationError, inspect

from wire.errors import WireError

VARIABLE_PREFIX = "BLOCKHFL_"
_STRING_TYPES = (inspect.StrType, inspect.LiteralType, inspect.CustomType)
# msgspec's messages with these prefixes contain only types, bounds and keys.
_VALUE_FREE_PREFIXES = ("Expected ", "Object ")

SettingKey = tuple[str, ...]


@dataclass(frozen=True, repr=False)
class SettingOverride:
    variable: str
    key: SettingKey
    value: object

    def apply_to_table(self, table: dict[str, Any]) -> None:
        for section in self.key[:-1]:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise WireError(f"{self.variable} needs `{section}` to be a table.", hint="Correct the settings file.")
        table[self.key[-1]] = self.value


def list_variables(settings_type: type) -> dict[str, tuple[SettingKey, inspect.Type]]:
    """Return the key and the type of each setting, by the name of its variable."""
    return {
        VARIABLE_PREFIX + "__".join(key).upper(): (key, field_type)
        for key, field_type in _walk_keys(inspect.type_info(settings_type))
    }


def read_overrides(environment: Mapping[str, str], settings_type: type) -> list[SettingOverride]:
    """Return the overrides, each section before its keys, ignoring empty variables. Raises WireError if one is
    invalid.
    """
    settings_by_variable = list_variables(settings_type)
    overrides = []
    for variable, text in sorted(environment.items()):
        if not variable.startswith(VARIABLE_PREFIX) or not text:
            continue
        if variable not in settings_by_variable:
            variable_names = difflib.get_close_matches(variable, settings_by_variable, 1, 0.85)
            hint = (
                f"Did you mean {variable_names[0]}?" if variable_names else "Unset it; docs/settings.md lists the keys."
            )
            raise WireError(f"The variable {variable} names no setting of this role.", hint=hint)
        key, field_type = settings_by_variable[variable]
        overrides.append(
            SettingOverride(
                variable, key, text if isinstance(field_type, _STRING_TYPES) else _parse_value(variable, text)
            )
        )
    return overrides


def remove_overrides(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the override variables, for the child nodes that a command starts."""
    return {variable: text for variable, text in environment.items() if not variable.startswith(VARIABLE_PREFIX)}


def describe_error(error: ValidationError, overrides: Sequence[SettingOverride]) -> str | None:
    """Return a message that names the variables that caused `error`, or None if only the file caused it."""
    cause, _, location = str(error).rpartition(" - at `$.")
    cause, error_key = (cause, tuple(location.rstrip("`").split("[")[0].split("."))) if cause else (location, ())
    if not error_key and cause.startswith(_VALUE_FREE_PREFIXES):
        return None
    variable_names = [
        override.variable for override in overrides if override.key[: len(error_key)] == error_key[: len(override.key)]
    ]
    if not variable_names:
        return None
    detail = f": {cause}" if cause.startswith(_VALUE_FREE_PREFIXES) else ""
    subject = f"`{'.'.join(error_key)}` is" if error_key else "the settings are"
    return f"With {' and '.join(variable_names)}, {subject} not valid{detail}."


def _walk_keys(struct: inspect.Type, parent_key: SettingKey = ()) -> Iterator[tuple[SettingKey, inspect.Type]]:
    if isinstance(struct, inspect.StructType):
        for field in struct.fields:
            key, field_type = (*parent_key, field.encode_name), field.type
            if isinstance(field_type, inspect.UnionType):
                field_type = next(member for member in field_type.types if not isinstance(member, inspect.NoneType))
            yield key, field_type
            yield from _walk_keys(field_type, key)


def _parse_value(variable: str, text: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        raise WireError(f'{variable} must be written as in the file, such as 8883, true or ["a", "b"].') from None
