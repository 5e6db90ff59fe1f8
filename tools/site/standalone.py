"""The federation of a site that has joined no fleet: one gateway, a local registry, and the site as its own owner."""

import logging
import shutil
from contextlib import closing
from pathlib import Path

from chain.cid import compute_cid
from chain.errors import ChainError, NotFoundError, RejectedError, UnreachableError
from chain.keys import SigningKey
from chain.local_registry import LocalRegistry
from chain.records.roster import Anchor, Roster
from chain.registry import LOCAL_REGISTRY_PREFIX
from chain.stores.store import DirectoryStore
from fog_gateway.ledger.round_loader import load_round
from fog_gateway.membership.certificate_authority import get_tls_paths
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import GatewaySettings
from models import starter
from models.errors import DataError
from tools.fleet.publish import publish_model
from wire.storage import damage

log = logging.getLogger(__name__)

SITE_NAME = "local"
# With no peer to wait for and no gas to pay, a verdict's round can follow the previous one at once.
STANDALONE_TIMING = RoundTiming(interval=1)

_CHAIN_ID = 1337  # the conventional ID of a private chain
_OWNER_KEY_NAME, _GATEWAY_KEY_NAME, _REGISTRY_NAME, _STORE_NAME = (
    "owner.key",
    "gateway.key",
    "registry.sqlite",
    "blocks",
)


def open_standalone_federation(directory: Path, listen: str) -> GatewaySettings:
    """Return the settings of the gateway in `directory`, whose head is this release's starter model or learnt from it.

    A missing federation is created. A damaged one is replaced, which loses nothing: the agent teaches its labels again.
    """
    if directory.exists():
        try:
            anchor = _open_federation(directory)
        except UnreachableError:
            raise  # A full disk or a missing permission is not damage.
        except ChainError as error:
            damage.set_aside_file(directory, error)
    if not directory.exists():
        anchor = _create_federation(directory)
    return GatewaySettings(
        name=SITE_NAME,
        listen=listen,
        key=directory / _GATEWAY_KEY_NAME,
        chain=f"{LOCAL_REGISTRY_PREFIX}{directory / _REGISTRY_NAME}",
        store=str(directory / _STORE_NAME),
        anchor=anchor,
        tls=get_tls_paths(directory / "gateway-tls"),
        timing=STANDALONE_TIMING,
    )


def _build_anchor(owner_key: SigningKey) -> Anchor:
    """There is no contract, so the owner's address binds the signatures to this site."""
    return Anchor(_CHAIN_ID, contract=owner_key.address, owner=owner_key.address)


def _create_federation(directory: Path) -> Anchor:
    """Build it under another name, so that `directory` is either complete or missing after a crash."""
    staging_directory = directory.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(0o700)
    owner_key, gateway_key = SigningKey.generate_random(), SigningKey.generate_random()
    owner_key.write_file(staging_directory / _OWNER_KEY_NAME)
    gateway_key.write_file(staging_directory / _GATEWAY_KEY_NAME)
    anchor = _build_anchor(owner_key)
    with closing(LocalRegistry(staging_directory / _REGISTRY_NAME, anchor)) as registry:
        registry.set_roster(Roster.create_signed(anchor, owner_key, 1, [gateway_key.address]), owner_key)
        _publish_starter(registry, DirectoryStore(staging_directory / _STORE_NAME), owner_key)
    staging_directory.rename(directory)
    return anchor


def _open_federation(directory: Path) -> Anchor:
    """Verify the head, and publish the starter model if it is new. Raises ChainError for damaged keys or records."""
    owner_key, gateway_key = (_read_key(directory / name) for name in (_OWNER_KEY_NAME, _GATEWAY_KEY_NAME))
    anchor, store = _build_anchor(owner_key), DirectoryStore(directory / _STORE_NAME)
    with closing(LocalRegistry(directory / _REGISTRY_NAME, anchor)) as registry:
        certificate, roster, _ = registry.get_tip()
        certificate.verify_signatures(anchor, roster)
        if gateway_key.address not in roster.gateways:
            raise RejectedError(f"The gateway's key, {gateway_key.address}, is not on the roster.")
        published_head = certificate.head
        while not published_head.is_published(anchor, roster):
            published_head = registry.get_certificate(published_head.round - 1).head
        if published_head.model != compute_cid(starter.load_model().to_bytes()):
            log.info("This release has another starter model. The site adopts it, and learns its labels again.")
            _publish_starter(registry, store, owner_key)
            return anchor
        try:
            load_round(anchor, certificate, roster, store.get_block)
        except (NotFoundError, RejectedError, DataError) as error:
            log.warning("%s The site returns to the starter model, and learns its labels again.", error)
            _publish_starter(registry, store, owner_key)
    return anchor


def _read_key(path: Path) -> SigningKey:
    if path.exists():
        path.open("rb").close()  # Raises OSError for a missing permission, which `from_file` would report as damage.
    return SigningKey.from_file(path)


def _publish_starter(registry: LocalRegistry, store: DirectoryStore, owner_key: SigningKey) -> None:
    publish_model(registry, store, owner_key, starter.load_model(), starter.load_validation_set())
