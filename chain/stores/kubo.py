"""A content store on IPFS, through Kubo's RPC API."""

import io
from http import HTTPStatus

import msgspec
from aiohttp import FormData

from chain.cid import CHUNK_BYTES, Cid, compute_cid, validate_cid, verify_content
from chain.errors import NotFoundError, RejectedError, UnreachableError, redact_url
from chain.http_client import BoundedHttpClient

_MAX_RESPONSE_BYTES = 64 * 1024
# Added to the HTTP timeout, so that Kubo can report its own timeout first.
_GRACE_SECONDS = 2
_ADD_PARAMETERS = {"cid-version": "1", "raw-leaves": "true", "chunker": f"size-{CHUNK_BYTES}", "hash": "sha2-256"}


class _KuboResponse(msgspec.Struct, rename="pascal"):
    hash: str = ""
    message: str = ""
    version: str = ""


class KuboStore:
    """Kubo searches its peers for a missing CID, so `get_block` raises NotFoundError only after `timeout_seconds`."""

    def __init__(self, url: str, timeout_seconds: float = 20) -> None:
        self._url = url.rstrip("/").removesuffix("/api/v0")
        self._http_client = BoundedHttpClient(self._url, timeout_seconds + _GRACE_SECONDS)
        self._timeout_seconds = timeout_seconds

    def put_block(self, data: bytes) -> Cid:
        status, body = self._send_command(
            "add", {**_ADD_PARAMETERS, "pin": "true", "quieter": "true"}, _MAX_RESPONSE_BYTES, data
        )
        response = self._decode_response(body)
        if status != HTTPStatus.OK or not response.hash:
            raise self._make_unreachable_error(f"it reported {response.message[:200]!r}")
        if response.hash != (cid := compute_cid(data)):
            raise RejectedError(
                f"Kubo at {redact_url(self._url)} stored {cid} as {response.hash[:80]!r}. "
                "Reset the Import section of its configuration."
            )
        return cid

    def get_block(self, cid: Cid, max_bytes: int) -> bytes:
        status, body = self._send_command(
            "cat", {"arg": validate_cid(cid), "length": str(max_bytes + 1)}, max_bytes + 1
        )
        if status != HTTPStatus.OK:
            message = self._decode_response(body).message[:200]
            raise NotFoundError(f"Kubo at {redact_url(self._url)} did not find {cid}: {message!r}. Check its peers.")
        try:
            return verify_content(cid, body, max_bytes)
        except RejectedError:
            # Kubo sends status 200 once it has the root block, and ends the body at the first missing chunk.
            if len(body) <= max_bytes and len(body) % CHUNK_BYTES == 0:
                raise NotFoundError(
                    f"Kubo at {redact_url(self._url)} returned only the first {len(body):,} bytes of {cid}. "
                    "Check its peers."
                ) from None
            raise

    def remove_block(self, cid: Cid) -> None:
        """Unpin `cid`. Kubo's garbage collection frees the space."""
        status, body = self._send_command("pin/rm", {"arg": validate_cid(cid)}, _MAX_RESPONSE_BYTES)
        if status != HTTPStatus.OK and "not pinned" not in (message := self._decode_response(body).message):
            raise self._make_unreachable_error(f"it reported {message[:200]!r}")

    def check_available(self) -> None:
        _, body = self._send_command("version", {}, _MAX_RESPONSE_BYTES)
        if not self._decode_response(body).version:
            raise self._make_unreachable_error("the response has no version")

    def _send_command(
        self, command: str, query: dict[str, str], max_bytes: int, upload: bytes | None = None
    ) -> tuple[int, bytes]:
        """Return the HTTP status and the truncated body. Kubo reports command errors as status 500."""
        try:
            status, body = self._http_client.send_post(
                f"/api/v0/{command}",
                max(max_bytes, _MAX_RESPONSE_BYTES),
                params={**query, "timeout": f"{self._timeout_seconds}s"},
                data=None if upload is None else FormData({"file": io.BytesIO(upload)}),
            )
        except OSError as error:
            raise self._make_unreachable_error(str(error)) from None
        if status not in (HTTPStatus.OK, HTTPStatus.INTERNAL_SERVER_ERROR):
            raise self._make_unreachable_error(f"HTTP status {status}")
        return status, body

    def _decode_response(self, body: bytes) -> _KuboResponse:
        try:
            return msgspec.json.decode(body, type=_KuboResponse)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            raise self._make_unreachable_error("the response is not in Kubo's format") from None

    def _make_unreachable_error(self, reason: str) -> UnreachableError:
        return UnreachableError(
            f"Cannot use Kubo at {redact_url(self._url)} ({reason}).",
            hint="Start it with `ipfs daemon`, and check that this is its RPC port (5001 by default).",
        )
