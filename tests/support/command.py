"""Runs the `blockhfl` command in a subprocess."""

import subprocess
import sys
from contextlib import contextmanager

import psutil

COMMAND = [sys.executable, "-P", "-m", "tools"]


def run_command(*arguments, **options):
    """Run a command that must succeed, and return its standard output."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_failing_command(*arguments, **options):
    """Run a command that must fail without a traceback, and return the last line of its standard error."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


@contextmanager
def start_command(*arguments, **options):
    """Yield the running process, with standard error redirected to `stdout`."""
    process = psutil.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"no {text!r} in:\n{''.join(lines)}")


def filter_running_processes(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


def write_csv(path, rows):
    lines = [",".join([*rows.schema.feature_names, "Attack_type"])]
    for features, class_index in zip(rows.x.tolist(), rows.y, strict=True):
        lines.append(",".join([*map(repr, features), rows.schema.classes[class_index]]))
    path.write_text("\n".join(lines) + "\n")
    return path
