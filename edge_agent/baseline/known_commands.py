"""Exempts a site's established industrial commands from the command rules that the fleet has learnt."""

from collections.abc import Container, Iterable

import numpy as np

from edge_agent.alerts.host_group import get_mac_keys
from edge_agent.baseline import services
from edge_agent.baseline.conversations import ConversationKey
from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.detection.detector import Detections, Detector
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import IcsOperation
from wire.messages.packets import format_address


def remove_known_commands(
    baseline: ConversationBaseline,
    detector: Detector,
    row_batch: RowBatch,
    detections: Detections,
    labeled_sources: Container[bytes] = (),
) -> Detections:
    """Return `detections` without those that only a command rule causes, in a conversation that `baseline` accepts.

    The commands of `labeled_sources`, which are packed addresses, are kept. This only looks up single keys of
    `baseline`, so another thread may update it concurrently.
    """
    is_known = detector.match_command_detections(row_batch, detections)
    if not is_known.any():
        return detections
    rows = row_batch.select_rows(detections.row_indices[is_known])
    commands = list(
        zip(
            *(rows.packets[field].copy().view("V16")[:, 0].tolist() for field in ("source", "destination")),
            get_mac_keys(rows.packets).tolist(),
            rows.packets["protocol"].tolist(),
            rows.packets["destination_port"].tolist(),
            rows.get_integers("ics.operation", max(IcsOperation)).tolist(),
            strict=True,
        )
    )
    known_commands = {
        command for command in set(commands) if command[0] not in labeled_sources and _is_known(baseline, *command)
    }
    is_known[np.flatnonzero(is_known)] = [command in known_commands for command in commands]
    return detections.select_rows(~is_known)


def _is_known(
    baseline: ConversationBaseline,
    source: bytes,
    destination: bytes,
    mac: int,
    protocol: int,
    port: int,
    operation: int,
) -> bool:
    devices, server_address = baseline.devices, format_address(destination)
    client, server = devices.find_by_address(format_address(source)), devices.find_by_address(server_address)
    # All external hosts are one peer of the baseline, so none is a known client.
    if client is None or not (client.mac in (0, mac) or mac in devices.shared_macs):
        return False
    server_id = server.id if server else server_address
    key = ConversationKey(client.id, server_id, protocol, services.normalize_port(port), operation)
    entry = baseline.conversations.entries.get(key)
    return entry is not None and baseline.is_established(entry)


def find_command_sources(batches: Iterable[RowBatch]) -> frozenset[bytes]:
    """Return the packed source address of each command in `batches`."""
    return frozenset(
        address.tobytes()
        for rows in batches
        for address in np.unique(rows.packets["source"][rows.get_column("ics.operation") >= IcsOperation.WRITE], axis=0)
    )
