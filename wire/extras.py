"""The messages for a missing extra, which is an optional group of dependencies in pyproject.toml."""

import sys
from importlib.util import find_spec

# An agent needs these only if its settings name a chain node or Kubo.
_CHAIN_MODULES = ("aiohttp", "eth_abi", "eth_keys", "eth_utils")


def format_install_hint(extra: str) -> str:
    return f'In a clone of Block-HFL, run: {sys.executable} -m pip install ".[{extra}]" -c constraints.txt'


def describe_missing_extra(error: ModuleNotFoundError, role_extra: str) -> str | None:
    """Return one line that names the extra to install, or None if `error` is not about a missing library.

    `role_extra` is the extra of the running command.
    """
    package = (error.name or "").partition(".")[0]
    if not package or package in sys.stdlib_module_names or find_spec(package):
        return None
    extra = "chain" if role_extra == "agent" and package in _CHAIN_MODULES else role_extra
    return f'This needs the "{extra}" extra, since {package} is not installed. {format_install_hint(extra)}'
