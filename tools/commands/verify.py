"""The `verify` command."""

import re
from pathlib import Path

import click


def _parse_address(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch("0x[0-9a-fA-F]{40}", value):
        raise click.BadParameter("an address is 0x and 40 hexadecimal digits.")
    return value and value.lower()


@click.command()
@click.argument("path", metavar="[DIR|SETTINGS]", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--chain", metavar="URL", help="An Ethereum JSON-RPC node.")
@click.option("--ipfs", metavar="URL", help="Kubo's RPC API, or a directory of blocks.")
@click.option("--contract", metavar="ADDRESS", callback=_parse_address, help="The fleet's registry.")
@click.option("--owner", metavar="ADDRESS", callback=_parse_address, help="The first owner, whom you trust.")
@click.option(
    "--from",
    "first_round",
    metavar="ROUND",
    type=click.IntRange(0),
    default=0,
    help="Check only the signatures and links of earlier rounds, whose blocks may be pruned.",
)
def verify(
    path: Path | None, chain: str | None, ipfs: str | None, contract: str | None, owner: str | None, first_round: int
) -> None:
    """Check every round back to genesis: bytes, links, signatures and the merge.

    Give a run's directory (by default `run`). For a running fleet, give a gateway's or an agent's settings
    file, or --chain, --ipfs, --contract and --owner.
    """
    is_live = bool(chain or ipfs or contract)
    if is_live and path and path.is_dir():
        raise click.UsageError("A run's directory is checked by itself. Leave out --chain, --ipfs and --contract.")
    from tools.verification import RunDirectorySource, open_chain_source, verify_rounds

    is_live = is_live or bool(path and not path.is_dir())
    run_directory = path or Path("run")
    source = (
        open_chain_source(path, chain, ipfs, contract, owner) if is_live else RunDirectorySource(run_directory, owner)
    )
    for manifest in verify_rounds(source, first_round):
        click.echo(f"Round {manifest.round}: {manifest.kind}, {manifest.model}")
    click.echo(f"Verified rounds {first_round} to {source.last_round}, under owner {source.anchor.owner}.")
    for handover in source.get_roster(source.get_certificate(source.last_round).head.epoch).succession:
        click.echo(f"The owner's key was rotated to {handover.owner}.")
    if first_round:
        click.echo(f"Rounds 0 to {first_round - 1} are not verified: only their signatures and links were checked.")
    if not (is_live or owner):
        click.echo("The directory names its own owner. To pin the one that you trust, give --owner.", err=True)


COMMANDS = (verify,)
