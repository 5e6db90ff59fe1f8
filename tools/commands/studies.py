"""Commands that compare many federations, and export their reports."""

from pathlib import Path
from typing import Any

import click

from tools.commands import federation_options, sweep_options
from tools.commands.federation import MAX_AGENTS, MAX_SEED
from tools.commands.federation_options import IntegerListType
from tools.commands.options import PATH_TYPE


@click.command(params=list(sweep_options.INHERITED_PARAMETERS))
@click.option(
    "--vary",
    multiple=True,
    metavar="OPTION=A,B",
    help="Run with each of these values of an option above; none leaves it out. Repeat it for a grid.",
)
@click.option(
    "--agents", type=IntegerListType(1, MAX_AGENTS), show_default="4,8,16; 4 with --vary", help="Numbers of agents."
)
@click.option("--seeds", type=IntegerListType(0, MAX_SEED), default="0-4", help="Each gives another split.")
@click.option("--no-timing", is_flag=True, help="Do not time one aggregator against the hierarchy.")
@click.option("--out", type=PATH_TYPE, default="sweep", help="The directory for the reports. Its runs are reused.")
@click.pass_context
def sweep(context: click.Context, /, **parameters: Any) -> None:
    """Federate for several seeds and values of any option, and compare. Run it again to resume."""
    sweep_jobs = sweep_options.build_sweep_jobs(context)
    from tools.experiments.sweep import run_sweep

    run_sweep(
        sweep_jobs, parameters["out"], federation_options.format_command_line(context), not parameters["no_timing"]
    )


@click.command()
@federation_options.add_shared_options
@click.option("--agents", type=click.IntRange(1, MAX_AGENTS), default=16)
@click.option("--attackers", type=click.IntRange(0), default=4, help="Number of agents that send poisoned updates.")
@click.option("--liars", type=click.IntRange(0), default=1, help="Number of Byzantine gateways, in separate runs.")
@click.option("--seeds", type=IntegerListType(0, MAX_SEED), default="0-4", help="Each gives another split.")
@click.option("--out", type=PATH_TYPE, default="attacks", help="The directory for the reports.")
@click.pass_context
def attacks(context: click.Context, /, **parameters: Any) -> None:
    """Measure each poisoning attack against the defence, and against plain averaging."""
    from tools.experiments.attack_study import run_attack_study

    seeds = parameters["seeds"]
    run_attack_study(
        federation_options.build_job(context, parameters["agents"], seeds[0]),
        seeds,
        parameters["attackers"],
        parameters["liars"],
    )


@click.command()
@click.argument("directory", type=PATH_TYPE)
@click.option("--out", type=PATH_TYPE, show_default="DIRECTORY", help="The parent of the export directory.")
def report(directory: Path, out: Path | None) -> None:
    """Export the figures of a run, sweep or attack study as SVG and PDF, and its tables as CSV and LaTeX."""
    from tools.report.export import export_reports

    export_reports(directory, out)


COMMANDS = (attacks, report, sweep)
