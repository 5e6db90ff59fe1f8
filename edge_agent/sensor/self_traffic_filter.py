"""Matches the packets of Block-HFL's MQTT connections, whose rows would cause a feedback loop.

The filter matches both endpoints of a connection, never only the broker's address or a payload, which an attacker
could imitate.
"""

from collections import deque
from collections.abc import Sequence
from socket import IPPROTO_TCP

import numpy as np
from numpy.typing import NDArray

from wire.messages.packets import PacketRecords, pack_address
from wire.mqtt.network_loop import TcpEndpoints

# A dead connection is retransmitted for up to 15 minutes, while a new one is tried every 5 seconds.
MAX_CONNECTIONS = 256

_ADDRESS_DTYPE = np.dtype("S16")


class SelfTrafficFilter:
    def __init__(self, broker_port: int, node_addresses: Sequence[str]) -> None:
        self._broker_port = broker_port
        self._node_addresses = [pack_address(node) for node in node_addresses]
        self._connections: deque[tuple[int, bytes, bytes]] = deque(maxlen=MAX_CONNECTIONS)
        # TCP ports that are ignored at either end. Set them only on a loopback interface, where no attacker sends.
        self.loopback_ports: Sequence[int] = ()

    def add_connection(self, endpoints: TcpEndpoints) -> None:
        """Register one of the sensor's broker connections. This method is thread-safe."""
        local_host, local_port = endpoints.local[:2]
        self._connections.append((local_port, pack_address(local_host), pack_address(endpoints.remote[0])))

    def match_packets(self, packets: PacketRecords) -> NDArray[np.bool_]:
        matches = np.zeros(len(packets), bool)
        connections = self._connections.copy()
        for client_field, server_field in (("source", "destination"), ("destination", "source")):
            rows = np.flatnonzero(
                (packets[f"{server_field}_port"] == self._broker_port) & (packets["protocol"] == IPPROTO_TCP)
            )
            if self.loopback_ports:
                is_local_service = np.isin(packets[f"{server_field}_port"], self.loopback_ports)
                matches |= is_local_service & (packets["protocol"] == IPPROTO_TCP)
            ports = packets[f"{client_field}_port"][rows]
            clients, servers = (
                packets[field][rows].view(_ADDRESS_DTYPE)[:, 0] for field in (client_field, server_field)
            )
            for port, client, server in connections:
                if (port_matches := ports == port).any():
                    matches[rows[port_matches & (clients == client) & (servers == server)]] = True
            if self._node_addresses:
                brokers = [*self._node_addresses, *{server for *_, server in connections}]
                matches[rows[np.isin(clients, self._node_addresses) & np.isin(servers, brokers)]] = True
        return matches
