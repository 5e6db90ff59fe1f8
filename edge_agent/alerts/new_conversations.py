"""The conversations outside the baseline that an Unknown incident reports."""

from collections.abc import Hashable
from dataclasses import dataclass

from edge_agent.row_batch import RowBatch

MAX_LISTED_CONVERSATIONS = 10
_MAX_STORED_CONVERSATIONS = 64


@dataclass(frozen=True, eq=False)
class NewConversation:
    hosts: tuple[str, ...]  # the addresses by which conversations are grouped into incidents
    service: Hashable  # identifies the client, the server and the port
    operation: int  # an IcsOperation; a higher value is more severe
    description: str  # such as "10.1.0.66 wrote registers on 10.1.0.5 (Modbus function 6)"
    rows: RowBatch
    is_reported: bool = False  # if true, `rows` may join an open incident but do not open one


class ConversationList:
    """Counts an incident's conversations, and stores the most severe. An operation replaces its plain connection."""

    def __init__(self) -> None:
        self.count = 0
        self._descriptions: dict[tuple[Hashable, int], str] = {}

    def restore_descriptions(self, descriptions: list[str], count: int) -> None:
        self.count, self._descriptions = count, {(text, 0): text for text in descriptions}

    def add_conversation(self, conversation: NewConversation) -> None:
        key, descriptions = (conversation.service, conversation.operation), self._descriptions
        if (conversation.description, 0) in descriptions:  # restored
            return
        if key in descriptions or (not key[1] and any(service == key[0] for service, _ in descriptions)):
            return
        self.count += descriptions.pop((conversation.service, 0), None) is None
        descriptions[key] = conversation.description
        if len(descriptions) > _MAX_STORED_CONVERSATIONS:
            del descriptions[min(reversed(descriptions), key=lambda key: key[1])]

    def list_descriptions(self) -> list[str]:
        keys = sorted(self._descriptions, key=lambda key: -key[1])[:MAX_LISTED_CONVERSATIONS]
        return [self._descriptions[key] for key in keys]
