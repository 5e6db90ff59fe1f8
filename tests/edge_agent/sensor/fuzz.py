"""Fuzzes the capture readers and the parser. Run with NUMBA_BOUNDSCHECK=1; an argument adds seconds of fuzzing."""

import gzip
import io
import logging
import random
import sys
import time
from collections import Counter

import numpy as np
import pytest
from numba import njit

from edge_agent.sensor.capture.pcap_reader import read_frames
from edge_agent.sensor.codes import AppProtocol
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor, FrameBatch
from edge_agent.sensor.parsing.byte_readers import read_u8
from models.errors import DataError
from tests.support import content_samples, packet_builders
from tests.support.content_samples import build_request, build_tcp_frames, build_udp_frame
from wire.messages.annotations import MAX_ANNOTATION_CHARACTERS

BOUNDARY_BYTE_VALUES = (*range(7), 8, 12, 17, 44, 58, 0x0A, 0x0D, 0x20, 0x45, 0x4F, 0x60, 0x7F, 0x80, 0xC0, 0xFF)
HTTP_FRAGMENTS = r"""
    % %2 %25 %u00 %uff0e %c0%ae %e0%80 %0a \ \u \x4 & &# &#x3c; &lt; /* /*! */ -- $( ${ 0x ../ <?php +1+or+1=1+ pwd=
    """.split()  # noqa: SIM905


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randrange(5)):
        offset, mutation_draw = rng.randrange(len(data)), rng.random()
        if mutation_draw < 0.8:
            data[offset] = rng.choice(BOUNDARY_BYTE_VALUES) if mutation_draw < 0.5 else rng.randrange(256)
        else:
            data[offset : offset + rng.randrange(8)] = rng.randbytes(rng.randrange(1, 8))
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.3 else data)


def fuzz_parser(rng, iteration_count):
    """Parse each frame from a separate array, so that a read past the frame fails the bounds check."""
    extractor, packets = FeatureExtractor(include_exact_fields=True), packet_builders.build_protocol_samples()

    def extract_frame(frame, link_type, wire_length, offset=0):
        frame_fields = (offset, len(frame), wire_length, rng.getrandbits(62), link_type)
        block = extractor.extract_block(
            FrameBatch(np.frombuffer(frame, np.uint8), *([value] for value in frame_fields))
        )
        assert len(block) == 1 and np.isfinite(block.features).all()

    def randomize_source_port(packet):
        """Change a TCP packet's source port, so that the parser does not skip its payload as a retransmission."""
        return packet[:20] + rng.randbytes(2) + packet[22:] if packet[0] == 0x45 and packet[9] == 6 else packet

    for packet in packets:
        for length in range(min(len(packet), 130) + 15):
            extract_frame(
                packet_builders.build_ethernet_frame(randomize_source_port(packet))[:length], 1, len(packet) + 14
            )
    for _ in range(iteration_count):
        link_type, encapsulate = rng.choice(list(packet_builders.LINK_ENCAPSULATIONS.values()))
        frame = mutate_bytes(encapsulate(randomize_source_port(rng.choice(packets))), rng)
        extract_frame(frame, link_type, rng.choice((len(frame), 0, 2**32 - 1)), rng.choice((0,) * 30 + (-5, 9, 2**40)))


