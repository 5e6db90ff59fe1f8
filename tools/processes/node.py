"""The entry point of a gateway, agent or sensor that the forkserver starts."""

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from pathlib import Path

import web3  # noqa: F401 (imported by the forkserver, so that the gateways share it)

import chain.ethereum.registry  # noqa: F401 (likewise)
from edge_agent.service import AgentService
from edge_agent.settings import AgentSettings
from edge_agent.training.process import TrainingProcess
from fog_gateway.service import run_gateway
from fog_gateway.settings import GatewaySettings
from tools.service_logging import configure_service_logging
from wire.service import shutdown
from wire.settings import environment
from wire.settings.loader import load_settings

_SENSOR_ROWS_PER_SECOND = 25_000


def run_node(name: str, role: str, settings_path: Path, stdin: Connection, stdout: Connection, log_path: Path) -> None:
    """Run the service `role` until SIGTERM or the end of `stdin`, from which a sensor reads its packets."""
    with stdin, stdout, log_path.open("ab") as log_file:
        for target, source in enumerate((stdin.fileno(), stdout.fileno(), log_file.fileno())):
            os.dup2(source, target)
    # All children have the forkserver's command line, so `top` distinguishes them by this name.
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
    for variable in os.environ.keys() - environment.remove_overrides(os.environ).keys():
        del os.environ[variable]
    if role != "sensor":
        os.environ[shutdown.FOLLOW_PARENT] = "1"
    configure_service_logging()
    # Forked before `install` starts the first thread. A spawned trainer would import Numba and load the kernels again.
    training_process = TrainingProcess(multiprocessing.get_context("fork")) if role == "agent" else None
    shutdown.install_handlers(exit_status=0)
    try:
        if role == "gateway":
            run_gateway(load_settings(settings_path, GatewaySettings))
        elif role == "agent":
            AgentService(load_settings(settings_path, AgentSettings), training_process).run()
        else:
            _run_sensor(settings_path)
    finally:
        shutdown.block_if_requested()


def _run_sensor(settings_path: Path) -> None:
    # Only the demo has sensors, so the forkserver does not preload them.
    from edge_agent.sensor.service import SensorService
    from edge_agent.sensor.settings import SensorSettings

    service = SensorService(load_settings(settings_path, SensorSettings), _SENSOR_ROWS_PER_SECOND)
    service.process_capture(os.fdopen(0, "rb"), "<stdin>")
