"""ABI encoding and decoding of the registry contract's calls, events and errors."""

import json
from typing import Any

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError
from eth_hash.auto import keccak
from eth_utils.abi import abi_to_signature, get_abi_input_types, get_abi_output_types

from chain.errors import RejectedError
from contracts import ARTIFACT_PATH

_ARTIFACT = json.loads(ARTIFACT_PATH.read_bytes())
_ABI_ENTRIES = {entry["name"]: entry for entry in _ARTIFACT["abi"] if "name" in entry}
_SIGNATURE_HASHES = {name: keccak(abi_to_signature(entry).encode()) for name, entry in _ABI_ENTRIES.items()}
_ERRORS_BY_SELECTOR = {
    _SIGNATURE_HASHES[name][:4]: entry for name, entry in _ABI_ENTRIES.items() if entry["type"] == "error"
}

BYTECODE = bytes.fromhex(_ARTIFACT["bytecode"].removeprefix("0x"))


def encode_call(function: str, *arguments: object) -> bytes:
    return _SIGNATURE_HASHES[function][:4] + encode(get_abi_input_types(_ABI_ENTRIES[function]), arguments)


def decode_return_values(function: str, data: bytes) -> tuple[Any, ...]:
    return _decode_values(get_abi_output_types(_ABI_ENTRIES[function]), data)


def encode_event_topics(event: str, indexed_value: int) -> list[str]:
    """Return the log filter topics for `event` with the round or epoch `indexed_value`."""
    return [f"0x{_SIGNATURE_HASHES[event].hex()}", f"0x{indexed_value:064x}"]


def decode_event_fields(event: str, data: bytes) -> dict[str, Any]:
    """Return the non-indexed fields of `event`, keyed by name."""
    fields = {field["name"]: field["type"] for field in _ABI_ENTRIES[event]["inputs"] if not field["indexed"]}
    return dict(zip(fields, _decode_values(list(fields.values()), data), strict=True))


def decode_revert_reason(data: bytes) -> str | None:
    """Return the contract error in `data`, such as `WrongRound(expected=4, given=3)`, or None if it is unknown."""
    if (error := _ERRORS_BY_SELECTOR.get(data[:4])) is None:
        return None
    values = _decode_values(get_abi_input_types(error), data[4:])
    printable_values = (value.hex() if isinstance(value, bytes) else value for value in values)
    fields = (f"{field['name']}={value}" for field, value in zip(error["inputs"], printable_values, strict=True))
    return f"{error['name']}({', '.join(fields)})"


def _decode_values(types: list[str], data: bytes) -> tuple[Any, ...]:
    try:
        return decode(types, data)
    except DecodingError, ValueError, OverflowError:
        raise RejectedError("The response does not match the registry's ABI. Check the contract's address.") from None
