"""Reduces a batch to its distinct observations with array operations, so that few rows reach Python."""

from collections.abc import Iterator
from functools import lru_cache
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_IGMP, IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

import numpy as np

from edge_agent.address_scope import MULTICAST, PRIVATE, PUBLIC, UNSPECIFIED
from edge_agent.alerts.evidence import mix_bits
from edge_agent.alerts.host_group import compute_host_keys, get_mac_keys
from edge_agent.baseline.networks import SiteNetworks, match_routed_rows
from edge_agent.baseline.services import MIN_EPHEMERAL_PORT, MIN_UNPRIVILEGED_PORT, SERVICE_NAMES
from edge_agent.packet_filter import RowMask
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import AppProtocol, IcsOperation, SenderRole
from edge_agent.sensor.protocols import TCP_ACK, TCP_RST, TCP_SYN
from models.arrays import AnyArray, FloatArray, IndexArray
from wire.messages.packets import ETHER_TYPE_ARP, format_address

TIME_SLICE_SECONDS = 5  # Equal rows within one slice are one observation.
MAX_FLAGGED_ROWS = 256  # per batch; a flood is sampled
_MIN_FLAGGED_WEIGHT = 1e-9  # distinguishes a low-confidence row from an unflagged one

# A lower rank is more likely to be the server's port.
_PRIVILEGED, _LISTED, _REGISTERED, _EPHEMERAL = range(4)
_PORT_RANKS = np.full(1 << 16, _REGISTERED, np.uint8)
_PORT_RANKS[MIN_EPHEMERAL_PORT:] = _EPHEMERAL
_PORT_RANKS[list(SERVICE_NAMES)] = _LISTED
_PORT_RANKS[:MIN_UNPRIVILEGED_PORT] = _PRIVILEGED
# Protocols that carry no service: none (as in ARP), and control messages.
_IS_CONTROL_PROTOCOL = np.isin(np.arange(256), (0, IPPROTO_ICMP, IPPROTO_IGMP, IPPROTO_ICMPV6))

_ADDRESS_FIELDS = ("source", "destination")

_format_address = lru_cache(8192)(format_address)


class Observation(NamedTuple):
    """The first of some equal rows. All external hosts count as equal."""

    row_index: int
    group_index: int
    clock: float
    time_ns: int
    source: str
    destination: str
    source_scope: int
    destination_scope: int
    mac: int
    is_routed: bool
    is_arp: bool
    has_service: bool
    protocol: int
    is_reply: bool  # whether the server sent it
    server_port: int
    client_port: int  # 0 if it is certain which end is the server
    application: int
    operation: int
    function: int
    flagged_weight: float  # 0 unless the classifier flagged the rows

    def get_endpoints(self) -> tuple[str, int, str, int]:
        """Return the client's address and scope, and the server's."""
        if self.is_reply:
            return self.destination, self.destination_scope, self.source, self.source_scope
        return self.source, self.source_scope, self.destination, self.destination_scope


