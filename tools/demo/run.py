"""Runs every component on loopback."""

import contextlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fog_gateway.rounds.timing import RoundTiming
from models.tables import TableOptions
from tools.compilation import compile_sensor_kernels
from tools.console import console
from tools.demo import packet_source, table_source
from tools.demo.scenario import DemoScenario
from tools.demo.session import DemoDashboards, DemoSession, SessionExpiredError, stdout_console
from tools.embedded import broker as embedded_broker
from tools.experiments.preparation import load_dataset_with_progress
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.processes import forkserver
from wire.service import shutdown
from wire.settings.sections import BrokerSettings

# The interval between rounds lets a user follow the output.
DEMO_TIMING = RoundTiming(collect=60, interval=2)


def run_demo(
    data_paths: Sequence[Path],
    options: TableOptions,
    services: ExternalServices,
    broker_url: str | None,
    duration_seconds: float | None,
    output_directory: Path | None,
) -> None:
    with contextlib.suppress(SessionExpiredError), ExitStack() as stack:
        stack.enter_context(forkserver.start_forkserver(ExperimentPlan().recipe.network))
        if not data_paths:
            stdout_console.print("No --data given: all traffic is generated, and goes to the sensors through pipes.")
        experiment = (
            prepare_experiment(load_dataset_with_progress(data_paths, options).rows, ExperimentPlan())
            if data_paths
            else packet_source.create_starter_experiment()
        )
        plan = experiment.plan
        console.print(f"Starting {plan.gateways} gateways and {plan.agents} agents. A first run compiles kernels.")
        broker = (
            BrokerSettings.from_url(broker_url) if broker_url else stack.enter_context(embedded_broker.serve_broker())
        )
        federation = stack.enter_context(create_federation(experiment, services))
        output_directory = output_directory or federation.directory
        output_directory.mkdir(parents=True, exist_ok=True)
        dashboards = DemoDashboards(federation, stack)
        session = DemoSession(
            federation, broker, DEMO_TIMING, output_directory, stack, dashboards.http_settings, use_forkserver=True
        )
        stack.enter_context(
            shutdown.call_on_exit(lambda: stdout_console.print(f"Stopped after {session.incident_count:,} incidents."))
        )
        scenario = None
        if data_paths:
            dashboards.print_urls(session)
            table_source.start_row_publishers(session)
        else:
            compile_sensor_kernels()  # Otherwise every sensor would compile them concurrently.
            scenario = DemoScenario(session, packet_source.start_sensor_pipes(session))
            dashboards.print_urls(session)
        if duration_seconds:
            session.end_time = time.monotonic() + duration_seconds
        if scenario:
            scenario.run()
        session.run_until(lambda: False)
