"""The long-running services."""

import importlib
import os
from pathlib import Path
from typing import BinaryIO

import click

from tools.commands.options import EXISTING_FILE_TYPE, PositiveFloatType
from tools.service_logging import configure_service_logging


@click.command()
@click.argument("settings_path", metavar="[SETTINGS]", type=EXISTING_FILE_TYPE, default="agent.toml")
def agent(settings_path: Path) -> None:
    """Score a site's rows, train on its labels, and install verified models."""
    configure_service_logging()
    from edge_agent.service import AgentService
    from edge_agent.settings import AgentSettings
    from wire.settings import loader

    settings = loader.load_settings(settings_path, AgentSettings, os.environ)
    if settings.chain:
        importlib.import_module("chain.ethereum.registry")  # Reports a missing extra before a worker thread does.
    AgentService(settings).run()


@click.command()
@click.argument("settings_path", metavar="[SETTINGS]", type=EXISTING_FILE_TYPE, default="gateway.toml")
def gateway(settings_path: Path) -> None:
    """Merge a site's updates, and commit rounds with the other gateways."""
    configure_service_logging()
    from fog_gateway.service import run_gateway
    from fog_gateway.settings import GatewaySettings
    from wire.settings import loader

    run_gateway(loader.load_settings(settings_path, GatewaySettings, os.environ))


@click.command()
@click.argument("settings_path", metavar="[SETTINGS]", type=EXISTING_FILE_TYPE, required=False)
@click.option("--interface", metavar="NAME", help="The interface to capture on.")
@click.option("--read", "capture", type=click.File("rb"), help="A capture to send instead; - is standard input.")
@click.option("--broker", metavar="URL", help="The site's broker, such as mqtt://127.0.0.1:1883.")
@click.option("--site", metavar="NAME", help="The site's name, which is its gateway's.")
@click.option("--name", metavar="NAME", help="This sensor's name.  [default: sensor]")
@click.option("--rate", type=PositiveFloatType(), default=25_000, help="Rows a second, at most, with --read.")
def sensor(
    settings_path: Path | None,
    interface: str | None,
    capture: BinaryIO | None,
    broker: str | None,
    site: str | None,
    name: str | None,
    rate: float,
) -> None:
    """Turn packets into rows for the site's agents.

    Options override SETTINGS, which is sensor.toml unless both --broker and --site are given.
    """
    if interface and capture:
        raise click.UsageError("Give --interface or --read, not both.")
    configure_service_logging()
    from edge_agent.sensor.settings import resolve_sensor_settings

    settings = resolve_sensor_settings(
        settings_path, os.environ, interface=interface, broker=broker, site=site, name=name
    )
    from edge_agent.sensor.service import SensorService

    if not (capture or settings.interface):
        raise click.UsageError("Specify the packet source: --interface NAME, or --read FILE.")
    service = SensorService(settings, rate if capture else None)
    with service.serve_health():
        if capture:
            service.process_capture(capture, capture.name)
        elif settings.interface:
            service.capture_interface(settings.interface)


COMMANDS = (sensor, agent, gateway)
