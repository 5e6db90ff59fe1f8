"""Encodes the status that an agent or a sensor publishes. docs/api.md lists each role's fields."""

import msgspec

from wire.messages.status import StatusMessage

_SENSOR_ONLY_FIELDS = {"role", "packets", "ignored", "published", "missed", "unparsed"}
_COMMON_FIELDS = {"online", "protocol", "dropped", "health", "delivery"}


def encode_status(status: StatusMessage) -> bytes:
    """Return the JSON of `status`, without the fields that only the other role has."""
    is_sensor = status.role == "sensor"
    fields = msgspec.structs.asdict(status)
    names = (name for name in fields if name in _COMMON_FIELDS or (name in _SENSOR_ONLY_FIELDS) == is_sensor)
    return msgspec.json.encode({name: fields[name] for name in names})
