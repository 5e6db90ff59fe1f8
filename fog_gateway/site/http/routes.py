"""The HTTP API, and the dashboard's files. docs/api.md describes it.

Each route's `name` determines its OpenAPI operation ID, which is public.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import fastapi
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from fog_gateway.site.health.readiness import ReadinessScope, format_readiness
from fog_gateway.site.history.database import HistoryDatabase, HistoryDatabaseError
from fog_gateway.site.http.asset_routes import create_asset_router
from fog_gateway.site.http.export_routes import create_export_router
from fog_gateway.site.http.incident_routes import create_incident_router
from fog_gateway.site.http.label_routes import create_label_router
from fog_gateway.site.http.metrics import SiteMetricsCollector
from fog_gateway.site.http.middleware import AuthMiddleware
from fog_gateway.site.http.parameters import PageCursor, PageSize
from fog_gateway.site.http.user_routes import create_user_router
from fog_gateway.site.schemas import Device, Round, Rounds, Site
from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.status import GatewayStatus, build_site_summary
from fog_gateway.site.users.accounts import UserAccounts
from fog_gateway.site.users.audit_log import AuditLog
from fog_gateway.site.users.database import UserDatabase, UserDatabaseError

DASHBOARD_DIRECTORY = Path(__file__).parents[1] / "dashboard"


def create_app(
    history: HistoryDatabase, token: str, gateway_status: GatewayStatus, routers: Sequence[APIRouter] = ()
) -> FastAPI:
    """Return the ASGI app, with the further `routers`. `token` is that of the token file."""
    # FastAPI's documentation pages are disabled because they load scripts from a CDN.
    app = FastAPI(title="Block-HFL gateway", version="1", docs_url=None, redoc_url=None)
    static_paths = {
        f"/{path.relative_to(DASHBOARD_DIRECTORY)}" for path in DASHBOARD_DIRECTORY.rglob("*") if path.is_file()
    }
    user_database, public_paths = UserDatabase(history.path.parent), {"/", "/healthz", "/readyz", *static_paths}
    app.add_middleware(AuthMiddleware, token=token, user_database=user_database, public_paths=public_paths)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        name = next(part for part in reversed(first_error["loc"]) if isinstance(part, str))
        subject, cause = (
            "The request" if name == "body" else ascii(name),
            first_error["msg"].removeprefix("Value error, "),
        )
        return JSONResponse({"detail": f"{subject} is not valid: {cause[:1].lower()}{cause[1:]}."}, 422)

    @app.exception_handler(HistoryDatabaseError)
    @app.exception_handler(UserDatabaseError)
    def handle_database_error(_: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    @app.get("/healthz", name="health", response_class=PlainTextResponse)
    async def get_health() -> str:
        """Liveness probe: returns 200 while the process is running."""
        return "ok\n"

    @app.get(
        "/readyz", name="readiness", response_class=PlainTextResponse, responses={503: {"description": "Not ready"}}
    )
    async def get_readiness(request: Request, scope: ReadinessScope = "site") -> PlainTextResponse:
        """Readiness probe: detection and learning work or, with `scope=gateway`, the gateway's own connections."""
        is_trusted = request.state.audit is not None
        return PlainTextResponse(*format_readiness(gateway_status.get_health(), scope, is_trusted))

    audit_log = AuditLog(user_database)
    for router in (
        _create_site_router(history, gateway_status),
        create_incident_router(history, gateway_status, audit_log),
        create_export_router(history, gateway_status),
        create_asset_router(history.assets),
        create_label_router(history, gateway_status),
        create_user_router(UserAccounts(user_database), audit_log),
        *routers,
    ):
        # AuthMiddleware checks the token; this dependency only declares the scheme in the OpenAPI document.
        app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.mount("/", StaticFiles(directory=DASHBOARD_DIRECTORY, html=True))
    return app


def _create_site_router(history: HistoryDatabase, gateway_status: GatewayStatus) -> APIRouter:
    router, registry = APIRouter(), CollectorRegistry()
    registry.register(SiteMetricsCollector(history, gateway_status))
    ProcessCollector(registry=registry)

    @router.get("/api/site", name="site")
    def get_site() -> Site:
        return build_site_summary(history, gateway_status, time.time())

    @router.get("/api/devices", name="devices")
    def list_devices() -> list[Device]:
        return history.list_devices()

    @router.get("/api/rounds", name="rounds")
    def list_rounds(before: PageCursor = MAX_CURSOR, limit: PageSize = 50) -> Rounds:
        """List rounds, newest first."""
        return history.list_rounds(before, limit)

    @router.get("/api/rounds/{number}", name="round")
    def get_round(number: Annotated[int, fastapi.Path(ge=0, lt=MAX_CURSOR)]) -> Round:
        for round_record in history.list_rounds(number + 1, 1).items:
            if round_record.round == number:
                return round_record
        raise HTTPException(404, f"This gateway has no record of round {number}.")

    @router.get("/metrics", name="metrics", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
