"""The first packets of recent flows. A sweep is flagged only after some dozens of hosts, which it has probed too."""

import numpy as np

from edge_agent.alerts.host_group import compute_host_keys
from edge_agent.row_batch import RowBatch
from models.arrays import AnyArray
from wire.messages.packets import PACKET_DTYPE, PacketRecords

MAX_PROBES = 16_384
MAX_LEAD_NS = 600 * 10**9  # between a probe and the sweep's first flagged row

_RAW_DTYPE = np.dtype((np.void, PACKET_DTYPE.itemsize))  # Copying bytes is faster than copying fields.


class RecentProbes:
    def __init__(self) -> None:
        self._ring = np.zeros(MAX_PROBES, _RAW_DTYPE)
        self._added_count = 0

    def add_rows(self, row_batch: RowBatch) -> None:
        if len(indices := row_batch.get_column("flow.opens").nonzero()[0][-MAX_PROBES:]):
            positions = np.arange(self._added_count, self._added_count + len(indices))
            self._ring.put(positions % MAX_PROBES, row_batch.packets.view(_RAW_DTYPE)[indices])
            self._added_count += len(indices)

    def find_targets(self, flagged: PacketRecords, first_ns: int, last_ns: int) -> AnyArray:
        """Return the addresses that a sweep has probed with the service, and in the /16, of a `flagged` row."""
        probes = self._ring[: self._added_count].view(PACKET_DTYPE)
        scanner_keys, counts = np.unique(compute_host_keys(flagged["source"]), return_counts=True)
        is_scanner = compute_host_keys(probes["source"]) == scanner_keys[counts.argmax()]
        probes = probes[is_scanner & (probes["time"] >= first_ns - MAX_LEAD_NS) & (probes["time"] <= last_ns)]
        targets: AnyArray = probes["destination"][np.isin(_compute_probe_keys(probes), _compute_probe_keys(flagged))]
        return targets[targets.any(axis=1)]


def _compute_probe_keys(packets: PacketRecords) -> AnyArray:
    networks = packets["destination"].copy()
    networks[:, -2:] = 0
    service_keys = packets["protocol"].astype(np.uint64) << np.uint64(16) | packets["destination_port"]
    keys: AnyArray = compute_host_keys(networks) ^ service_keys
    return keys
