"""An HTTP client for chain nodes and Kubo, with a total deadline and a response size limit."""

import asyncio
import atexit
import ipaddress
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from chain.errors import ChainError

_session_lock = threading.Lock()


class BoundedHttpClient:
    """Each request, from DNS lookup to the last byte, has `timeout_seconds`. Instances are thread-safe."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._use_proxy = not _is_loopback(_parse_host(url))
        self._url = url
        self._timeout = aiohttp.ClientTimeout(total=timeout_seconds)

    def send_post(self, path: str, max_bytes: int, **request_options: Any) -> tuple[int, bytes]:
        """Return the status and at most `max_bytes` of the body. Raises OSError, whose message omits the URL."""
        with _session_lock:
            loop, session = _start_session(self._use_proxy, os.getpid())

        async def send_request() -> tuple[int, bytes]:
            url = self._url + path
            async with session.post(url, timeout=self._timeout, allow_redirects=False, **request_options) as response:
                try:
                    return response.status, await response.content.readexactly(max_bytes)
                except asyncio.IncompleteReadError as end_of_body:
                    return response.status, end_of_body.partial

        try:
            return asyncio.run_coroutine_threadsafe(send_request(), loop).result()
        except TimeoutError:
            raise OSError(f"the response took more than {self._timeout.total:g} s") from None
        except (OSError, ValueError, aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise OSError(type(error).__name__) from None


@cache
def _start_session(use_proxy: bool, pid: int) -> tuple[asyncio.AbstractEventLoop, aiohttp.ClientSession]:
    """Start an event loop thread, and the connection pool that all clients in the process `pid` share."""

    async def create_session() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,  # A small compressed response could expand to any size.
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=use_proxy,
        )

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http-client", daemon=True).start()
    session = asyncio.run_coroutine_threadsafe(create_session(), loop).result()
    atexit.register(lambda: pid == os.getpid() and asyncio.run_coroutine_threadsafe(session.close(), loop).result())
    return loop, session


def _parse_host(url: str) -> str:
    with suppress(ValueError):
        url_parts = urlsplit(url)
        if url_parts.scheme in ("http", "https") and url_parts.port != 0 and url_parts.hostname:
            return url_parts.hostname
    raise ChainError("The URL of a chain node or of Kubo must have the form http://HOST:PORT or https://HOST.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
