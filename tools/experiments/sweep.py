"""`blockhfl sweep`: one federation for each seed and combination of options, and the paper's table 6 and figure 11."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from models.tables import Dataset
from tools.console import console, create_progress_bar, format_percent
from tools.errors import RunError
from tools.experiments.federate import measure_job, prepare_job
from tools.experiments.job import ExperimentJob, validate_attack
from tools.experiments.preparation import load_dataset_with_progress
from tools.experiments.printing import print_plan_warnings, write_and_print_study
from tools.experiments.run_directory import check_writable
from tools.experiments.run_store import RunStore, compute_dataset_digest
from tools.processes import forkserver
from tools.report import provenance, sweep_report
from tools.report.sweep_document import format_settings
from tools.report.sweep_report import SweepReport, SweepRun, SweepTiming


@dataclass(frozen=True)
class SweepJob:
    options: dict[str, str]  # the value of each option of --vary
    job: ExperimentJob


class _DatasetRunner:
    """Runs the jobs of one data set, except those whose reports are in the store."""

    def __init__(self, dataset: Dataset, store: RunStore, advance_progress: Callable[[int], None]) -> None:
        self._dataset, self._store, self._advance_progress = dataset, store, advance_progress
        self._dataset_digest = compute_dataset_digest(dataset)

    def load_or_run(self, job: ExperimentJob, options: dict[str, str], in_process: bool) -> SweepRun:
        directory = self._store.compute_run_directory(job, self._dataset_digest, in_process)
        if report := self._store.load_report(directory):
            self._advance_progress(job.plan.rounds)
            suffix = " (reused)"
        else:
            report = measure_job(job, self._dataset, in_process, lambda *_: self._advance_progress(1))
            self._store.save_report(directory, report)
            suffix = ""
        plan, unseen_accuracy = report.plan, report.unseen.accuracy if report.unseen else None
        settings = options | {name: str(getattr(plan, name)) for name in ("agents", "gateways", "seed")}
        console.print(
            f"{format_settings(settings)}: test accuracy {format_percent(report.test.accuracy)}, "
            f"on unseen rows {format_percent(unseen_accuracy)}{suffix}"
        )
        return SweepRun.from_report(report, options, directory)


def run_sweep(sweep_jobs: Sequence[SweepJob], output_directory: Path, command_line: str, measure_timing: bool) -> None:
    """Run each job that `output_directory` lacks, and write and print the report of all."""
    check_writable(output_directory)
    first_job = sweep_jobs[0].job
    seeds = tuple(dict.fromkeys(sweep_job.job.plan.seed for sweep_job in sweep_jobs))
    measure_timing = measure_timing and _can_measure_timing(sweep_jobs[0])
    indices_by_table_options = defaultdict(list)
    for index, sweep_job in enumerate(sweep_jobs):
        indices_by_table_options[sweep_job.job.table_options].append(index)
    # With --partition-by, only the data gives the number of agents.
    plans = [sweep_job.job.plan for sweep_job in sweep_jobs if sweep_job.job.table_options.partition_by is None]
    for plan in plans:
        validate_attack(plan)
    print_plan_warnings(plans)
    store, timings, summaries = RunStore(output_directory), [], []
    runs_by_index: dict[int, SweepRun] = {}
    with ExitStack() as stack:
        if measure_timing:
            stack.enter_context(forkserver.start_forkserver(first_job.plan.recipe.network))
        for table_options, indices in indices_by_table_options.items():
            dataset = load_dataset_with_progress(first_job.data_paths, table_options)
            summaries.append(provenance.summarize_dataset(dataset))
            runs, dataset_timings = _run_jobs([sweep_jobs[index] for index in indices], dataset, store, measure_timing)
            del dataset  # Before the next one is read.
            runs_by_index.update(zip(indices, runs, strict=True))
            timings += dataset_timings
    runs = [runs_by_index[index] for index in range(len(sweep_jobs))]
    report = SweepReport(
        origin=provenance.collect_provenance(command_line),
        plan=runs[0].plan or first_job.plan,
        seeds=seeds,
        data=summaries[0],
        table=[
            row for group in sweep_report.group_by_configuration(runs) for row in sweep_report.build_table_rows(group)
        ],
        timings=timings,
        runs=runs,
    )
    write_and_print_study(report, output_directory, ("results", "rounds", "timing"))


def _can_measure_timing(sweep_job: SweepJob) -> bool:
    """Return whether one aggregator can be timed against the hierarchy. Raises RunError if there is no hierarchy."""
    job = sweep_job.job
    if sweep_job.options:
        return False
    if job.in_process_reason:
        console.print(f"{job.in_process_reason}, so each run is in one process, and none is timed.")
        return False
    if job.plan.rounds == 1:
        console.print("Nothing is timed, since round 1 includes start-up. Timing needs --rounds 2 or more.")
        return False
    if job.plan.gateways == 1:
        raise RunError(
            "Timing the hierarchy needs at least 2 gateways; --gateways is 1. Raise --gateways, or add --no-timing."
        )
    return True


def _run_jobs(
    sweep_jobs: Sequence[SweepJob], dataset: Dataset, store: RunStore, measure_timing: bool
) -> tuple[list[SweepRun], list[SweepTiming]]:
    # Reject a data set that is too small for the largest federation before the smaller ones run.
    largest_job = max((sweep_job.job for sweep_job in sweep_jobs), key=lambda job: job.plan.agents)
    with largest_job.activate_plugins():
        prepare_job(largest_job, dataset)
    timed_seed = sweep_jobs[0].job.plan.seed if measure_timing else None
    plans = [sweep_job.job.plan for sweep_job in sweep_jobs]
    runs, timings = [], []
    with create_progress_bar() as progress:
        round_count = sum(plan.rounds * (2 if plan.seed == timed_seed else 1) for plan in plans)
        task = progress.add_task("Federating; a first run compiles the kernels", total=round_count)
        runner = _DatasetRunner(dataset, store, lambda count: progress.advance(task, count))
        for sweep_job in sweep_jobs:
            job = sweep_job.job
            # Both modes give the same model, so the timed run is also its seed's run.
            is_timed = job.plan.seed == timed_seed
            runs.append(runner.load_or_run(job, sweep_job.options, in_process=not is_timed))
            if is_timed:
                flat_run = runner.load_or_run(replace(job, plan=replace(job.plan, gateways=1)), {}, in_process=False)
                timings += [SweepTiming.from_run(flat_run), SweepTiming.from_run(runs[-1])]
    return runs, timings
