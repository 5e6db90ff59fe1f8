"""The bearer token of a node's HTTP server."""

import errno
import hmac
import logging
import re
import secrets
from pathlib import Path

from wire.errors import WireError
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file

log = logging.getLogger(__name__)

TOKEN_FILE_NAME = "api.token"

_TOKEN_PATTERN = re.compile(rb"[A-Za-z0-9._~+/=-]{16,512}")


def ensure_token(path: Path) -> str:
    """Return the token in `path`, generating one if the file is missing or malformed.

    On a full disk the new token is not stored, so the service runs but no client can authenticate.
    """
    if path.exists():
        if _TOKEN_PATTERN.fullmatch(path.read_bytes().strip()):
            return read_token(path)
        set_aside_file(path, "it must hold a token of 16 to 512 letters and digits")
    token = secrets.token_urlsafe(32)
    try:
        write_atomically(path, f"{token}\n".encode(), 0o600)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.warning("Cannot write %s: %s. Free some space, and restart to get a token.", path, error.strerror)
    return token


def read_token(path: Path) -> str:
    """Return the token in `path`. Raises WireError if it is malformed or accessible to other users."""
    if path.stat().st_mode & 0o007:
        raise WireError(f"Other users can access the API's token. Run: chmod 600 {path}")
    if not _TOKEN_PATTERN.fullmatch(token := path.read_bytes().strip()):
        raise WireError(
            f"{path} must hold a token of 16 to 512 letters and digits. Remove it, and the service generates one."
        )
    return token.decode()


def is_authorized(authorization: str, token: str) -> bool:
    """Return whether the Authorization header value `authorization` is `Bearer` followed by `token`."""
    scheme, _, presented_token = authorization.partition(" ")
    return hmac.compare_digest(presented_token.encode(), token.encode()) and scheme.lower() == "bearer"
