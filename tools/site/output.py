"""What `blockhfl run` prints: its link and each new incident on standard output, and its progress in the log."""

import contextlib
import logging
import os
import socket
import threading
from ipaddress import ip_address

import msgspec

from wire.messages import events
from wire.messages.alerts import Alert
from wire.settings.sections import ListenerSettings

log = logging.getLogger(__name__)


class SiteEventLog:
    """Logs the services' events in words, and records which services are listening."""

    def __init__(self, node_names: tuple[str, ...]) -> None:
        self.is_listening = {name: threading.Event() for name in node_names}

    def handle_event(self, event: events.ServiceEvent) -> None:
        match event:
            case events.ListeningEvent():
                self.is_listening[event.node].set()
            case events.InstalledEvent():
                log.info("Detecting with the verified model of round %d, %s.", event.round, event.cid)
            case events.TrainedEvent():
                log.info("Trained on %d labelled rows for round %d.", event.rows, event.round)
            case events.FailedEvent():
                log.warning("Round %d failed. %s", event.round, event.cause)
            case events.NewDeviceEvent():
                log.info("New device: %s.", ", ".join(event.addresses) or event.device)


def print_dashboard_link(http: ListenerSettings, token: str) -> None:
    host, port = http.address
    address = f"{socket.gethostname()}:{port}" if ip_address(host).is_unspecified else http.listen
    print_line(f"Dashboard: {'https' if http.uses_tls else 'http'}://{address}/#token={token}")


def print_new_incident(_: str, payload: bytes) -> None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        details = msgspec.json.decode(payload, type=Alert).blockhfl
        if details.state == "new":
            print_line(f"{details.attack}: {details.summary or 'see the dashboard.'}")


def print_line(text: str) -> None:
    """Write `text` with its control characters escaped, since it may come from packets. A closed pipe is ignored."""
    escaped_text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    with contextlib.suppress(OSError):
        os.write(1, f"{escaped_text}\n".encode())
