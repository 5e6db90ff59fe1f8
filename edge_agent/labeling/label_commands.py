"""Applies the gateway's label commands, as `blockhfl label` would, and dismisses incidents whose rows are gone."""

import time

import numpy as np

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.detection.detector import UNKNOWN_CLASS
from edge_agent.labeling.label import INCIDENT_SUBJECT_PREFIX, Label
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.labeler import Labeler
from edge_agent.packet_filter import PacketFilter
from edge_agent.row_batch import RowBatch
from models.errors import DataError
from wire.messages.addresses import parse_mac
from wire.messages.label_commands import LabelCommand
from wire.messages.packets import format_address, pack_address
from wire.messages.verdicts import MAX_DETAIL_CHARACTERS, IncidentEndpoints

# A period that was copied from an incident must include its first and last packet, whose times were rounded.
_TIME_MARGIN_NS = 2000


def apply_command(command: LabelCommand, labeler: Labeler, label_store: LabelStore) -> list[Label]:
    """Return the labels that `command` has changed. Raises DataError, or ValueError for an invalid address.

    A command may be repeated after a restart: it then replaces its own label, or finds nothing left to remove.
    """
    expiry_time = None if command.expires_seconds is None else time.time() + command.expires_seconds
    match command.action:
        case "missed" | "clean":
            class_name = labeler.normal_class if command.action == "clean" else command.attack or ""
            start_ns, end_ns = int(command.start * 1e9) - _TIME_MARGIN_NS, int(command.end * 1e9) + _TIME_MARGIN_NS
            packet_filter = PacketFilter(command.source, command.destination, command.port)
            return labeler.label_period(class_name, start_ns, end_ns, packet_filter, command.baseline)
        case "exception":
            rule = _build_rule(command, labeler)
            return labeler.add_exception(f"exception for {rule}", rule, expiry_time)
        case "expire":
            if not _has_label(label_store, command):
                raise DataError(f"Label {command.label} has been removed.")
            return [label_store.set_expiry(command.label, expiry_time)]
        case "remove":
            return [label_store.remove_label(command.label)] if _has_label(label_store, command) else []


def dismiss_endpoints(
    labeler: Labeler, incident_id: str, endpoints: IncidentEndpoints, expiry_time: float | None
) -> list[Label]:
    """Dismiss an incident by the hosts that the gateway knows of it. Raises ValueError for an invalid address."""
    row_count = max(len(endpoints.sources), len(endpoints.destinations), 1)
    rows = RowBatch.from_values((), np.empty((row_count, 0), np.float32), 0)
    for field, addresses in (("source", endpoints.sources), ("destination", endpoints.destinations)):
        if addresses:
            rows.packets[field] = [list(pack_address(addresses[index % len(addresses)])) for index in range(row_count)]
    rows.packets["source_mac"][:, :6] = list(
        bytes.fromhex((parse_mac(endpoints.mac or "") or "00" * 6).replace(":", ""))
    )
    rows.packets["destination_port"] = endpoints.port or 0
    rule = None if endpoints.attack == UNKNOWN_CLASS else ExceptionRule.from_incident(endpoints.attack, rows)
    if rule and not rule.has_addresses:
        raise DataError(f"The rows of incident {incident_id} are gone, and it has no hosts to make an exception for.")
    return labeler.add_exception(INCIDENT_SUBJECT_PREFIX + incident_id, rule, expiry_time)


def _build_rule(command: LabelCommand, labeler: Labeler) -> ExceptionRule:
    class_name = command.attack
    if class_name and class_name != UNKNOWN_CLASS:
        class_name = labeler.resolve_class_name(class_name)
    mac = parse_mac(command.source or "")
    sources, destinations = (
        (format_address(pack_address(address)),) if address else ()
        for address in (None if mac else command.source, command.destination)
    )
    rule = ExceptionRule(class_name, sources, (mac,) if mac else (), destinations, command.port)
    if not rule.has_addresses:
        raise DataError("An exception needs a source or a destination.")
    return rule


def _has_label(label_store: LabelStore, command: LabelCommand) -> bool:
    labels = label_store.list_labels(include_expired=True)
    return any(
        (label.id, label.subject[:MAX_DETAIL_CHARACTERS]) == (command.label, command.subject) for label in labels
    )
