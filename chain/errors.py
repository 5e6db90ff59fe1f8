"""Errors of the trust layer. Their messages are shown to users."""

from urllib.parse import urlsplit

from wire.errors import BlockHflError


class ChainError(BlockHflError):
    """A key, record, chain node or content store cannot be used."""


class UnreachableError(ChainError):
    """A node or store is unavailable. A retry may succeed."""


class RejectedError(ChainError):
    """A signature, record or block is invalid, or the contract reverted a transaction."""


class NotFoundError(ChainError):
    """The requested block or record is not in the store or on the chain."""


def redact_url(url: str) -> str:
    """Return the scheme, host and port of `url`. Providers put secrets in the userinfo, path and query."""
    url_parts = urlsplit(url)
    return f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}"
