"""The owner's commands: init, enroll, revoke, publish, rollback and rotate."""

from collections.abc import Callable, Iterable
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tools.commands import options
from tools.commands.options import EXISTING_FILE_TYPE, PATH_TYPE, SITE_METAVAR

if TYPE_CHECKING:
    from chain.records.manifest import Manifest
    from fog_gateway.membership.directory import DeviceRole


def _check_validation_consent(run_directory: Path | None, shares_validation_rows: bool) -> None:
    """Raise UsageError unless --from and --share-validation-rows are both given or both absent."""
    if shares_validation_rows and not run_directory:
        raise click.UsageError("--share-validation-rows needs --from RUN, and cannot be combined with --validation.")
    if run_directory and not shares_validation_rows:
        raise click.UsageError(
            f"The validation set of {run_directory} consists of raw rows of your table, and every gateway and store "
            "would receive them. Add --share-validation-rows to allow that. To share other rows, create the fleet "
            "without --from, then run blockhfl publish --from RUN --validation DATA."
        )


@click.command()
@options.fleet_option
@click.option("--chain", "chain_url", required=True, metavar="URL", help="An Ethereum JSON-RPC node.")
@click.option("--ipfs", "ipfs_url", default="http://127.0.0.1:5001", metavar="URL", help="A gateway's Kubo RPC API.")
@click.option("--site", "sites", multiple=True, required=True, metavar=SITE_METAVAR, help="Repeat for each site.")
@click.option("--witness", "witnesses", multiple=True, metavar=SITE_METAVAR, help="A gateway with no devices.")
@options.from_run_option
@options.share_validation_option
@options.epsilon_option
@options.delta_option
@options.fund_option
def init(
    fleet_path: Path,
    chain_url: str,
    ipfs_url: str,
    sites: tuple[str, ...],
    witnesses: tuple[str, ...],
    run_directory: Path | None,
    shares_validation_rows: bool,
    epsilon: float | None,
    delta: float | None,
    should_fund: bool,
) -> None:
    """Create a fleet: keys, a contract, the first model, and a kit for each site.

    ADDRESS is where other gateways reach the site: a name, or an IPv4 or IPv6 address, with or without a
    port. It may be followed by ,listen=ADDRESS ,lan=ADDRESS ,broker=ADDRESS and ,http=ADDRESS. Running the
    command again finishes an interrupted run, and destroys nothing.
    """
    _check_validation_consent(run_directory, shares_validation_rows)
    privacy = options.build_privacy_budget(epsilon, delta)
    from tools.fleet.inventory import InventorySite

    inventory_sites = [InventorySite.from_string(text) for text in sites]
    inventory_sites += [InventorySite.from_string(text, is_witness=True) for text in witnesses]
    from tools.fleet.enroll import distribute_membership, get_fleet_warnings
    from tools.fleet.init import initialize_fleet
    from tools.fleet.owner_directory import lock_owner_directory
    from tools.fleet.releases import ModelRelease

    genesis = ModelRelease.from_run(run_directory) if run_directory else ModelRelease.from_starter()
    store_location = ipfs_url if "://" in ipfs_url else str(Path(ipfs_url).absolute())
    fleet_path.mkdir(0o700, parents=True, exist_ok=True)
    with lock_owner_directory(fleet_path) as owner_directory:
        fleet, is_new = initialize_fleet(
            owner_directory, chain_url, store_location, inventory_sites, genesis, should_fund, privacy
        )
        assert fleet.anchor
        contract_summary = f"contract {fleet.anchor.contract} on chain {fleet.anchor.chain_id}"
        if is_new:
            click.echo(f"Created a fleet: {contract_summary}. Back up {fleet_path}, and keep it secret.")
        else:
            click.echo(f"The fleet already exists: {contract_summary}. To change its model, use blockhfl publish.")
        _print_lines(distribute_membership(owner_directory, fleet, offline=False, only_if_changed=True))
    _print_lines(get_fleet_warnings(fleet))