class ObservationBatch:
    """`weights` is NaN for an unflagged row, and otherwise the row's weight towards an incident."""

    def __init__(self, row_batch: RowBatch, weights: FloatArray, clocks: AnyArray, networks: SiteNetworks) -> None:
        self.row_batch = row_batch
        packets = row_batch.packets
        protocols, tcp_flags = packets["protocol"] & 0xFF, row_batch.get_integers("tcp.flags", 0xFFF)
        source_scopes, destination_scopes = (networks.classify_addresses(packets, end) for end in _ADDRESS_FIELDS)
        is_broadcast = (row_batch.get_column("eth.dst.ig") > 0) | (row_batch.get_column("flow.multicast") > 0)
        destination_scopes[is_broadcast] = MULTICAST
        applications, operations = _get_operations(row_batch)
        functions = row_batch.get_integers("ics.function", 0xFFFF)
        has_ports = (protocols == IPPROTO_TCP) | (protocols == IPPROTO_UDP)
        has_service = ~_IS_CONTROL_PROTOCOL[protocols] & (tcp_flags & TCP_RST == 0)
        has_service &= (source_scopes <= PRIVATE) & (destination_scopes != UNSPECIFIED)
        has_service &= ~has_ports | (packets["destination_port"] != 0)  # A later fragment has no ports.
        is_request = (operations > 0) | (destination_scopes == MULTICAST)
        is_reply, server_ports, client_ports = _orient_rows(row_batch, tcp_flags, is_request)
        server_ports, client_ports = server_ports * has_service, client_ports * has_service
        is_arp, is_routed = packets["ether_type"] == ETHER_TYPE_ARP, match_routed_rows(row_batch)
        is_flagged, macs = ~np.isnan(weights), get_mac_keys(packets)

        fields = np.zeros(len(packets), np.uint64)
        for field, bit_count in (
            (server_ports, 16), (client_ports, 16), (protocols, 8), (applications, 8), (operations, 4),
            (is_reply, 1), (has_service, 1), (is_arp, 1), (is_routed, 1), (is_flagged, 1),
        ):  # fmt: skip
            fields = fields << np.uint64(bit_count) | field.astype(np.uint64)
        keys = (clocks // TIME_SLICE_SECONDS).astype(np.uint64) << np.uint64(48) ^ macs
        for part in (
            fields,
            compute_host_keys(packets["source"]) * (source_scopes != PUBLIC),
            compute_host_keys(packets["destination"]) * ((destination_scopes != PUBLIC) & (has_service | is_flagged)),
        ):
            keys = mix_bits(keys) ^ part

        weights = _sample_weights(weights)
        row_indices = np.flatnonzero(~is_flagged | (weights > 0))
        order = keys[row_indices].argsort(kind="stable")
        self._sorted_indices = row_indices[order]
        sorted_keys = keys[self._sorted_indices]
        starts = np.flatnonzero(np.append(len(order) > 0, sorted_keys[1:] != sorted_keys[:-1]))
        self._boundaries = np.append(starts, len(order))
        group_indices = self._sorted_indices[starts].argsort()
        first = self._sorted_indices[starts[group_indices]]
        self._columns = (
            *(column.tolist() for column in (first, group_indices, clocks[first], packets["time"][first])),
            *(map(_format_address, packets[end][first].view("V16")[:, 0].tolist()) for end in _ADDRESS_FIELDS),
            *(
                column[first].tolist()
                for column in (
                    source_scopes, destination_scopes, macs, is_routed, is_arp, has_service, protocols, is_reply,
                    server_ports, client_ports, applications, operations, functions,
                )
            ),
            np.add.reduceat(weights[self._sorted_indices], starts)[group_indices].tolist(),
        )  # fmt: skip

    def __iter__(self) -> Iterator[Observation]:
        """Yield the observations in row order. A batch can be iterated once."""
        return map(Observation, *self._columns, strict=True)

    def get_row_indices(self, observation: Observation) -> IndexArray:
        start, stop = map(int, self._boundaries[observation.group_index : observation.group_index + 2])
        row_indices: IndexArray = self._sorted_indices[start:stop]
        return row_indices


def _sample_weights(weights: FloatArray) -> FloatArray:
    """Return `weights` with 0 for NaN, and with the total of many flagged rows moved to an even sample of them."""
    weights = np.nan_to_num(np.maximum(weights, np.float32(_MIN_FLAGGED_WEIGHT)))
    flagged_indices = np.flatnonzero(weights)
    if len(flagged_indices) > MAX_FLAGGED_ROWS:
        sample = np.random.default_rng(0).choice(flagged_indices, MAX_FLAGGED_ROWS, replace=False)
        sample_weights = weights[sample] * (len(flagged_indices) / MAX_FLAGGED_ROWS)
        weights[weights <= 1] = 0  # A row that is an attack by itself is never omitted.
        weights[sample] = sample_weights
    return weights


def _get_operations(row_batch: RowBatch) -> tuple[AnyArray, AnyArray]:
    """Return each row's AppProtocol and IcsOperation."""
    applications = row_batch.get_integers("app.protocol", 255)
    operations = row_batch.get_integers("ics.operation", max(IcsOperation))
    # Session management is part of any connection. Modbus has none, so its other functions are vendor commands.
    operations[(operations == IcsOperation.OTHER) & (applications != AppProtocol.MODBUS)] = 0
    return applications, operations


def _orient_rows(row_batch: RowBatch, tcp_flags: AnyArray, is_request: RowMask) -> tuple[RowMask, AnyArray, AnyArray]:
    """Return whether the server sent each row, the server's port, and the client's port if the roles are uncertain.

    The sensor's `flow.role` may be wrong for a flow whose start it missed, and a sensor of release 0.1.0 has none.
    """
    source_ports, destination_ports = row_batch.packets["source_port"], row_batch.packets["destination_port"]
    roles = row_batch.get_column("flow.role")
    is_reply = np.where(roles, roles == SenderRole.SERVER, _PORT_RANKS[source_ports] < _PORT_RANKS[destination_ports])
    is_syn = tcp_flags & TCP_SYN != 0
    is_reply = np.where(is_syn, tcp_flags & TCP_ACK != 0, is_reply & ~is_request)
    server_ports = np.where(is_reply, source_ports, destination_ports)
    client_ports = np.where(is_reply, destination_ports, source_ports)
    server_ranks, client_ranks = _PORT_RANKS[server_ports], _PORT_RANKS[client_ports]
    is_certain = is_syn | is_request | ((server_ranks == _PRIVILEGED) & (client_ranks != _PRIVILEGED))
    is_certain |= (server_ranks == _LISTED) & (server_ports < MIN_EPHEMERAL_PORT) & (client_ranks == _EPHEMERAL)
    return is_reply, server_ports, client_ports * ~is_certain
