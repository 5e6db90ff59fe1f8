"""Runs Block-HFL's experiments from Python, for example in a notebook, and returns their reports.

Each function runs the command of the same name in a child process. It therefore works on any thread and inside an event
loop, leaves the caller's signal handlers alone, and is unaffected by the caller's own `tools` or `models` module.
This module must import only the standard library.
"""

import csv
import io
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

__all__ = ["ExperimentError", "attacks", "federate", "sweep"]

type PathArgument = str | os.PathLike[str]

_KEYWORD_TEXTS = {None: "none", False: "off", True: "on"}  # as `--vary` spells them
_MAX_ERROR_LINES = 20
_ERROR_PREFIXES = ("blockhfl: ", "Error: ")


class ExperimentError(Exception):
    """The command failed. The message names the cause and the remedy."""


def federate(*data: PathArgument, out: PathArgument = "run", quiet: bool = False, **options: object) -> dict[str, Any]:
    """Run `blockhfl federate`, and return the content of its `report.json`. Raises ExperimentError.

    Each of `options` is a command-line option with `_` for `-`. True gives a flag, False and None leave the option
    out, and a list gives several values. Progress goes to `sys.stderr`, unless `quiet`.
    """
    return _run_experiment("federate", data, Path(out) / "report.json", quiet, options)


def sweep(*data: PathArgument, out: PathArgument = "sweep", quiet: bool = False, **options: object) -> dict[str, Any]:
    """Like `federate`, for `blockhfl sweep` and its `sweep.json`. `vary` maps options to their lists of values."""
    return _run_experiment("sweep", data, Path(out) / "sweep.json", quiet, options)


def attacks(
    *data: PathArgument, out: PathArgument = "attacks", quiet: bool = False, **options: object
) -> dict[str, Any]:
    """Like `federate`, for `blockhfl attacks` and its `attacks.json`."""
    return _run_experiment("attacks", data, Path(out) / "attacks.json", quiet, options)


def _list_values(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _join_values(value: object) -> str:
    return ",".join(
        _KEYWORD_TEXTS[item] if item is None or isinstance(item, bool) else str(item) for item in _list_values(value)
    )


def _format_variation(name: str, values: object) -> str:
    """`--vary` reads one CSV row, in which a value that has a comma or is a list must be quoted."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(map(_join_values, _list_values(values)))
    return f"{name.replace('_', '-')}={row.getvalue()}"


def _format_option(name: str, value: object) -> Iterator[str]:
    option = "--" + name.replace("_", "-")
    if value is True:
        yield option
    elif isinstance(value, Mapping):
        yield from (f"{option}={_format_variation(key, values)}" for key, values in value.items())
    elif name in ("test", "vary") and isinstance(value, list | tuple):  # Their values may contain commas.
        yield from (f"{option}={item}" for item in value)
    elif value is not None and value is not False:
        yield f"{option}={_join_values(value)}"


def _run_experiment(
    command: str, data: Sequence[PathArgument], report_path: Path, quiet: bool, options: Mapping[str, object]
) -> dict[str, Any]:
    arguments = [argument for name, value in options.items() for argument in _format_option(name, value)]
    last_lines: deque[str] = deque(maxlen=_MAX_ERROR_LINES)
    with subprocess.Popen(
        # -P keeps the working directory out of the module search path.
        [sys.executable, "-P", "-m", "tools", command, *arguments, f"--out={report_path.parent}", "--", *data],
        # The command stops when its standard input closes, so it ends even if this process is killed.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "BLOCKHFL_FOLLOW_PARENT": "1", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                last_lines.append(line)
                if not quiet:
                    sys.stderr.write(line)
            process.wait()
        finally:
            process.terminate()
            process.wait()
    if process.returncode:
        raise ExperimentError(_extract_error_message(list(last_lines), process.returncode))
    report: dict[str, Any] = json.loads(report_path.read_bytes())
    return report


def _extract_error_message(lines: list[str], exit_status: int) -> str:
    for index, line in enumerate(lines):
        if line.startswith(_ERROR_PREFIXES):
            return "".join(lines[index:]).partition(": ")[2].strip()
    return f"The command exited with status {exit_status}. Its output ends:\n{''.join(lines)}"
