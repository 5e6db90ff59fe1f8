"""TLS 1.3 handshakes and records, with random bytes for ciphertext."""

import random
import struct

from tools.traffic.builder import TcpConnection


def build_record(rng: random.Random, payload_bytes: int) -> bytes:
    return struct.pack(">BHH", 23, 0x0303, payload_bytes) + rng.randbytes(payload_bytes)


def add_handshake(connection: TcpConnection, server_name: str, profile: random.Random | None = None) -> None:
    """`profile` selects the sizes of the hello and the certificates. By default they depend on the two hosts."""
    rng, profile, name = connection.builder.rng, profile or connection.create_pair_rng(), server_name.encode()
    name_extension = struct.pack(">HHHBH", 0, len(name) + 5, len(name) + 3, 0, len(name)) + name
    padding = b"\x00\x15" + _prefix_length(bytes(profile.choice((20, 100, 380, 380, 1600))))
    client_extensions = _prefix_length(name_extension + b"\x00\x2b\x00\x03\x02\x03\x04" + padding)
    client_hello = _build_hello(rng, 1, b"\x00\x04\x13\x01\x13\x02\x01\x00" + client_extensions)
    server_hello = _build_hello(rng, 2, b"\x13\x01\x00" + _prefix_length(b"\x00\x2b\x00\x02\x03\x04"))
    cipher_change = b"\x14\x03\x03\x00\x01\x01"
    certificates = build_record(rng, profile.randint(900, 4500))
    connection.exchange_messages(client_hello, server_hello + cipher_change + certificates)
    connection.send_payload(0, cipher_change + build_record(rng, 53))


def _build_hello(rng: random.Random, handshake_type: int, parameters: bytes) -> bytes:
    body = b"\x03\x03" + rng.randbytes(32) + b"\x20" + rng.randbytes(32) + parameters
    return bytes([22, 3, 2 * handshake_type - 1]) + _prefix_length(bytes([handshake_type, 0]) + _prefix_length(body))


def _prefix_length(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data
