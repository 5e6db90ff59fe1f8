"""The shutdown mechanism of every service and command.

SIGTERM, SIGINT, SIGHUP and the parent's exit set one event, and raise nothing. A monitor thread then:

1. calls the `on_request` callbacks, and waits until no `defer_exit` block is active;
2. closes the `close_on_exit` context managers, newest first;
3. kills the remaining child processes, removes each `temporary_directory`, and exits the process.

Other code, such as an import, a blocking read or a computation, is abandoned and its `finally` clauses do not
run. Step 3 starts after EXIT_TIMEOUT_SECONDS at the latest.

The monitor reads the interpreter's wakeup descriptor, which is written on whichever thread receives the
signal. No signal is blocked, since child programs would inherit the mask, and none is re-raised, since PID 1
would ignore it. Without `install_handlers`, as when a test calls a command in-process, shutdown is never requested.

This module is imported before the handlers exist, so it imports slow modules only where it uses them.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

# Set for a child of `federate` or `demo`, whose standard input is then a pipe from its parent.
FOLLOW_PARENT = "BLOCKHFL_FOLLOW_PARENT"
DEFER_TIMEOUT_SECONDS = 3.5
EXIT_TIMEOUT_SECONDS = 4.0

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KILL_ATTEMPTS = 3
_KILL_TIMEOUT_SECONDS = 0.2
_KILL_POLL_SECONDS = 0.002
_SWITCH_INTERVAL_SECONDS = 1e-4


class _ShutdownState:
    def __init__(self) -> None:
        # The shutdown event. It is a plain flag because a signal handler, which may take no lock, sets it.
        self.is_requested = False
        self.exit_status: int | None = None  # None until `install_handlers`
        self.inherited_pids: set[int] = set()
        self.directories: set[str] = set()
        # Guards the fields below. The monitor holds it from step 2 until the process exits.
        self.condition = threading.Condition(threading.RLock())
        self.deferral_count = 0
        self.callbacks: list[Callable[[], object]] = []
        self.resources: list[ExitStack] = []


_state = _ShutdownState()
_thread_state = threading.local()  # `predecessor` is set by `stop_after`


def install_handlers(exit_status: int) -> None:
    """Handle shutdown requests, and exit with `exit_status` after one. Call it first, on the main thread."""
    _state.exit_status = exit_status
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    for signal_number in _SIGNALS:
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # as `nohup` leaves it
            signal.signal(signal_number, _set_requested)
    # After `helper & exec blockhfl`, this process has children that it did not start.
    _state.inherited_pids = set(_get_descendant_pids())
    follow_parent = bool(os.environ.pop(FOLLOW_PARENT, None))
    threading.Thread(target=_run_monitor, args=(wakeup_reader, follow_parent), name="shutdown", daemon=True).start()


def is_requested() -> bool:
    """Return whether the process has been asked to stop."""
    return _state.is_requested


def block_if_requested() -> None:
    """Never return once shutdown is requested, so that an error that it caused is not reported."""
    if _state.is_requested:
        threading.Event().wait()


def set_failed() -> None:
    """Make the exit status 1, and allow the main thread EXIT_TIMEOUT_SECONDS to exit."""
    if _state.exit_status is not None:
        _state.exit_status = 1
        _start_exit_timer()


def request_exit() -> None:
    """Request a shutdown from within the process. It needs `install_handlers`."""
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def stop_after(predecessor: threading.Event, timeout_seconds: float) -> Iterator[None]:
    """Delay the callbacks that this thread passes to `on_request` until `predecessor` is set, or for the timeout.

    It orders the services of one process, so that each can deliver its last messages to the next.
    """
    _thread_state.predecessor = predecessor, timeout_seconds
    try:
        yield
    finally:
        del _thread_state.predecessor


def _delay_callback(callback: Callable[[], object], event: threading.Event, timeout: float) -> Callable[[], None]:
    def wait_and_call() -> None:
        event.wait(timeout)
        callback()

    return lambda: threading.Thread(target=wait_and_call, daemon=True).start()


@contextmanager
def defer_exit() -> Iterator[None]:
    """Delay the exit until the block ends, by at most DEFER_TIMEOUT_SECONDS.

    Once the exit has begun, entering blocks forever, so the block runs completely or not at all.
    """
    state = _state
    with state.condition:
        if threading.current_thread().name != "shutdown":
            state.condition.wait_for(lambda: state.deferral_count or not state.is_requested)
        state.deferral_count += 1
    try:
        yield
    finally:
        with state.condition:
            state.deferral_count -= 1
            state.condition.notify_all()


@contextmanager
def on_request(callback: Callable[[], object]) -> Iterator[None]:
    """Like `defer_exit`, and a request calls `callback`, which must be idempotent and must not block."""
    if predecessor := getattr(_thread_state, "predecessor", None):
        callback = _delay_callback(callback, *predecessor)
    with defer_exit():
        with _state.condition:
            _state.callbacks.append(callback)
        try:
            if _state.is_requested:
                callback()
            yield
        finally:
            with _state.condition:
                _state.callbacks.remove(callback)


@contextmanager
def close_on_exit[Value](manager: AbstractContextManager[Value]) -> Iterator[Value]:
    """Enter `manager`, and exit it exactly once: when the block ends, or on the monitor thread."""
    stack = ExitStack()
    with defer_exit():
        value = stack.enter_context(manager)
        _state.resources.append(stack)
    try:
        yield value
    finally:
        with defer_exit():
            _state.resources.remove(stack)
            stack.close()


def call_on_exit(callback: Callable[[], object]) -> AbstractContextManager[object]:
    """Like `close_on_exit`, for a cleanup function."""
    stack = ExitStack()
    stack.callback(callback)
    return close_on_exit(stack)


@contextmanager
def temporary_directory(prefix: str = "blockhfl-", parent: os.PathLike[str] | None = None) -> Iterator[str]:
    """Yield the path of a private directory, which is removed when the block ends or the process exits."""
    from tempfile import TemporaryDirectory

    with defer_exit():
        directory = TemporaryDirectory(prefix=prefix, dir=parent)
        _state.directories.add(directory.name)
    try:
        yield directory.name
    finally:
        with defer_exit():
            directory.cleanup()
            _state.directories.discard(directory.name)


def _set_requested(*_: object) -> None:
    _state.is_requested = True


def _wait_for_request(wakeup_reader: int, follow_parent: bool) -> None:
    descriptors = [wakeup_reader, 0] if follow_parent else [wakeup_reader]
    while select.select(descriptors, [], [])[0] == [wakeup_reader]:
        if os.read(wakeup_reader, 1)[0] in _SIGNALS:
            return


def _run_monitor(wakeup_reader: int, follow_parent: bool) -> None:
    _wait_for_request(wakeup_reader, follow_parent)
    _set_requested()
    # Each system call releases the GIL, which a computing thread would then keep for 5 ms.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    _start_exit_timer()
    with _state.condition:
        for callback in _state.callbacks:
            callback()
        is_complete = _state.condition.wait_for(lambda: not _state.deferral_count, DEFER_TIMEOUT_SECONDS)
        # Steps 2 and 3 remove what the abandoned threads use, so their errors have no meaning.
        threading.excepthook = lambda _: None
        try:
            if not is_complete:
                message = f"blockhfl: The shutdown was not complete after {DEFER_TIMEOUT_SECONDS} s."
                print(message, file=sys.stderr)
            with ExitStack() as stack:
                for resource in _state.resources:
                    stack.callback(resource.close)
            sys.stdout.flush()
        finally:
            _exit_process()


def _start_exit_timer() -> None:
    timer = threading.Timer(EXIT_TIMEOUT_SECONDS, _exit_process)
    timer.daemon = True
    timer.start()


def _exit_process() -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Abandoned threads would report the killed children.
        _kill_children()
        # Twice, because an abandoned thread can create a file during the first pass.
        for directory in 2 * list(_state.directories):
            import shutil

            shutil.rmtree(directory, ignore_errors=True)
    finally:
        os._exit(_state.exit_status or 0)


def _get_descendant_pids() -> list[int]:
    """Return this process's descendants, parents first, except the inherited ones. It needs Linux's /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        names = os.listdir("/proc")  # noqa: PTH208 (pathlib is slow to import)
    except ChildProcessError, FileNotFoundError:
        return []
    children: dict[int, list[int]] = {}
    for pid in {int(name) for name in names if name.isdigit()} - _state.inherited_pids:
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
            _, parent_pid, *_ = file.read().rpartition(b")")[2].split()
            children.setdefault(int(parent_pid), []).append(pid)
    pids = children.pop(os.getpid(), [])
    for pid in pids:
        pids += children.pop(pid, [])
    return pids


def _kill_children() -> None:
    for _ in range(_KILL_ATTEMPTS):  # An abandoned thread can replace a child that was killed.
        for pid in (pids := _get_descendant_pids()):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        for pid in pids:
            with suppress(ChildProcessError):
                while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                    time.sleep(_KILL_POLL_SECONDS)


def _reset_after_fork() -> None:
    """A forked child has no monitor thread, and must not write to its parent's wakeup descriptor."""
    global _state
    if _state.exit_status is not None:
        os.close(signal.set_wakeup_fd(-1))
        for signal_number in _SIGNALS:
            if signal.getsignal(signal_number) is _set_requested:
                signal.signal(signal_number, signal.SIG_DFL)
    _state = _ShutdownState()


os.register_at_fork(after_in_child=_reset_after_fork)
