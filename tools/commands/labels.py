"""`blockhfl label`: commands that manage an agent's labelled rows."""

import contextlib
import os
import re
import time
from datetime import datetime
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tools.commands import options
from tools.commands.options import PATH_TYPE

if TYPE_CHECKING:
    from edge_agent.labeling.label import Label
    from edge_agent.labeling.label_store import LabelStore
    from edge_agent.labeling.labeler import Labeler
    from edge_agent.packet_filter import PacketFilter

_DURATION_PATTERN = r"(\d{1,4})([smhd])"
_MAX_EXPIRY_TIME = 1 << 32
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# Alert timestamps are truncated to microseconds, and a range copied from an alert must include its last packet.
_TIME_MARGIN_NS = 2000


def _parse_time(_: click.Context, __: click.Parameter, value: str) -> int:
    if age_match := re.fullmatch(_DURATION_PATTERN, value):
        return time.time_ns() - int(age_match[1]) * _SECONDS_BY_UNIT[age_match[2]] * 10**9
    try:
        time_ns = int(datetime.fromisoformat(value).timestamp() * 1e9)
    except ValueError, OverflowError:
        time_ns = -1
    if not 0 <= time_ns < 1 << 62:
        raise click.BadParameter("give a time such as 2027-01-31T14:30, or an age such as 90s, 15m, 2h or 1d.")
    return time_ns


def _parse_expiry(_: click.Context, __: click.Parameter, value: str) -> float | None:
    """Return the Unix time of a duration from now or of an ISO 8601 time, or None for `never`."""
    if value == "never":
        return None
    if duration_match := re.fullmatch(_DURATION_PATTERN, value):
        return time.time() + int(duration_match[1]) * _SECONDS_BY_UNIT[duration_match[2]]
    with contextlib.suppress(ValueError, OverflowError):
        if time.time() < (expiry_time := datetime.fromisoformat(value).timestamp()) < _MAX_EXPIRY_TIME:
            return expiry_time
    raise click.BadParameter("give a duration such as 12h or 30d, a future time such as 2027-01-31T14:30, or never.")


