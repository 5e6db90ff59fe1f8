"""The dependencies with which a route learns its user, requires the operator role and writes to the audit log."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

from fog_gateway.site.schemas.users import Identity
from fog_gateway.site.users.audit_log import AuditedChange

READ_ONLY_MESSAGE = "This token is read-only. Ask an operator for a token with the operator role."


class RequestAudit:
    """A request's user and changes. The middleware logs the changes before it sends the response."""

    def __init__(self, user: Identity) -> None:
        self.user = user
        self.changes: list[AuditedChange] = []

    def record(self, action: str, target: str = "", detail: str = "") -> None:
        self.changes.append(AuditedChange(action, target, detail))


async def _get_audit(request: Request) -> RequestAudit:
    audit: RequestAudit = request.state.audit
    return audit


Audit = Annotated[RequestAudit, Depends(_get_audit)]


async def _require_operator(audit: Audit) -> None:
    if audit.user.role != "operator":
        raise HTTPException(403, READ_ONLY_MESSAGE)


# For a GET route. The middleware already refuses every other method to a read-only user.
OPERATOR_ONLY = Depends(_require_operator)
