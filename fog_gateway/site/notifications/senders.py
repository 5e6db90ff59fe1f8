"""Delivers one notification to a URL. The URL may contain secrets, so no error or log record includes a part of it."""

import logging
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from urllib.parse import unquote, urlsplit

from fog_gateway.settings import Severity
from fog_gateway.site.notifications.messages import Notification
from wire.errors import WireError

TCP_SYSLOG_SCHEME = "syslog+tcp"
SYSLOG_PORT = 514
SYSLOG_TIMEOUT_SECONDS = 10
MAX_ERROR_CHARACTERS = 300
INVALID_URL_MESSAGE = (
    "Its `url` is not valid. Correct it in the gateway's settings; docs/notifications.md has examples."
)

_APPRISE_TYPES: dict[Severity, str] = {"low": "info", "medium": "warning", "high": "failure"}
# The facility `user`, with the levels that Apprise's syslog services use for those types.
_SYSLOG_PRIORITIES: dict[Severity, int] = {"low": 8 + 6, "medium": 8 + 4, "high": 8 + 2}
_WORD = re.compile(r"[^\W_]+")
# Apprise reports a status code, and a delivery to one of several recipients, only in its log entries. The codes are
# those that reject a message, not those of an outage, a rate limit, or a wrong login or path.
_REJECTION_PATTERNS_BY_LEVEL = {
    "WARNING": re.compile(r"error=4(?:00|03|06|13|14|15|22)\b|was refused: 55\d"),
    "INFO": re.compile(r"^Sent "),
    "DEBUG": re.compile(r"^Socket Exception: .*\(55\d, b"),
}
_is_sending = ContextVar("is_sending", default=False)

Sender = Callable[[Notification], None]


class DeliveryError(WireError):
    """A notification was not delivered."""


class RejectionError(DeliveryError):
    """The server is up, but rejected this notification or some of its recipients."""


def create_sender(url: str, site: str) -> Sender:
    """Return a function that delivers to `url`. Both raise DeliveryError."""
    if url.lower().startswith(f"{TCP_SYSLOG_SCHEME}://"):
        try:
            url_parts = urlsplit(url)
            host, port = (url_parts.hostname or "").encode("idna").decode(), url_parts.port or SYSLOG_PORT
        except ValueError:
            host = ""
        if not host:
            raise DeliveryError(INVALID_URL_MESSAGE)
        return partial(_send_tcp_syslog, (host, port), site)
    return _create_apprise_sender(url)


def _send_tcp_syslog(address: tuple[str, int], site: str, notification: Notification) -> None:
    """Send an RFC 5424 line. Apprise has syslog only over UDP, where a server that is down goes unnoticed."""
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    header = f"<{_SYSLOG_PRIORITIES[notification.severity]}>1 {timestamp} {site} blockhfl - - -"
    try:
        with socket.create_connection(address, SYSLOG_TIMEOUT_SECONDS) as connection:
            connection.sendall(f"{header} {notification.title}: {' | '.join(notification.lines)}\n".encode())
    except OSError as error:
        raise DeliveryError(f"Cannot reach the syslog server: {error.strerror or 'timed out'}.") from None


def _create_apprise_sender(url: str) -> Sender:
    _suppress_library_logs()
    import apprise  # Slow import, needed only by a gateway that has a channel.

    # Without a service timeout, Apprise sends on the caller's thread, and its socket timeouts still apply.
    # Without image URLs, a recipient's client fetches nothing from a third party.
    asset = apprise.AppriseAsset(
        app_id="Block-HFL",
        app_desc="Block-HFL",
        image_url_mask="",
        image_url_logo="",
        async_mode=False,
        service_timeout=0,
    )
    service = None
    with suppress(Exception):  # Each service has its own URL parser, whose error could quote the URL.
        service = apprise.Apprise.instantiate(url, asset)
    if service is None:
        raise DeliveryError(INVALID_URL_MESSAGE)
    client = apprise.Apprise(service, asset)
    separator = " | " if url.lower().startswith(("syslog:", "rsyslog:")) else "\n"

    def send_notification(notification: Notification) -> None:
        with _is_sending.set(True):
            result = client.notify(
                separator.join(notification.lines),
                notification.title,
                _APPRISE_TYPES[notification.severity],
                body_format=apprise.NotifyFormat.TEXT,
                log_level=logging.DEBUG,
            )
        if not result:
            entries = list(result.logs())
            causes = (entry.message for entry in entries if entry.level in ("WARNING", "ERROR", "CRITICAL"))
            cause = next(causes, "The service did not accept the message.")
            is_rejected = any(
                (pattern := _REJECTION_PATTERNS_BY_LEVEL.get(entry.level)) and pattern.search(entry.message)
                for entry in entries
            )
            error_type = RejectionError if is_rejected else DeliveryError
            raise error_type(redact_url(cause, url)[:MAX_ERROR_CHARACTERS])

    return send_notification


def redact_url(text: str, url: str) -> str:
    """Return `text` on one line, with `***` for each word that follows the scheme in `url`."""
    location = url.partition("://")[2].casefold()
    url_words = {*_WORD.findall(location), *_WORD.findall(unquote(location))}
    text = _WORD.sub(lambda match: "***" if match[0].casefold() in url_words else match[0], " ".join(text.split()))
    return re.sub(r"\*\*\*(?:\W?\*\*\*)+", "***", text)


def _suppress_library_logs() -> None:
    """Apprise's records name hosts and recipients, and urllib3 logs the whole URL if a response is malformed."""
    logging.getLogger("apprise").propagate = False
    logging.getLogger("apprise").setLevel(logging.DEBUG)  # A result has only the entries that its logger emits.
    for name in ("urllib3.connection", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_is_outside_delivery)


def _is_outside_delivery(_: logging.LogRecord) -> bool:
    return not _is_sending.get()
