"""The commands of a site on one machine: `run` and `join`."""

from pathlib import Path
from typing import BinaryIO

import click

from tools.service_logging import configure_service_logging

_DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)
_state_option = click.option(
    "--state",
    "state_path",
    type=_DIRECTORY_TYPE,
    metavar="DIR",
    show_default="~/.local/state/blockhfl",
    help="The site's settings, history, labels, baseline and model.",
)


@click.command()
@click.option("--interface", metavar="NAME", help="The interface to capture on.")
@click.option("--read", "capture", type=click.File("rb"), metavar="CAPTURE", help="A capture; - is standard input.")
@_state_option
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:7480", help="The dashboard's address.")
@click.option("--reread", "should_reread", is_flag=True, help="Read CAPTURE even if this site has read it before.")
def run(
    interface: str | None, capture: BinaryIO | None, state_path: Path | None, listen: str, should_reread: bool
) -> None:
    """Protect one site: capture, detect, learn from verdicts, and serve the dashboard.

    It needs no other program and no setup. With --read, it keeps serving after the capture ends.
    """
    if bool(interface) == bool(capture):
        raise click.UsageError("Give one packet source: --interface NAME, or --read CAPTURE.")
    if should_reread and not capture:
        raise click.UsageError("--reread needs --read CAPTURE.")
    configure_service_logging()
    from tools.site import memory

    memory.configure_allocator()
    from edge_agent.sensor.capture import file_format
    from tools.site import preflight
    from tools.site.state_directory import StateDirectory

    state = StateDirectory.from_option(state_path)
    if interface:
        preflight.check_interface(interface, state.path)
    elif capture and (capture_path := Path(capture.name)).is_file() and not file_format.is_capture_file(capture_path):
        raise file_format.make_format_error(capture.name)
    with state.acquire_lock():
        listen = preflight.resolve_listen_address(listen)
        from tools.site.compile_notice import announce_compilation
        from tools.site.service import CaptureInput, SiteProcess

        announce_compilation()
        source = CaptureInput(capture, capture.name, should_reread) if capture else str(interface)
        SiteProcess(state, source, listen).run()


@click.command()
@click.argument("kit_directory", metavar="KIT", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_state_option
def join(kit_directory: Path, state_path: Path | None) -> None:
    """Make a site of `blockhfl run` a member of a fleet, with its labels, baseline and history.

    KIT is the directory that the owner's `init` or `enroll gateway` wrote for this site.
    """
    from tools.site.membership import join_fleet
    from tools.site.state_directory import StateDirectory

    settings = join_fleet(StateDirectory.from_option(state_path), kit_directory)
    click.echo(f"The site has joined the fleet as {settings.name}. Start or restart blockhfl run to take part.")
    click.echo(f"Other gateways must be able to reach {settings.listen}. Its store is {settings.store}.")


COMMANDS = (run, join)
