"""The evidence of an incident: its distinct hosts and ports, and text from its packets. All of it is bounded."""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile

import msgspec
import numpy as np

from edge_agent.alerts.host_group import compute_host_keys
from edge_agent.alerts.incident_state import EvidenceState
from edge_agent.row_batch import RowBatch
from models.arrays import AnyArray, IndexArray
from wire.messages.alerts import MAX_EXACT_HOST_COUNT, EvidenceItem
from wire.messages.annotations import AnnotationKind
from wire.messages.packets import PacketRecords

MAX_EVIDENCE_BYTES = 4096  # as JSON; a gateway rejects an alert above MAX_ALERT_BYTES
MAX_VALUE_CHARACTERS = 400
MAX_TEXTS_PER_KIND = 5

_MAX_PORT_RANGES = 32
_MAX_RECENT_REQUESTS = 1024
_MAX_REQUEST_AGE_NS = 10 * 10**9  # A sensor annotates a repeated request once in 5 s.
_MAX_REQUEST_LOOKUPS = 8  # per incident
_EVIDENCE_KINDS: dict[int, str] = {
    AnnotationKind.HTTP_REQUEST: "request",
    AnnotationKind.ICS_OPERATION: "operation",
    AnnotationKind.SHELL_COMMAND: "command",
    AnnotationKind.DNS_NAME: "query",
}


class DistinctCounter:
    """Counts distinct addresses: exactly below MAX_EXACT_HOST_COUNT, and then from the k minimum hash values."""

    def __init__(self) -> None:
        self.min_hashes: AnyArray = np.empty(0, np.uint64)

    def add_addresses(self, addresses: AnyArray) -> None:
        hashes = mix_bits(compute_host_keys(addresses))
        hashes = hashes[hashes != 0] if self.is_exact else hashes[(hashes != 0) & (hashes < self.min_hashes[-1])]
        self.min_hashes = _compute_sorted_union(self.min_hashes, hashes)[:MAX_EXACT_HOST_COUNT]

    @property
    def is_exact(self) -> bool:
        return len(self.min_hashes) < MAX_EXACT_HOST_COUNT

    @property
    def count(self) -> int:
        if self.is_exact:
            return len(self.min_hashes)
        estimate = max((MAX_EXACT_HOST_COUNT - 1) * 2**64 / int(self.min_hashes[-1]), MAX_EXACT_HOST_COUNT)
        return int(float(f"{estimate:.2g}"))


def _compute_sorted_union(first: AnyArray, second: AnyArray) -> AnyArray:
    """Equivalent to `np.union1d`, whose hash table is several times slower than a sort."""
    values = np.sort(np.concatenate([first, second]))
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def mix_bits(keys: AnyArray) -> AnyArray:
    """Return a uniformly distributed bijection of the uint64 `keys` that maps 0 to 0."""
    for _ in range(2):
        keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    mixed: AnyArray = keys ^ keys >> np.uint64(32)
    return mixed


class RecentRequests:
    """The latest annotated HTTP requests, for flagged rows that repeat a request and so have no annotation."""

    def __init__(self) -> None:
        self._requests: deque[tuple[int, int, int, str]] = deque(maxlen=_MAX_RECENT_REQUESTS)

    def add_requests(self, row_batch: RowBatch) -> None:
        if requests := [item for item in row_batch.annotations if item.kind == AnnotationKind.HTTP_REQUEST]:
            endpoints = _list_endpoints(row_batch.packets.take([request.row for request in requests]))
            self._requests.extend((*fields, request.text) for fields, request in zip(endpoints, requests, strict=True))

    def find_request(self, packets: PacketRecords) -> str | None:
        """Return the latest request between the hosts of the one record in `packets`, shortly before its time."""
        ((time_ns, *hosts),) = _list_endpoints(packets)
        for request_time_ns, *request_hosts, text in reversed(self._requests):
            if request_hosts == hosts and 0 <= time_ns - request_time_ns <= _MAX_REQUEST_AGE_NS:
                return text
        return None


def _list_endpoints(packets: PacketRecords) -> Iterator[tuple[int, int, int]]:
    sources, destinations = compute_host_keys(packets["source"]), compute_host_keys(packets["destination"])
    return zip(packets["time"].tolist(), sources.tolist(), destinations.tolist(), strict=True)


