"""Removes the detections that a site's exceptions and mute rules match, and counts the matches of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.alerts.host_group import compute_host_keys, get_mac_keys
from edge_agent.alerts.incident import orient_packets
from edge_agent.detection.detector import UNKNOWN_CLASS, Detections, Detector
from edge_agent.packet_filter import RowMask, match_endpoint, match_network
from edge_agent.row_batch import RowBatch
from models.schema import normalize_name
from wire.messages.packets import PacketRecords, pack_address

if TYPE_CHECKING:  # The settings import the chain's libraries, which `detect` does not need.
    from edge_agent.settings import MuteRule


class ExceptionMatcher:
    """Matches rows with the exception of label `label_id`. `batches` are needed if `rule` has no addresses."""

    def __init__(self, label_id: int, rule: ExceptionRule, batches: Sequence[RowBatch] = ()) -> None:
        self.label_id, self._rule = label_id, rule
        self.allows_commands = rule.operation is not None
        self.source_keys, self._destination_keys = _compute_keys(rule.sources), _compute_keys(rule.destinations)
        self._mac_keys = [int.from_bytes(bytes.fromhex(mac.replace(":", "")), "little") for mac in rule.source_macs]
        self._row_values = {row.tobytes() for row_batch in batches for row in row_batch.values}

    def is_class_matched(self, class_name: str) -> bool:
        if self.allows_commands and class_name == UNKNOWN_CLASS:
            return True
        return class_name == self._rule.attack if self._rule.attack else class_name != UNKNOWN_CLASS

    def match_rows(self, rows: RowBatch, packets: PacketRecords) -> RowMask:
        """Return a mask of `rows`. `packets` are their records, from `orient_packets`."""
        if not self._rule.has_addresses:
            return np.array([row.tobytes() in self._row_values for row in rows.values], np.bool_)
        mask = np.ones(len(packets), np.bool_)
        for field, keys in (("source", self.source_keys), ("destination", self._destination_keys)):
            if keys:
                mask &= np.isin(compute_host_keys(packets[field]), np.array(keys, np.uint64))
        if self._mac_keys:
            mask &= np.isin(get_mac_keys(packets), np.array(self._mac_keys, np.uint64))
        if self._rule.port:
            mask &= packets["destination_port"] == self._rule.port
        if self._rule.operation:
            mask &= rows.get_column("ics.operation") <= self._rule.operation
        return mask


def _compute_keys(addresses: Sequence[str]) -> list[int]:
    packed = np.frombuffer(b"".join(map(pack_address, addresses)), np.uint8).reshape(-1, 16)
    keys: list[int] = compute_host_keys(packed).tolist()
    return keys


class AlertSuppressor:
    """Only the scoring thread writes the counters. Another thread may replace `exceptions`."""

    def __init__(self, mute_rules: Sequence[MuteRule] = ()) -> None:
        self.mute_rules = mute_rules
        self.exceptions: Sequence[ExceptionMatcher] = ()
        self.mute_counts = [0] * len(mute_rules)  # rows, by rule index
        self.exception_counts: Counter[int] = Counter()  # rows, by label ID
        self.suppressed_count = 0  # rows

    def filter_detections(self, detector: Detector, row_batch: RowBatch, detections: Detections) -> Detections:
        """Return the `detections` that no rule matches."""
        if not ((self.mute_rules or self.exceptions) and len(detections.row_indices)):
            return detections
        is_suppressed = np.zeros(len(detections.row_indices), np.bool_)
        for class_index in np.unique(detections.class_indices):
            has_class = detections.class_indices == class_index
            rows = row_batch.select_rows(detections.row_indices[has_class])
            is_suppressed[has_class] = self._match_rows(detector.classes[class_index], rows)
        self.suppressed_count += int(np.count_nonzero(is_suppressed))
        return detections.select_rows(~is_suppressed)

    def discount_commands(self, detector: Detector, row_batch: RowBatch, detections: Detections) -> Detections:
        """Return `detections`, with the commands that an exception allows marked as not confident.

        The baseline would otherwise take them for an attack, and ignore all other traffic between their hosts.
        """
        if not (len(detections.row_indices) and any(matcher.allows_commands for matcher in self.exceptions)):
            return detections
        is_confident, rows = detections.is_confident.copy(), row_batch.select_rows(detections.row_indices)
        for class_index in np.unique(detections.class_indices):
            class_name, has_class = detector.classes[class_index], detections.class_indices == class_index
            packets = orient_packets(rows, np.arange(len(rows)), class_name)
            for matcher in self.exceptions:
                if matcher.allows_commands and matcher.is_class_matched(class_name):
                    is_confident &= ~(has_class & matcher.match_rows(rows, packets))
        return replace(detections, is_confident=is_confident)

    def _match_rows(self, class_name: str, rows: RowBatch) -> RowMask:
        packets, is_matched = orient_packets(rows, np.arange(len(rows)), class_name), np.zeros(len(rows), np.bool_)
        for rule_index, rule in enumerate(self.mute_rules):
            if rule.attack is None or normalize_name(rule.attack) == normalize_name(class_name):
                is_matched |= (mask := _match_mute_rule(rule, packets))
                self.mute_counts[rule_index] += int(np.count_nonzero(mask))
        source_keys = set(compute_host_keys(packets["source"]).tolist())
        for matcher in self.exceptions:
            is_candidate = not (matcher.source_keys and source_keys.isdisjoint(matcher.source_keys))
            if is_candidate and matcher.is_class_matched(class_name):
                is_matched |= (mask := matcher.match_rows(rows, packets))
                self.exception_counts[matcher.label_id] += int(np.count_nonzero(mask))
        return is_matched


def _match_mute_rule(rule: MuteRule, packets: PacketRecords) -> RowMask:
    if rule.address is None or rule.direction == "both":
        return match_endpoint(packets, rule.address, rule.port)
    address_field = "source" if rule.direction == "from" else "destination"
    return match_network(packets, address_field, rule.address) & match_endpoint(packets, None, rule.port)
