"""ASGI middleware that checks the token, its role and the body size, logs changes, and adds security headers."""

import logging
from collections.abc import Container

from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fog_gateway.site.http.access import READ_ONLY_MESSAGE, RequestAudit
from fog_gateway.site.schemas.users import Identity
from fog_gateway.site.users.accounts import TOKEN_FILE_USER, UserAccounts
from fog_gateway.site.users.audit_log import AuditedChange, AuditLog
from fog_gateway.site.users.database import UserDatabase
from wire.errors import WireError
from wire.http.token import is_authorized

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 << 10

_SAFE_METHODS = ("GET", "HEAD")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    """Its checks need no code in a route, so a new route is authenticated, restricted and audited by default.

    `token` is that of the token file. `request.state.audit` is a RequestAudit, or None on a public path without a user.
    """

    def __init__(self, app: ASGIApp, token: str, user_database: UserDatabase, public_paths: Container[str]) -> None:
        self._app, self._token, self._public_paths = app, token, public_paths
        self._accounts, self._audit_log = UserAccounts(user_database), AuditLog(user_database)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, is_public, user = Headers(scope=scope), scope["path"] in self._public_paths, None
        try:
            user = await self._identify_user(headers.get("authorization", ""))
            error_response = _check_request(scope["method"], headers, user, is_public)
        except WireError as error:
            log.warning("Cannot check a token. %s", error)
            detail = "The gateway cannot read its users. See its log, or use the token from its token file."
            error_response = _check_body(headers) if is_public else JSONResponse({"detail": detail}, 503)
        audit = RequestAudit(user) if user else None
        scope["state"] = {**scope.get("state", {}), "audit": audit}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                if audit and not audit.changes and scope["method"] not in _SAFE_METHODS and message["status"] < 300:
                    audit.record(f"{scope['method']} {scope['path']}")
                if audit and audit.changes:
                    await run_in_threadpool(self._log_changes, audit.user.name, audit.changes)
            await send(message)

        return await (error_response or self._app)(scope, receive, send_with_headers)

    async def _identify_user(self, authorization: str) -> Identity | None:
        if is_authorized(authorization, self._token):
            return TOKEN_FILE_USER
        scheme, _, token = authorization.partition(" ")
        return await run_in_threadpool(self._accounts.find_by_token, token) if scheme.lower() == "bearer" else None

    def _log_changes(self, user_name: str, changes: list[AuditedChange]) -> None:
        try:
            self._audit_log.add_entries(user_name, changes)
        except WireError as error:  # The changes are made, so the response must not report a failure.
            log.error("The audit log lacks these changes by %s: %r. %s", user_name, [*map(tuple, changes)], error)


def _check_request(method: str, headers: Headers, user: Identity | None, is_public: bool) -> JSONResponse | None:
    if user is None and not is_public:
        detail = "Send `Authorization: Bearer TOKEN`, with a user's token or the one from the gateway's token file."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
    if user and user.role != "operator" and method not in _SAFE_METHODS:
        return JSONResponse({"detail": READ_ONLY_MESSAGE}, 403)
    return _check_body(headers)


def _check_body(headers: Headers) -> JSONResponse | None:
    if "transfer-encoding" in headers:
        return JSONResponse({"detail": "Send the body with a Content-Length."}, 411)
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return JSONResponse({"detail": f"A body may have {MAX_BODY_BYTES:,} bytes at most."}, 413)
    return None
