"""The module that the forkserver imports before its first fork. No other process imports it."""

import gc
import importlib
import json
import os
import signal
import threading

from models.recipe import COMPILED_NETWORKS
from tools.processes.forkserver import PRELOAD_VARIABLE

_PARENT_POLL_SECONDS = 0.05


def _preload_modules(parent_pid: int, network: str, module_names: list[str]) -> None:
    # The command handles Ctrl-C, and stops its children in order.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # Importing Arrow would start its allocator's background thread, and a process with threads must not fork.
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    # The forkserver notices the command's exit only after preloading, which includes compiling on a first run.
    is_loaded = threading.Event()
    watcher = threading.Thread(target=_exit_if_orphaned, args=(parent_pid, is_loaded))
    watcher.start()
    try:
        for name in module_names:
            importlib.import_module(name)
        if network in COMPILED_NETWORKS:
            importlib.import_module("models.training.numba_trainer").warm_up_kernels(network)
    finally:
        is_loaded.set()
        watcher.join()
    gc.freeze()  # A collection in a child would copy every page that contains an imported object.


def _exit_if_orphaned(parent_pid: int, is_loaded: threading.Event) -> None:
    while not is_loaded.wait(_PARENT_POLL_SECONDS):
        if os.getppid() != parent_pid:
            os._exit(0)


if PRELOAD_VARIABLE in os.environ:
    _preload_modules(*json.loads(os.environ.pop(PRELOAD_VARIABLE)))
