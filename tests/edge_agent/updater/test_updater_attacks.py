"""The Update Framework's attacks, on one real agent. After each, the old model still raises alerts."""

import itertools
import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import eth_abi
import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.records.certificate import Certificate
from chain.records.roster import Roster
from edge_agent.settings import DownloadLimits
from tests.support import fixtures
from tests.support.agent_harness import make_head, make_model_bytes, open_agent_harness
from tests.support.command import read_until
from tests.support.environment import wait_until
from wire.mqtt import topics

FLOOD_ROW = b'{"size": 1, "flags": 100, "rate": 1}'
LIMITS = DownloadLimits(model_bytes=1 << 20)
STOLEN_KEYS, REPLACEMENT_KEYS = fixtures.GATEWAY_KEYS[:2], fixtures.GATEWAY_KEYS[3:5]
DAY = 24 * 3600


@contextmanager
def run_chain_node(records):
    """Run a chain node that serves the certificate and roster in the list `records`, or 503 while it is empty."""

    def build_result(method, query, certificate, roster):
        head = certificate.head
        if method == "eth_call":
            abi_types = "address,uint32,uint64,uint256,uint64,uint64"
            return encode_abi(abi_types, fixtures.OWNER_KEY.address, roster.epoch, head.round + 1, 1, 2, 3)
        if query["toBlock"] == "0x2":
            data = encode_abi("uint8,address[],bytes,bytes", roster.quorum, roster.gateways, roster.signature, b"")
        else:
            fields = head.epoch, head.parent, head.manifest, head.model, head.leader
            data = encode_abi("uint32,string,string,string,address,bytes", *fields, b"".join(certificate.signatures))
        return [{"data": data, "transactionHash": "0x00", "blockNumber": query["toBlock"]}]

    def encode_abi(abi_types, *values):
        return "0x" + eth_abi.encode(abi_types.split(","), values).hex()

    class ChainNodeHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            call, current_records = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), records[:]
            self.send_response(200 if current_records else 503)
            self.end_headers()
            if current_records:
                self.wfile.write(
                    json.dumps({"result": build_result(call["method"], call["params"][0], *current_records)}).encode()
                )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ChainNodeHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class UpdaterAttackHarness:
    def __init__(self, harness, stack):
        self.harness, self.gateway, self.chain_records = harness, harness.gateway, []
        self.state_directory, self.store_directory = harness.directory / "state", harness.directory / "store"
        self.store_directory.mkdir()
        harness.update_settings(
            limits=LIMITS,
            store=str(self.store_directory),
            chain=stack.enter_context(run_chain_node(self.chain_records)),
        )
        self._agent_stack = stack.enter_context(ExitStack())
        self.process = self._agent_stack.enter_context(harness.run_agent())
        self._counter = itertools.count(1)

    def start_epoch(self):
        """Install a model of a new epoch and an unused round, so that no test depends on another."""
        index = next(self._counter)
        self.roster, self.round = fixtures.make_roster(epoch=10 * index), 10 * index % 1000
        self.cid = self.publish_round(0)
        self.assert_installs(self.cid)

    def publish_round(self, round_offset, **options):
        return self.gateway.publish_round(self.round + round_offset, **{"roster": self.roster, **options})

    def make_certificate(self, round_offset, keys=STOLEN_KEYS):
        """Return the certificate of a model whose correct bytes the gateway serves."""
        data = make_model_bytes(self.round + round_offset)
        self.gateway.blocks[compute_cid(data)] = data
        return fixtures.make_certificate(make_head(self.round + round_offset, data, self.roster.epoch), keys)

    def make_revoking_roster(self):
        addresses = [key.address for key in (fixtures.GATEWAY_KEYS[0], *REPLACEMENT_KEYS)]
        return Roster.create_signed(fixtures.ANCHOR, fixtures.OWNER_KEY, self.roster.epoch + 1, addresses)

    @contextmanager
    def restart_agent(self):
        self._agent_stack.close()
        wait_until(lambda: self.harness.status.get("online") is False)
        yield
        self.process = self._agent_stack.enter_context(self.harness.run_agent())
        wait_until(lambda: self.harness.status["online"])

    def get_detecting_cid(self):
        sensor = f"probe-{next(self._counter)}"
        self.harness.mqtt.publish_message(topics.format_rows_topic("site", sensor), FLOOD_ROW)
        alert = wait_until(lambda: [alert for alert in self.harness.alerts if alert["sensor"] == sensor])[0]
        assert alert["class"] == "Flood"
        return alert["cid"]

    def assert_rejects(self, reason):
        read_until(self.process, reason)
        assert self.get_detecting_cid() == self.cid

    def assert_installs(self, cid):
        read_until(self.process, f'"cid":"{cid}"')
        assert self.get_detecting_cid() == cid


@pytest.fixture(scope="module")
def shared_device(tmp_path_factory):
    with open_agent_harness(tmp_path_factory.mktemp("device")) as harness, ExitStack() as stack:
        yield UpdaterAttackHarness(harness, stack)


@pytest.fixture
def device(shared_device):
    shared_device.start_epoch()
    yield shared_device
    shared_device.chain_records.clear()


def flip_last_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def test_wrong_model_bytes_are_rejected(device):
    device.publish_round(1, transform_block=flip_last_bit)
    device.assert_rejects("hash mismatch")


def test_too_few_signatures_are_rejected(device):
    device.publish_round(1, keys=STOLEN_KEYS[:1])
    device.assert_rejects("too few signatures")


