"""Describes a node's recently damaged files as health problems."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from wire.messages.health import NodeProblem
from wire.storage.damage import DamagedFile, list_damaged_files

REPORT_SECONDS = 7 * 24 * 3600
MAX_REPORTED_FILES = 4
SCAN_INTERVAL_SECONDS = 5

_RESTORE_HINT = "What was readable is in use. Restore a backup for the rest."
_CONSEQUENCES = {
    "labels.sqlite": _RESTORE_HINT,
    "history.sqlite": _RESTORE_HINT,
    "users.sqlite": _RESTORE_HINT,
    "baseline.sqlite": "What was readable is in use, and the rest is learnt again or reported as new.",
    "outbox.sqlite": "Alerts that were waiting may be lost; eve.json has them.",
    "installed.msgpack": "The model is fetched again.",
    "roster.json": "If installed.msgpack was damaged too, the agent may accept an older model: compare its round.",
    "journal.json": "The gateway now follows the chain's head, even an older one: compare it with another gateway's.",
    "rules.key": "The agent can no longer retract the rules that it taught earlier; roll back to remove one.",
    "api.token": "There is a new token: give it to the API's clients.",
    "mosquitto.db": "The messages that the broker had queued for readers are lost; eve.json has the alerts.",
}


def list_damage_problems(directories: Iterable[Path]) -> list[NodeProblem]:
    """Return a warning for the files in `directories` that were set aside in the last REPORT_SECONDS, newest first."""
    files = [file for file in list_damaged_files(directories) if time.time() - file.time < REPORT_SECONDS]
    return [_describe_damage(file) for file in sorted(files, key=lambda file: -file.time)[:MAX_REPORTED_FILES]]


class DamageScanner:
    """Caches the problems of `directories`, for a status that is built every second."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._problems: list[NodeProblem] = []
        self._next_scan_time = 0.0

    def list_problems(self) -> list[NodeProblem]:
        if (now := time.monotonic()) >= self._next_scan_time:
            self._next_scan_time = now + SCAN_INTERVAL_SECONDS
            self._problems = list_damage_problems(self._directories)
        return self._problems


def _describe_damage(file: DamagedFile) -> NodeProblem:
    subject = f"A record in {file.original_name}" if file.has_records else file.original_name
    hints = _CONSEQUENCES.get(file.original_name), "Check the disk, and move that file away to clear this warning."
    cause = f"{subject} was damaged, and is kept in {file.path}."
    return NodeProblem.create("storage", "state_damaged", cause, " ".join(filter(None, hints)), "warning")
