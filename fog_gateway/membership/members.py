"""The agents and peers that a gateway authorizes, from its settings and the member directory."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fog_gateway.settings import GatewaySettings, PeerSettings
from wire.errors import WireError
from wire.tls import NodeIdentity

if TYPE_CHECKING:
    from fog_gateway.membership.directory import SignedDirectory


@dataclass(frozen=True)
class GatewayMembers:
    site: str
    agents: frozenset[str]
    peers: tuple[PeerSettings, ...]
    revoked: frozenset[str]
    signed_directory: SignedDirectory | None = field(default=None, compare=False, repr=False)  # already verified

    @classmethod
    def from_settings(
        cls, settings: GatewaySettings, signed_directory: SignedDirectory | None = None
    ) -> GatewayMembers:
        """Merge `settings` with `signed_directory` (default: the directory file), excluding revoked members."""
        agents, peers, revoked = set(settings.agents), settings.peers, frozenset[str]()
        if signed_directory := signed_directory or load_member_directory(settings):
            member_directory = signed_directory.member_directory
            agents.update(
                device.name for device in member_directory.get_site_devices(settings.name)[0] if device.role == "agent"
            )
            peers, revoked = (*member_directory.gateways, *peers), frozenset(member_directory.revoked)
        # Peers from `settings` come last, so they override the directory's address for the same name.
        peers_by_name = {peer.name: peer for peer in peers if peer.name not in revoked | {settings.name}}
        return cls(settings.name, frozenset(agents - revoked), tuple(peers_by_name.values()), revoked, signed_directory)

    def has_agent(self, identity: NodeIdentity) -> bool:
        return (identity.role, identity.site) == ("agent", self.site) and identity.name in self.agents

    @cached_property
    def peers_by_identity(self) -> dict[NodeIdentity, PeerSettings]:
        return {NodeIdentity.for_gateway(peer.name): peer for peer in self.peers}


def load_member_directory(settings: GatewaySettings) -> SignedDirectory | None:
    if settings.directory is None:
        return None
    from fog_gateway.membership.directory import SignedDirectory  # Deferred: importing X.509 is slow.

    try:
        return SignedDirectory.verify_and_decode(settings.directory.read_bytes(), settings.tls.authority.read_bytes())
    except WireError as error:
        raise WireError(
            f"{settings.directory}: {error}.", hint="Copy it from the kit in the owner directory."
        ) from None
