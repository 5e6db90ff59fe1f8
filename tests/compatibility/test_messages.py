"""Messages of release 0.1.0 decode to the expected values, and the current encoders produce the same bytes."""

import json

import msgspec
import numpy as np
import pytest

from chain.records.manifest import MergeExclusion, SignedInput
from edge_agent.certificate_renewal import CertificateRenewer
from edge_agent.detection.column_mapper import ColumnMapper
from fog_gateway.membership.certificate_authority import get_tls_paths
from fog_gateway.rounds import messages
from fog_gateway.rounds.messages import Attestation, CommitNotification, InputOffer, MissingUpdatesRequest, Proposal
from models.schema import Feature, Schema
from tests.compatibility.fixtures import assert_values_preserved, copy_fixture, read_bytes, read_json
from wire.messages import batch, events
from wire.messages.alerts import Alert
from wire.messages.events import CommittedEvent, FailedEvent, InstalledEvent, ListeningEvent, TrainedEvent
from wire.messages.packets import PACKET_DTYPE
from wire.messages.status import StatusMessage
from wire.messages.verdicts import VerdictRequest, VerdictResponse
from wire.mqtt import topics
from wire.protocol import METADATA_KEY, PROTOCOL_VERSION
from wire.rpc import gateway_pb2

MANIFEST_CID = "bafkreiafwov7ev42l23gia6npc7fk76ymbrtuh7cca6hmqqdbxx6gldfp4"
UPDATE_CID = "bafkreibjg4at6imbqedanmvhtgyfxwrijhz6g2ncbgbkie4pbyfflgcm4q"
ADDRESS = "0x" + "ab" * 20
SIGNATURE = bytes(range(65))
TIMESTAMP = 1_700_000_000.5
SIGNED_INPUT = SignedInput(
    ADDRESS, 3, MANIFEST_CID, UPDATE_CID, 2, SIGNATURE, (MergeExclusion("pi", "harms-parent"),), 1
)

PEER_MESSAGES = {
    "status": messages.RoundStatus(3, (ADDRESS,), True),
    "offer": InputOffer(3, SIGNED_INPUT, b"update"),
    "proposal": Proposal(3, b"manifest", (b"update",)),
    "lack": MissingUpdatesRequest(3, MANIFEST_CID, (UPDATE_CID,)),
    "attestation": Attestation(3, MANIFEST_CID, SIGNATURE),
    "landed": CommitNotification(3),
}
GRPC_FIELDS = {
    "WatchRequest": {},
    "View": {
        "certificate": b"certificate",
        "roster": b"roster",
        "accepting": True,
        "open": True,
        "newest_roster": b"new",
    },
    "Update": {"round": 3, "parent": "parent", "data": b"update"},
    "FetchRequest": {"cid": "cid"},
    "Content": {"data": b"content"},
    "Received": {},
    "HelloRequest": {},
    "Greeting": {"time": TIMESTAMP},
    "Listing": {"serial": 4, "data": b"directory"},
}
EVENTS = {
    "listening": ListeningEvent(node="pi", time=TIMESTAMP),
    "trained": TrainedEvent(3, 500, 0.25, 4096, node="pi", time=TIMESTAMP),
    "failed": FailedEvent(3, "disk full", node="pi", time=TIMESTAMP),
    "committed": CommittedEvent(3, "0x1234", 90000, 0.5, node="pi", time=TIMESTAMP),
    "installed": InstalledEvent(3, "cid", node="pi", time=TIMESTAMP),
}
VERDICT_MESSAGES = {
    "request": VerdictRequest("abc-123", TIMESTAMP, "correct", "Scanning"),
    "answer": VerdictResponse("abc-123", TIMESTAMP, True, "Label 1"),
}
BATCH_VALUES = [[60, 0.5], [1500, -2]]
PACKET_FIELDS = {
    "time": [1_700_000_000_000_000_001, 1_700_000_000_000_000_002],
    "source": [[0] * 10 + [255, 255, 192, 0, 2, 66]] * 2,
    "destination": [[0x20, 0x01, 0x0D, 0xB8] + [0] * 11 + [3]] * 2,
    "source_port": [40000] * 2,
    "destination_port": [1883] * 2,
    "ether_type": [0x0800] * 2,
    "protocol": [6] * 2,
    "source_mac": [[2, 0, 0, 0, 0, 66, 0, 0]] * 2,
}


@pytest.mark.parametrize("tag", PEER_MESSAGES)
def test_peer_message_matches_golden_bytes(tag):
    golden = read_bytes(f"peer/{tag}.bin")
    assert messages.decode_message(golden) == PEER_MESSAGES[tag]
    assert messages.encode_message(PEER_MESSAGES[tag]) == golden


