"""DNS messages with any record type, and names under reserved top-level domains."""

import struct
from collections.abc import Sequence

from tools.traffic.builder import TrafficBuilder
from tools.traffic.headers import Host

A, NS, CNAME, NULL, PTR, MX, TXT, KEY, AAAA, SRV, DNSKEY, HTTPS = 1, 2, 5, 10, 12, 15, 16, 25, 28, 33, 48, 65
PRIVATE = 65399
NXDOMAIN = 3
_EDNS_RECORD = struct.pack(">BHHIH", 0, 41, 4096, 0, 0)
_NAME_PREFIXES = {NS: b"", CNAME: b"", PTR: b"", MX: b"\x00\x0a", SRV: struct.pack(">3H", 10, 10, 5060)}


def sample_domain(builder: TrafficBuilder) -> str:
    return f"{builder.sample_word(2, 14)}.{builder.rng.choice(('example', 'test'))}"


def split_labels(text: str, label_length: int) -> str:
    return ".".join(text[start : start + label_length] for start in range(0, len(text), label_length))


def encode_name(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name.encode("latin-1").split(b".")) + b"\x00"


def encode_strings(text: bytes) -> bytes:
    """Return `text` as the character strings of a TXT record."""
    chunks = (text[start : start + 255] for start in range(0, len(text), 255))
    return b"".join(bytes([len(chunk)]) + chunk for chunk in chunks)


def sample_record(builder: TrafficBuilder, record_type: int, size_bytes: int = 16) -> bytes:
    """Return RDATA for `record_type`, with about `size_bytes` of content if the type has a variable length."""
    rng = builder.rng
    if record_type in (A, AAAA):
        return builder.sample_remote_host(record_type == AAAA).address
    if record_type in _NAME_PREFIXES:
        text = rng.randbytes(min(size_bytes, 220) // 2 + 1).hex()
        return _NAME_PREFIXES[record_type] + encode_name(split_labels(text, 57) + ".example")
    if record_type == TXT:
        return encode_strings(rng.randbytes(size_bytes // 2 + 1).hex().encode())
    if record_type == HTTPS:
        return b"\x00\x01\x00\x00\x01\x00\x03\x02h2"
    return b"\x01\x00\x03\x08" * (record_type in (KEY, DNSKEY)) + rng.randbytes(size_bytes)


def build_exchange(
    query_id: int, name: str, record_type: int, records: Sequence[bytes], response_code: int = 0, edns: bool = False
) -> tuple[bytes, bytes]:
    """Return a query for `name`, and a response with one answer for each RDATA in `records`."""
    question, additional = encode_name(name) + struct.pack(">HH", record_type, 1), _EDNS_RECORD * edns
    answers = b"".join(struct.pack(">HHHIH", 0xC00C, record_type, 1, 60, len(data)) + data for data in records)
    response_header = struct.pack(">6H", query_id, 0x8180 | response_code, 1, len(records), 0, edns)
    return (
        struct.pack(">6H", query_id, 0x0100, 1, 0, 0, edns) + question + additional,
        response_header + question + answers + additional,
    )


def add_lookup(
    builder: TrafficBuilder, time: float, hosts: tuple[Host, Host], name: str, record_type: int = A, exists: bool = True
) -> None:
    """Add a query from `hosts[0]` to `hosts[1]` and its response, which is NXDOMAIN unless `exists`."""
    record_count = builder.sample_count(1, 4) * exists
    records = [sample_record(builder, record_type, builder.sample_count(8, 90)) for _ in range(record_count)]
    query_id, response_code = builder.rng.getrandbits(16), 0 if exists else NXDOMAIN
    exchange = build_exchange(query_id, name, record_type, records, response_code, builder.sample_bernoulli(0.3))
    builder.add_udp_exchange(time, *hosts, 53, *exchange)
