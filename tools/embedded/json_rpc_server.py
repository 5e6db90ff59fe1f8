"""The embedded chain's JSON-RPC server, which listens on loopback."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from chain.errors import ChainError
from tools.embedded.ports import LOOPBACK_HOST

MAX_REQUEST_BYTES = 256 * 1024
IDLE_TIMEOUT_SECONDS = 600

RpcMethods = Mapping[str, Callable[..., object]]
JsonObject = dict[str, Any]


class ExecutionRevertedError(Exception):
    """`args[0]` is the contract's revert data."""


class _JsonRpcServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, methods: RpcMethods, port: int) -> None:
        self.connections: set[socket.socket] = set()
        self._methods = methods
        self._chain_lock = threading.Lock()
        super().__init__((LOOPBACK_HOST, port), _JsonRpcHandler)

    def handle_rpc_request(self, body: bytes) -> JsonObject:
        response: JsonObject = {"jsonrpc": "2.0", "id": None}
        try:
            request = json.loads(body)
            response["id"] = request.get("id")
            if (method := self._methods.get(request["method"])) is None:
                return response | {
                    "error": {"code": -32601, "message": "the embedded chain does not implement this method"}
                }
            with self._chain_lock:
                return response | {"result": method(*request.get("params", []))}
        except ExecutionRevertedError as revert:
            data = f"0x{revert.args[0].hex()}"
            return response | {"error": {"code": 3, "message": "execution reverted", "data": data}}
        except Exception as error:  # Any failure is returned to the client as a JSON-RPC error.
            return response | {"error": {"code": -32000, "message": f"{type(error).__name__}: {error}"}}


class _JsonRpcHandler(BaseHTTPRequestHandler):
    server: _JsonRpcServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = IDLE_TIMEOUT_SECONDS

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with contextlib.suppress(OSError):  # A client may disconnect at any time.
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        content_length = self.headers.get("Content-Length", "")
        # Browsers send Origin with every POST, including after DNS rebinding.
        if "Origin" in self.headers:
            self.send_error(HTTPStatus.FORBIDDEN, "Web pages may not use this chain")
        elif not content_length.isdecimal():
            self.send_error(HTTPStatus.LENGTH_REQUIRED)
        elif float(content_length) > MAX_REQUEST_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        else:
            body = json.dumps(self.server.handle_rpc_request(self.rfile.read(int(content_length)))).encode()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log. Clients report their failures."""


@contextlib.contextmanager
def serve_json_rpc(methods: RpcMethods, port: int) -> Iterator[str]:
    """Serve `methods`, one call at a time, and yield the URL. Raises ChainError if `port` is unavailable."""
    try:
        server = _JsonRpcServer(methods, port)
    except (OSError, OverflowError) as error:
        raise ChainError(
            f"The embedded chain cannot listen on {LOOPBACK_HOST}:{port}: {error}. "
            "Choose another port, or stop the program that uses it."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), name="chain", daemon=True).start()
        try:
            yield f"http://{LOOPBACK_HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()
            # Keep-alive connections would otherwise still be served.
            for connection in server.connections.copy():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
