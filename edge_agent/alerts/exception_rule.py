"""A site's exception: the flagged rows, of one class and direction, that raise no alert at that site."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from edge_agent.alerts.incident import orient_packets
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import IcsOperation
from models.arrays import AnyArray
from wire.messages import mitre
from wire.messages.alerts import MIN_DOMINANT_SHARE
from wire.messages.packets import PacketRecords, format_address

MAX_RULE_ADDRESSES = 16  # An incident with more distinct addresses at one end matches any address at that end.

_SCAN_CLASS = "Scanning"


@dataclass(frozen=True, eq=False)
class _AddressColumn:
    """Distinct addresses, and each row's index into them. An absent address is the empty string."""

    addresses: list[str]
    indices: AnyArray

    @classmethod
    def from_field(cls, packets: PacketRecords, field: str) -> _AddressColumn:
        values = np.ascontiguousarray(packets[field])
        distinct_values, indices = np.unique(values.view(f"V{values.shape[1]}")[:, 0], return_inverse=True)
        format_value = (lambda value: value[:6].hex(":")) if field == "source_mac" else format_address
        return cls([format_value(value) if any(value) else "" for value in distinct_values.tolist()], indices)

    def count_rows(self) -> Counter[str]:
        return Counter(dict(zip(self.addresses, np.bincount(self.indices).tolist(), strict=True)))


class ExceptionRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """An empty field matches every row. A rule without any address matches only copies of its label's rows."""

    attack: str | None = None
    sources: tuple[str, ...] = ()  # the initiators of the flows
    source_macs: tuple[str, ...] = ()
    destinations: tuple[str, ...] = ()
    port: int | None = None  # of the destination
    operation: IcsOperation | None = None  # the highest that it allows. Such a rule also matches Unknown rows.

    @classmethod
    def from_incident(cls, class_name: str | None, rows: RowBatch) -> ExceptionRule:
        """Return the narrowest rule that covers a repetition of the incident whose sample is `rows`."""
        packets = orient_packets(rows, np.arange(len(rows)), class_name or "")
        is_spoofing = mitre.find_technique(class_name or "") == mitre.ADVERSARY_IN_THE_MIDDLE
        # The IP addresses in a spoofed frame belong to the victims.
        uses_mac = bool(is_spoofing or not packets["source"].any()) and packets["source_mac"].any()
        source_column = _AddressColumn.from_field(packets, "source_mac" if uses_mac else "source")
        ((top_source, top_count),) = source_column.count_rows().most_common(1)
        if has_single_source := bool(top_source) and top_count >= MIN_DOMINANT_SHARE * len(packets):
            is_selected = source_column.indices == source_column.addresses.index(top_source)
            rows, packets = rows.select_rows(is_selected), packets[is_selected]
        sources, destinations = _list_addresses(packets, "source"), _list_addresses(packets, "destination")
        if uses_mac:
            return cls(class_name, () if has_single_source else sources, _list_addresses(packets, "source_mac"))
        if class_name == _SCAN_CLASS and has_single_source:  # The next scan has other targets and ports.
            return cls(class_name, sources)
        ports = np.unique(packets["destination_port"]).tolist()
        port = (ports[0] or None) if len(ports) == 1 else None
        operations = rows.get_integers("ics.operation", max(IcsOperation))
        # A master has many controllers, and its incident may so far have only some of them.
        if has_single_source and port and operations.min() >= IcsOperation.WRITE:
            return cls(class_name, sources, port=port, operation=IcsOperation(int(operations.max())))
        return cls(class_name, sources, (), destinations, port)

    @property
    def has_addresses(self) -> bool:
        return bool(self.sources or self.source_macs or self.destinations)

    def __str__(self) -> str:
        parts = [self.attack or "any class"]
        if not self.has_addresses:
            return f"{parts[0]} on identical rows"
        for preposition, values in (("from", self.source_macs), ("from", self.sources), ("to", self.destinations)):
            if values:
                parts.append(f"{preposition} {', '.join(values)}")
        if self.port:
            parts.append(f"on port {self.port}")
        if self.operation:
            parts.append(f"for operations up to {self.operation.name.lower()}")
        return " ".join(parts)


def _list_addresses(packets: PacketRecords, field: str) -> tuple[str, ...]:
    """Return the distinct addresses in `field`, or none if there are more than MAX_RULE_ADDRESSES."""
    addresses = tuple(filter(None, _AddressColumn.from_field(packets, field).addresses))
    return addresses if len(addresses) <= MAX_RULE_ADDRESSES else ()
