"""A loopback JSON-RPC proxy that adds the limits and faults of production nodes to a development node."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from chain.ethereum import abi
from chain.ethereum.rpc_client import decode_hex
from chain.http_client import BoundedHttpClient

STATE_CALL = f"0x{abi.encode_call('state').hex()}"


def make_rpc_error(message, status=200):
    return status, {"error": {"code": -32005, "message": message}}


class RpcProxy:
    def __init__(self, node_url):
        self._http_client = BoundedHttpClient(node_url, 30)
        self._random = random.Random(0)
        self.url = ""
        # The node's block N appears as block N * block_scale, since mining 100,000 blocks takes anvil minutes.
        self.block_scale = 1
        self.max_block_range = None
        self.range_error_status = 200
        self.has_historical_state = True
        self.rate_limit_probability = 0
        self.intercept_request = lambda request: None  # returns (status, body) to replace the node's response
        self.methods = []

    def forward_request(self, request):
        status, body = self._http_client.send_post("", 1 << 24, json=request)
        return status, json.loads(body)

    def handle_request(self, request):
        if self._random.random() < self.rate_limit_probability:
            return 429, "Too Many Requests"
        method, params = request["method"], request["params"]
        self.methods.append(method)
        if method == "eth_getLogs" and self.max_block_range:
            block_count = int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) + 1
            if block_count > self.max_block_range:
                return make_rpc_error("Requested range exceeds maximum range limit", self.range_error_status)
        if method == "eth_call" and params[1] != "latest" and not self.has_historical_state:
            return make_rpc_error("missing trie node")
        return self.intercept_request(request) or self._forward_scaled_request(request)

    def _forward_scaled_request(self, request):
        method, params, scale = request["method"], request["params"], self.block_scale
        if method == "eth_getLogs":
            from_block, to_block = -(-int(params[0]["fromBlock"], 16) // scale), int(params[0]["toBlock"], 16) // scale
            if from_block > to_block:
                return 200, {"result": []}
            params[0] |= {"fromBlock": hex(from_block), "toBlock": hex(to_block)}
        elif method == "eth_call" and params[1] != "latest":
            params[1] = hex(int(params[1], 16) // scale)
        status, body = self.forward_request(request)
        if method == "eth_getLogs":
            for log in body["result"]:
                log["blockNumber"] = hex(int(log["blockNumber"], 16) * scale)
        elif method == "eth_call" and params[0]["data"] == STATE_CALL and body.get("result", "0x") != "0x":
            values = abi.decode_return_values("state", decode_hex(body["result"]))
            body["result"] = body["result"][: -3 * 64] + "".join(f"{block * scale:064x}" for block in values[-3:])
        return status, body


@contextmanager
def run_rpc_proxy(node_url):
    proxy = RpcProxy(node_url)

    class ProxyRequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = proxy.handle_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        proxy.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield proxy
        finally:
            server.shutdown()