class IncidentEvidence:
    def __init__(self) -> None:
        self.sources, self.destinations = DistinctCounter(), DistinctCounter()
        self.ports: AnyArray = np.empty(0, np.uint16)  # sorted destination ports
        self.texts: dict[str, list[str]] = {kind: [] for kind in _EVIDENCE_KINDS.values()}
        self._request_lookup_count = 0

    def export_state(self) -> EvidenceState:
        arrays = self.sources.min_hashes, self.destinations.min_hashes, self.ports
        source_hashes, destination_hashes, ports = (array.tobytes() for array in arrays)
        texts = {kind: list(texts) for kind, texts in self.texts.items()}
        return EvidenceState(source_hashes, destination_hashes, ports, texts)

    def restore_state(self, state: EvidenceState) -> None:
        self.sources.min_hashes = np.frombuffer(state.source_hashes, np.uint64)
        self.destinations.min_hashes = np.frombuffer(state.destination_hashes, np.uint64)
        self.ports = np.frombuffer(state.ports, np.uint16)
        self.texts |= state.texts

    def add_packets(self, packets: PacketRecords) -> None:
        self.sources.add_addresses(packets["source"])
        self.destinations.add_addresses(packets["destination"])
        ports = packets["destination_port"]
        self.ports = _compute_sorted_union(self.ports, ports[ports != 0])

    def add_texts(self, row_batch: RowBatch, row_indices: IndexArray, recent_requests: RecentRequests) -> None:
        """Add the annotations of the rows `row_indices`."""
        for annotation in row_batch.find_annotations(row_indices, limit=4 * MAX_TEXTS_PER_KIND):
            if kind := _EVIDENCE_KINDS.get(annotation.kind):
                self._add_text(kind, annotation.text)
        if not self.texts["request"] and self._request_lookup_count < _MAX_REQUEST_LOOKUPS:
            request_indices = row_indices[row_batch.get_column("http.request.method")[row_indices] != 0]
            if len(request_indices):
                self._request_lookup_count += 1
                if text := recent_requests.find_request(row_batch.packets.take(request_indices[:1])):
                    self._add_text("request", text)

    def _add_text(self, kind: str, text: str) -> None:
        if len(texts := self.texts[kind]) < MAX_TEXTS_PER_KIND and text not in texts:
            texts.append(text)

    def find_domain(self) -> str | None:
        """Return the longest domain that all the queries share, or the first query if that is a top-level domain."""
        if not (queries := self.texts["query"]):
            return None
        levels = zip(*(reversed(query.lower().split(".")) for query in queries), strict=False)
        labels = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        return ".".join(reversed(labels)) if len(labels) > 1 else queries[0]

    def build_items(self, conversations: list[str]) -> tuple[EvidenceItem, ...]:
        """Return the evidence, most important first, within MAX_EVIDENCE_BYTES."""
        pairs = [("conversation", text) for text in conversations]
        if len(self.ports):
            pairs.append(("ports", _format_port_ranges(self.ports)))
        if domain := self.find_domain():
            pairs.append(("domain", domain))
        pairs += [(kind, text) for kind, texts in self.texts.items() for text in texts if text != domain]
        items, remaining_bytes = [], MAX_EVIDENCE_BYTES
        for kind, text in pairs:
            item = EvidenceItem(kind, sanitize_text(text, MAX_VALUE_CHARACTERS))
            if (item_bytes := len(msgspec.json.encode(item)) + 1) < remaining_bytes:
                items.append(item)
                remaining_bytes -= item_bytes
        return tuple(items)


def sanitize_text(text: str, max_characters: int) -> str:
    """Return `text` with each unprintable character escaped, truncated to `max_characters`."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text if len(text) <= max_characters else text[: max_characters - 1] + "…"


def _format_port_ranges(ports: AnyArray) -> str:
    """Return the sorted `ports` in the form `21-23, 80, 443`."""
    ends = np.append(np.flatnonzero(np.diff(ports) != 1), len(ports) - 1)[:_MAX_PORT_RANGES]
    bounds = zip(ports[np.append(0, ends[:-1] + 1)].tolist(), ports[ends].tolist(), strict=True)
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in bounds)
    omitted_count = len(ports) - 1 - int(ends[-1])
    return f"{text} and {omitted_count:,} more" if omitted_count else text
