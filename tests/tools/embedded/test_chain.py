import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from chain.errors import ChainError, UnreachableError
from tests.support.signed_records import deploy_registry
from tests.support.stub_http_server import run_stub_server
from tools.embedded.chain import serve_chain
from tools.embedded.json_rpc_server import MAX_REQUEST_BYTES

BLOCK_NUMBER_REQUEST = b'{"id": 1, "method": "eth_blockNumber"}'


def send_post(url, body, headers=()):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    try:
        connection.request("POST", "/", body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def test_browser_and_oversized_requests_are_rejected():
    with serve_chain() as url:
        assert send_post(url, BLOCK_NUMBER_REQUEST)[0] == 200
        assert send_post(url, BLOCK_NUMBER_REQUEST, {"Origin": "null"})[0] == 403
        assert send_post(url, b"", {"Content-Length": str(MAX_REQUEST_BYTES + 1)})[0] == 413
        assert send_post(url, b"", {"Content-Length": "-1"})[0] == 411


def test_invalid_requests_return_errors_without_stopping_the_chain():
    bad_transaction = b'{"method": "eth_sendRawTransaction", "params": ["0x01"]}'
    with serve_chain() as url:
        for body in (b"", b"[]", b'{"method": "evm_mine"}', b'{"method": "eth_call"}', bad_transaction):
            assert "error" in json.loads(send_post(url, body)[1])
        assert deploy_registry(url).get_head_round() == 0


def test_port_in_use_is_reported():
    with serve_chain() as url, pytest.raises(ChainError, match="Choose another port"), serve_chain(urlsplit(url).port):
        pass


def test_chains_are_independent_and_unreachable_after_stop():
    with serve_chain() as other_url:
        with serve_chain() as url:
            registry = deploy_registry(url)
        assert json.loads(send_post(other_url, BLOCK_NUMBER_REQUEST)[1])["result"] == "0x0"
        with pytest.raises(UnreachableError):
            registry.get_head_round()


def test_proxy_is_not_used_for_loopback(monkeypatch):
    with run_stub_server(list, status=502) as proxy, serve_chain() as url:
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert deploy_registry(url).get_head_round() == 0
