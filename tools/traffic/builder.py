"""The traffic builder: seeded sampling, host and port allocation, and basic protocol exchanges."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from edge_agent.sensor.protocols import ARP_REPLY, ARP_REQUEST, TCP_ACK, TCP_FIN, TCP_PSH, TCP_RST, TCP_SYN
from tools.traffic import headers
from tools.traffic.capture import NORMAL_LABEL, LabeledFrame
from tools.traffic.headers import BROADCAST_MAC, ROUTER_MAC, Host

# Every site has these hosts. No benign activity uses ATTACKER_ADDRESS or MONITOR_ADDRESS.
ROUTER_ADDRESS = "192.168.1.1"
BROKER_ADDRESS = "192.168.1.2"
SERVER_ADDRESS = "192.168.1.3"
PLC_ADDRESS = "192.168.1.4"
MONITOR_ADDRESS, ATTACKER_ADDRESS = "192.168.1.9", "192.168.1.66"

_MAX_SEGMENT_BYTES, _MAX_FRAME_BYTES = 1448, 1514


@dataclass
class TrafficBuilder:
    """Accumulates frames. Client frames get `label`, and responses always get NORMAL_LABEL."""

    rng: random.Random
    duration_seconds: float
    label: str = NORMAL_LABEL
    frames: list[LabeledFrame] = field(default_factory=list)
    held_out_variant: bool = False
    profile_seed: int = 0  # see TcpConnection.create_pair_rng
    _host_count: int = 0
    _port_counter: int = 0

    def sample_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def sample_count(self, low: int, high: int) -> int:
        return min(int(self.sample_log_uniform(low, high + 1)), high)

    def sample_word(self, min_length: int, max_length: int) -> str:
        return "".join(self.rng.choices("abcdefghijklmnopqrstuvwxyz", k=self.rng.randint(min_length, max_length)))

    def choose_variant[T](self, training_options: Sequence[T], held_out_options: Sequence[T]) -> T:
        """Return one of `held_out_options` if `held_out_variant` is set, and otherwise one of `training_options`."""
        return self.rng.choice(held_out_options if self.held_out_variant else training_options)

    def sample_variant(self, training_range: tuple[float, float], held_out_range: tuple[float, float]) -> float:
        """Return a log-uniform value from the range that `held_out_variant` selects."""
        return self.sample_log_uniform(*(held_out_range if self.held_out_variant else training_range))

    def generate_times(self, period_seconds: float, max_count: int, start: float | None = None) -> Iterator[float]:
        """Yield at most `max_count` times before `duration_seconds`, at intervals of `period_seconds` with 20%
        jitter.
        """
        time = self.rng.uniform(0, min(period_seconds, self.duration_seconds)) if start is None else start
        for _ in range(max_count):
            if time >= self.duration_seconds:
                return
            yield time
            time += period_seconds * self.rng.uniform(0.8, 1.2)

    def sample_time(self) -> float:
        return self.rng.uniform(0, self.duration_seconds)

    def allocate_local_host(self, ipv6: bool = False) -> Host:
        """Return a local host that this builder has not allocated before."""
        self._host_count += 1
        subnet_index, host_index = divmod(self._host_count, 250)
        address = f"fd00::{self._host_count:x}" if ipv6 else f"192.168.{2 + subnet_index % 250}.{1 + host_index}"
        return Host.from_address(address)

    def sample_remote_host(self, ipv6: bool = False) -> Host:
        """Return a host with a random public address and the router's MAC."""
        prefix = b"\x20\x01\x0d\xb8" if ipv6 else bytes([self.rng.randint(11, 99)])
        return Host(prefix + self.rng.randbytes(12 if ipv6 else 3), ROUTER_MAC)

    def sample_host_pair(self, remote_probability: float) -> tuple[Host, Host]:
        """Return a new local client and a server that is remote with `remote_probability`. 15% of pairs use IPv6."""
        ipv6 = self.sample_bernoulli(0.15)
        create_server = (
            self.sample_remote_host if self.sample_bernoulli(remote_probability) else self.allocate_local_host
        )
        return self.allocate_local_host(ipv6), create_server(ipv6)

    def allocate_port(self) -> int:
        self._port_counter = (self._port_counter or self.rng.randrange(28000)) + 1
        return 32768 + self._port_counter % 28000

    def sample_round_trip_time(self, server: Host) -> float:
        """Return a round-trip time in seconds, which is longer for a remote `server`."""
        low, high = (0.005, 0.3) if server.mac == ROUTER_MAC else (0.0001, 0.03)
        return self.sample_log_uniform(low, high)

    def add_frame(self, time: float, frame: bytes) -> None:
        self.frames.append(LabeledFrame(time, frame, self.label))

    def add_response_frame(self, time: float, frame: bytes) -> None:
        self.frames.append(LabeledFrame(time, frame, NORMAL_LABEL))

    def add_arp_exchange(
        self, time: float, requester: Host, target: Host, responds: bool = True, unicast: bool = False
    ) -> None:
        destination_mac = target.mac if unicast else BROADCAST_MAC
        self.add_frame(time, headers.build_arp_frame(requester, target, ARP_REQUEST, destination_mac))
        if responds:
            reply = headers.build_arp_frame(target, requester, ARP_REPLY, requester.mac)
            self.add_response_frame(time + self.sample_log_uniform(0.0001, 0.01), reply)

    def add_ping(
        self, time: float, client: Host, server: Host, round_trip_seconds: float | None, payload_bytes: int = 56
    ) -> None:
        """Add an echo request, and its reply unless `round_trip_seconds` is None."""
        request_type, reply_type = (128, 129) if client.is_ipv6 else (8, 0)
        body = self.rng.randbytes(4) + bytes(payload_bytes)
        self.add_frame(time, headers.build_icmp_frame(client, server, request_type, 0, body))
        if round_trip_seconds is not None:
            reply = headers.build_icmp_frame(server, client, reply_type, 0, body)
            self.add_response_frame(time + round_trip_seconds, reply)

    def add_udp_exchange(
        self, time: float, client: Host, server: Host, port: int, request: bytes, response: bytes | None
    ) -> None:
        """Add `request` from a new client port, and `response` unless it is None."""
        client_port = self.allocate_port()
        self.add_frame(time, headers.build_udp_frame(client, server, (client_port, port), request))
        if response is not None:
            frame = headers.build_udp_frame(server, client, (port, client_port), response)
            self.add_response_frame(time + self.sample_round_trip_time(server), frame)

    def add_datagram(
        self, time: float, source: Host, destination: Host, ports: tuple[int, int], payload: bytes
    ) -> None:
        """Add a UDP datagram, in fragments if it exceeds the MTU."""
        frame = headers.build_udp_frame(source, destination, ports, payload)
        if len(frame) <= _MAX_FRAME_BYTES:
            self.add_frame(time, frame)
            return
        for index, fragment in enumerate(headers.fragment_frame(frame, self.rng.getrandbits(16))):
            self.add_frame(time + index * 0.00001, fragment)

    def open_connection(
        self, time: float, client: Host, server: Host, port: int, round_trip_seconds: float | None = None
    ) -> TcpConnection:
        return TcpConnection(self, time, client, server, port, round_trip_seconds).perform_handshake()

    def add_port_unreachable(self, time: float, sender: Host, client: Host, quoted_frame: bytes) -> None:
        icmp_type, code = (1, 4) if client.is_ipv6 else (3, 3)
        frame = headers.build_icmp_frame(sender, client, icmp_type, code, bytes(4) + quoted_frame[14:62])
        self.add_response_frame(time, frame)