def _parse_ip_addresses(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(str(ip_address(value)) for value in values)
    except ValueError:
        raise click.BadParameter("give an IPv4 or IPv6 address.") from None


_ip_option = click.option(
    "--ip",
    multiple=True,
    callback=_parse_ip_addresses,
    metavar="ADDRESS",
    help="Its address, so that sensors exclude its traffic with the broker.",
)
_sensors_option = click.option(
    "--sensors",
    multiple=True,
    callback=options.parse_name_list,
    metavar="NAMES",
    help="Score only these sensors' rows.",
)
_interface_option = click.option("--interface", metavar="NAME", help="The interface that it captures on.")
_offline_option = click.option("--offline", is_flag=True, help="Write the kits, and call no gateway.")
_site_options = options.combine_decorators(
    click.argument("site", metavar=SITE_METAVAR), options.fleet_option, options.fund_option, _offline_option
)


def _build_device_options[F: Callable[..., Any]](*role_options: Callable[[Any], Any]) -> Callable[[F], F]:
    site_option = click.option("--site", required=True, metavar="NAME", help="The site that it belongs to.")
    return options.combine_decorators(
        click.argument("name"), site_option, *role_options, options.fleet_option, _offline_option
    )


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)


def _enroll_site(site: str, fleet_path: Path, should_fund: bool, offline: bool, is_witness: bool) -> None:
    from tools.fleet.inventory import InventorySite

    inventory_site = InventorySite.from_string(site, is_witness)
    from tools.fleet.enroll import enroll_site
    from tools.fleet.owner_directory import open_fleet

    with open_fleet(fleet_path) as (owner_directory, fleet):
        _print_lines(enroll_site(owner_directory, fleet, inventory_site, should_fund, offline))


def _enroll_device(role: DeviceRole, fleet_path: Path, name: str, offline: bool, **device_fields: Any) -> None:
    from tools.fleet.enroll import enroll_device
    from tools.fleet.inventory import InventoryDevice, validate_member_name
    from tools.fleet.owner_directory import open_fleet

    device = InventoryDevice(name=validate_member_name(name), role=role, **device_fields)
    for sensor in device.sensors:
        validate_member_name(sensor)
    with open_fleet(fleet_path) as (owner_directory, fleet):
        _print_lines(enroll_device(owner_directory, fleet, device, offline))


@click.group()
def enroll() -> None:
    """Create a new member's kit, and notify the running gateways."""


@enroll.command()
@_site_options
def gateway(**parameters: Any) -> None:
    """A new site, written as for init. The owner signs a new roster."""
    _enroll_site(**parameters, is_witness=False)


@enroll.command()
@_site_options
def witness(**parameters: Any) -> None:
    """A gateway with no devices, which checks and signs rounds."""
    _enroll_site(**parameters, is_witness=True)


@enroll.command()
@_build_device_options(_ip_option, _sensors_option)
def agent(**parameters: Any) -> None:
    """A device that scores rows and trains."""
    _enroll_device("agent", **parameters)


@enroll.command()
@_build_device_options(_ip_option, _interface_option)
def sensor(**parameters: Any) -> None:
    """A device that sends rows."""
    _enroll_device("sensor", **parameters)


@enroll.command()
@_build_device_options()
def reader(**parameters: Any) -> None:
    """An MQTT client, such as a SIEM, that reads a site's alerts and status."""
    _enroll_device("reader", **parameters)


@click.command()
@click.argument("name")
@options.fleet_option
def revoke(name: str, fleet_path: Path) -> None:
    """Permanently revoke a device, or a gateway with its devices, in the running fleet."""
    from tools.fleet.owner_directory import open_fleet
    from tools.fleet.revoke import revoke_member

    with open_fleet(fleet_path) as (owner_directory, fleet):
        _print_lines(revoke_member(owner_directory, fleet, name))


def _print_published_round(manifest: Manifest) -> None:
    click.echo(
        f"Published round {manifest.round}: {manifest.model}, correct on {manifest.correct:,} of "
        f"{manifest.rows:,} validation rows."
    )


