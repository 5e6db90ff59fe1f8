"""Requests the peers' summaries while someone has the fleet view open. An unwatched fleet exchanges none."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

import grpc

from fog_gateway.site.fleet.schemas import Contact, FleetSite
from fog_gateway.site.fleet.summary import build_summary, convert_summary
from fog_gateway.site.schemas import Site
from wire.errors import WireError
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import GatewayClient

REFRESH_INTERVAL_SECONDS = 3
MAX_AGE_SECONDS = 60  # After a longer pause, a peer is `connecting` until it responds again.

_CONTACT_BY_CODE: dict[grpc.StatusCode, Contact] = {
    grpc.StatusCode.UNIMPLEMENTED: "outdated",
    grpc.StatusCode.PERMISSION_DENIED: "refused",
    grpc.StatusCode.FAILED_PRECONDITION: "refused",
}


@dataclass
class _PeerState:
    site: FleetSite
    is_waiting: bool = False
    response_time: float = float("-inf")  # monotonic


class FleetMonitor:
    """Thread-safe. Each peer has at most one request in flight."""

    def __init__(self, get_local_site: Callable[[], Site], get_clients: Callable[[], Iterable[GatewayClient]]) -> None:
        self._get_local_site, self._get_clients = get_local_site, get_clients
        self._peers: dict[str, _PeerState] = {}
        self._lock = threading.Lock()

    def list_sites(self) -> list[FleetSite]:
        """Return this site and then its peers by name, without waiting for any of them."""
        site = self._get_local_site()
        clients = {client.endpoint.name: client for client in self._get_clients()}
        with self._lock:
            self._peers = {
                name: self._peers.get(name) or _PeerState(FleetSite(name=name, contact="connecting"))
                for name in sorted(clients)
            }
            for name, peer in self._peers.items():
                self._refresh_peer(peer, clients[name], site.classes)
            local_site = convert_summary(build_summary(site), site.name, "local", site.time, site.classes)
            return [local_site, *(peer.site for peer in self._peers.values())]

    def _refresh_peer(self, peer: _PeerState, client: GatewayClient, model_classes: Collection[str]) -> None:
        age = time.monotonic() - peer.response_time
        if peer.is_waiting or age < REFRESH_INTERVAL_SECONDS:
            return
        if age > MAX_AGE_SECONDS:
            peer.site = peer.site.model_copy(update={"contact": "connecting"})
        peer.is_waiting, on_response = True, partial(_store_response, peer, model_classes)
        try:
            client.request_summary(on_response)
        except WireError, ValueError:  # The client was closed, because its address changed.
            on_response(grpc.StatusCode.UNAVAILABLE)


def _store_response(
    peer: _PeerState, model_classes: Collection[str], response: pb.SiteSummary | grpc.StatusCode
) -> None:
    if isinstance(response, grpc.StatusCode):
        peer.site = peer.site.model_copy(update={"contact": _CONTACT_BY_CODE.get(response, "unreachable")})
    else:
        peer.site = convert_summary(response, peer.site.name, "reachable", time.time(), model_classes)
    peer.response_time, peer.is_waiting = time.monotonic(), False
