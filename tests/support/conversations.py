"""Builds rows with the columns that the conversation baseline reads, and feeds them to a baseline."""

import math
from ipaddress import ip_address

import numpy as np

from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import AppProtocol, IcsOperation
from tests.support import fixtures
from tests.support.row_batches import FEATURES_BY_CLASS
from wire.messages.annotations import Annotation
from wire.messages.packets import ETHER_TYPE_ARP, PACKET_DTYPE, pack_address

HMI, PLC, LAPTOP, CLOUD = "10.1.0.10", "10.1.0.5", "10.1.0.66", "203.0.113.7"
ROUTER_MAC = "02:00:00:00:00:01"
LEARNING_SECONDS = 1000
TCP, UDP, SYN, SYN_ACK, ACK, RST_ACK = 6, 17, 0x02, 0x12, 0x10, 0x14
EXTRA_COLUMNS = ("tcp.flags", "ip.ttl", "eth.dst.ig", "app.protocol", "ics.operation", "ics.function", "flow.role")


def make_packet(source, destination, source_port=0, destination_port=0, protocol=TCP, mac=None, **options):
    """Return one row. A host's default MAC address follows from its address; CLOUD's network is behind the router."""
    is_external = source.startswith("203.0.")
    default_mac = ROUTER_MAC if is_external else "02:00:" + ip_address(source).packed[-4:].hex(":")
    packets = np.zeros(1, PACKET_DTYPE)
    for field, address in (("source", source), ("destination", destination)):
        packets[field] = list(pack_address(address))
    packets["source_port"], packets["destination_port"], packets["protocol"] = source_port, destination_port, protocol
    packets["source_mac"][0, :6] = list(bytes.fromhex((mac or default_mac).replace(":", "")))
    packets["ether_type"] = 0x0800 if protocol else ETHER_TYPE_ARP
    annotations = [Annotation(0, *options.pop("annotation"))] if "annotation" in options else []
    features = FEATURES_BY_CLASS[options.pop("class_name", "Normal")]
    cells = {"ip_ttl": 52 if is_external else 64, "tcp_flags": ACK * (protocol == TCP)} | options
    values = [*features, *(cells.pop(name.replace(".", "_"), 0) for name in EXTRA_COLUMNS)]
    assert not cells
    return RowBatch((*fixtures.SCHEMA.feature_names, *EXTRA_COLUMNS), np.float32([values]), packets, annotations)


def make_connection(client, server, port, client_port=40000, **client_options):
    return [
        make_packet(client, server, client_port, port, tcp_flags=SYN, **client_options),
        make_packet(server, client, port, client_port, tcp_flags=SYN_ACK),
        make_packet(client, server, client_port, port, **client_options),
        make_packet(server, client, port, client_port),
    ]


def make_modbus_request(client, server, function, **options):
    operation = IcsOperation.READ if function <= 4 else IcsOperation.WRITE
    columns = {"app_protocol": AppProtocol.MODBUS, "ics_operation": operation, "ics_function": function}
    return make_packet(client, server, 40000, 502, **columns, **options)


def make_poll(client=HMI, **options):
    return [*make_connection(client, PLC, 502, **options), make_modbus_request(client, PLC, 3, **options)]


def join_packets(packets, start_seconds):
    rows = RowBatch.from_batches(packets)
    rows.packets["time"] = (start_seconds + 0.001 * np.arange(len(rows))) * 1e9
    return rows


class BaselineDriver:
    """Feeds packets to a baseline. A row of any class but Normal counts as flagged."""

    def __init__(self, **options):
        self.baseline = ConversationBaseline(LEARNING_SECONDS, **options)
        self.seconds = 1_800_000_000

    def send_packets(self, *packets, delay_seconds=20):
        """Return the descriptions of the new conversations in `packets`."""
        self.seconds += delay_seconds
        rows = join_packets(list(packets), self.seconds)
        is_normal = (rows.values[:, :3] == FEATURES_BY_CLASS["Normal"]).all(axis=1)
        self.baseline.add_rows("probe", rows, np.where(is_normal, np.nan, 1).astype(np.float32))
        findings = self.baseline.collect_findings(math.inf)
        return [finding.conversation.description for finding in findings if not finding.conversation.is_reported]

    def learn_packets(self, *packets):
        """Send `packets`, and let the learning period of their devices pass."""
        assert self.send_packets(*packets) == []
        self.seconds += LEARNING_SECONDS
