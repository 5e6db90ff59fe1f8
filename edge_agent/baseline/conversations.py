"""The table of a site's conversations."""

import math
from collections.abc import Container, Iterator
from socket import IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

import msgspec

from edge_agent.baseline import services
from wire.messages.inventory import MAX_CONVERSATIONS, ConversationStatus

# The peers that are not devices.
EXTERNAL_PEER, BROADCAST_PEER = "external", "broadcast"

MAX_PAIR_CONVERSATIONS = 256

# A client that has used this many unlisted ports of one server is assumed to choose them dynamically.
_MIN_DYNAMIC_PORT_COUNTS = {IPPROTO_TCP: 8, IPPROTO_UDP: 3}
_MAX_IDLE_SECONDS = {"reported": 86400, "learnt": 90 * 86400}


class ConversationKey(NamedTuple):
    client: str  # a device's id, or EXTERNAL_PEER
    server: str  # a device's id, EXTERNAL_PEER or BROADCAST_PEER
    protocol: int  # the IP protocol number
    port: int  # the server's, normalized
    operation: int = 0  # an IcsOperation


class Conversation(msgspec.Struct, omit_defaults=True):
    """Times are Unix seconds by the sensor's clock."""

    key: ConversationKey
    status: ConversationStatus
    first_seen: float = 0.0
    last_seen: float = 0.0
    first_clock: float = 0.0  # by the baseline's clock
    client_address: str = ""  # of its first packet
    server_address: str = ""
    client_port: int = 0  # of its first packet, if that may instead be the server's port
    application: int = 0  # an AppProtocol
    is_answered: bool = False
    incident: str | None = None  # the id of the incident that reported it


class ConversationTable:
    def __init__(self) -> None:
        self.entries: dict[ConversationKey, Conversation] = {}
        self.changed_keys: set[ConversationKey] = set()  # since the last save, including those of removed entries
        self._seen_keys: set[ConversationKey] = set()
        self._entries_by_pair: dict[tuple[str, str], dict[ConversationKey, Conversation]] = {}

    def has_capacity(self, key: ConversationKey, max_share: float = 1.0) -> bool:
        return (
            len(self.entries) < max_share * MAX_CONVERSATIONS
            and len(self._entries_by_pair.get(key[:2], ())) < max_share * MAX_PAIR_CONVERSATIONS
        )

    def add_entry(self, entry: Conversation) -> None:
        self.entries[entry.key] = self._entries_by_pair.setdefault(entry.key[:2], {})[entry.key] = entry
        self.changed_keys.add(entry.key)

    def remove_entry(self, key: ConversationKey) -> None:
        if self.entries.pop(key, None):
            del (pair_entries := self._entries_by_pair[key[:2]])[key]
            if not pair_entries:
                del self._entries_by_pair[key[:2]]
            self._seen_keys.discard(key)
            self.changed_keys.add(key)

    def record_traffic(self, entry: Conversation, time: float, is_reply: bool, application: int) -> None:
        entry.last_seen = time
        self._seen_keys.add(entry.key)
        if (is_reply and not entry.is_answered) or (application and not entry.application):
            entry.is_answered, entry.application = entry.is_answered or is_reply, entry.application or application
            self.changed_keys.add(entry.key)

    def set_dismissed_incidents(self, incident_ids: Container[str | None]) -> None:
        """Accept the entries that these incidents reported. An entry whose dismissal has ended becomes new again."""
        for entry in list(self.entries.values()):
            if entry.status == "reported" and entry.incident and entry.incident in incident_ids:
                entry.status = "dismissed"
                self.changed_keys.add(entry.key)
            elif entry.status == "dismissed" and entry.incident not in incident_ids:
                self.remove_entry(entry.key)

    def mark_seen_as_changed(self) -> None:
        """Include in the next save the entries of which only `last_seen` has changed."""
        self.changed_keys |= self._seen_keys
        self._seen_keys = set()

    def evict_idle_entries(self, time: float) -> None:
        """If the table is nearly full, remove the long-idle entries that are not an operator's."""
        if len(self.entries) < 0.9 * MAX_CONVERSATIONS:
            return
        for entry in list(self.entries.values()):
            if time - entry.last_seen > _MAX_IDLE_SECONDS.get(entry.status, math.inf):
                self.remove_entry(entry.key)

    def find_entry(self, key: ConversationKey, client_port: int) -> Conversation | None:
        """Return the entry of `key`. Unless `client_port` is 0, the roles are uncertain and the reverse matches too."""
        entry = self.entries.get(key)
        if entry or key.operation or not (client_port or key.protocol not in (IPPROTO_TCP, IPPROTO_UDP)):
            return entry
        reverse_key = ConversationKey(key.server, key.client, key.protocol, services.normalize_port(client_port))
        return self.entries.get(reverse_key)

    def is_implied(self, key: ConversationKey, client_port: int) -> bool:
        """Return whether `key` has no entry only because its port varies from flow to flow."""
        if key.operation:
            return False
        dynamic_port_count = 0
        for entry, is_reverse in self._list_pair_entries(key):
            control_service = services.get_service_name(entry.key.port, entry.application)
            if services.is_negotiated_port(control_service, key.protocol, key.port):
                return True
            if entry.key.protocol != key.protocol:
                continue
            # The entry was made from the middle of a flow, and what it took for the client's port is the constant one.
            if entry.client_port and entry.client_port == (key.port if is_reverse else client_port):
                return True
            if not is_reverse and entry.status != "reported" and not entry.key.operation:
                dynamic_port_count += services.is_dynamic_port(entry.key.port)
        min_count = _MIN_DYNAMIC_PORT_COUNTS.get(key.protocol)
        return min_count is not None and dynamic_port_count >= min_count and services.is_dynamic_port(key.port)

    def _list_pair_entries(self, key: ConversationKey) -> Iterator[tuple[Conversation, bool]]:
        for pair, is_reverse in (((key.client, key.server), False), ((key.server, key.client), True)):
            for entry in self._entries_by_pair.get(pair, {}).values():
                yield entry, is_reverse
