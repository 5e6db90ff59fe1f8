"""Computes the per-round and per-agent metrics of a finished federation from its archive, updates and events."""

from collections.abc import Sequence
from dataclasses import dataclass

from chain.records.manifest import Manifest
from models.aggregation import update_file
from models.model import Model
from tools.experiments.run_directory import RunArchive
from tools.federation.bootstrap import Federation
from tools.federation.experiment import AgentShard
from tools.report.run_report import AgentReport, ExclusionReport, LocalRoundReport, MetricsSummary, RoundReport
from tools.report.scores import compute_metrics_summary, evaluate_model
from wire.messages import events


@dataclass(frozen=True, eq=False)
class RunMeasurements:
    final_model: Model  # the model of the last round
    rounds: list[RoundReport]
    agents: list[AgentReport]


def measure_run(
    federation: Federation, archive: RunArchive, run_events: Sequence[events.ServiceEvent], in_process: bool
) -> RunMeasurements:
    experiment = federation.experiment
    commits = {event.round: event for event in run_events if isinstance(event, events.CommittedEvent)}
    trained_events = {
        (event.node, event.round): event for event in run_events if isinstance(event, events.TrainedEvent)
    }
    installs = sorted((event.time, event.round) for event in run_events if isinstance(event, events.InstalledEvent))
    last_install_times = {round: time for time, round in installs}
    local_reports: dict[str, list[LocalRoundReport]] = {shard.agent: [] for shard in experiment.shards}
    model, round_start_time = Model.from_file(archive.rounds[0].model_path), installs[0][0]
    correct_count = archive.rounds[0].manifest.correct
    rounds = []
    for archived_round in archive.rounds[1:]:
        manifest = archived_round.manifest
        commit = commits[manifest.round]
        participants = experiment.select_participants(manifest.round)
        training_shards = [shard for shard in experiment.shards if shard.agent in participants]
        round_reports = [
            _measure_local_round(federation, model, shard, trained_events[shard.agent, manifest.round])
            for shard in training_shards
        ]
        for shard, report in zip(training_shards, round_reports, strict=True):
            local_reports[shard.agent].append(report)
        accuracies = [report.score.accuracy for report in round_reports if report.score]
        model = Model.from_file(archived_round.model_path)
        # A held round keeps its parent's weights, and so its parent's accuracy.
        correct_count = correct_count if manifest.kind == "held" else manifest.correct
        submit_time = commit.time - commit.seconds
        rounds.append(
            RoundReport(
                round=manifest.round,
                kind=manifest.kind,
                leader=federation.get_site_name(manifest.leader),
                election=_get_election_scores(federation, manifest),
                excluded=list_exclusions(federation, manifest),
                cid=manifest.model,
                manifest=manifest.cid,
                validation_accuracy=correct_count / manifest.rows,
                test=MetricsSummary.from_metrics(evaluate_model(model, experiment.test)),
                best_agent_accuracy=max(accuracies, default=None),
                worst_agent_accuracy=min(accuracies, default=None),
                slowest_training_seconds=max(report.training_seconds for report in round_reports),
                upload_bytes=sum(report.upload_bytes for report in round_reports),
                transaction=commit.transaction,
                gas=commit.gas,
                transaction_seconds=commit.seconds,
                install_seconds=None if in_process else last_install_times[manifest.round] - submit_time,
                seconds=commit.time - round_start_time,
            )
        )
        round_start_time = commit.time
    agents = [
        AgentReport(
            shard.agent,
            shard.site,
            shard.train.count_rows_by_class().tolist(),
            shard.held_out.count_rows_by_class().tolist(),
            local_reports[shard.agent],
            compute_metrics_summary(model, shard.held_out),
        )
        for shard in experiment.shards
    ]
    return RunMeasurements(model, rounds, agents)


def list_exclusions(federation: Federation, manifest: Manifest) -> list[ExclusionReport]:
    exclusions = [
        ExclusionReport(federation.get_site_name(exclusion.sender), "quorum", exclusion.reason)
        for exclusion in manifest.excluded
    ]
    for signed_input in manifest.inputs:
        site = federation.get_site_name(signed_input.gateway)
        exclusions += [ExclusionReport(exclusion.sender, site, exclusion.reason) for exclusion in signed_input.excluded]
        if signed_input.unnamed:
            exclusions.append(ExclusionReport(f"{signed_input.unnamed} further agents", site, "in the gateway's log"))
    return sorted(exclusions, key=lambda exclusion: (exclusion.by, exclusion.sender))


def _measure_local_round(
    federation: Federation, parent: Model, shard: AgentShard, event: events.TrainedEvent
) -> LocalRoundReport:
    update_bytes = (federation.get_updates_directory(shard) / str(event.round)).read_bytes()
    model = parent.apply_update(update_file.decode_update(update_bytes, parent.spec))
    return LocalRoundReport(
        event.round, compute_metrics_summary(model, shard.held_out), event.seconds, len(update_bytes)
    )


def _get_election_scores(federation: Federation, manifest: Manifest) -> dict[str, float]:
    scores = {
        federation.get_site_name(signed_input.gateway): correct_count / manifest.rows
        for signed_input, correct_count in zip(manifest.inputs, manifest.scores, strict=True)
        if signed_input.update
    }
    return {site: scores[site] for site in federation.experiment.sites if site in scores}
