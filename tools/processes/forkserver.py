"""Starts `multiprocessing`'s forkserver, whose children share its imported libraries and loaded kernels.

A command has threads (the shutdown monitor, and Arrow's), so it must not fork. The forkserver has none.
"""

import json
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import forkserver, util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from models.recipe import NetworkName
from tools.errors import RunError
from wire.service import shutdown

CONTEXT = multiprocessing.get_context("forkserver")
PRELOAD_VARIABLE = "_BLOCKHFL_PRELOAD"
NODE_MODULES = ("tools.processes.node",)

_WORKER_NICENESS = 10


def start_forkserver(
    network: NetworkName, module_names: Sequence[str] = NODE_MODULES
) -> AbstractContextManager[object]:
    """Start the forkserver, which imports `module_names` and loads the kernels of `network` in the background.

    It exits after this process and its own children. The returned context removes its socket at a shutdown.
    """
    CONTEXT.set_forkserver_preload(["tools.processes.preload"])
    # The forkserver runs as `python -c`, which would otherwise import from the working directory.
    variables = {"PYTHONSAFEPATH": "1", PRELOAD_VARIABLE: json.dumps([os.getpid(), network, module_names])}
    added_variables = {name: value for name, value in variables.items() if not os.environ.get(name)}
    os.environ.update(added_variables)
    # The forkserver inherits this mask, so Ctrl-C cannot interrupt it before `preload` leaves the process group.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        for name in added_variables:
            del os.environ[name]
    # `multiprocessing` removes the directory in an atexit handler, which a shutdown does not run.
    return shutdown.call_on_exit(lambda: shutdown.is_requested() and shutil.rmtree(util.get_temp_dir(), True))


def start_child(process: BaseProcess, *child_connections: Connection) -> None:
    """Start `process` once the forkserver is ready, and close this process's copies of `child_connections`."""
    try:
        process.start()
    except EOFError, ConnectionError:
        raise RunError(f"The forkserver exited before it started {process.name}. Check the free memory.") from None
    finally:
        for connection in child_connections:
            connection.close()


@contextmanager
def run_in_worker[Result](name: str, function: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Call `function` in a low-priority process, and yield a function that waits for its result.

    That function raises RunError if the process has died. The process is killed when the block ends.
    """
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_run_worker, args=(function, writer), name=name)

    def wait_for_result() -> Result:
        try:
            result: Result = reader.recv()
        except EOFError, OSError:
            raise RunError(f"The process for {name} has died. Check the free memory.") from None
        return result

    # On a thread, so that the caller continues while the forkserver preloads.
    with reader, ThreadPoolExecutor(1) as executor:
        start_future = executor.submit(start_child, process, writer)
        try:
            yield wait_for_result
        finally:
            start_future.result()
            process.kill()
            process.join()


def _run_worker(function: Callable[[], object], writer: Connection) -> None:
    os.nice(_WORKER_NICENESS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    writer.send(function())


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
