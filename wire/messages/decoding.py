"""Size-limited decoding of untrusted JSON and MessagePack."""

from collections.abc import Callable

import msgspec

from wire.errors import WireError


def decode_json[Message](payload: bytes, message_type: type[Message], max_bytes: int) -> Message:
    """Return `payload` as a `message_type`. Raises WireError if it is malformed or exceeds `max_bytes`."""
    return _decode_payload(lambda data: msgspec.json.decode(data, type=message_type), payload, max_bytes)


def decode_msgpack[Message](payload: bytes, message_type: type[Message], max_bytes: int) -> Message:
    """Like `decode_json`, for MessagePack."""
    return _decode_payload(lambda data: msgspec.msgpack.decode(data, type=message_type), payload, max_bytes)


def _decode_payload[Message](decode: Callable[[bytes], Message], payload: bytes, max_bytes: int) -> Message:
    if len(payload) > max_bytes:
        raise WireError(f"its {len(payload):,} bytes exceed the limit of {max_bytes:,} bytes")
    try:
        return decode(payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WireError(f"it is malformed: {str(error)[:200]!r}") from None
