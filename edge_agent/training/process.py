"""The agent's handle to its low-priority training process.

Detection never waits for training, a crash in training cannot stop detection, and the memory is released when no
round is in progress.
"""

import multiprocessing
from multiprocessing.context import ForkContext, SpawnContext

from edge_agent.training.worker import TrainingJob, TrainingJobResult, serve_jobs
from models.errors import DataError
from wire.service import shutdown


class TrainingProcess:
    def __init__(self, context: SpawnContext | ForkContext | None = None) -> None:
        context = context or multiprocessing.get_context("spawn")  # A running agent has threads, so it must not fork.
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=serve_jobs, args=(child_connection,), name="trainer", daemon=True)
        with child_connection, shutdown.defer_exit():
            self._process.start()

    def run_job(self, job: TrainingJob) -> TrainingJobResult:
        """Return the result of `job`. Raises DataError if training fails or the process exits."""
        try:
            self._connection.send(job)
            result: TrainingJobResult = self._connection.recv()
        except EOFError, OSError:
            self._process.join()
            raise DataError(f"The training process ended with status {self._process.exitcode}.") from None
        if result.error:
            raise DataError(result.error)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()