class TcpConnection:
    """One TCP connection. Each segment advances `time`, which a caller may also set to add a delay."""

    def __init__(
        self,
        builder: TrafficBuilder,
        time: float,
        client: Host,
        server: Host,
        port: int,
        round_trip_seconds: float | None = None,
        client_port: int = 0,
    ) -> None:
        self.builder, self.time, self._hosts = builder, time, (client, server)
        self._ports = (client_port or builder.allocate_port(), port)
        self._round_trip_seconds = (
            builder.sample_round_trip_time(server) if round_trip_seconds is None else round_trip_seconds
        )
        self._next_seq = [builder.rng.getrandbits(32), builder.rng.getrandbits(32)]

    def create_pair_rng(self) -> random.Random:
        """Return a generator that gives the same values for every connection between these two hosts."""
        return random.Random(self.builder.profile_seed.to_bytes(8) + self._hosts[0].address + self._hosts[1].address)

    def send_segment(self, direction: int, flags: int, payload: bytes = b"") -> None:
        """Add a segment from the client if `direction` is 0, or from the server if it is 1."""
        reverse, hosts, ports = 1 - direction, self._hosts, self._ports
        seq, ack, port_pair = self._next_seq[direction], self._next_seq[reverse], (ports[direction], ports[reverse])
        frame = headers.build_tcp_frame(hosts[direction], hosts[reverse], port_pair, flags, seq, ack, payload)
        self.time += 0.00002
        (self.builder.add_response_frame if direction else self.builder.add_frame)(self.time, frame)
        self._next_seq[direction] += len(payload) + bool(flags & (TCP_SYN | TCP_FIN))

    def attempt_connection(
        self, response_flags: int = 0, flags: int = TCP_SYN, attempt_count: int = 1, backoff_seconds: float = 1.0
    ) -> TcpConnection:
        """Send the first segment `attempt_count` times, and then the server's response unless `response_flags` is 0."""
        initial_seq = self._next_seq[0]
        for attempt in range(attempt_count):
            self.time += backoff_seconds * 2 ** (attempt - 1) if attempt else 0
            self._next_seq[0] = initial_seq
            self.send_segment(0, flags)
        if response_flags:
            self.time += self._round_trip_seconds
            self.send_segment(1, response_flags)
        return self

    def perform_handshake(self, flags: int = TCP_SYN) -> TcpConnection:
        attempt_count = 2 if self.builder.sample_bernoulli(0.01) else 1
        self.attempt_connection(TCP_SYN | TCP_ACK, flags, attempt_count).send_segment(0, TCP_ACK)
        return self

    def send_payload(self, direction: int, payload: bytes, acknowledged: bool = True) -> TcpConnection:
        for segment_index, start in enumerate(range(0, len(payload), _MAX_SEGMENT_BYTES)):
            is_last = start + _MAX_SEGMENT_BYTES >= len(payload)
            flags = TCP_ACK | TCP_PSH if is_last else TCP_ACK
            self.send_segment(direction, flags, payload[start : start + _MAX_SEGMENT_BYTES])
            if acknowledged if is_last else segment_index % 2:
                self.send_segment(1 - direction, TCP_ACK)
        return self

    def exchange_messages(self, request: bytes, response: bytes, acknowledged: bool = True) -> TcpConnection:
        self.send_payload(0, request, acknowledged=False)
        self.time += self._round_trip_seconds
        return self.send_payload(1, response, acknowledged)

    def close(self) -> None:
        direction = int(self.builder.sample_bernoulli(0.4))
        if self.builder.sample_bernoulli(0.15):
            self.send_segment(direction, self.builder.rng.choice((TCP_RST, TCP_RST | TCP_ACK)))
            return
        self.send_segment(direction, TCP_FIN | TCP_ACK)
        self.time += self._round_trip_seconds
        self.send_segment(1 - direction, TCP_FIN | TCP_ACK)
        self.send_segment(direction, TCP_ACK)
