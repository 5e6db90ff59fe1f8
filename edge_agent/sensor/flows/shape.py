"""Describes a flow of any protocol by its first payloads, its volume, and the regularity of its service's sessions."""

from socket import IPPROTO_TCP

from edge_agent.sensor.codes import SenderRole
from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.tables import MAX_REPORTED_COUNT, FlowTables, clip_count, lookup_service, round_count
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.protocols import TCP_FIN, TCP_RST
from models.kernels.decorators import compile_inline

_MIN_PERIOD_SECONDS = 1.0  # flows that open closer together are one session
_MIN_SESSION_COUNT = 4  # before the period is reported
_SMOOTHING_FACTOR = 0.25  # of the moving averages
_MAX_REGULARITY = 8  # each integer up to 8 has its own bucket


@compile_inline
def reset_shape(flow: StructuredRecord) -> None:
    flow.has_final_shape = 0
    for direction in range(2):
        flow.payload_bytes[direction] = flow.payload_sizes[direction, 0] = flow.payload_sizes[direction, 1] = 0


@compile_inline
def _add_session(service: StructuredRecord, now: float) -> None:
    """Update the moving averages of the interval between sessions and of its absolute deviation."""
    interval = now - service.session_started_at
    if service.session_count and interval < _MIN_PERIOD_SECONDS:
        return
    if service.session_count == 1:
        service.period = interval
    elif service.session_count:
        weight = max(_SMOOTHING_FACTOR, 1 / (service.session_count - 1))
        service.period_deviation += weight * (abs(interval - service.period) - service.period_deviation)
        service.period += _SMOOTHING_FACTOR * (interval - service.period)
    service.session_started_at, service.session_count = now, min(service.session_count + 1, 255)


@compile_inline
def track_shape(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    now: float,
) -> None:
    """Write the shape columns if the parser measured this payload, or if the packet ends a flow with payloads."""
    direction = 0 if row.flow_role == SenderRole.CLIENT.value else 1
    if detail.payload_length > 0 and not detail.is_retransmission:
        flow.payload_bytes[direction] += detail.payload_length
        if not flow.payload_sizes[direction, 1]:
            index = 1 if flow.payload_sizes[direction, 0] else 0
            flow.payload_sizes[direction, index] = min(detail.payload_length, MAX_REPORTED_COUNT)
    is_closing = packet.protocol == IPPROTO_TCP and int(row.tcp_flags) & (TCP_FIN | TCP_RST) != 0
    is_final = is_closing and not flow.has_final_shape and flow.payload_bytes[0] + flow.payload_bytes[1] > 0
    if not (row.flow_opens or detail.payload_signature or is_final):
        return
    service = lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
    if row.flow_opens:
        _add_session(service, now)
    if not (detail.payload_signature or is_final):
        return
    flow.has_final_shape |= is_final
    row.payload_signature = detail.payload_signature
    row.payload_entropy, row.payload_printable = detail.payload_entropy, detail.payload_printable
    row.flow_client_size_1, row.flow_client_size_2 = flow.payload_sizes[0, 0], flow.payload_sizes[0, 1]
    row.flow_server_size_1, row.flow_server_size_2 = flow.payload_sizes[1, 0], flow.payload_sizes[1, 1]
    row.flow_client_bytes, row.flow_server_bytes = flow.payload_bytes[0], flow.payload_bytes[1]
    if service.session_count >= _MIN_SESSION_COUNT:
        row.service_period = clip_count(service.period)
        row.service_regularity = round_count(_MAX_REGULARITY * (1 - service.period_deviation / service.period))