def test_endless_data_is_rejected(device):
    device.publish_round(1, transform_block=lambda data: data + bytes(8 * LIMITS.model_bytes))
    device.assert_rejects("larger than max")
    device.gateway.set_view(Certificate(device.make_certificate(2).head, (bytes(65),) * 1000), device.roster)
    device.assert_rejects("Cannot decode a certificate")


def test_slow_retrieval_times_out(device):
    """Only this test has a short timeout, which a loaded machine could exceed in the others."""

    def stall_call(context):
        call_ended = threading.Event()
        if context.add_callback(call_ended.set):
            call_ended.wait(60)

    with device.restart_agent():
        device.harness.update_settings(limits=replace(LIMITS, fetch_seconds=1))
    device.publish_round(1, transform_block=lambda data: stall_call)
    device.assert_rejects("took more than 1 s")
    device.assert_installs(device.publish_round(2))
    with device.restart_agent():
        device.harness.update_settings(limits=LIMITS)


def test_rollback_is_rejected(device):
    device.publish_round(-1)
    device.assert_rejects("no newer")
    device.publish_round(1, roster=fixtures.make_roster(epoch=device.roster.epoch - 1))
    device.assert_rejects("no newer")
    with device.restart_agent():
        pass
    device.publish_round(-2)
    device.assert_rejects(f"Round {device.round - 2} of epoch {device.roster.epoch} is no newer")


def test_fast_forward_is_rejected_or_reset_by_a_new_roster(device):
    max_offset = 2**63 - 1 - device.round
    device.publish_round(max_offset, keys=STOLEN_KEYS[:1])
    device.assert_rejects("too few signatures")
    max_epoch_roster = Roster.create_signed(fixtures.ANCHOR, STOLEN_KEYS[0], 2**32 - 1, device.roster.gateways)
    device.publish_round(1, roster=max_epoch_roster)
    device.assert_rejects("not signed by the owner")
    # A stolen quorum can install the last round, which none can follow. A new roster resets the round number.
    device.assert_installs(device.publish_round(max_offset))
    device.assert_installs(device.publish_round(1, keys=REPLACEMENT_KEYS, roster=device.make_revoking_roster()))


def test_freeze_is_visible_in_the_model_age(device):
    def get_model_age():
        return device.harness.status["model_age_seconds"]

    wait_until(lambda: device.harness.status["cid"] == device.cid and get_model_age() >= 1)
    with device.restart_agent():
        checkpoint = json.loads((device.state_directory / "age.json").read_text())
        (device.state_directory / "age.json").write_text(
            json.dumps(checkpoint | {"time": checkpoint["time"] - 30 * DAY})
        )
    assert 30 * DAY + 1 <= get_model_age() < 31 * DAY
    assert device.get_detecting_cid() == device.cid
    new_cid = device.publish_round(1)
    wait_until(lambda: device.harness.status["cid"] == new_cid and get_model_age() < DAY)


def test_mix_and_match_is_rejected(device):
    first, second = device.make_certificate(1), device.make_certificate(2)
    device.gateway.set_view(replace(second, head=replace(second.head, model=first.head.model)), device.roster)
    device.assert_rejects("not on the roster")
    device.gateway.set_view(first, fixtures.make_roster(epoch=device.roster.epoch - 1))
    device.assert_rejects("but the roster is of")
    device.gateway.set_view(replace(second, signatures=(first.signatures[0], second.signatures[1])), device.roster)
    device.assert_rejects("not on the roster")
    device.publish_round(2, transform_block=lambda data: make_model_bytes(device.round + 1))
    device.assert_rejects("hash mismatch")


def test_corrupt_store_falls_back_to_the_gateway(device):
    data = make_model_bytes(device.round + 1)
    (device.store_directory / compute_cid(data)).write_bytes(flip_last_bit(data))
    device.publish_round(1, transform_block=lambda data: b"")
    device.assert_rejects("malicious. The content of")
    device.assert_installs(device.publish_round(1))


def test_revoked_key_is_rejected(device):
    newest_roster = device.make_revoking_roster()
    device.publish_round(0, newest_roster=newest_roster)
    wait_until(lambda: device.harness.status["epoch"] == newest_roster.epoch)
    device.publish_round(1)
    device.assert_rejects("revoked roster")
    with device.restart_agent():
        pass
    device.publish_round(2)
    device.assert_rejects(f"Round {device.round + 2} is signed under the revoked roster")
    device.publish_round(3, roster=newest_roster)
    device.assert_rejects("not on the roster")
    device.assert_installs(device.publish_round(3, keys=REPLACEMENT_KEYS, roster=newest_roster))


@pytest.mark.slow
def test_malicious_chain_node_is_rejected(device):
    non_members = fixtures.GATEWAY_KEYS[4:7]
    forged_roster = Roster.create_signed(
        fixtures.ANCHOR,
        non_members[0],
        device.roster.epoch,
        [fixtures.GATEWAY_KEYS[0].address, *(key.address for key in non_members[1:])],
    )
    for certificate, roster, reason in [
        (device.make_certificate(1, non_members[1:]), forged_roster, "not signed by the owner"),
        (device.make_certificate(1, non_members[1:]), device.roster, "not on the roster"),
        (device.make_certificate(-1), device.roster, "no newer"),
    ]:
        device.chain_records[:] = certificate, roster
        device.assert_rejects(reason)
    valid_certificate = device.make_certificate(1)
    device.chain_records[:] = valid_certificate, device.roster
    device.assert_installs(valid_certificate.head.model)
