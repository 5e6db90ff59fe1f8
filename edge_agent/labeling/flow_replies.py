"""Completes an Unknown incident, which has only its clients' rows, with the replies that describe its flows."""

import numpy as np

from edge_agent.alerts.host_group import compute_host_keys
from edge_agent.alerts.incident import MAX_SAMPLE_ROWS, orient_packets
from edge_agent.labeling.normal_rows import FLAGGED_MARGIN_NS
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.packet_filter import match_first_replies
from edge_agent.row_batch import ReservoirSample, RowBatch


def load_first_replies(recent_rows: RecentRowStore, incident: IncidentSample) -> list[RowBatch]:
    """Return a sample of the first payloads that the incident's servers sent to its clients, if any are recorded."""
    requests = orient_packets(incident.rows, np.arange(len(incident.rows)), incident.attack_class)
    client_keys, server_keys = compute_host_keys(requests["source"]), compute_host_keys(requests["destination"])
    start_ns, end_ns = int(requests["time"].min()), int(requests["time"].max()) + FLAGGED_MARGIN_NS
    sample = ReservoirSample(MAX_SAMPLE_ROWS)
    for rows in recent_rows.read_time_range(start_ns, end_ns):
        is_reply = match_first_replies(rows) & np.isin(rows.packets["source_port"], requests["destination_port"])
        is_reply &= np.isin(compute_host_keys(rows.packets["source"]), server_keys)
        is_reply &= np.isin(compute_host_keys(rows.packets["destination"]), client_keys)
        sample.add_rows(rows, np.flatnonzero(is_reply))
    return [replies] if (replies := sample.get_rows()) else []
