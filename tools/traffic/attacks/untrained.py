"""Unwanted traffic that the starter model is not trained on, so that only an operator's label can teach it.

Each kind is one program. A seed selects what differs between its instances: names, ports, periods and content.
"""

import base64
import json
import random
import struct

from tools.traffic.builder import TrafficBuilder
from tools.traffic.headers import Host
from tools.traffic.protocols import tls


def add_https_beacon(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add an implant on `attacker` that polls `target` in short TLS sessions with nearly constant sizes."""
    for time in builder.generate_times(builder.sample_log_uniform(2, 20), 200, 0):
        connection = builder.open_connection(time, attacker, target, 443)
        tls.add_handshake(connection, "updates.example", random.Random("implant"))
        request, response = (tls.build_record(builder.rng, size + builder.rng.randrange(8)) for size in (410, 130))
        connection.exchange_messages(request, response).close()


def add_mining_pool_session(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add a miner on `attacker` that receives Stratum jobs from `target` and submits shares."""
    rng, port, worker = builder.rng, builder.rng.choice((3333, 4444, 14444)), builder.sample_word(20, 40)

    def encode_message(**fields: object) -> bytes:
        return json.dumps(fields).encode() + b"\n"

    for time in builder.generate_times(builder.sample_log_uniform(10, 60), 30, 0):
        connection = builder.open_connection(time, attacker, target, port)
        for index, method in enumerate(("subscribe", "authorize", *["submit"] * rng.randint(2, 8)), 1):
            request = encode_message(id=index, method=f"mining.{method}", params=[worker, rng.randbytes(8).hex()])
            connection.exchange_messages(request, encode_message(id=index, result=True, error=None))
            connection.send_payload(
                1, encode_message(id=None, method="mining.notify", params=[rng.randbytes(120).hex()])
            )
            connection.time += rng.uniform(0.1, 1)
        connection.close()


def add_http_beacon(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add an implant that polls with its metadata in a cookie, and gets an empty response unless it has a task."""
    rng, port = builder.rng, builder.rng.choice((80, 80, 8080))
    request = (
        f"GET /{builder.sample_word(3, 12)} HTTP/1.1\r\nAccept: */*\r\n"
        f"Cookie: {base64.b64encode(rng.randbytes(128)).decode()}\r\nUser-Agent: Mozilla/5.0 (compatible)\r\n"
        f"Host: {builder.sample_word(4, 14)}.example\r\nConnection: Keep-Alive\r\nCache-Control: no-cache\r\n\r\n"
    )
    for time in builder.generate_times(builder.sample_log_uniform(2, 30), 200, 0):
        task = rng.randbytes(48 * builder.sample_bernoulli(0.1))
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: {len(task)}\r\n\r\n"
        connection = builder.open_connection(time, attacker, target, port)
        connection.exchange_messages(request.encode(), head.encode() + task).close()


def add_irc_bot(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add a bot that joins a channel on `target`, responds to its pings, and reconnects."""
    rng, port, server = builder.rng, builder.rng.choice((6667, 6667, 6668, 7000)), builder.sample_word(4, 12)
    for time in builder.generate_times(builder.sample_log_uniform(30, 90), 20, 0):
        connection, nickname = builder.open_connection(time, attacker, target, port), builder.sample_word(6, 9)
        welcome = "".join(f":{server} {code:03} {nickname} :{builder.sample_word(30, 60)}\r\n" for code in range(1, 5))
        login = f"NICK {nickname}\r\nUSER {nickname} localhost localhost :{nickname}\r\n"
        connection.exchange_messages(login.encode(), welcome.encode())
        connection.exchange_messages(b"JOIN #bots :key\r\n", f":{nickname}!bot@host JOIN :#bots\r\n".encode())
        for _ in range(rng.randint(1, 4)):
            connection.time += rng.uniform(3, 6)
            connection.send_payload(1, f"PING :{server}\r\n".encode()).send_payload(0, f"PONG :{server}\r\n".encode())
        connection.close()


def add_remote_access_trojan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add a client on any port whose messages are a magic string, two lengths and compressed data."""
    rng, port, login_bytes = builder.rng, builder.rng.randint(1024, 30000), builder.rng.randint(140, 200)

    def build_message(size: int) -> bytes:
        return b"Xr4t!" + struct.pack("<II", size + 15, 2 * size) + b"\x78\x9c" + rng.randbytes(size)

    for time in builder.generate_times(builder.sample_log_uniform(20, 90), 20, 0):
        connection = builder.open_connection(time, attacker, target, port)
        connection.exchange_messages(build_message(login_bytes), build_message(7))
        for _ in range(rng.randint(1, 5)):
            connection.time += rng.uniform(1, 3)
            connection.send_payload(1, build_message(rng.randint(7, 40)))
            connection.send_payload(0, build_message(builder.sample_count(20, 1400)))
        connection.close()


def add_reverse_shell(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add interactive shells that `attacker` opens to a listener on `target`, on any port."""
    rng, port = builder.rng, builder.rng.choice((4444, 9001, builder.rng.randint(1024, 30000)))
    prompt = f"{builder.sample_word(4, 8)}@{builder.sample_word(4, 12)}:/var/www$ ".encode()
    for time in builder.generate_times(builder.sample_log_uniform(30, 90), 10, 0):
        connection = builder.open_connection(time, attacker, target, port)
        warning = f"bash: cannot set terminal process group ({rng.randint(100, 9999)}): Inappropriate ioctl for device"
        connection.send_payload(0, f"{warning}\nbash: no job control in this shell\n".encode()).send_payload(0, prompt)
        for command in rng.sample(("id", "whoami", "uname -a", "ls -la", "ps aux", "hostname"), rng.randint(2, 5)):
            connection.time += rng.uniform(1, 4)
            output = " ".join(builder.sample_word(2, 10) for _ in range(builder.sample_count(1, 150)))
            connection.send_payload(1, f"{command}\n".encode()).send_payload(0, f"{output}\n".encode() + prompt)
        connection.close()


def add_udp_exfiltration(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add encrypted chunks of 1,000 bytes to any UDP port. Each has a header, and is acknowledged."""
    rng, port = builder.rng, builder.rng.randint(1024, 30000)
    for index, time in enumerate(builder.generate_times(builder.sample_log_uniform(0.2, 5), 100, 0)):
        header = b"\xe7\x01" + index.to_bytes(4)
        builder.add_udp_exchange(time, attacker, target, port, header + rng.randbytes(1000), header)


def add_controller_stop(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add an S7comm session with one request, which stops the controller `target`."""
    connection = builder.open_connection(0, attacker, target, 102)
    for texts in (
        ("11e00000000100c0010ac1020100c2020102", "11d00001000100c0010ac1020100c2020102"),
        ("02f08032010000000100080000f0000001000101e0", "02f080320300000001000800000000f0000001000101e0"),
        ("02f0803201000000020010000029000000000009" + b"P_PROGRAM".hex(), "02f08032030000000200010000000029"),
    ):
        request, response = (struct.pack(">BxH", 3, len(text) // 2 + 4) + bytes.fromhex(text) for text in texts)
        connection.exchange_messages(request, response)
    connection.close()
