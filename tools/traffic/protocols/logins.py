"""Login dialogues that fail or succeed. Each function continues an open TcpConnection."""

import base64
import struct
from collections.abc import Callable, Sequence

from tools.traffic import messages
from tools.traffic.builder import TcpConnection
from tools.traffic.protocols import tls

type Credentials = tuple[str, str]
# The arguments are the connection, the attempts in order, and whether the last attempt succeeds.
type LoginDialogue = Callable[[TcpConnection, Sequence[Credentials], bool], None]

_SSH_VERSIONS = ("OpenSSH_9.6", "OpenSSH_7.4p1 Debian-10", "libssh_0.10.6", "libssh2_1.11.0", "dropbear_2022.83", "Go")


def _wait_for_rejection(connection: TcpConnection) -> None:
    connection.time += connection.builder.sample_log_uniform(0.01, 3)


def _build_ssh_packet(payload: bytes) -> bytes:
    padding_bytes = 4 + -(len(payload) + 9) % 8
    return struct.pack(">IB", len(payload) + padding_bytes + 1, padding_bytes) + payload + bytes(padding_bytes)


def _encode_ssh_strings(*strings: bytes) -> bytes:
    return b"".join(len(string).to_bytes(4) + string for string in strings)


def add_ssh_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
    """Add a key exchange and encrypted attempts. After a success, add a channel that runs one command."""
    rng = connection.builder.rng
    # The software and the cipher are constant for a pair of hosts, and so are the message sizes.
    profile = connection.create_pair_rng()
    for direction in profile.sample((0, 1), 2):
        connection.send_payload(direction, f"SSH-2.0-{profile.choice(_SSH_VERSIONS)}\r\n".encode())
    for direction in (0, 1):
        key_exchanges = b"curve25519-sha256" + b",diffie-hellman-group14-sha256" * profile.randint(2, 36)
        names = (key_exchanges, b"ssh-ed25519", *[b"aes128-ctr"] * 2, *[b"hmac-sha2-256"] * 2, b"none", b"none")
        payload = b"\x14" + rng.randbytes(16) + _encode_ssh_strings(*names, b"", b"") + bytes(5)
        connection.send_payload(direction, _build_ssh_packet(payload))
    host_key, signature = (_encode_ssh_strings(b"ssh-ed25519", rng.randbytes(size)) for size in (32, 64))
    reply = _build_ssh_packet(b"\x1f" + _encode_ssh_strings(host_key, rng.randbytes(32), signature))
    new_keys = _build_ssh_packet(b"\x15")
    connection.exchange_messages(_build_ssh_packet(b"\x1e" + _encode_ssh_strings(rng.randbytes(32))), reply + new_keys)
    connection.send_payload(0, new_keys)
    overhead_bytes, request_bytes = profile.choice((12, 20, 24, 32, 36)), profile.choice((64, 80, 128))

    def exchange_encrypted(*sizes: int) -> None:
        request, response = (rng.randbytes(size + overhead_bytes) for size in sizes)
        connection.exchange_messages(request, response)

    exchange_encrypted(32, 32)
    if profile.random() < 0.6:
        exchange_encrypted(48, 48)
    for _, password in attempts[: len(attempts) - succeeds]:
        exchange_encrypted(request_bytes + len(password) // 8 * 8, 48)
        _wait_for_rejection(connection)
    if succeeds:
        exchange_encrypted(profile.choice((request_bytes, 480, 880)), 16)
        exchange_encrypted(profile.choice((48, 96)), profile.choice((32, 480, 608)))
        exchange_encrypted(16 * rng.randint(3, 30), 64)
        for _ in range(connection.builder.sample_count(1, 8)):
            connection.send_payload(1, rng.randbytes(16 * connection.builder.sample_count(2, 120) + overhead_bytes))
        exchange_encrypted(16, 112)
        connection.send_payload(0, rng.randbytes(48 + overhead_bytes))


def add_telnet_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
    profile = connection.create_pair_rng()
    if profile.random() < 0.8:
        connection.send_payload(1, b"\xff\xfd\x01\xff\xfd\x1f\xff\xfb\x01\xff\xfb\x03")
        connection.send_payload(0, b"\xff\xfc\x01\xff\xfb\x1f\xff\xfd\x03")
    prompt = profile.choice((b"login: ", b"(none) login: ", b"Username: ", b"device login: "))
    rejection = profile.choice((b"Login incorrect", b"Login incorrect", b"% Login invalid", b"Authentication failed"))
    connection.send_payload(1, b"\r\n" + prompt)
    for index, (user, password) in enumerate(attempts, 1):
        connection.exchange_messages(f"{user}\r\n".encode(), f"{user}\r\nPassword: ".encode())
        connection.send_payload(0, f"{password}\r\n".encode())
        if succeeds and index == len(attempts):
            connection.send_payload(1, b"\r\n\r\nBusyBox v1.31.1 built-in shell (ash)\r\n# ")
        else:
            _wait_for_rejection(connection)
            connection.send_payload(1, b"\r\n" + rejection + b"\r\n" + prompt)


def _create_line_dialogue(steps: Sequence[str], preamble: Sequence[str], success: str) -> LoginDialogue:
    """Return a dialogue that starts with `preamble`, a greeting and then pairs of request and response.

    `steps` holds one attempt's pairs. Its last response is the rejection, which `success` replaces.
    """

    def add_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
        for index, line in enumerate(preamble):
            connection.send_payload(1 - index % 2, f"{line}\r\n".encode())
        for index, (user, password) in enumerate(attempts, 1):
            token = base64.b64encode(f"\0{user}\0{password}".encode()).decode()
            lines = [*steps[:-1], success] if succeeds and index == len(attempts) else steps
            for step, line in enumerate(lines):
                text = line.format(user=user, password=password, token=token, tag=index)
                connection.send_payload(step % 2, f"{text}\r\n".encode(), acknowledged=bool(step % 2))
                connection.time += 0.003
            if lines is steps:
                _wait_for_rejection(connection)

    return add_login


add_ftp_login = _create_line_dialogue(
    ("USER {user}", "331 Password required", "PASS {password}", "530 Login incorrect."),
    ("220 FTP server ready",),
    "230 Login successful.",
)
add_pop3_login = _create_line_dialogue(
    ("USER {user}", "+OK", "PASS {password}", "-ERR [AUTH] Authentication failed."),
    ("+OK POP3 ready",),
    "+OK Logged in.",
)
add_imap_login = _create_line_dialogue(
    ('a{tag} LOGIN "{user}" "{password}"', "a{tag} NO [AUTHENTICATIONFAILED] Authentication failed."),
    ("* OK IMAP4rev1 ready",),
    "a{tag} OK Logged in",
)
add_smtp_login = _create_line_dialogue(
    ("AUTH PLAIN {token}", "535 5.7.8 Authentication failed"),
    ("220 mail.example ESMTP", "EHLO client.example", "250-mail.example\r\n250 AUTH PLAIN LOGIN"),
    "235 2.7.0 Authentication successful",
)


def add_mqtt_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
    """Add the last of `attempts`, since a connection carries one CONNECT."""
    connect = messages.build_mqtt_connect(connection.builder.sample_word(4, 23), 60, attempts[-1][1])
    return_code = 0 if succeeds else connection.create_pair_rng().choice((4, 5))
    connection.exchange_messages(connect, messages.build_mqtt_connack(return_code))


def add_vnc_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
    """Add one challenge and response, whose bytes do not depend on `attempts`."""
    rng, version = connection.builder.rng, b"RFB 003.008\n"
    connection.send_payload(1, version).exchange_messages(version, b"\x01\x02")
    connection.exchange_messages(b"\x02", rng.randbytes(16))
    result = bytes(4) if succeeds else struct.pack(">II", 1, 21) + b"Authentication failed"
    connection.exchange_messages(rng.randbytes(16), result)


def add_rdp_login(connection: TcpConnection, attempts: Sequence[Credentials], succeeds: bool) -> None:
    """Add the last of `attempts`, as CredSSP inside TLS. After a success, add screen updates."""
    rng = connection.builder.rng
    options = f"Cookie: mstshash={attempts[-1][0]}\r\n".encode() + b"\x01\x00\x08\x00\x03\x00\x00\x00"
    request = struct.pack(">BBHBB5x", 3, 0, len(options) + 11, len(options) + 6, 0xE0) + options
    connection.exchange_messages(request, bytes.fromhex("030000130ed000001234000200080002000000"))
    tls.add_handshake(connection, "desktop.example")
    for sizes in ((85, 290), (rng.randint(550, 700), 80 if succeeds else 45)):
        connection.exchange_messages(tls.build_record(rng, sizes[0]), tls.build_record(rng, sizes[1]))
    for _ in range(rng.randint(8, 30) * succeeds):
        connection.exchange_messages(tls.build_record(rng, 90), tls.build_record(rng, rng.randint(100, 4000)))
