"""Converts raw annotations to text, and removes credentials from it."""

import html
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address
from urllib.parse import unquote, unquote_plus

from edge_agent.sensor.codes import AppProtocol
from edge_agent.sensor.content.annotation_log import BYTE_COUNT, HAS_TOKENS, RECORD_COUNT, AnnotationLog
from edge_agent.sensor.protocols import MAC_BYTES
from wire.messages.annotations import MAX_ANNOTATION_CHARACTERS, Annotation, AnnotationKind

_REDACTED = "[redacted]"
_SECRET_NAME = re.compile(
    r"pass|pw|psw|psk|secret|token|auth(?!or\b)|cookie|sess|sid\b|key(?!word)|cred|(?<![a-z])sig|jwt|otp|pin\b",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"(?<![\w%.\[\]-])([\w%.\[\]-]++)=")
# The name of a header, a JSON member or an XML element.
_FIELD = re.compile(r"""(?<![\w-])([\w-]++)\\?(?:["']\s*+:|:|>|\s[^<>]{0,200}+>)""")
_ENCODED_PARAMETER = re.compile(r"(?<![\w-])([\w-]++)=(?!\[redacted\])")
_USER_INFO = re.compile(r"(?<=://)[^/@\s]*+@")
_ENTITY = re.compile(r"&#\w{1,8};?|&[a-z]{2,8};")
_UNICODE_ESCAPE = re.compile(r"[%\\]u(00[2-7][0-9a-f])", re.IGNORECASE)
_SHELL_COMMAND = re.compile(
    r"\b(?:enable|system|shell|linuxshell|sh|busybox|wget|curl|tftp|ftpget|chmod|echo|cat|cd|rm)\b"
)
_ICS_FORMATS = {
    AppProtocol.MODBUS: "Modbus function {function}, unit {unit}",
    AppProtocol.S7COMM: "S7comm function {function:#04x}",
    AppProtocol.DNP3: "DNP3 function {function}, outstation {unit}",
    AppProtocol.IEC104: "IEC 104 type {function}, station {unit}",
    AppProtocol.ETHERNET_IP: "EtherNet/IP service {function:#04x}",
}
_TEXT_CACHE_SIZE = 4096


def _decode_ascii(raw_text: bytes) -> str:
    return raw_text.decode("ascii", "backslashreplace")


def _redact_parameters(line: str) -> str:
    """Replace the value of each `name=value` with a secret name. This precedes decoding, which may add an `&`."""
    parts = line.split("&")
    for index, part in enumerate(parts):
        for match in _PARAMETER.finditer(part):
            if _SECRET_NAME.search(unquote(match[1])):
                parts[index] = part[: match.end()] + _REDACTED
                break
    return "&".join(parts)


def _truncate_at_secret(text: str, name_pattern: re.Pattern[str]) -> str:
    for match in name_pattern.finditer(text):
        if _SECRET_NAME.search(match[1]):
            return text[: match.end(1)] + " " + _REDACTED
    return text


def _format_request_line(line: str) -> str:
    text = _redact_parameters(_truncate_at_secret(_USER_INFO.sub("", line), _FIELD))
    if "%" not in text and "&" not in text and "\\" not in text:
        return text.replace("+", " ")
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), unquote(unquote_plus(text)))
    text = _UNICODE_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    # Decoding may reveal a nested document or URL.
    return _truncate_at_secret(_truncate_at_secret(_USER_INFO.sub("", text), _FIELD), _ENCODED_PARAMETER)


def _format_request(raw_text: bytes) -> str:
    return " | ".join(map(_format_request_line, _decode_ascii(raw_text).split("\n")))


def _format_operation(raw_text: bytes) -> str:
    protocol, function, unit, address = struct.unpack("<4i", raw_text)
    text = _ICS_FORMATS[protocol].format(function=function, unit=unit)
    return text if address < 0 else f"{text}, address {address}"


def _format_lease(raw_text: bytes) -> str:
    mac, address, seconds = struct.unpack("!6sII", raw_text)
    return f"{mac.hex(':')} {IPv4Address(address)} {seconds}"


def _format_host_name(raw_text: bytes) -> str:
    return f"{raw_text[:MAC_BYTES].hex(':')} {_decode_ascii(raw_text[MAC_BYTES:].rstrip(b'\0'))}"


_FORMATTERS: dict[int, Callable[[bytes], str]] = {
    AnnotationKind.DNS_NAME: _decode_ascii,
    AnnotationKind.HTTP_REQUEST: _format_request,
    AnnotationKind.ICS_OPERATION: _format_operation,
    AnnotationKind.DHCP_HOST_NAME: _format_host_name,
    AnnotationKind.DHCP_LEASE: _format_lease,
    AnnotationKind.MDNS_NAME: _decode_ascii,
    AnnotationKind.SHELL_COMMAND: lambda raw_text: " ".join(_SHELL_COMMAND.findall(_decode_ascii(raw_text))),
}


@lru_cache(_TEXT_CACHE_SIZE)
def format_annotation(kind: int, raw_text: bytes) -> str:
    """Return printable text of at most MAX_ANNOTATION_CHARACTERS."""
    text = _FORMATTERS[kind](raw_text)[:MAX_ANNOTATION_CHARACTERS]
    return text if text.isprintable() else text.encode("unicode_escape").decode()[:MAX_ANNOTATION_CHARACTERS]


def drain_annotations(log: AnnotationLog) -> list[Annotation]:
    """Return the annotations in `log` in row order, and empty it."""
    records = sorted(log.records[: log.counts[RECORD_COUNT]].tolist())
    text = log.text[: log.counts[BYTE_COUNT]].tobytes()
    log.counts[:] = 0
    return [
        Annotation(row, kind & ~HAS_TOKENS, format_annotation(kind & ~HAS_TOKENS, text[start:end]))
        for row, kind, start, end in records
    ]
