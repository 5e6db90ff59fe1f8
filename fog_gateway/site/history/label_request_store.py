"""The requests that change agents' labels, which wait here for their agent, and the labels that each agent reported."""

import sqlite3

from pydantic import TypeAdapter

from fog_gateway.site.history.asset_store import OpenTransaction
from fog_gateway.site.history.records import decode_rows
from fog_gateway.site.schemas.base import MAX_CURSOR, ApiSchema
from fog_gateway.site.schemas.labels import LabelRequest, LabelRequests, SiteLabel
from wire.errors import WireError

MAX_PENDING_REQUESTS = 256  # of one agent
MAX_STORED_REQUESTS = 10_000  # apart from older pending ones

_LABELS_ADAPTER = TypeAdapter(list[SiteLabel])


class PendingLimitError(WireError):
    """An agent has MAX_PENDING_REQUESTS requests that it has not answered."""


class StoredRequest(ApiSchema):
    request: LabelRequest
    arguments: dict[str, str | int | float | bool | None]  # the further fields of its LabelCommand


class LabelRequestStore:
    def __init__(self, open_transaction: OpenTransaction) -> None:
        self._open_transaction = open_transaction

    def add_request(self, stored: StoredRequest) -> LabelRequest:
        """Return the request with its number. Raises PendingLimitError."""
        agent = stored.request.agent
        with self._open_transaction() as connection:
            (pending_count,) = connection.execute(
                "SELECT count(*) FROM label_requests WHERE awaits = ?", [agent]
            ).fetchone()
            if pending_count >= MAX_PENDING_REQUESTS:
                raise PendingLimitError(
                    f"Agent {agent} has {pending_count} pending requests.", hint="Start it, or cancel some of them."
                )
            [(number,)] = connection.execute(
                "INSERT INTO label_requests VALUES (NULL, ?, ?) RETURNING number", [agent, stored.model_dump_json()]
            )
            query = "DELETE FROM label_requests WHERE number <= ? AND awaits IS NULL"
            connection.execute(query, [number - MAX_STORED_REQUESTS])
        return stored.request.model_copy(update={"number": number})

    def get_request(self, number: int) -> LabelRequest | None:
        with self._open_transaction() as connection:
            return next((stored.request for stored in _select_requests(connection, "number = ?", number)), None)

    def list_requests(self, before: int = MAX_CURSOR, limit: int = 50) -> LabelRequests:
        with self._open_transaction() as connection:
            page = _select_requests(connection, "number < ? ORDER BY number DESC LIMIT ?", before, limit + 1)
        requests = [stored.request for stored in page]
        return LabelRequests(items=requests[:limit], next=requests[limit - 1].number if requests[limit:] else None)

    def list_pending(self, agent: str, limit: int = MAX_PENDING_REQUESTS) -> list[StoredRequest]:
        with self._open_transaction() as connection:
            return _select_requests(connection, "awaits = ? ORDER BY number LIMIT ?", agent, limit)

    def finish_request(self, number: int, outcome: str, detail: str) -> None:
        with self._open_transaction() as connection:
            for stored in _select_requests(connection, "number = ?", number):
                request = stored.request.model_copy(update={"outcome": outcome, "detail": detail})
                record = stored.model_copy(update={"request": request}).model_dump_json()
                connection.execute(
                    "UPDATE label_requests SET awaits = NULL, record = ? WHERE number = ?", [record, number]
                )

    def load_reports(self) -> dict[str, list[SiteLabel]]:
        with self._open_transaction() as connection:
            reports = decode_rows(connection, "label_reports", "", [], _LABELS_ADAPTER.validate_json)
        return {labels[0].agent: labels for labels in reports.values() if labels}

    def save_reports(self, agent: str, labels: list[SiteLabel]) -> None:
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM label_reports WHERE agent = ?", [agent])
            if labels:
                record = _LABELS_ADAPTER.dump_json(labels, exclude_defaults=True).decode()
                connection.execute("INSERT INTO label_reports VALUES (?, ?)", [agent, record])

    def remove_agent(self, agent: str) -> None:
        with self._open_transaction():
            self.save_reports(agent, [])
            for stored in self.list_pending(agent):
                self.finish_request(stored.request.number, "refused", "The agent was removed from the site.")


def _select_requests(connection: sqlite3.Connection, condition: str, *parameters: object) -> list[StoredRequest]:
    records = decode_rows(
        connection, "label_requests", f"WHERE {condition}", list(parameters), StoredRequest.model_validate_json
    )
    return [
        stored.model_copy(update={"request": stored.request.model_copy(update={"number": number})})
        for number, stored in records.items()
    ]
