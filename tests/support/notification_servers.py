"""Webhook, SMTP and syslog servers on loopback. Each appends what it receives to a list."""

import email
import email.policy
import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller

from tools.embedded.ports import LOOPBACK_HOST


class _ReusableTcpServer(socketserver.TCPServer):
    allow_reuse_address = True
    request_queue_size = 128


@contextmanager
def _serve_in_thread(server_class, port, handler_class):
    with server_class((LOOPBACK_HOST, port), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def run_webhook_server(port, response=b"HTTP/1.0 200 OK\r\n\r\n"):
    """Yield the list of the JSON bodies that were posted."""
    messages = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.wfile.write(response)

    with _serve_in_thread(HTTPServer, port, WebhookHandler):
        yield messages


@contextmanager
def run_smtp_server(port, replies_by_recipient=None):
    """Yield the list of the parsed e-mails."""
    messages = []

    async def handle_recipient(server, session, envelope, address, options):
        if reply := (replies_by_recipient or {}).get(address):
            return reply
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_data(server, session, envelope):
        messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    controller = Controller(
        SimpleNamespace(handle_RCPT=handle_recipient, handle_DATA=handle_data),
        LOOPBACK_HOST,
        port,
        server_hostname="localhost",
        ready_timeout=60,
    )
    controller.start()
    try:
        yield messages
    finally:
        controller.stop()


@contextmanager
def run_udp_syslog_server(port):
    """Yield the list of the datagrams, as text."""
    messages = []

    class DatagramHandler(socketserver.BaseRequestHandler):
        def handle(self):
            messages.append(self.request[0].decode())

    with _serve_in_thread(socketserver.UDPServer, port, DatagramHandler):
        yield messages


@contextmanager
def run_tcp_syslog_server(port):
    """Yield the list of the lines."""
    messages = []

    class LineHandler(socketserver.StreamRequestHandler):
        def handle(self):
            messages.extend(line.decode().removesuffix("\n") for line in self.rfile.readlines())

    with _serve_in_thread(_ReusableTcpServer, port, LineHandler):
        yield messages