@pytest.mark.parametrize("name", GRPC_FIELDS)
def test_grpc_message_matches_golden_bytes(name):
    golden, message_type = read_bytes(f"grpc/{name}.bin"), getattr(gateway_pb2, name)
    decoded = message_type.FromString(golden)
    assert {field.name: value for field, value in decoded.ListFields()} == GRPC_FIELDS[name]
    assert message_type(**GRPC_FIELDS[name]).SerializeToString() == golden


@pytest.mark.parametrize("tag", EVENTS)
def test_stdout_event_matches_golden_json(tag, capfd):
    assert events.parse_event(read_bytes(f"events/{tag}.json")) == EVENTS[tag]
    events.emit_event(EVENTS[tag])
    assert_values_preserved(read_json(f"events/{tag}.json"), json.loads(capfd.readouterr().out))


@pytest.mark.parametrize("name", VERDICT_MESSAGES)
def test_verdict_message_matches_golden_bytes(name):
    golden, expected = read_bytes(f"mqtt/verdict_{name}.json"), VERDICT_MESSAGES[name]
    assert msgspec.json.decode(golden, type=type(expected)) == expected
    assert msgspec.json.encode(expected) == golden


def test_batch_without_packet_records_matches_golden_bytes():
    golden = read_bytes("mqtt/batch.bin")
    decoded = batch.decode_rows(golden)
    assert (decoded.stream, decoded.first, decoded.columns) == (7, 300, ("size", "rate"))
    assert (decoded.values.tolist(), decoded.packets) == (BATCH_VALUES, None)
    assert batch.encode_batch(7, 300, ["size", "rate"], np.array(BATCH_VALUES, np.float32)) == golden


def test_batch_with_packet_records_matches_golden_bytes():
    golden = read_bytes("mqtt/batch_with_packets.bin")
    decoded = batch.decode_rows(golden)
    assert decoded.values.tolist() == BATCH_VALUES
    assert {name: decoded.packets[name].tolist() for name in PACKET_FIELDS} == PACKET_FIELDS
    records = np.zeros(2, PACKET_DTYPE)
    for name, values in PACKET_FIELDS.items():
        records[name] = values
    assert batch.encode_batch(7, 300, ["size", "rate"], np.array(BATCH_VALUES, np.float32), records) == golden


def test_json_row_maps_to_model_columns():
    schema = Schema((Feature("tcp.len"), Feature("udp.len"), Feature("tcp.flags")), ("A", "B"), ("A",))
    assert ColumnMapper(schema).convert_json_row(batch.decode_rows(read_bytes("mqtt/row.json"))) == [0, 0, 2]


def test_alert_decodes_and_encodes_every_field():
    alert = msgspec.json.decode(read_bytes("mqtt/alert.json"), type=Alert)
    assert (alert.host, alert.src_ip, alert.dest_ip) == ("pi", "192.168.1.66", "192.168.1.3")
    assert (alert.blockhfl.attack, alert.blockhfl.state, alert.blockhfl.sensor) == ("Scanning", "new", "door")
    assert_values_preserved(read_json("mqtt/alert.json"), json.loads(msgspec.json.encode(alert)))


def test_agent_status_decodes():
    status = msgspec.json.decode(read_bytes("mqtt/agent_status.json"), type=StatusMessage)
    assert (status.role, status.online, status.protocol, status.scored) == ("agent", True, 1, 480)
    assert status.accepts_labels
    assert [(response.applied, response.detail) for response in status.verdicts] == [
        (True, "Label 1: 60 rows of Scanning")
    ]


def test_sensor_status_decodes():
    status = msgspec.json.decode(read_bytes("mqtt/sensor_status.json"), type=StatusMessage)
    assert (status.role, status.online, status.protocol, status.published) == ("sensor", True, 1, 480)


def test_certificate_renewal_is_installed(tmp_path):
    tls = get_tls_paths(copy_fixture("owner/kits/pi", tmp_path))
    payload = read_bytes("mqtt/renewal.pem")
    assert tls.certificate.read_bytes() != payload
    CertificateRenewer(tls).install_certificate(payload)
    assert tls.certificate.read_bytes() == payload


def test_topics_and_protocol_version_are_unchanged():
    builders = (
        topics.format_rows_topic,
        topics.format_alerts_topic,
        topics.format_status_topic,
        topics.format_labels_topic,
        topics.format_certificate_topic,
    )
    assert [build("north", "pi") for build in builders] == [
        f"blockhfl/north/{kind}/pi" for kind in ("rows", "alerts", "status", "labels", "certificates")
    ]
    assert (METADATA_KEY, PROTOCOL_VERSION) == ("blockhfl-protocol", 1)
