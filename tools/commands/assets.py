"""`blockhfl assets`: the asset inventory of an agent or of captures."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tools.commands.options import PATH_TYPE

if TYPE_CHECKING:
    from edge_agent.baseline.inventory import Asset
    from edge_agent.baseline.learner import ConversationBaseline


@click.command()
@click.argument(
    "capture_paths",
    metavar="[CAPTURE]...",
    nargs=-1,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
@click.option(
    "--settings",
    "settings_path",
    type=PATH_TYPE,
    default="agent.toml",
    help="The agent's settings file, if no capture is given.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list instead of a table.")
def assets(capture_paths: tuple[Path, ...], settings_path: Path, as_json: bool) -> None:
    """List the devices that an agent has seen, or those in captures, with their names and services."""
    import msgspec

    from edge_agent.baseline.inventory import list_assets

    inventory = list_assets(_read_captures(capture_paths) if capture_paths else _read_agent_state(settings_path))
    if as_json:
        click.echo(msgspec.json.encode(inventory))
    elif inventory:
        _print_assets(inventory)
    click.echo(f"{len(inventory):,} devices", err=True)


def _read_captures(capture_paths: tuple[Path, ...]) -> ConversationBaseline:
    from chain.cid import compute_cid
    from edge_agent.detection.detector import Detector
    from models import starter
    from models.runtimes import selection
    from tools.files.baseline import learn_conversations

    # The classifier keeps spoofed sources and scanned ports out of the inventory.
    model = starter.load_model()
    detector = Detector(model, selection.load_runtime_with_fallback(), compute_cid(model.to_bytes()))
    baseline = learn_conversations(detector, capture_paths)
    baseline.learning_seconds = 0
    return baseline


def _read_agent_state(settings_path: Path) -> ConversationBaseline:
    from edge_agent.baseline.learner import ConversationBaseline
    from edge_agent.baseline.store import BaselineStore
    from edge_agent.settings import AgentSettings
    from wire.settings import loader

    if not settings_path.exists():
        raise click.UsageError(f"There is no {settings_path}. Give a capture, or the agent's file with --settings.")
    settings = loader.load_settings(settings_path, AgentSettings, os.environ)
    baseline, store = ConversationBaseline(settings.baseline.learning_hours * 3600), BaselineStore(settings.state)
    if store.path.exists():
        store.load_baseline(baseline)
    return baseline


def _print_assets(inventory: list[Asset]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Addresses", "MAC and vendor", "Names", "Offers", "Uses", "Seen (UTC)", box=None, pad_edge=False)
    for asset in inventory:
        first_seen, last_seen = (timestamp[:16].replace("T", " ") for timestamp in (asset.first_seen, asset.last_seen))
        cells = (
            asset.addresses,
            [text for text in (asset.mac, asset.vendor) if text],
            asset.names,
            asset.services_offered,
            asset.services_used,
            [f"first {first_seen}", f"last  {last_seen}", *(["learning"] if asset.learning else [])],
        )
        table.add_row(*map("\n".join, cells))
    # Markup is disabled, because names come from packets. The fixed width keeps values from being truncated.
    Console(markup=False, highlight=False, emoji=False, width=300).print(table)


COMMANDS = (assets,)
