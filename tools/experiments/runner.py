"""Creates a federation, runs it, archives it and measures it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from chain.records.manifest import Manifest
from tools.experiments import measurements
from tools.experiments.run_directory import RunArchive
from tools.federation.bootstrap import ExternalServices, Federation, create_federation
from tools.federation.experiment import Experiment
from tools.federation.in_process import run_in_process
from tools.federation.multiprocess import run_multiprocess
from wire.messages import events

_MAX_LISTED_EXCLUSIONS = 6


def run_federation(
    experiment: Experiment,
    services: ExternalServices,
    in_process: bool,
    output_directory: Path,
    on_round: Callable[[int, str], None],
) -> measurements.RunMeasurements:
    """Run `experiment`, archive it in `output_directory`, and return its measurements.

    Unless `in_process`, the nodes are children of the forkserver, which the caller must have started.
    """
    with create_federation(experiment, services) as federation:
        archive = RunArchive(output_directory, federation)
        run_events = []
        log_directory = output_directory / "logs"
        event_stream = run_in_process(federation) if in_process else run_multiprocess(federation, log_directory)
        with closing(event_stream):
            for event in event_stream:
                run_events.append(event)
                if isinstance(event, events.CommittedEvent):
                    manifest = archive.archive_through_round(event.round).manifest
                    on_round(event.round, format_round_summary(federation, manifest, event))
        return measurements.measure_run(federation, archive, run_events, in_process)


def format_round_summary(federation: Federation, manifest: Manifest, commit: events.CommittedEvent) -> str:
    held_suffix = " (held)" if manifest.kind == "held" else ""
    senders = [exclusion.sender for exclusion in measurements.list_exclusions(federation, manifest)]
    overflow_suffix = (
        f" and {len(senders) - _MAX_LISTED_EXCLUSIONS} more" if len(senders) > _MAX_LISTED_EXCLUSIONS else ""
    )
    exclusion_suffix = f", without {', '.join(senders[:_MAX_LISTED_EXCLUSIONS])}{overflow_suffix}" if senders else ""
    return (
        f"Round {manifest.round}: leader {federation.get_site_name(manifest.leader)}, "
        f"validation {manifest.correct / manifest.rows:.2%}{held_suffix}, {commit.gas:,} gas, "
        f"{manifest.model}{exclusion_suffix}"
    )
