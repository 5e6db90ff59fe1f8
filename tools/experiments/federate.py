"""`blockhfl federate`: trains a model on tables, and writes its report."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from models.tables import Dataset
from tools.console import console, create_progress_bar
from tools.experiments.job import ExperimentJob, validate_attack
from tools.experiments.preparation import load_dataset_with_progress
from tools.experiments.printing import print_plan_warnings, print_run_summary, warn_about_missing_rows
from tools.experiments.run_directory import check_writable
from tools.federation.bootstrap import ExternalServices
from tools.federation.experiment import Experiment, prepare_experiment
from tools.processes import forkserver
from tools.report import baselines, chart_worker, output, provenance, scores
from tools.report.privacy_cost import measure_privacy_cost
from tools.report.run_report import BaselineComparison, DatasetSummary, RunReport
from wire.service.shutdown import temporary_directory
from wire.storage.atomic_file import write_atomically

if TYPE_CHECKING:
    from tools.experiments.measurements import RunMeasurements


def run_experiment(
    job: ExperimentJob, services: ExternalServices, in_process: bool, with_baselines: bool, export_data: bool = False
) -> None:
    check_writable(job.output_directory)
    module_names = [baselines.__name__] if with_baselines else []
    if not (in_process or job.requires_in_process):
        module_names += forkserver.NODE_MODULES
    # Started first, so that its imports overlap with reading the table.
    with (
        forkserver.start_forkserver(job.plan.recipe.network, module_names) if module_names else nullcontext(),
        job.activate_plugins(),
    ):
        _run_and_report(job, services, in_process, with_baselines, export_data)


def _run_and_report(
    job: ExperimentJob, services: ExternalServices, in_process: bool, with_baselines: bool, export_data: bool
) -> None:
    output_directory = job.output_directory
    dataset = load_dataset_with_progress(job.data_paths, job.table_options)
    experiment = prepare_job(job, dataset)
    plan = experiment.plan
    if job.requires_in_process and not in_process:
        console.print(f"{job.in_process_reason}, so this runs in one process")
        in_process = True
    dataset_summary = provenance.summarize_dataset(dataset)
    exported_dataset = dataset if export_data else None
    del dataset  # The shards are a second copy of its rows.
    warn_about_missing_rows(experiment)
    print_plan_warnings([plan])
    with ExitStack() as stack:
        worker = forkserver.run_in_worker("the baselines", partial(_measure_baselines, job, experiment))
        wait_for_baselines = stack.enter_context(worker) if with_baselines else None
        has_forkserver = with_baselines or not in_process
        submit_charts = stack.enter_context(chart_worker.start_chart_worker()) if has_forkserver else None
        # Imported only now, so that the import overlaps with the baselines' training.
        from tools.experiments.runner import run_federation

        progress = stack.enter_context(create_progress_bar())
        task = progress.add_task("Starting; a first run compiles the kernels", total=plan.rounds)

        def report_round(round: int, summary: str) -> None:
            console.print(summary)
            progress.update(task, advance=1, description=f"Round {round} of {plan.rounds}")

        measurements = run_federation(experiment, services, in_process, output_directory, report_round)
        write_atomically(output_directory / "model.safetensors", measurements.final_model.to_bytes())
        if exported_dataset:
            from tools.experiments.data_export import export_run_data

            export_run_data(output_directory, exported_dataset, experiment, measurements.final_model)
        if wait_for_baselines:
            console.print("Finishing the baselines; --no-baselines skips them")
        progress.update(task, description="Measuring")
        report = _build_report(job, experiment, dataset_summary, measurements, services, in_process)
        # No chart shows a baseline, so they are drawn while the baselines finish.
        wait_for_images = submit_charts(output.build_document(report)) if submit_charts else None
        if wait_for_baselines:
            report = structs.replace(report, baselines=wait_for_baselines())
        output.write_report(report, output_directory, wait_for_images)
    print_run_summary(report, output_directory)


def _measure_baselines(job: ExperimentJob, experiment: Experiment) -> BaselineComparison:
    """This runs in a worker process, which must load the plug-ins again."""
    with job.activate_plugins():
        return baselines.measure_baselines(experiment)


def measure_job(
    job: ExperimentJob, dataset: Dataset, in_process: bool, on_round: Callable[[int, str], None]
) -> RunReport:
    """Run `job` on `dataset` without baselines or output files, and return its report.

    Unless `in_process`, the caller must have started the forkserver.
    """
    from tools.experiments.runner import run_federation

    with job.activate_plugins(), temporary_directory() as directory:
        experiment, services = prepare_job(job, dataset), ExternalServices()
        measurements = run_federation(experiment, services, in_process, Path(directory), on_round)
        return _build_report(job, experiment, provenance.summarize_dataset(dataset), measurements, services, in_process)


def prepare_job(job: ExperimentJob, dataset: Dataset) -> Experiment:
    """Return the splits and shards of `job`. Raises RunError or DataError if its plan does not fit `dataset`."""
    plan = replace(job.plan, agents=len(dataset.site_names) or job.plan.agents)
    validate_attack(plan)
    return prepare_experiment(dataset.rows, plan, dataset.site_indices, dataset.test_mask)


def _build_report(
    job: ExperimentJob,
    experiment: Experiment,
    dataset_summary: DatasetSummary,
    measurements: RunMeasurements,
    services: ExternalServices,
    in_process: bool,
) -> RunReport:
    model = measurements.final_model
    unseen_rows = scores.select_unseen_rows(model, experiment.test, (shard.train for shard in experiment.shards))
    test_metrics = scores.evaluate_model(model, experiment.test)
    return RunReport(
        origin=provenance.collect_provenance(job.command_line),
        plan=experiment.plan,
        in_process=in_process,
        embedded_chain=services.chain_url is None,
        data=dataset_summary,
        validation_rows=len(experiment.validation),
        test=test_metrics,
        unseen=scores.evaluate_model(model, unseen_rows) if len(unseen_rows) else None,
        curves=scores.evaluate_curves(model, experiment.test),
        unseen_curves=scores.evaluate_curves(model, unseen_rows),
        baselines=None,
        privacy=measure_privacy_cost(experiment, test_metrics),
        rounds=measurements.rounds,
        agents=measurements.agents,
    )
