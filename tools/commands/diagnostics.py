"""The `blockhfl doctor` and `blockhfl status` commands."""

import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path

import click

from tools.commands.options import EXISTING_FILE_TYPE

_SETTINGS_FILE_NAMES = ("gateway.toml", "agent.toml", "sensor.toml")


@click.command()
@click.argument("path", metavar="[SETTINGS]", type=EXISTING_FILE_TYPE, required=False)
@click.option("--interface", metavar="NAME", help="A sensor's interface, if its settings name none.")
@click.option("--seconds", type=click.IntRange(1, 3600), default=10, help="Maximum capture time on that interface.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(path: Path | None, interface: str | None, seconds: int, as_json: bool) -> None:
    """Check a node's configuration and connections, and print a fix for each failure. Its service may be running.

    SETTINGS defaults to gateway.toml, agent.toml or sensor.toml in the current directory.
    """
    if path is None:
        if len(file_names := [name for name in _SETTINGS_FILE_NAMES if Path(name).exists()]) != 1:
            raise click.UsageError(
                f"Name a settings file, or run this next to exactly one of {', '.join(_SETTINGS_FILE_NAMES)}."
            )
        path = Path(file_names[0])
    from tools.doctor import checks, roles

    role, timeout = roles.detect_role(path), checks.CHECK_TIMEOUT_SECONDS
    if role == "sensor":
        role_checks, timeout = roles.build_sensor_checks(path, os.environ, interface, seconds), timeout + seconds
    else:
        role_checks = (roles.build_gateway_checks if role == "gateway" else roles.build_agent_checks)(path, os.environ)
    logging.getLogger().setLevel(logging.ERROR)  # Warnings would duplicate the check results.
    try:
        results = checks.run_checks(list(role_checks), timeout)
    except checks.EXPECTED_ERRORS as error:
        hint = "Correct the settings; docs/settings.md lists the keys."
        results = {"settings": checks.build_failure_result(error, hint)}
    all_passed = all(result.state != "fail" for result in results.values())
    if as_json:
        records = [{"check": name, **asdict(result)} for name, result in results.items()]
        click.echo(json.dumps({"role": role, "ok": all_passed, "checks": records}))
    else:
        for name, result in results.items():
            click.echo(checks.format_result(name.ljust(max(map(len, results))), result))
    if not all_passed:
        sys.exit(1)


@click.command()
@click.argument("path", metavar="[SETTINGS]", type=EXISTING_FILE_TYPE, default="gateway.toml")
def status(path: Path) -> None:
    """Show a running gateway's head, devices and recent incidents."""
    from fog_gateway.settings import GatewaySettings
    from tools.status.client import SiteApiClient
    from tools.status.formatting import format_site_overview
    from wire.settings import loader

    client = SiteApiClient(loader.load_settings(path, GatewaySettings, os.environ))
    click.echo(format_site_overview(client.fetch_site(), client.fetch_devices(), client.fetch_incidents(10).items))


COMMANDS = (doctor, status)
