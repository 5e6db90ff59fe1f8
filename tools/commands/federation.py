"""Commands that run a whole federation on this machine."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tools.commands import federation_options, options, recipe_options
from tools.commands.options import EXISTING_FILE_TYPE, PATH_TYPE, PositiveFloatType

if TYPE_CHECKING:
    from tools.experiments.job import ExperimentJob
    from tools.federation.bootstrap import ExternalServices


MAX_AGENTS = 10_000
MAX_SEED = 2**63 - 1
# The options of `federate` that do not affect the model or its scores. `sweep` takes all the others.
OUTPUT_OPTIONS = ("out", "in_process", "no_baselines", "export_data", "chain", "ipfs", "funder")


def _add_service_options[F: Callable[..., Any]](command: F) -> F:
    for option in (
        click.option(
            "--funder",
            type=EXISTING_FILE_TYPE,
            help="A key file that pays for gas, where the node has no open account.",
        ),
        click.option("--ipfs", metavar="URL", help="Kubo's RPC API, instead of the embedded store."),
        click.option("--chain", metavar="URL", help="An Ethereum JSON-RPC node, instead of the embedded chain."),
    ):
        command = option(command)
    return command


def _build_external_services(chain: str | None, ipfs: str | None, funder: Path | None) -> ExternalServices:
    from chain.keys import SigningKey
    from tools.federation.bootstrap import ExternalServices

    if ipfs and not ipfs.startswith(("http://", "https://")):
        raise click.BadParameter("give a URL, such as http://127.0.0.1:5001.", param_hint="--ipfs")
    return ExternalServices(chain, ipfs, SigningKey.from_file(funder) if funder else None)


@click.command()
@federation_options.add_shared_options
@click.option("--test", multiple=True, type=PATH_TYPE, metavar="DATA", help="A separate test set. Repeatable.")
@click.option("--split-by", metavar="COLUMN", help="Test on the last 10% of the rows in this column's order.")
@click.option("--partition-by", metavar="COLUMN", help="One agent for each value of this column.")
@click.option("--agents", type=click.IntRange(1, MAX_AGENTS), default=4)
@click.option("--seed", type=click.IntRange(0, MAX_SEED), default=0)
@click.option(
    "--attack",
    type=recipe_options.ChoiceOrPluginType(federation_options.POISONING_ATTACK_NAMES),
    help="Poison the run, in one process.",
)
@click.option("--attackers", type=click.IntRange(0), default=0, help="Number of agents that send poisoned updates.")
@click.option("--liars", type=click.IntRange(0), default=0, help="Number of gateways that sign poisoned inputs.")
@click.option(
    "--in-process", is_flag=True, help="All nodes in one process. It gives the same model, unless --epsilon adds noise."
)
@click.option("--no-baselines", is_flag=True, help="Do not train the report's three baselines.")
@click.option("--export-data", is_flag=True, help="Also write the splits, shards and predictions, as Parquet files.")
@click.option("--out", type=PATH_TYPE, default="run", help="The directory for the model and reports.")
@_add_service_options
@click.pass_context
def federate(context: click.Context, /, **parameters: Any) -> None:
    """Split labelled data over a local federation, and train. Give a capture as CAPTURE=CLASS."""
    job = build_federate_job(context)
    services = _build_external_services(parameters["chain"], parameters["ipfs"], parameters["funder"])
    from tools.experiments.federate import run_experiment

    run_experiment(job, services, parameters["in_process"], not parameters["no_baselines"], parameters["export_data"])


def build_federate_job(context: click.Context) -> ExperimentJob:
    """Return the job of a `federate` context. Raises click.UsageError if its options conflict."""
    parameters = context.params
    if parameters["partition_by"] is not None:
        for name in ("agents", "alpha"):
            if federation_options.is_option_set(context, name):
                raise click.UsageError(f"--partition-by makes one agent for each site. Leave out --{name}.")
    if parameters["test"] and parameters["split_by"] is not None:
        raise click.UsageError("--test and --split-by both select the test rows. Leave out one of them.")
    if bool(parameters["attack"]) != bool(parameters["attackers"] or parameters["liars"]):
        raise click.UsageError("Give --attack together with --attackers N or --liars N, with N above 0.")
    from tools.federation.experiment import PoisoningAttack

    attack = None
    if parameters["attack"]:
        is_plugin = recipe_options.parse_plugin_references(parameters).attack is not None
        attack = PoisoningAttack(
            "plugin" if is_plugin else parameters["attack"], parameters["attackers"], parameters["liars"]
        )
    return federation_options.build_job(context, parameters["agents"], parameters["seed"], attack)


@click.command()
@click.option("--data", multiple=True, type=PATH_TYPE, help="Labelled rows to use instead of generated packets.")
@options.label_option
@options.normal_option
@click.option("--seconds", type=PositiveFloatType(), help="Stop this long after the system is up, not at Ctrl-C.")
@click.option("--out", type=PATH_TYPE, help="The directory for alerts.jsonl and the logs.")
@click.option("--broker", metavar="URL", help="mqtt://[USER:PASSWORD@]HOST[:PORT], instead of the embedded broker.")
@_add_service_options
def demo(
    data: tuple[Path, ...],
    label: str | None,
    normal: tuple[str, ...],
    seconds: float | None,
    out: Path | None,
    broker: str | None,
    **service_parameters: Any,
) -> None:
    """Run the whole system on loopback, and watch it detect and learn."""
    from models.tables import TableOptions
    from tools.demo.run import run_demo

    run_demo(
        data,
        TableOptions(label, normal_labels=normal),
        _build_external_services(**service_parameters),
        broker,
        seconds,
        out,
    )


COMMANDS = (demo, federate)