def build_content_cases(rng):
    """Return, for each content parser, a column that it fills and the frames of one mutated conversation."""

    def mutate_payload(payload):
        return mutate_bytes(payload, rng) if payload and rng.random() < 0.6 else payload

    def build_stream(*payloads, port=content_samples.UNREGISTERED_PORT):
        mutated_payloads = [
            [part for part in (payload[:split], payload[split:]) if part]
            for payload in map(mutate_payload, payloads)
            for split in [rng.choice((0, 0, rng.randrange(len(payload) + 1)))]
        ]
        frames = build_tcp_frames(*mutated_payloads, port=port, client_port=rng.randrange(1024, 65536))
        return frames[rng.choice((2, 3)) : -2]

    def mutate_frames(frames):
        return [mutate_bytes(frame, rng) for frame in frames]

    text = "".join(rng.choices(HTTP_FRAGMENTS, k=rng.choice((3, 12, 200))))
    request = rng.choice(
        (
            build_request("/a?q=" + text, header="Authorization: Basic YTpi"),
            build_request(body="password=" + text, header="Transfer-Encoding: chunked") * rng.randint(1, 2),
            content_samples.build_upload(text.encode(), rng.choice(('name="a"', 'name="a"; filename="a.php"'))),
        )
    )
    dialogue, *responses = rng.choice(list(content_samples.LOGIN_DIALOGUES.values()))
    name = b".".join(rng.choices((b"a" * 63, b"co", b"uk", b"1", b"in-addr.arpa", b"\xff\0"), k=rng.randint(1, 6)))
    query, response = (
        packet_builders.build_dns_message(1, name),
        content_samples.build_dns_response(1, name, "192.0.2.7"),
    )
    tunnelled_frame = build_udp_frame(query)
    for encapsulate in rng.choices(list(content_samples.TUNNEL_ENCAPSULATIONS.values()), k=rng.choice((1, 1, 5))):
        tunnelled_frame = encapsulate(tunnelled_frame)
    fragments = (
        packet_builders.build_ip_packet(17, build_udp_frame(query)[34:], fragment=field) for field in (0x2000, 9)
    )
    telnet_dialogue = content_samples.LOGIN_DIALOGUES[AppProtocol.TELNET][0]
    cases = {
        "http": ("http.sql_tokens", build_stream(request, b"HTTP/1.1 401 No\r\n\r\n")),
        "logins": ("app.login", build_stream(*dialogue, rng.choice(responses))),
        "telnet": (
            "telnet.shell_tokens",
            build_stream(*telnet_dialogue, b"# ", b"".join(content_samples.MIRAI_COMMANDS), port=23),
        ),
        "dns": (
            "dns.subdomain_len",
            [
                build_udp_frame(mutate_payload(query)),
                *(build_udp_frame(mutate_payload(response), is_response=True) for _ in range(2)),
                *build_stream(packet_builders.encode_length_prefixed(query), port=53),
            ],
        ),
        "mdns": ("dns.response_len", mutate_frames([content_samples.MDNS_FRAME])),
        "dhcp": (
            "app.protocol",
            [frame[:282] + mutate_bytes(frame[282:], rng) for frame in content_samples.DHCP_FRAMES],
        ),
        "tunnels": ("dns.label_len", mutate_frames([tunnelled_frame])),
        "fragments": ("ip.fragment", mutate_frames(map(packet_builders.build_ethernet_frame, fragments))),
        "neighbor discovery": ("nd.flags", mutate_frames(content_samples.NEIGHBOR_FRAMES)),
        "tcp probes": (
            "tcp.probe",
            mutate_frames([content_samples.build_probe_frame(2, b"\1\1\x08\x0a" + b"\xff" * 8)]),
        ),
    }
    for (protocol, port, _), samples in content_samples.ICS_REQUESTS.items():
        first, second = (sample[0] for sample in rng.choices(samples, k=2))
        cases[protocol.name.lower()] = "ics.operation", build_stream(first, second, second + first, port=port)
    return cases


def fuzz_content(rng, iteration_count, min_seconds):
    """Pass mutated packets to every content parser in each iteration, and print the packet counts."""
    extractor, packet_counts, parsed_counts = FeatureExtractor(), Counter(), Counter()
    deadline, timestamp_ns = time.monotonic() + min_seconds, 0
    while (iteration_count := iteration_count - 1) >= 0 or time.monotonic() < deadline:
        for parser, (column, frames) in build_content_cases(rng).items():
            for frame in frames:
                timestamp_ns += rng.randrange(10**8)
                frame_fields = ([value] for value in (0, len(frame), len(frame), timestamp_ns, 1))
                block = extractor.extract_block(FrameBatch(np.frombuffer(frame, np.uint8), *frame_fields))
                assert np.isfinite(block.features).all() and len(block.annotations) <= 1
                assert all(
                    item.text.isprintable() and len(item.text) <= MAX_ANNOTATION_CHARACTERS
                    for item in block.annotations
                )
                packet_counts[parser] += 1
                parsed_counts[parser] += bool(block.features[0, FEATURE_NAMES.index(column)])
    for parser, packet_count in packet_counts.items():
        print(f"{parser}: {packet_count:,} packets, of which {parsed_counts[parser]:,} filled its column")
        assert parsed_counts[parser], parser


def fuzz_readers(rng, iteration_count):
    frames = list(map(packet_builders.build_ethernet_frame, packet_builders.build_protocol_samples()[:4]))
    seeds = [
        packet_builders.build_pcap(frames),
        packet_builders.build_pcap(frames, byte_order=">"),
        packet_builders.build_mixed_pcapng(),
        packet_builders.build_mixed_pcapng(),
    ]
    seeds.append(gzip.compress(seeds[-1], mtime=0))
    rejected_count = 0
    for _ in range(iteration_count):
        try:
            for batch in read_frames(io.BytesIO(mutate_bytes(rng.choice(seeds), rng)), "fuzzed"):
                assert (batch.captured_lengths >= 0).all() and (
                    batch.offsets + batch.captured_lengths <= len(batch.data)
                ).all()
        except DataError:
            rejected_count += 1
    assert 0 < rejected_count < iteration_count


if __name__ == "__main__":
    with pytest.raises(IndexError):  # confirms that bounds checks are enabled
        njit(lambda data: read_u8(data, 1))(np.zeros(1, np.uint8))
    logging.disable(logging.WARNING)
    seconds = int(sys.argv[1]) if sys.argv[1:] else 0  # also the seed
    fuzz_parser(random.Random(seconds), 20_000)
    fuzz_readers(random.Random(seconds), 10_000)
    start_cpu_seconds = time.process_time()
    fuzz_content(random.Random(seconds), 300, seconds)
    print(f"CPU time of the content parsers' fuzzing: {time.process_time() - start_cpu_seconds:.0f} s")
