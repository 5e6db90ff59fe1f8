"""Selects a site's normal rows: the negatives for training, and the unflagged part of a clean period."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from edge_agent.alerts.host_group import HostPairs, compute_host_keys
from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.labeling.label import PURPOSE_ATTACK, PURPOSE_BASELINE, PURPOSE_CLEAN, PURPOSE_DISMISSED, Label
from edge_agent.labeling.label_store import LabelStore, concatenate_features
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.packet_filter import RowMask
from edge_agent.row_batch import ReservoirSample, RowBatch
from edge_agent.sensor.codes import IcsOperation, SenderRole
from models.arrays import AnyArray, FloatArray
from models.schema import Schema
from wire.errors import WireError
from wire.messages.packets import PACKET_DTYPE, PacketRecords

MAX_RECENT_ROWS = 50_000
# The first packets of an attack precede its first flagged row, and the last replies follow its last one.
FLAGGED_MARGIN_NS = 60 * 10**9
# An operator's estimate of when an attack began may be this late.
MAX_ATTACK_LEAD_NS = 3600 * 10**9


def _compute_pair_keys(packets: PacketRecords) -> AnyArray:
    """Return a key that is equal for both directions between two hosts, and 0 for a row without addresses."""
    pairs = HostPairs.from_packets(packets)
    keys: AnyArray = np.minimum(pairs.sources, pairs.destinations) * np.uint64(0x2545F4914F6CDD1D)
    keys += np.maximum(pairs.sources, pairs.destinations)
    return keys


def match_flagged_conversations(packets: PacketRecords, flagged_packets: Iterable[PacketRecords]) -> RowMask:
    """Return a mask of the `packets` within FLAGGED_MARGIN_NS of a flagged packet between the same two hosts."""
    flagged = np.concatenate([packets[:0], *flagged_packets])
    all_packets = np.concatenate([flagged, packets])
    keys, times = _compute_pair_keys(all_packets), all_packets["time"]
    order, is_near = np.lexsort((times, keys)), np.zeros(len(all_packets), np.bool_)
    for indices in (order, order[::-1]):
        # The position of the nearest flagged packet in this direction, or -1.
        positions = np.maximum.accumulate(np.where(indices < len(flagged), np.arange(len(indices)), -1))
        nearest = indices[positions]
        is_same_pair = (positions >= 0) & (keys[nearest] == keys[indices]) & (keys[indices] != 0)
        is_near[indices] |= is_same_pair & (np.abs(times[nearest] - times[indices]) <= FLAGGED_MARGIN_NS)
    return is_near[len(flagged) :]


@dataclass(frozen=True, eq=False)
class _LabeledHosts:
    """The hosts of an attack label or a dismissal, whose unlabelled rows may be more of the same traffic."""

    label: Label
    packets: PacketRecords
    client_keys: AnyArray

    @classmethod
    def from_label(cls, label_store: LabelStore, label: Label) -> _LabeledHosts:
        all_packets, client_packets = [np.empty(0, PACKET_DTYPE)], [np.empty(0, PACKET_DTYPE)]
        for rows in label_store.load_batches(label):
            all_packets.append(rows.packets)
            client_packets.append(rows.packets[rows.get_column("flow.role") == SenderRole.CLIENT])
        client_keys = np.setdiff1d(HostPairs.from_packets(np.concatenate(client_packets)).sources, np.uint64(0))
        return cls(label, np.concatenate(all_packets), client_keys)

    def match_recent_rows(self, packets: PacketRecords, hosts: HostPairs, pair_keys: AnyArray) -> RowMask:
        """Return a mask of the `packets`, with `hosts` and `pair_keys`, that must not count as normal."""
        is_pair: RowMask = np.isin(pair_keys, _compute_pair_keys(self.packets))
        if self.label.purpose == PURPOSE_DISMISSED or not len(self.packets):
            return is_pair
        # A client may continue with other servers, which a sample of its rows lacks.
        is_client = np.isin(hosts.sources, self.client_keys) | np.isin(hosts.destinations, self.client_keys)
        times, start_ns, end_ns = packets["time"], self.packets["time"].min(), self.packets["time"].max()
        is_match: RowMask = (is_pair | is_client) & (times >= start_ns - MAX_ATTACK_LEAD_NS)
        # If the operator chose a period of this site's traffic, what precedes that period is normal.
        is_period = self.label.incident_id is None and np.any(is_pair & (times >= start_ns) & (times <= end_ns))
        return is_match if is_period else is_match | is_pair


def load_normal_rows(state_directory: Path, schema: Schema) -> FloatArray:
    """Return the features of the clean labels, and of a sample of at most MAX_RECENT_ROWS recent rows for each layout.

    Rows that may belong to an attack label, a dismissal or an incident are left out. The rest may still hold attacks.
    """
    label_store = LabelStore(state_directory)
    labels = label_store.list_labels()
    labeled_hosts = [
        _LabeledHosts.from_label(label_store, label)
        for label in labels
        if label.purpose in (PURPOSE_ATTACK, PURPOSE_DISMISSED)
    ]
    clean_batches = (
        _load_clean_rows(label_store, label, labeled_hosts)
        for label in labels
        if label.purpose in (PURPOSE_CLEAN, PURPOSE_BASELINE)
    )
    clean_features = _select_features(chain.from_iterable(clean_batches), ColumnMapper(schema, allow_subset=True))
    recent_features = _select_features(_load_recent_rows(state_directory, labeled_hosts), ColumnMapper(schema))
    return concatenate_features(chain(clean_features, recent_features), schema)


def _load_clean_rows(label_store: LabelStore, label: Label, labeled_hosts: list[_LabeledHosts]) -> Iterator[RowBatch]:
    """Yield the rows of a clean `label`, without the conversations of smaller attack labels, which take precedence."""
    attack_packets = [
        hosts.packets
        for hosts in labeled_hosts
        if hosts.label.purpose == PURPOSE_ATTACK
        and (hosts.label.row_count, -hosts.label.id) < (label.row_count, -label.id)
    ]
    batches_by_layout: defaultdict[tuple[str, ...], list[RowBatch]] = defaultdict(list)
    for rows in label_store.load_batches(label):
        batches_by_layout[rows.columns].append(rows)
    for rows in map(RowBatch.from_batches, batches_by_layout.values()):
        is_excluded = match_flagged_conversations(rows.packets, attack_packets)
        if label.purpose == PURPOSE_BASELINE:
            is_excluded |= _match_other_masters(rows, labeled_hosts)
        yield rows.select_rows(~is_excluded)


def _load_recent_rows(state_directory: Path, labeled_hosts: list[_LabeledHosts]) -> Iterator[RowBatch]:
    samples: defaultdict[tuple[str, ...], ReservoirSample] = defaultdict(lambda: ReservoirSample(MAX_RECENT_ROWS))
    recent_rows = RecentRowStore(state_directory)
    for row_batch in recent_rows.read_time_range(0, 1 << 62):
        samples[row_batch.columns].add_rows(row_batch)
    for rows in filter(None, (sample.get_rows() for sample in samples.values())):
        host_pairs, pair_keys = HostPairs.from_packets(rows.packets), _compute_pair_keys(rows.packets)
        start_ns, end_ns = int(rows.packets["time"].min()), int(rows.packets["time"].max())
        incident_packets = recent_rows.read_incident_packets(start_ns - FLAGGED_MARGIN_NS, end_ns + FLAGGED_MARGIN_NS)
        is_excluded = match_flagged_conversations(rows.packets, incident_packets)
        for hosts in labeled_hosts:
            is_excluded |= hosts.match_recent_rows(rows.packets, host_pairs, pair_keys)
        yield rows.select_rows(~(is_excluded | _match_other_masters(rows, labeled_hosts)))


def _match_other_masters(rows: RowBatch, labeled_hosts: list[_LabeledHosts]) -> RowMask:
    """Return a mask of the commands of unlabelled clients, which the baseline exempts from a command rule."""
    is_match: RowMask = rows.get_column("ics.operation") >= IcsOperation.WRITE
    source_keys = compute_host_keys(rows.packets["source"])
    for hosts in labeled_hosts:
        if hosts.label.purpose == PURPOSE_ATTACK:
            is_match &= ~np.isin(source_keys, hosts.client_keys)
    return is_match


def _select_features(batches: Iterable[RowBatch], column_mapper: ColumnMapper) -> Iterator[FloatArray]:
    for rows in batches:
        with contextlib.suppress(WireError):  # The layout lacks columns of the model.
            yield column_mapper.select_features(rows.columns, rows.values)
