"""Runs nodes as child processes that do not outlive their parent."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any, Literal

from tools.errors import RunError
from tools.processes import forkserver
from wire.messages import events
from wire.service import shutdown
from wire.settings import environment

TERMINATE_TIMEOUT_SECONDS = 3  # for all children together; below shutdown.DEFER_TIMEOUT_SECONDS

NodeRole = Literal["gateway", "agent", "sensor"]
ChildProcess = subprocess.Popen[bytes] | BaseProcess


class NodeExitError(RunError):
    """The node `name` has exited. `status` is negative for a signal, and 0 after a shutdown request."""

    def __init__(self, message: str, name: str, status: int) -> None:
        super().__init__(message)
        self.name, self.status = name, status


def build_blockhfl_command(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "tools", *map(str, arguments)]


class ProcessSupervisor:
    """Starts nodes and collects their events. Each node logs to `log_directory/NAME.log`.

    Without `use_forkserver`, each node is a new interpreter, as in a deployment. A node exits at the end of its
    standard input, so it also stops when this process is killed. A sensor reads its packets from that pipe.
    """

    def __init__(self, log_directory: Path, use_forkserver: bool = False) -> None:
        self._log_directory = log_directory
        self._start_child = _fork_node if use_forkserver else _spawn_node
        self._stack = contextlib.ExitStack()
        self.processes: dict[str, ChildProcess] = {}
        self.stdin_pipes: dict[str, IO[bytes]] = {}
        self._start_arguments: dict[str, tuple[NodeRole, Path]] = {}
        self._events: queue.SimpleQueue[events.ServiceEvent | str] = queue.SimpleQueue()  # or an exited node's name

    def __enter__(self) -> ProcessSupervisor:
        self._log_directory.mkdir(parents=True, exist_ok=True)
        self._stack.enter_context(shutdown.call_on_exit(self._stop_all_processes))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_process(self, name: str, role: NodeRole, settings_path: Path) -> None:
        process, stdin, stdout = self._start_child(name, role, settings_path, self._log_directory / f"{name}.log")
        with shutdown.defer_exit():
            self.processes[name], self.stdin_pipes[name] = process, stdin
        self._start_arguments[name] = role, settings_path
        threading.Thread(target=self._read_events, args=(name, stdout), daemon=True).start()

    def restart_process(self, name: str) -> None:
        """Start the node `name`, which has exited, again with its settings and a new pipe."""
        with contextlib.suppress(BrokenPipeError):
            self.stdin_pipes[name].close()
        self.start_process(name, *self._start_arguments[name])

    def get_pid(self, name: str) -> int:
        pid = self.processes[name].pid
        assert pid  # Only a process that has not started has none.
        return pid

    def poll_event(self, timeout_seconds: float) -> events.ServiceEvent | None:
        """Return the next event, or None after `timeout_seconds`. Raises RunError if a node has exited or failed."""
        try:
            event = self._events.get(timeout=timeout_seconds)
        except queue.Empty:
            return None
        if isinstance(event, str):
            shutdown.block_if_requested()  # `_stop_all_processes` terminated the node, and is waiting for it.
            status = _wait_for_exit(self.processes[event]) or 0
            raise NodeExitError(self._describe_exit(event, status), event, status)
        if isinstance(event, events.FailedEvent):
            raise RunError(f"{event.node} failed in round {event.round}. {event.cause}")
        return event

    def _stop_all_processes(self) -> None:
        deadline = time.monotonic() + TERMINATE_TIMEOUT_SECONDS
        for process in reversed(self.processes.values()):
            process.terminate()
        for name, process in self.processes.items():
            if _wait_for_exit(process, max(0, deadline - time.monotonic())) is None:
                process.kill()
                _wait_for_exit(process)
            with contextlib.suppress(BrokenPipeError):
                self.stdin_pipes[name].close()

    def _read_events(self, name: str, stdout: IO[bytes]) -> None:
        with stdout:
            for line in stdout:
                self._events.put(events.parse_event(line))
        self._events.put(name)

    def _describe_exit(self, name: str, status: int) -> str:
        log_path = self._log_directory / f"{name}.log"
        if status < 0:
            return f"{name} was killed by signal {-status}, so the federation stopped. Its log is {log_path}."
        last_line = "".join(log_path.read_text(errors="replace").splitlines()[-1:])
        return f"{name} ended with status {status}, so the federation stopped. {log_path} ends: {last_line}"


def _wait_for_exit(process: ChildProcess, timeout_seconds: float | None = None) -> int | None:
    """Return the exit status, or None after `timeout_seconds`."""
    if isinstance(process, BaseProcess):
        process.join(timeout_seconds)
        return process.exitcode
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout_seconds)
    return process.returncode


def _fork_node(
    name: str, role: NodeRole, settings_path: Path, log_path: Path
) -> tuple[ChildProcess, IO[bytes], IO[bytes]]:
    child_stdin, stdin = forkserver.CONTEXT.Pipe(duplex=False)
    stdout, child_stdout = forkserver.CONTEXT.Pipe(duplex=False)
    log_path.touch()
    # Not a daemon, since an agent starts a training process.
    arguments = (name, role, settings_path, child_stdin, child_stdout, log_path)
    process = forkserver.CONTEXT.Process(target=_run_forked_node, args=arguments, name=name, daemon=False)
    with stdin, stdout:
        forkserver.start_child(process, child_stdin, child_stdout)
        return process, os.fdopen(os.dup(stdin.fileno()), "wb"), os.fdopen(os.dup(stdout.fileno()), "rb")


def _run_forked_node(*arguments: Any) -> None:
    from tools.processes.node import run_node  # Only the forkserver needs to import the services.

    run_node(*arguments)


def _spawn_node(
    name: str, role: NodeRole, settings_path: Path, log_path: Path
) -> tuple[ChildProcess, IO[bytes], IO[bytes]]:
    options, variables = (("--read", "-"), {}) if role == "sensor" else ((), {shutdown.FOLLOW_PARENT: "1"})
    with log_path.open("ab") as log_file:
        # In a new session, so that Ctrl-C reaches only this process, which then stops the nodes.
        process = subprocess.Popen(
            build_blockhfl_command(role, settings_path, *options),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            env=environment.remove_overrides(os.environ) | variables,
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    return process, process.stdin, process.stdout
