"""The log of who changed what. It keeps the latest MAX_AUDIT_ENTRIES entries."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.schemas.users import AuditEntries, AuditEntry
from fog_gateway.site.users.database import UserDatabase

MAX_AUDIT_ENTRIES = 100_000
MAX_TEXT_CHARACTERS = 1000


class AuditedChange(NamedTuple):
    action: str
    target: str = ""
    detail: str = ""


class AuditLog:
    def __init__(self, database: UserDatabase) -> None:
        self._database = database

    def add_entries(self, user: str, changes: Iterable[AuditedChange]) -> None:
        rows = [(time.time(), user, *(text[:MAX_TEXT_CHARACTERS] for text in change)) for change in changes]
        with self._database.open_transaction() as connection:
            connection.executemany("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)", rows)
            query = "DELETE FROM audit WHERE number <= (SELECT max(number) FROM audit) - ?"
            connection.execute(query, [MAX_AUDIT_ENTRIES])

    def list_entries(self, before: int = MAX_CURSOR, limit: int = 50, target: str | None = None) -> AuditEntries:
        """Return a page, newest first, of all entries or of those about `target`."""
        condition = "number < :before" if target is None else "number < :before AND target = :target"
        with self._database.open_transaction() as connection:
            rows = connection.execute(
                f"SELECT * FROM audit WHERE {condition} ORDER BY number DESC LIMIT :limit",
                {"before": before, "target": target, "limit": limit + 1},
            ).fetchall()
        entries = [AuditEntry(**dict(zip(AuditEntry.model_fields, row, strict=True))) for row in rows[:limit]]
        return AuditEntries(items=entries, next=entries[-1].number if rows[limit:] else None)
