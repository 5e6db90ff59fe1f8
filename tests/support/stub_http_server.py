"""A loopback HTTP server whose response body and status a test controls."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def run_stub_server(generate_chunks, status=200):
    """Yield the URL of a server that responds to every POST with `status` and the chunks from `generate_chunks()`."""

    class StubRequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            with suppress(OSError):
                for chunk in generate_chunks():
                    self.wfile.write(chunk)

    with ThreadingHTTPServer(("127.0.0.1", 0), StubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def reserve_closed_port():
    """Yield a bound loopback port that refuses connections."""
    with ThreadingHTTPServer(("127.0.0.1", 0), None, bind_and_activate=False) as server:
        server.server_bind()
        yield server.server_port


def generate_slow_chunks():
    while True:
        yield b"x"
        time.sleep(0.05)
