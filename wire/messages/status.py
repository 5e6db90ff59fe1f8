"""The status that an agent or a sensor publishes, and a gateway reads. docs/api.md explains each field."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from wire.messages.health import DeviceHealth
from wire.messages.labels import LabelReport
from wire.messages.verdicts import VerdictResponse

MAX_STATUS_BYTES = 64 << 10
MAX_OUTDATED_SENSORS = 64
MAX_PREVIOUS_RUNS = 8
MAX_SENSOR_NAME_CHARACTERS = 40

DeviceRole = Literal["agent", "sensor"]
_Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_SensorName = Annotated[str, Meta(max_length=MAX_SENSOR_NAME_CHARACTERS)]


class StatusHeader(msgspec.Struct, frozen=True):
    """The fields that are common to every protocol version."""

    online: bool
    role: DeviceRole = "agent"
    protocol: _Count | None = None


class RunCounters(msgspec.Struct, frozen=True):
    """What a device waits to have acknowledged, and what it has lost. An agent's losses include its earlier runs."""

    run: Annotated[str, Meta(min_length=1, max_length=32)]  # changes at each start
    unacknowledged: _Count = 0  # a sensor's rows, or an agent's alerts
    packets_missed: _Count = 0
    rows_dropped: _Count = 0
    rows_lost: _Count = 0
    alerts_dropped: _Count = 0
    rows_unchecked: _Count = 0  # scored, but skipped by an agent's conversation baseline
    has_stopped: bool = False  # a sensor, cleanly


class DeliveryStatus(RunCounters, frozen=True):
    unacknowledged_seconds: _Count = 0  # since the next node last acknowledged anything
    previous_runs: Annotated[tuple[RunCounters, ...], Meta(max_length=MAX_PREVIOUS_RUNS)] = ()  # of a sensor


class StatusMessage(StatusHeader, frozen=True):
    time: str | None = None
    round: _Count | None = None
    cid: Annotated[str, Meta(max_length=128)] | None = None
    model_age_seconds: _Count | None = None
    epoch: _Count | None = None
    baseline: bool = False
    health: DeviceHealth | None = None  # None from release 0.1.0
    delivery: DeliveryStatus | None = None  # None from release 0.1.0
    packets: _Count = 0
    ignored: _Count = 0
    scored: _Count = 0
    published: _Count = 0
    dropped: _Count = 0
    lost: _Count = 0
    repeated: _Count = 0
    muted: _Count = 0
    missed: _Count = 0
    unparsed: Annotated[dict[str, _Count], Meta(max_length=64)] = msgspec.field(default_factory=dict)
    malformed: _Count = 0
    alerts: _Count = 0
    alerts_dropped: _Count = 0
    outdated_sensors: Annotated[tuple[_SensorName, ...], Meta(max_length=MAX_OUTDATED_SENSORS)] = ()
    accepts_labels: bool = False
    accepts_label_commands: bool = False  # Release 0.1.0 takes only verdicts.
    verdicts: tuple[VerdictResponse, ...] = ()
    labels: tuple[LabelReport, ...] | None = None  # newest first; None if they are unchanged
