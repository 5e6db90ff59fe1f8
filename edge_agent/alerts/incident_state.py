"""What a checkpoint stores of an open incident, so that it continues after the agent crashes."""

import msgspec

from wire.messages.alerts import Alert


class HostGroupState(msgspec.Struct, frozen=True, array_like=True):
    hosts: set[int]
    is_external: bool
    is_flood: bool
    initial_hosts: set[int]
    initial_sources: list[int]
    targets: list[int] | None


class IncidentProgress(msgspec.Struct, frozen=True, array_like=True):
    """The part that changes with each row. It is small, since every checkpoint has it."""

    id: str
    attack_class: str
    sensor: str | None
    row_count: int
    first_time_ns: int
    last_time_ns: int
    host_group: HostGroupState
    missing_weight: float
    timeout_seconds: int
    reported_count: int
    update_interval: float


class EvidenceState(msgspec.Struct, frozen=True):
    source_hashes: bytes
    destination_hashes: bytes
    ports: bytes
    texts: dict[str, list[str]]


class IncidentDetails(msgspec.Struct, frozen=True):
    """The part that is stored only after an alert."""

    alert: Alert
    evidence: EvidenceState
    source_counts: dict[bytes, int]
    destination_counts: dict[bytes, int]
    conversations: list[str]
    conversation_count: int
