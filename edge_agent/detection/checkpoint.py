"""An agent's checkpoint: its position in each stream of rows, and the incidents that were open at that position."""

import logging
from dataclasses import dataclass, field

import msgspec

from edge_agent.alerts.incident_state import IncidentDetails, IncidentProgress
from edge_agent.alerts.outbox_store import STORE_ERRORS, OutboxStore
from edge_agent.detection.row_queue import StreamPosition

log = logging.getLogger(__name__)

CHECKPOINT_RECORD_NAME = "checkpoint"


class Checkpoint(msgspec.Struct, frozen=True):
    positions: list[StreamPosition] = []
    incidents: list[IncidentProgress] = []
    # In all runs.
    rows_dropped: int = 0
    rows_lost: int = 0
    rows_unchecked: int = 0


@dataclass(frozen=True)
class RestoredState:
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    details_by_id: dict[str, IncidentDetails | None] = field(default_factory=dict)
    knows_positions: bool = False  # false after a run that left no readable checkpoint, such as one of release 0.1.0


def format_incident_record_name(incident_id: str) -> str:
    return f"incident/{incident_id}"


def load_checkpoint(store: OutboxStore) -> RestoredState:
    """Return the stored state. If it cannot be read, the agent detects without it."""
    if not store.path.exists():
        return RestoredState(knows_positions=True)
    try:
        if (checkpoint := store.read_record(CHECKPOINT_RECORD_NAME, Checkpoint)) is None:
            return RestoredState()
        details_by_id = {
            incident.id: store.read_record(format_incident_record_name(incident.id), IncidentDetails)
            for incident in checkpoint.incidents
        }
    except STORE_ERRORS as error:
        log.warning("Cannot read the checkpoint in %s, so open incidents do not continue: %s", store.path, error)
        return RestoredState()
    return RestoredState(checkpoint, details_by_id, knows_positions=True)
