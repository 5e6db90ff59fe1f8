"""Helpers that run the owner's commands in-process, and use the kits that they write."""

import getpass
from signal import SIGTERM

from click.testing import CliRunner

from chain.errors import UnreachableError
from tests.support import services
from tests.support.environment import require_program
from tools.cli import blockhfl
from tools.fleet.owner import FleetOwner


def invoke_cli(command, exit_code=0):
    result = CliRunner().invoke(blockhfl, command, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def snapshot_files(owner_directory):
    return {path: path.read_bytes() for path in owner_directory.path.rglob("*") if path.is_file()}


def load_owner(owner_directory):
    return FleetOwner(owner_directory, owner_directory.read_inventory())


def raise_unreachable(*_):
    raise UnreachableError("simulated outage")


def set_mosquitto_user(kit_directory):
    """Set the current user: under root, Mosquitto would switch to a user that cannot read its key."""
    config_path, user_line = kit_directory / "broker" / "mosquitto.conf", f"user {getpass.getuser()}\n"
    config_path.write_text(config_path.read_text().removesuffix(user_line) + user_line)


def run_kit_broker(kit_directory, stop_signal=SIGTERM):
    set_mosquitto_user(kit_directory)
    command = ["env", "-C", kit_directory / "broker", require_program("mosquitto"), "-c", "mosquitto.conf"]
    return services.run_service(command, r"mosquitto version \S+ running", stop_signal=stop_signal)
