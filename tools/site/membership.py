"""Moves a site into a fleet. Its labels, baseline and history stay; only what belongs to one federation is reset."""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

import msgspec
import tomlkit
from msgspec.structs import replace

from chain.cid import Cid
from chain.errors import ChainError
from chain.keys import SigningKey
from chain.records.roster import Anchor
from chain.registry import open_registry
from chain.stores.store import ContentStore, DirectoryStore, fetch_from_sources, open_store
from edge_agent.labeling.label import TrainingOutcome
from edge_agent.labeling.label_store import LabelStore
from fog_gateway.ledger.round_loader import load_round
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.settings import GatewaySettings
from fog_gateway.site.history.database import HistoryDatabase
from tools.errors import RunError
from tools.site.state_directory import StateDirectory
from wire.errors import WireError
from wire.rpc.client import GatewayClient
from wire.service import shutdown
from wire.settings.loader import load_settings
from wire.storage.atomic_file import write_atomically
from wire.storage.state_file import StateFile, write_record

_KIT_SETTINGS_NAME, _KIT_STORE_NAME = "gateway.toml", "blocks"
# The files whose content is valid only under one anchor.
_AGENT_ROUND_FILES = ("installed.msgpack", "roster.json", "rounds.json", "age.json")
_GATEWAY_ROUND_FILES = ("journal.json", "blocks.json")


class _SiteRecord(msgspec.Struct, frozen=True):
    """The format of site.json: the federation that the agent's and the gateway's rounds belong to."""

    anchor: Anchor
    version: Literal[1] = 1


def load_kit_settings(kit_directory: Path) -> GatewaySettings:
    """Return a gateway kit's settings, with a relative `store` resolved against the kit."""
    settings = load_settings(kit_directory / _KIT_SETTINGS_NAME, GatewaySettings)
    is_url = "://" in settings.store
    return settings if is_url else replace(settings, store=str(kit_directory.absolute() / settings.store))


def join_fleet(state: StateDirectory, kit_directory: Path) -> GatewaySettings:
    """Copy the gateway kit into `state`, with the fleet's model, and return its settings. `run` may be active.

    Raises RunError, ChainError or WireError, and then nothing has changed.
    """
    state.check_not_kit()
    if state.kit_path.exists():
        raise RunError(f"{state.path} has joined a fleet already. To leave that fleet, remove {state.kit_path}.")
    if not state.site_record_path.exists():
        raise RunError(
            f"{state.path} has no site. Name the site's directory with --state, or start blockhfl run first."
        )
    if not (kit_directory / _KIT_SETTINGS_NAME).is_file():
        raise RunError(
            f"{kit_directory} is not a gateway's kit. Have the owner run blockhfl enroll gateway NAME=ADDRESS, "
            "and copy fleet/kits/NAME here."
        )
    with shutdown.temporary_directory(".join-", state.path) as staging_directory:
        staged_kit = Path(staging_directory, "kit")
        shutil.copytree(kit_directory, staged_kit, ignore=shutil.ignore_patterns("broker", "*-state", "cache"))
        staged_kit.chmod(0o700)
        settings = load_kit_settings(staged_kit)
        if not settings.site_authority:
            raise RunError(f"{kit_directory} has no `site_authority`. Use a kit that init or enroll wrote.")
        if (store := _open_available_store(settings.store)) is None:
            store = DirectoryStore(staged_kit / _KIT_STORE_NAME)
            document = tomlkit.parse((staged_kit / _KIT_SETTINGS_NAME).read_text("utf-8-sig"))
            document["store"] = _KIT_STORE_NAME
            write_atomically(staged_kit / _KIT_SETTINGS_NAME, tomlkit.dumps(document).encode(), 0o600)
        _fetch_head(settings, store)
        staged_kit.rename(state.kit_path)
    return load_kit_settings(state.kit_path)


def _open_available_store(location: str) -> ContentStore | None:
    """Return the kit's store, or None if this machine has no such Kubo node or directory."""
    store = open_store(location)
    if isinstance(store, DirectoryStore) and not store.path.is_dir():
        return None
    try:
        store.check_available()
    except ChainError:
        return None
    return store


def _fetch_head(settings: GatewaySettings, store: ContentStore) -> None:
    """Verify the fleet's head and store its blocks, so that the site is not left without a model."""
    registry = open_registry(settings.chain, settings.anchor)
    registry.verify_anchor()
    certificate, roster, _ = registry.get_tip()
    if (address := SigningKey.from_file(settings.key).address) not in roster.gateways:
        raise RunError(f"The kit's gateway, {address}, is not on the fleet's roster. Have the owner enroll it again.")
    head_roster = registry.get_roster(certificate.head.epoch)
    certificate.verify_signatures(settings.anchor, head_roster)
    with ExitStack() as stack:
        peers = GatewayMembers.from_settings(settings).peers
        clients = [stack.enter_context(closing(GatewayClient(peer, settings.tls))) for peer in peers]
        sources = [store.get_block, *(client.fetch_block for client in clients)]

        def fetch_block(cid: Cid, max_bytes: int) -> bytes:
            store.put_block(block := fetch_from_sources(sources, cid, max_bytes, (WireError,)))
            return block

        load_round(settings.anchor, certificate, head_roster, fetch_block)


def adopt_anchor(state: StateDirectory, anchor: Anchor) -> None:
    """If the site's federation has changed, discard its rounds, so that its labels are taught to the new one."""
    record_file = StateFile(state.site_record_path, _SiteRecord)
    record = record_file.load_record()
    if record is None and record_file.was_damaged:  # The services set aside any file of another anchor themselves.
        record_file.save_record(_SiteRecord(anchor))
    elif record is None or record.anchor != anchor:
        _discard_rounds(state)
        write_record(state.site_record_path, _SiteRecord(anchor))


def _discard_rounds(state: StateDirectory) -> None:
    for directory, names in ((state.agent_path, _AGENT_ROUND_FILES), (state.gateway_path, _GATEWAY_ROUND_FILES)):
        for name in names:
            (directory / name).unlink(missing_ok=True)
    if (history_path := state.gateway_path / "history.sqlite").exists():
        with closing(HistoryDatabase(history_path)) as history:
            history.delete_rounds_after(-1)
    label_store = LabelStore(state.agent_path)
    for label in label_store.list_labels():
        if label.teaches_fleet:
            label_store.set_outcome(label.id, TrainingOutcome())
