"""A real agent process with a real Mosquitto broker, and a fake gateway that the test controls."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import override

import grpc
import msgspec

from chain.cid import compute_cid
from chain.records.certificate import Head
from edge_agent.settings import AgentSettings, InferenceSettings
from fog_gateway.membership.certificate_authority import CertificateAuthority
from models.aggregation import update_file
from models.weights import Weights
from tests.support import fixtures, services
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.rpc import gateway_pb2 as pb
from wire.rpc.gateway_pb2_grpc import GatewayServicer, add_GatewayServicer_to_server
from wire.settings import loader
from wire.settings.sections import BrokerSettings, GatewayEndpoint
from wire.tls import NodeIdentity, load_server_credentials


@cache
def _train_model():
    return fixtures.GENESIS_MODEL.apply_update(
        update_file.decode_update(fixtures.train_update(), fixtures.GENESIS_MODEL.spec)
    )


def make_model_bytes(round):
    """Return a serialized model that separates the three classes and is different for each `round`."""
    model = _train_model()
    offsets = {name: tensor * 0 for name, tensor in model.weights.tensors.items()}
    offsets["output_bias"] += round % 1021 / 1024
    return model.apply_update(Weights(offsets, model.weights.buckets)).to_bytes()


def make_head(round, serialized_model, epoch=1):
    manifest_cids = (compute_cid(b"%d" % round_number) for round_number in (round - 1, round))
    return Head(epoch, round, *manifest_cids, compute_cid(serialized_model), fixtures.GATEWAY_KEYS[0].address)


class FakeGateway(GatewayServicer):
    def __init__(self):
        self.view = None
        self.view_changed = threading.Condition()
        self.blocks = {}  # CID -> bytes, or a function that takes the gRPC context and returns bytes

    def publish_round(
        self, round, keys=fixtures.GATEWAY_KEYS[:2], transform_block=None, roster=None, newest_roster=None
    ):
        model_bytes, roster = make_model_bytes(round), roster or fixtures.make_roster()
        self.blocks[compute_cid(model_bytes)] = model_bytes if transform_block is None else transform_block(model_bytes)
        self.set_view(
            fixtures.make_certificate(make_head(round, model_bytes, roster.epoch), keys), roster, newest_roster
        )
        return compute_cid(model_bytes)

    def set_view(self, certificate, roster, newest_roster=None):
        encode = msgspec.json.encode
        with self.view_changed:
            self.view = pb.View(
                certificate=encode(certificate),
                roster=encode(roster),
                newest_roster=newest_roster and encode(newest_roster),
            )
            self.view_changed.notify_all()

    @override
    def Watch(self, request, context):
        last_view = None
        while context.is_active():
            with self.view_changed:
                if not self.view_changed.wait_for(lambda last_view=last_view: self.view is not last_view, 0.1):
                    continue
                last_view = self.view
            yield last_view

    @override
    def Fetch(self, request, context):
        block = self.blocks[request.cid]
        return pb.Content(data=block(context) if callable(block) else block)


class AgentHarness:
    def __init__(self, directory, stack):
        authority = CertificateAuthority.create_self_signed()
        self.gateway = FakeGateway()
        self.server = grpc.server(ThreadPoolExecutor(8))
        add_GatewayServicer_to_server(self.gateway, self.server)
        credentials = load_server_credentials(
            authority.issue_node_credentials(NodeIdentity.for_gateway("site"), directory / "gateway")
        )
        port = self.server.add_secure_port("127.0.0.1:0", credentials)
        self.server.start()
        stack.callback(self.server.stop, None)

        self.directory, self.broker_stack = directory, stack.enter_context(ExitStack())
        self.broker = BrokerSettings(host="127.0.0.1", port=self.start_broker(None))
        self.alerts, self.status = [], {}
        subscriptions = [topics.format_alerts_topic("site", "+"), topics.format_status_topic("site", "+")]
        self.mqtt = stack.enter_context(
            MqttConnection(self.broker, "test", subscriptions, self._record_message, persistent_session=True)
        )
        self.settings_path = directory / "agent.toml"
        self._agent_settings = AgentSettings(
            name="pi",
            state=directory / "state",
            anchor=fixtures.ANCHOR,
            tls=authority.issue_node_credentials(NodeIdentity("agent", "pi", "site"), directory / "agent"),
            gateway=GatewayEndpoint(name="site", dial=f"127.0.0.1:{port}"),
            broker=self.broker,
        )

    def update_settings(self, **changes):
        self._agent_settings = msgspec.structs.replace(self._agent_settings, **changes)

    def start_broker(self, port):
        return self.broker_stack.enter_context(services.run_mosquitto(self.directory / "broker", port))

    @contextmanager
    def run_agent(self, env=None, **inference):
        """Yield the agent's process once it listens, and store its earlier output in `startup_output`."""
        settings = msgspec.structs.replace(self._agent_settings, inference=InferenceSettings(**inference))
        self.settings_path.write_bytes(loader.encode_settings(settings))
        with start_command("agent", self.settings_path, env=env) as process:
            self.startup_output = read_until(process, '"listening"')
            yield process

    def publish_rows(self, payload):
        self.mqtt.publish_message(topics.format_rows_topic("site", "probe"), payload).wait_for_publish(30)

    def wait_until_scored(self, row_count):
        wait_until(lambda: self.status.get("scored", 0) >= row_count)

    def _record_message(self, topic, payload):
        if "/alerts/" in topic:
            self.alerts.append(json.loads(payload)["blockhfl"])
        else:
            self.status = json.loads(payload)


@contextmanager
def open_agent_harness(directory):
    with ExitStack() as stack:
        yield AgentHarness(directory, stack)