@click.command()
@click.argument("model_path", metavar="[MODEL]", type=EXISTING_FILE_TYPE, required=False)
@options.from_run_option
@options.share_validation_option
@click.option("--starter", "use_starter", is_flag=True, help="This release's starter model and its validation set.")
@click.option(
    "--validation",
    "validation_paths",
    multiple=True,
    type=PATH_TYPE,
    metavar="DATA",
    help="A labelled table or CAPTURE=CLASS. Repeat it. These rows replace the validation set at every gateway.",
)
@options.label_option
@options.normal_option
@click.option(
    "--add-class",
    "added_classes",
    multiple=True,
    callback=options.parse_name_list,
    metavar="NAMES",
    help="New attack classes.",
)
@options.fleet_option
def publish(
    model_path: Path | None,
    run_directory: Path | None,
    shares_validation_rows: bool,
    use_starter: bool,
    validation_paths: tuple[Path, ...],
    label: str | None,
    normal: tuple[str, ...],
    added_classes: tuple[str, ...],
    fleet_path: Path,
) -> None:
    """Change a running fleet's model, classes or validation set. Omitted parts are unchanged."""
    if not (model_path or run_directory or use_starter or validation_paths or added_classes):
        raise click.UsageError("Specify what to publish: a MODEL, --from, --starter, --validation or --add-class.")
    if model_path and run_directory:
        raise click.UsageError("Give a MODEL or --from, not both.")
    if use_starter and (model_path or run_directory):
        raise click.UsageError("--starter selects the model. Omit MODEL and --from.")
    # --validation replaces the rows of the run.
    _check_validation_consent(None if validation_paths else run_directory, shares_validation_rows)
    from tools.files.extract import convert_to_tables
    from tools.fleet.owner import FleetOwner
    from tools.fleet.owner_directory import open_fleet
    from tools.fleet.releases import ModelRelease, ReleaseChange

    with open_fleet(fleet_path) as (owner_directory, fleet), convert_to_tables(validation_paths, label) as tables:
        owner, change = (
            FleetOwner(owner_directory, fleet),
            ReleaseChange(model_path, added_classes, tables, label, normal),
        )
        load_default = ModelRelease.from_starter if use_starter else owner.fetch_release
        load_release = partial(ModelRelease.from_run, run_directory) if run_directory else load_default
        _print_published_round(owner.publish_release(lambda: change.apply_to(load_release())))


@click.command()
@click.argument("round", type=click.IntRange(0))
@options.fleet_option
def rollback(round: int, fleet_path: Path) -> None:
    """Publish an earlier round's model and validation set again, as a new round."""
    from tools.fleet.owner import FleetOwner
    from tools.fleet.owner_directory import open_fleet

    with open_fleet(fleet_path) as (owner_directory, fleet):
        owner = FleetOwner(owner_directory, fleet)
        release = owner.fetch_release(round)
        _print_published_round(owner.publish_release(lambda: release))


@click.command()
@options.fleet_option
@click.option(
    "--back-to",
    "rollback_round",
    metavar="ROUND",
    type=click.IntRange(0),
    help="If the key was misused: publish this round's model, and drop gateways missing from fleet.toml.",
)
@options.fund_option
def rotate(fleet_path: Path, rollback_round: int | None, should_fund: bool) -> None:
    """Replace the owner's key on a running fleet, and move its funds. No kit changes.

    Running the command again finishes an interrupted run.
    """
    from tools.fleet.owner_directory import open_fleet
    from tools.fleet.rotate import rotate_owner_key

    with open_fleet(fleet_path) as (owner_directory, fleet):
        roster = rotate_owner_key(owner_directory, fleet, rollback_round, should_fund)
    click.echo(f"From epoch {roster.epoch} the owner is {roster.succession[-1].owner}.")
    click.echo(f"Back up {fleet_path} now, and destroy older backups: they hold the retired key.")


COMMANDS = (init, enroll, revoke, publish, rollback, rotate)
