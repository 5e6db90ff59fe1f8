"""Stores agents' inventory updates, and acknowledges each once it is committed."""

from collections.abc import Callable

import msgspec

from fog_gateway.site.history.asset_store import AssetStore
from wire.messages.decoding import decode_json
from wire.messages.inventory import MAX_INVENTORY_BYTES, InventoryAck, InventoryUpdate
from wire.mqtt import topics


class InventoryReceiver:
    def __init__(self, assets: AssetStore, site: str, publish: Callable[[str, bytes], object]) -> None:
        self._assets, self._site, self._publish = assets, site, publish

    def handle_message(self, agent: str, payload: bytes) -> None:
        """Raises WireError, without an acknowledgement, if `payload` is invalid or cannot be stored."""
        update = decode_json(payload, InventoryUpdate, MAX_INVENTORY_BYTES)
        ack = InventoryAck(update.snapshot, update.sequence, self._assets.apply_update(agent, update))
        self._publish(topics.format_inventory_ack_topic(self._site, agent), msgspec.json.encode(ack))
