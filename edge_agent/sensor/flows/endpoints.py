"""Hashes of a packet's addresses and ports, which are the keys of the flow tracker's tables."""

from typing import NamedTuple

from edge_agent.sensor.flows.tables import hash_pair
from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline


class Endpoints(NamedTuple):
    """An endpoint is an address, a protocol and a port."""

    source: int
    destination: int
    source_endpoint: int
    destination_endpoint: int


@compile_inline
def hash_endpoint(address: int, ether_type: int, protocol: int, port: int) -> int:
    return hash_pair(address, (int(ether_type) << 32) + (int(protocol) << 16) + int(port))


@compile_inline
def hash_endpoints(packet: StructuredRecord, source_port: int, destination_port: int) -> Endpoints:
    source = hash_pair(packet.source[0], packet.source[1])
    destination = hash_pair(packet.destination[0], packet.destination[1])
    return Endpoints(
        source,
        destination,
        hash_endpoint(source, packet.ether_type, packet.protocol, source_port),
        hash_endpoint(destination, packet.ether_type, packet.protocol, destination_port),
    )


@compile_inline
def reverse_endpoints(endpoints: Endpoints) -> Endpoints:
    return Endpoints(endpoints.destination, endpoints.source, endpoints.destination_endpoint, endpoints.source_endpoint)
