"""Access to the files that release 0.1.0 wrote, and comparison of the current output with them."""

import json
import shutil
import tomllib
from contextlib import contextmanager
from pathlib import Path

import requests
import tomlkit
from click.testing import CliRunner

from tools.cli import blockhfl
from tools.embedded import chain

RELEASE_DIRECTORY = Path(__file__).with_name("release_0_1_0")


def read_bytes(name):
    return (RELEASE_DIRECTORY / name).read_bytes()


def read_json(name):
    return json.loads(read_bytes(name))


def copy_fixture(name, parent_directory):
    """Copy the directory `name` and return the copy. Files get mode 0600, which Git does not store."""
    destination = shutil.copytree(RELEASE_DIRECTORY / name, parent_directory / Path(name).name)
    for path in destination.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return destination


def update_settings(path, **overrides):
    """Merge `overrides` into the TOML file `path`, one level deep. A value of None removes the key."""
    table = tomllib.loads(path.read_text())
    for key, value in overrides.items():
        table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
        if isinstance(value, dict):
            table[key] = {name: item for name, item in table[key].items() if item is not None}
    path.write_text(tomlkit.dumps({key: value for key, value in table.items() if value is not None}))
    return path


def invoke_command(*arguments, exit_code=0):
    """Run `blockhfl` in this process and return its standard output."""
    result = CliRunner().invoke(blockhfl, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def flatten_json(value, path=()):
    """Return the leaves of a JSON value, keyed by their paths."""
    if not (value and isinstance(value, dict | list)):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: item for key, child in children for leaf, item in flatten_json(child, (*path, key)).items()}


def list_field_types(value):
    """Return the (path, type name) of every leaf. Array indices are omitted from the paths."""
    return {
        (tuple(key for key in path if isinstance(key, str)), type(item).__name__)
        for path, item in flatten_json(value).items()
    }


def assert_values_preserved(expected, actual):
    """Assert that `actual` has every leaf of `expected`, with an equal value. It may have more."""
    expected_leaves, actual_leaves = flatten_json(expected), flatten_json(actual)
    assert {path: actual_leaves.get(path, "<missing>") for path in expected_leaves} == expected_leaves


def assert_types_preserved(expected, actual):
    """Assert that `actual` has every field of `expected`, with the same type. It may have more."""
    missing_fields = list_field_types(expected) - list_field_types(actual)
    assert not missing_fields, f"missing fields: {sorted(missing_fields)}"


@contextmanager
def serve_release_chain():
    """Yield the URL of an embedded chain on which the transactions of release 0.1.0 have been replayed."""
    with chain.serve_chain() as url:
        for request in read_json("chain/transactions.json"):
            response = requests.post(url, json={"jsonrpc": "2.0", "id": 1, **request}, timeout=60).json()
            assert "result" in response, response
        yield url
