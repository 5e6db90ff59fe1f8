"""Content-addressed storage of models, updates and manifests. Stores are untrusted: every read is verified."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from chain.cid import Cid, compute_cid, validate_cid, verify_content
from chain.errors import ChainError, NotFoundError, RejectedError, UnreachableError
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file


class ContentStore(Protocol):
    def put_block(self, data: bytes) -> Cid:
        """Store `data` until it is removed, and return its CID."""

    def get_block(self, cid: Cid, max_bytes: int) -> bytes:
        """Return the block `cid`. Raises NotFoundError, UnreachableError, or RejectedError as `verify_content` does."""

    def remove_block(self, cid: Cid) -> None:
        """Remove the block `cid`, if it exists."""

    def check_available(self) -> None:
        """Raise UnreachableError if the store is unavailable."""


class DirectoryStore:
    """Stores each block in a file named by its CID. Threads and processes may share the directory."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def put_block(self, data: bytes) -> Cid:
        cid = compute_cid(data)
        try:
            self.get_block(cid, len(data))
        except (NotFoundError, RejectedError) as read_error:
            try:
                if isinstance(read_error, RejectedError):
                    with suppress(FileNotFoundError):  # Another writer may have repaired it.
                        set_aside_file(self.path / cid, read_error)
                write_atomically(self.path / cid, data)
            except OSError as error:
                raise self._make_unreachable_error(error.strerror) from None
        return cid

    def get_block(self, cid: Cid, max_bytes: int) -> bytes:
        try:
            with (self.path / validate_cid(cid)).open("rb") as file:
                file_bytes = os.fstat(file.fileno()).st_size
                return verify_content(cid, file.read(min(file_bytes, max_bytes + 1)), max_bytes)
        except FileNotFoundError:
            raise NotFoundError(f"The store {self.path} does not hold {cid}.") from None
        except OSError as error:
            raise self._make_unreachable_error(error.strerror) from None

    def remove_block(self, cid: Cid) -> None:
        try:
            (self.path / validate_cid(cid)).unlink(missing_ok=True)
        except OSError as error:
            raise self._make_unreachable_error(error.strerror) from None

    def check_available(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._make_unreachable_error(error.strerror) from None
        if not os.access(self.path, os.R_OK | os.X_OK):
            raise self._make_unreachable_error("Permission denied")

    def _make_unreachable_error(self, reason: str | None) -> UnreachableError:
        return UnreachableError(
            f"Cannot use the store {self.path}: {reason}.", hint="Check the path, its permissions and the free space."
        )


def open_store(location: str) -> ContentStore:
    """Return a KuboStore for an http(s) URL, or a DirectoryStore for a path. Raises ChainError for other URLs."""
    if location.startswith(("http://", "https://")):
        from chain.stores.kubo import KuboStore  # A DirectoryStore does not need the HTTP client's imports.

        return KuboStore(location)
    if "://" in location or location.startswith(("/ip4/", "/ip6/", "/dns")):
        raise ChainError("A store is a directory, or the URL of Kubo's RPC API, such as http://127.0.0.1:5001.")
    return DirectoryStore(location)


# Takes a CID and `max_bytes`, like `ContentStore.get_block`.
BlockSource = Callable[[Cid, int], bytes]


def fetch_from_sources(
    sources: Sequence[BlockSource], cid: Cid, max_bytes: int, recoverable_errors: tuple[type[Exception], ...] = ()
) -> bytes:
    """Return the block `cid` from the first source whose bytes verify. Raises NotFoundError if none does.

    A source is skipped when it raises ChainError or one of `recoverable_errors`.
    """
    error_messages = []
    recoverable_errors = (ChainError, *recoverable_errors)
    for source in sources:
        try:
            return verify_content(cid, source(cid, max_bytes), max_bytes)
        except recoverable_errors as error:
            error_messages.append(str(error))
    raise NotFoundError(" ".join(error_messages))
