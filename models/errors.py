"""The error for invalid user data. Each message names the cause and the remedy."""

from wire.errors import BlockHflError


class DataError(BlockHflError):
    """A table, model or update cannot be used."""
