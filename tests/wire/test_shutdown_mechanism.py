"""The shutdown mechanism, worker threads and retry loops, without a service around them."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.command import filter_running_processes
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_stopped
from wire.service.shutdown import FOLLOW_PARENT
from wire.service.workers import WorkerError, Workers

PRELUDE = """
import os, signal, subprocess, sys, threading, time
from wire.service import shutdown
from wire.service.workers import Workers
def send_sigterm(): os.kill(os.getpid(), signal.SIGTERM)
"""
INSTALL = "shutdown.install_handlers(130)\n"


def run_script(script, **options):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT", "SIGHUP"])
@pytest.mark.parametrize("blocking_code", ["time.sleep(100)", "os.read(os.pipe()[0], 1)", "while True: pass"])
def test_signal_on_another_thread_ends_a_busy_main_thread(signal_name, blocking_code):
    result = run_script(
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"{INSTALL}threading.Timer(0.02, signal.raise_signal, [signal.{signal_name}]).start()\n{blocking_code}"
    )
    assert (result.returncode, result.stderr) == (130, "")


def test_ignored_sighup_stays_ignored():
    result = run_script(
        f"signal.signal(signal.SIGHUP, signal.SIG_IGN)\n{INSTALL}"
        "signal.raise_signal(signal.SIGHUP)\nprint(shutdown.is_requested())"
    )
    assert (result.returncode, result.stdout) == (0, "False\n")


def test_parent_exit_requests_shutdown():
    assert run_script(f"{INSTALL}time.sleep(100)", env=os.environ | {FOLLOW_PARENT: "1"}).returncode == 130


def test_deferred_block_ends_before_resources_close_newest_first():
    result = run_script(
        f"""{INSTALL}
with shutdown.call_on_exit(lambda: print("outer")), shutdown.call_on_exit(lambda: print("inner")):
    stopping = threading.Event()
    with shutdown.on_request(stopping.set):
        send_sigterm()
        stopping.wait()
        print("deferred")
    with shutdown.defer_exit():
        print("too late")
"""
    )
    assert (result.returncode, result.stdout.split()) == (130, ["deferred", "inner", "outer"])


@pytest.mark.parametrize("block", ["shutdown.defer_exit()", "shutdown.call_on_exit(lambda: time.sleep(100))"])
def test_hanging_cleanup_is_abandoned_and_temporary_files_are_removed(tmp_path, block):
    result = run_script(
        f"""{INSTALL}
shutdown.DEFER_TIMEOUT_SECONDS, shutdown.EXIT_TIMEOUT_SECONDS = 0.1, 0.2
with shutdown.temporary_directory(parent={str(tmp_path)!r}), {block}:
    send_sigterm()
    time.sleep(100)
"""
    )
    assert result.returncode == 130
    assert not list(tmp_path.iterdir())


def test_only_children_started_after_install_are_killed():
    result = run_script(
        f"""
def start_child():
    print(subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
start_child()
{INSTALL}start_child()
send_sigterm()
time.sleep(100)
"""
    )
    inherited_pid, started_pid = map(int, result.stdout.split())
    assert filter_running_processes([psutil.Process(inherited_pid)])
    os.kill(inherited_pid, signal.SIGKILL)
    assert not psutil.pid_exists(started_pid)


def test_signal_to_a_forked_child_does_not_stop_its_parent():
    result = run_script(
        f"""{INSTALL}
if not (pid := os.fork()):
    send_sigterm()
    time.sleep(100)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), shutdown.is_requested())
"""
    )
    assert (result.returncode, result.stdout) == (0, "-15 False\n")


def test_worker_error_is_raised_on_the_main_thread():
    with pytest.raises(WorkerError, match="ZeroDivisionError"), Workers("agent") as workers:
        workers.start("test", lambda: 1 / 0)
        assert workers.stopping.wait(60)


def test_worker_error_exits_with_status_1_although_the_main_thread_hangs():
    result = run_script(
        f"{INSTALL}shutdown.EXIT_TIMEOUT_SECONDS = 0.1\nWorkers('agent').start('test', lambda: 1 / 0)\ntime.sleep(100)"
    )
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr


def test_retries_back_off_and_log_once(caplog):
    delays, failures = [], iter([True, True, True, True, False, True])

    class RecordingEvent(threading.Event):
        def wait(self, timeout=None):
            delays.append(timeout)
            return len(delays) > 6

    def run_job():
        if next(failures):
            raise OSError("down")

    repeat_until_stopped(run_job, RecordingEvent(), 2, RepeatedErrorLog("up", (OSError,)), max_retry_interval=5)
    assert delays == [0, 2, 3, 4.5, 5, 2, 2]
    assert caplog.messages.count("down") == 2
