"""The API's route of the fleet view."""

from fastapi import APIRouter

from fog_gateway.site.fleet.monitor import FleetMonitor
from fog_gateway.site.fleet.schemas import FleetSite


def create_fleet_router(monitor: FleetMonitor) -> APIRouter:
    router = APIRouter()

    @router.get("/api/fleet", name="fleet")
    def list_fleet_sites() -> list[FleetSite]:
        """List this site and its peers. The call requests new summaries, which a later call returns."""
        return monitor.list_sites()

    return router
