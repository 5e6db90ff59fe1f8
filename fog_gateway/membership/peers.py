"""The gRPC clients of a gateway's peers."""

from collections.abc import Iterable

from chain.keys import Address
from fog_gateway.settings import PeerSettings
from wire.rpc.client import GatewayClient
from wire.settings.sections import TlsSettings


def connect_peers(
    peers: Iterable[PeerSettings], tls: TlsSettings, previous_clients: Iterable[GatewayClient]
) -> dict[Address, GatewayClient]:
    """Return a client for each peer. Those of `previous_clients` are reused if unchanged, and otherwise closed."""
    unused_clients = {client.endpoint: client for client in previous_clients}
    clients = {
        peer.address: unused_clients.pop(peer) if peer in unused_clients else GatewayClient(peer, tls) for peer in peers
    }
    for client in unused_clients.values():
        client.close()
    return clients
