"""The `bench` command."""

from pathlib import Path

import click

from tools.commands.options import PATH_TYPE


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--data", multiple=True, type=PATH_TYPE, help="Labelled rows to use instead of generated ones.")
def bench(names: tuple[str, ...], as_json: bool, data: tuple[Path, ...]) -> None:
    """Compare each benchmarked component with its peer, in one run."""
    from tools.bench.runner import run_benchmarks

    run_benchmarks(names, as_json, data)


COMMANDS = (bench,)
