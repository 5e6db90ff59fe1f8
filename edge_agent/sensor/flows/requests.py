"""Counts the distinct resources that an HTTP or Modbus client requests, and those that the server rejects.

An enumeration requests many resources that do not exist. A misconfigured client repeats the same few.
"""

from edge_agent.sensor.codes import IcsOperation, SenderRole
from edge_agent.sensor.flows.tables import (
    LONG_DECAY_SECONDS,
    UNANSWERED,
    CounterKind,
    FlowTables,
    add_count,
    add_member,
    clip_count,
    count_distinct,
    get_recency,
    hash_pair,
    remove_member,
)
from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline

_HTTP_ERRORS = (400, 403, 404, 405, 410, 414, 501)
_MIN_FINAL_STATUS, _MIN_ERROR_STATUS = 200, 400
# Illegal function, address and value, and a gateway's two errors for a missing unit.
_MODBUS_ERRORS = (1, 2, 3, 10, 11)
# In a one-way view no response is seen, and a gateway may have many units that are read and written.
_ONE_WAY_ACCESS_WEIGHT = 0.25
_ERRORS_PER_SUCCESS = 0.5  # subtracted for each distinct resource that exists, since pages have broken links


@compile_inline
def track_request(
    tables: FlowTables,
    flow: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    service_key: int,
    now: float,
) -> None:
    """Write service.errors and service.paths or service.units on a request, or count the outcome of a response."""
    if row.modbus_func_code:
        _track_modbus_unit(tables, flow, row, service_key, now)
    kind = CounterKind.REQUEST_ERRORS.value
    if row.flow_role == SenderRole.CLIENT.value:
        flow.request_hash = detail.name_hash
        row.service_errors = clip_count(add_count(tables, kind, service_key, 0.0, LONG_DECAY_SECONDS, now))
        if not row.modbus_func_code:
            kind, member = CounterKind.PATHS.value, detail.name_hash
            row.service_paths = clip_count(
                count_distinct(tables, kind, service_key, member, LONG_DECAY_SECONDS, now) - 1
            )
    elif flow.request_hash and (row.modbus_func_code or row.http_response_code >= _MIN_FINAL_STATUS):
        is_error = int(row.http_response_code) in _HTTP_ERRORS or int(row.ics_exception) in _MODBUS_ERRORS
        if is_error or row.http_response_code < _MIN_ERROR_STATUS:
            member = hash_pair(service_key, flow.request_hash) + int(is_error)
            increase = add_member(tables, kind, member, LONG_DECAY_SECONDS, now)
            amount = increase if is_error else -_ERRORS_PER_SUCCESS * increase
            add_count(tables, kind, service_key, amount, LONG_DECAY_SECONDS, now)
        flow.request_hash = 0


@compile_inline
def _track_modbus_unit(
    tables: FlowTables, flow: StructuredRecord, row: StructuredRecord, service_key: int, now: float
) -> None:
    """Count the distinct pairs of unit id and function code that have had no valid response."""
    member = hash_pair(service_key, int(row.mbtcp_unit_id) << 8 | int(row.modbus_func_code))
    kind, answered_kind = CounterKind.MODBUS_UNITS.value, CounterKind.ANSWERED_UNITS.value
    if row.flow_role == SenderRole.CLIENT.value:
        if get_recency(tables, answered_kind, member, LONG_DECAY_SECONDS, now):
            return
        increase = add_member(tables, kind, member, LONG_DECAY_SECONDS, now)
        if flow.state == UNANSWERED and int(row.ics_operation) in (IcsOperation.READ.value, IcsOperation.WRITE.value):
            increase *= _ONE_WAY_ACCESS_WEIGHT
        row.service_units = clip_count(add_count(tables, kind, service_key, increase, LONG_DECAY_SECONDS, now) - 1)
    elif not row.ics_exception and add_member(tables, answered_kind, member, LONG_DECAY_SECONDS, now) == 1:
        recency = remove_member(tables, kind, member, LONG_DECAY_SECONDS, now)
        add_count(tables, kind, service_key, -recency, LONG_DECAY_SECONDS, now)
