"""An alert, in Suricata's EVE JSON format. docs/api.md explains each field."""

import zlib
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from wire.messages.mitre import find_technique

AlertState = Literal["new", "update", "end"]

MAX_ALERT_BYTES = 20 << 10
MAX_LISTED_ADDRESSES = 5  # of each end of an incident, with their row counts
MAX_EXACT_HOST_COUNT = 4096  # From here on, the number of distinct hosts is an estimate.
MAX_ADDRESS_RANGES, MAX_RANGE_BLOCKS = 32, 256  # of each end; a block is 256 consecutive addresses
MAX_ACTIVITY_INTERVALS = 32
MIN_DOMINANT_SHARE = 0.8  # of an incident's rows, for one host to be its source or its destination

_Ranges = Annotated[tuple[str, ...], Meta(max_length=MAX_ADDRESS_RANGES)]
_DNS_PORT = 53
# Suricata reserves the signature IDs 1,000,000 to 1,999,999 for local rules.
_LOCAL_SIGNATURE_BASE = 1_000_000


class AlertSignature(msgspec.Struct, frozen=True):
    signature_id: int
    signature: str
    category: str
    action: str = "allowed"
    gid: int = 1
    rev: int = 1
    severity: int = 2
    metadata: dict[str, list[str]] | msgspec.UnsetType = msgspec.UNSET


# Text from packets and a feature's name are values and never keys: a SIEM creates an index field for each key, and
# reads its dots as nesting.
class EvidenceItem(msgspec.Struct, frozen=True):
    kind: str
    value: str


class AddressCount(msgspec.Struct, frozen=True):
    address: str
    count: int


class FeatureValue(msgspec.Struct, frozen=True):
    name: str
    value: float | None  # A non-finite value is encoded as null.


class AlertActivity(msgspec.Struct, frozen=True):
    """The number of flagged rows in consecutive intervals."""

    start: str
    interval_seconds: Annotated[int, Meta(ge=1)]
    counts: Annotated[tuple[int, ...], Meta(max_length=MAX_ACTIVITY_INTERVALS)]


class AlertDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    attack: str = msgspec.field(name="class")
    confidence: float
    count: int
    cid: str
    round: int | None = None  # None for a model that was loaded from a file
    incident: str | None = None
    state: AlertState | None = None
    first: str | None = None
    last: str | None = None
    summary: str | None = None
    evidence: tuple[EvidenceItem, ...] = ()
    top_features: tuple[FeatureValue, ...] = ()
    inputs: tuple[FeatureValue, ...] = ()  # the non-zero features of the most confident row, for provenance
    top_sources: tuple[AddressCount, ...] = ()
    top_destinations: tuple[AddressCount, ...] = ()
    source_count: int | None = None
    destination_count: int | None = None
    source_ranges: _Ranges = ()  # only if there are more sources than `top_sources` has
    destination_ranges: _Ranges = ()
    impersonated: tuple[str, ...] = ()
    activity: AlertActivity | None = None
    # Only from release 0.1.0, in place of the three `top_` lists.
    features: Mapping[str, float | None] | None = None
    sources: dict[str, int] | None = None
    destinations: dict[str, int] | None = None
    source_mac: str | None = None
    site: str | None = None
    sensor: str | None = None
    agent: str | None = None  # the silent agent, in a Silent alert
    file: str | None = None
    row: int | None = None


class Alert(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    timestamp: str
    event_type: Literal["alert"]
    host: str
    src_ip: str | None = None
    src_port: int | None = None
    dest_ip: str | None = None
    dest_port: int | None = None
    proto: str | None = None
    alert: AlertSignature
    blockhfl: AlertDetails


@lru_cache
def build_signature(attack_class: str) -> AlertSignature:
    signature_id = _LOCAL_SIGNATURE_BASE + zlib.crc32(attack_class.encode()) % _LOCAL_SIGNATURE_BASE
    signature = AlertSignature(signature_id, f"Block-HFL {attack_class}", attack_class)
    if (technique := find_technique(attack_class)) is None:
        return signature
    metadata = {
        "mitre_tactic_id": [technique.tactic_id],
        "mitre_tactic_name": [technique.tactic_name],
        "mitre_technique_id": [technique.id],
        "mitre_technique_name": [technique.name],
    }
    return msgspec.structs.replace(signature, metadata=metadata)


def find_dominant_address(top_counts: Mapping[str, int], row_count: int) -> str | None:
    """Return the only address of `top_counts`, or the one that has MIN_DOMINANT_SHARE of the rows."""
    address = max(top_counts, key=top_counts.__getitem__, default=None)
    return (
        address if address and (len(top_counts) == 1 or top_counts[address] >= MIN_DOMINANT_SHARE * row_count) else None
    )


def identifies_spoofer(source_port: int | None) -> bool:
    """Return whether an MITM incident's MAC address is the attacker's. Of two DNS responses, either may be flagged."""
    return source_port != _DNS_PORT


def format_host_count(count: int, noun: str) -> str:
    return f"{'about ' if count >= MAX_EXACT_HOST_COUNT else ''}{count:,} {noun}{'' if count == 1 else 's'}"


def format_timestamp(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")
