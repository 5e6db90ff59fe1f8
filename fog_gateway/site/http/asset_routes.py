"""The routes of the asset inventory."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from fog_gateway.site.history.asset_store import AssetStore
from fog_gateway.site.http.access import Audit
from fog_gateway.site.http.parameters import PageOffset, PageSize
from fog_gateway.site.schemas.assets import Asset, AssetConversations, AssetName, AssetOrder, Assets

_Search = Annotated[str, Query(max_length=200, description="A subnet, or words in a name, an address or the vendor.")]


def create_asset_router(assets: AssetStore) -> APIRouter:
    router = APIRouter()

    @router.get("/api/assets", name="assets")
    def list_assets(
        search: _Search = "", sort: AssetOrder = "address", offset: PageOffset = 0, limit: PageSize = 50
    ) -> Assets:
        """List the devices that the site's agents have seen. Times are sorted newest first."""
        return assets.list_assets(search, sort, offset, limit)

    @router.get("/api/assets/{id}", name="asset")
    def get_asset(id: str) -> Asset:
        return _require_asset(assets.get_asset(id))

    @router.put("/api/assets/{id}/name", name="name_asset")
    def set_asset_name(id: str, body: AssetName, audit: Audit) -> Asset:
        asset = _require_asset(assets.set_name(id, body.name))
        audit.record("asset.name", id, f'Named it "{body.name}".' if body.name else "Removed its name.")
        return asset

    @router.get("/api/assets/{id}/conversations", name="asset_conversations")
    def list_conversations(id: str, offset: PageOffset = 0, limit: PageSize = 50) -> AssetConversations:
        """List the asset's conversations, the most recently seen first."""
        _require_asset(assets.get_asset(id))
        return assets.list_conversations(id, offset, limit)

    return router


def _require_asset(asset: Asset | None) -> Asset:
    if asset is None:
        raise HTTPException(404, "There is no such asset. No agent reports it.")
    return asset
