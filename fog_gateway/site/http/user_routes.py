"""The routes of users and of the audit log."""

from fastapi import APIRouter, HTTPException

from fog_gateway.site.http.access import OPERATOR_ONLY, Audit
from fog_gateway.site.http.parameters import PageCursor, PageSize
from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.schemas.users import AuditEntries, Identity, User, UserWithToken
from fog_gateway.site.users.accounts import InvalidUserError, UserAccounts, UserConflictError
from fog_gateway.site.users.audit_log import AuditLog


def create_user_router(accounts: UserAccounts, audit_log: AuditLog) -> APIRouter:
    router = APIRouter()

    @router.get("/api/me", name="me")
    async def get_own_identity(audit: Audit) -> Identity:
        return audit.user

    @router.get("/api/users", name="users", dependencies=[OPERATOR_ONLY])
    def list_users() -> list[User]:
        """List the users, apart from the token file's."""
        return accounts.list_users()

    @router.post("/api/users", name="add_user", status_code=201)
    def add_user(identity: Identity, audit: Audit) -> UserWithToken:
        try:
            user = accounts.add_user(identity.name, identity.role, audit.user.name)
        except InvalidUserError as error:
            raise HTTPException(422, str(error)) from None
        except UserConflictError as error:
            raise HTTPException(409, str(error)) from None
        audit.record("user.add", user.name, user.role)
        return user

    @router.delete("/api/users/{name}", name="revoke_user", status_code=204)
    def revoke_user(name: str, audit: Audit) -> None:
        """Delete a user. Its token is refused from the next request on."""
        if not accounts.revoke_user(name):
            raise HTTPException(404, "There is no such user.")
        audit.record("user.revoke", name.lower())

    @router.get("/api/audit", name="audit", dependencies=[OPERATOR_ONLY])
    def list_audit_entries(before: PageCursor = MAX_CURSOR, limit: PageSize = 50) -> AuditEntries:
        """List who changed what, newest first."""
        return audit_log.list_entries(before, limit)

    return router