def _parse_network(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        return value and ip_network(value, strict=False).compressed
    except ValueError:
        raise click.BadParameter("give an IP address or a CIDR range.") from None


_filter_options = options.combine_decorators(
    click.option(
        "--source", metavar="ADDRESS", callback=_parse_network, help="Only packets from this address or range."
    ),
    click.option(
        "--destination", metavar="ADDRESS", callback=_parse_network, help="Only packets to this address or range."
    ),
    click.option("--port", type=click.IntRange(1, 65535), help="Only packets with this port at either end."),
)
_start_option = click.option(
    "--from", "start_ns", required=True, callback=_parse_time, metavar="TIME", help="A time, or an age such as 15m."
)
_end_option = click.option("--to", "end_ns", default="0s", callback=_parse_time, metavar="TIME", show_default="now")
_baseline_option = click.option(
    "--baseline", "is_baseline", is_flag=True, help="Also raise Unknown for traffic unlike this."
)


def _get_state_directory() -> Path:
    from edge_agent.settings import AgentSettings
    from wire.settings import loader

    path: Path = click.get_current_context().obj
    if not path.exists():
        raise click.UsageError(f"There is no {path}. Name the agent's file: blockhfl label --settings FILE ...")
    return loader.load_settings(path, AgentSettings, os.environ).state


def _open_labeler() -> Labeler:
    from edge_agent.labeling.labeler import Labeler

    return Labeler(_get_state_directory())


def _open_label_store() -> LabelStore:
    from edge_agent.labeling.label_store import LabelStore

    return LabelStore(_get_state_directory())


def _build_packet_filter(filters: dict[str, Any]) -> PacketFilter:
    from edge_agent.packet_filter import PacketFilter

    return PacketFilter(**filters)


def _describe_outcome(entry: Label) -> str:
    outcome = entry.outcome
    match entry.state:
        case "pending":
            return "Pending."
        case "learnt":
            return f"Learnt in round {outcome.round}, recall {outcome.recall or 0:.0%}."
        case "rejected":
            return "Rejected."
    if entry.expiry_time is None:
        return "Active at this site."
    expiry = datetime.fromtimestamp(entry.expiry_time).astimezone().isoformat(timespec="seconds")
    return f"Expired at {expiry}." if entry.state == "expired" else f"Active at this site until {expiry}."


def _print_labels(labels: list[Label]) -> None:
    for entry in labels:
        purpose = f" ({entry.purpose})" if entry.purpose else ""
        sentences = [
            f"Label {entry.id}: {entry.row_count:,} rows of {entry.class_name}{purpose}, {entry.subject}.",
            _describe_outcome(entry),
            entry.outcome.detail,
            entry.exception and f"Exception for {entry.exception}: {entry.match_count:,} rows matched.",
            entry.kind == "baseline-entry" and "It is a baseline entry.",
            entry.note,
        ]
        click.echo(" ".join(sentence for sentence in sentences if sentence))


def _print_removed_labels(labels: list[Label]) -> None:
    for entry in labels:
        effect = " The running agent opens a round to remove its effect." if entry.teaches_fleet else ""
        click.echo(f"Removed label {entry.id}.{effect}")


@click.group()
@click.option("--settings", "settings_path", type=PATH_TYPE, default="agent.toml", help="The agent's settings file.")
@click.pass_context
def label(context: click.Context, settings_path: Path) -> None:
    """Label an agent's traffic. Attack labels teach the fleet, dismissals stay at the site, and no row leaves it."""
    context.obj = settings_path


@label.command()
@click.argument("incident_id", metavar="INCIDENT")
def confirm(incident_id: str) -> None:
    """Label an incident with the class of its alert."""
    _print_labels(_open_labeler().confirm_incident(incident_id))


@label.command()
@click.argument("incident_id", metavar="INCIDENT")
@click.argument("class_name", metavar="CLASS")
def correct(incident_id: str, class_name: str) -> None:
    """Label an incident with another attack class."""
    _print_labels(_open_labeler().correct_incident(incident_id, class_name))


@label.command()
@click.argument("incident_id", metavar="INCIDENT")
@click.option(
    "--expires",
    "expiry_time",
    default="never",
    callback=_parse_expiry,
    metavar="TIME",
    help="A duration such as 30d, or a time.",
)
def dismiss(incident_id: str, expiry_time: float | None) -> None:
    """Allow an incident's traffic at this site. Nothing is trained."""
    _print_labels(_open_labeler().dismiss_incident(incident_id, expiry_time))


@label.command(name="false-alarm")
@click.argument("incident_id", metavar="INCIDENT")
def report_false_alarm(incident_id: str) -> None:
    """Teach every site that an incident's traffic is normal."""
    _print_labels(_open_labeler().report_false_alarm(incident_id))


@label.command()
@click.argument("incident_id", metavar="INCIDENT")
def withdraw(incident_id: str) -> None:
    """Remove the verdict on an incident, and its effect."""
    if not (labels := _open_labeler().withdraw_verdict(incident_id)):
        raise click.ClickException(f"Incident {incident_id!r} has no label. `blockhfl label list` shows them.")
    _print_removed_labels(labels)


@label.command()
@click.argument("label_id", metavar="NUMBER", type=click.IntRange(1, 1 << 62))
@click.argument("expiry_time", metavar="TIME", callback=_parse_expiry)
def expire(label_id: int, expiry_time: float | None) -> None:
    """Set when a dismissal expires: a duration such as 30d, a time, or never."""
    _print_labels([_open_label_store().set_expiry(label_id, expiry_time)])


@label.command()
@_start_option
@_end_option
@_baseline_option
@_filter_options
def clean(start_ns: int, end_ns: int, is_baseline: bool, **filters: Any) -> None:
    """Label a recent period as normal traffic, except what was flagged in it."""
    labeler = _open_labeler()
    start_ns, end_ns = start_ns - _TIME_MARGIN_NS, end_ns + _TIME_MARGIN_NS
    _print_labels(
        labeler.label_period(labeler.normal_class, start_ns, end_ns, _build_packet_filter(filters), is_baseline)
    )


@label.command()
@click.argument("class_name", metavar="CLASS")
@_start_option
@_end_option
@_filter_options
@click.option("--all", "include_all", is_flag=True, help="Every row of the period, as for rows with no addresses.")
def missed(class_name: str, start_ns: int, end_ns: int, include_all: bool, **filters: Any) -> None:
    """Label packets of a recent period as an attack that raised no alert."""
    if not (include_all or any(filters.values())):
        raise click.UsageError("Specify the attack's packets with --source, --destination, --port or --all.")
    start_ns, end_ns = start_ns - _TIME_MARGIN_NS, end_ns + _TIME_MARGIN_NS
    _print_labels(_open_labeler().label_period(class_name, start_ns, end_ns, _build_packet_filter(filters)))


@label.command(name="import")
@click.argument("path", metavar="FILE", type=PATH_TYPE)
@click.option("--class", "class_name", metavar="CLASS", help="The class of all its rows. A capture needs this.")
@options.label_option
@options.normal_option
@_baseline_option
@_filter_options
def import_labels(
    path: Path, class_name: str | None, label: str | None, normal: tuple[str, ...], is_baseline: bool, **filters: Any
) -> None:
    """Import labelled rows from a table or a capture."""
    from tools.files.label_import import import_file, import_table
    from tools.files.readers import is_capture_input

    labeler, is_capture = _open_labeler(), is_capture_input(path)
    if any(filters.values()) and not is_capture:
        raise click.UsageError("--source, --destination and --port select packets of a capture, not rows of a table.")
    if class_name:
        labels = import_file(labeler, path, class_name, _build_packet_filter(filters), is_baseline)
    elif is_capture or is_baseline:
        raise click.UsageError(f"Specify the class of the file, such as --class {labeler.normal_class}.")
    else:
        labels = import_table(labeler, path, label, normal)
    _print_labels(labels)
    for entry in _open_label_store().list_labels():
        if entry.subject == labels[0].subject and entry.id < labels[0].id:
            click.echo(f"Label {entry.id}, from an earlier file at this path, is kept. `label remove` deletes it.")


@label.command(name="list")
def list_labels() -> None:
    """Show the agent's labels and exceptions, each with its outcome."""
    _print_labels(_open_label_store().list_labels(include_expired=True))


@label.command()
@click.argument("label_id", metavar="NUMBER", type=click.IntRange(1, 1 << 62))
def remove(label_id: int) -> None:
    """Remove a label or an exception, and its effect."""
    _print_removed_labels([_open_label_store().remove_label(label_id)])


COMMANDS = (label,)
