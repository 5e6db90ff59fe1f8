import math
import random
from collections import Counter

import pytest

from edge_agent.sensor.content.annotation_log import MAX_SOURCE_RATE
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from tests.edge_agent.sensor.tshark_oracle import run_tshark
from tests.support.content_samples import DHCP_FRAMES, MDNS_FRAME, ExtractedRows, build_dns_response, build_udp_frame
from tests.support.environment import require_shared_data
from tests.support.packet_builders import build_dns_message

NAME = b"example.org"
QUERY = build_udp_frame(build_dns_message(7, NAME))


def build_response(*addresses, transaction_id=7, flags=0x8180):
    return build_udp_frame(build_dns_response(transaction_id, NAME, *addresses, flags=flags), is_response=True)


@pytest.mark.parametrize(
    ("name", "subdomain_length"),
    [
        (b"example.org", 0),
        (b"a.bc.example.org", 4),
        (b"example.co.uk", 0),
        (b"www.Example.COM.au", 3),
        (b"www.example.de", 3),
        (b"200.100.168.192.in-addr.arpa", 0),
        (b"a." * 32 + b"ip6.arpa", 0),
        (b"x" * 40 + b".in-addr.arpa", 40),
        (b"dnscat." + b"0f" * 20, 47),
    ],
)
def test_subdomain_excludes_the_registered_domain(name, subdomain_length):
    rows = ExtractedRows([build_udp_frame(build_dns_message(1, name), port=5300)])
    assert rows.get_column("dns.subdomain_len") == [subdomain_length]


def test_random_labels_are_measured_exactly():
    rng, frames, expected = random.Random(0), [], []
    for _ in range(300):
        labels = [rng.randbytes(rng.randint(3, 63)) for _ in range(rng.randint(1, 3))]
        question = b"".join(bytes([len(label)]) + label for label in (*labels, b"ab", b"org"))
        message = build_dns_message(1, b"", query_type=rng.randrange(65536))
        frames.append(build_udp_frame(message[:12] + question + message[12:]))
        subdomain = b".".join(labels).lower()
        entropy = -sum(count * math.log2(count / len(subdomain)) for count in Counter(subdomain).values()) / len(
            subdomain
        )
        expected.append((max(map(len, labels)), len(subdomain), 10 * entropy))
    rows = ExtractedRows(frames)
    for name, values in zip(
        ("dns.label_len", "dns.subdomain_len", "dns.entropy"), zip(*expected, strict=True), strict=True
    ):
        assert rows.get_column(name) == pytest.approx(values, abs=0.501)
    assert rows.texts and all(text.isprintable() for text in rows.texts)


def test_label_and_response_lengths_match_tshark():
    path = require_shared_data("corpus/tunnel/tunnel-dnscat2-txt.pcap")
    columns = [FEATURE_NAMES.index(name) for name in ("dns.label_len", "dns.response_len")]
    actual = [row for block in read_capture(path) for row in block.features[:, columns].tolist()]
    expected = [
        [max(map(len, name.split("."))), (int(length) - 8) * (flag in ("1", "True"))]
        for name, flag, length in run_tshark(path, ["dns.qry.name", "dns.flags.response", "udp.length"], "-c", "1000")
    ]
    assert actual[:1000] == expected


@pytest.mark.parametrize(
    ("frames", "unsolicited", "conflict"),
    [
        ([QUERY, build_response("192.0.2.7")], [], []),
        ([QUERY, build_response("192.0.2.7", "192.0.2.8"), build_response("192.0.2.8")], [], []),
        ([QUERY, build_response("192.0.2.7"), QUERY, build_response("192.0.2.8")], [], []),
        ([QUERY, build_response("192.0.2.7"), build_response("192.0.2.8")], [], [1]),
        ([QUERY, build_response("192.0.2.7"), build_response(flags=0x8183)], [], [1]),
        ([build_response("192.0.2.7")] * 2, [1, 1], []),
        ([QUERY, build_response("192.0.2.7", transaction_id=8)], [2], []),
    ],
)
def test_responses_are_matched_with_queries(frames, unsolicited, conflict):
    rows = ExtractedRows(frames)
    assert (rows["dns.unsolicited"], rows["dns.conflict"]) == (unsolicited, conflict)


def test_annotations_skip_repeats_and_are_rate_limited():
    rows = ExtractedRows(
        [build_udp_frame(build_dns_message(1, b"%d.example.org" % (index // 2))) for index in range(60)]
    )
    assert rows.texts == [f"{index}.example.org" for index in range(MAX_SOURCE_RATE)]


def test_host_names_and_leases_are_annotated():
    rows = ExtractedRows([*DHCP_FRAMES, MDNS_FRAME])
    assert rows.texts == ["02:00:00:00:00:01 camera", "02:00:00:00:00:01 192.0.2.1 3600", "lamp.local"]
