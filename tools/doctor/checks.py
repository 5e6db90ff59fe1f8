"""The types of a diagnostic check, and a runner that executes checks concurrently with a timeout."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from wire.errors import BlockHflError

CheckState = Literal["ok", "skip", "warn", "fail"]
EXPECTED_ERRORS = (BlockHflError, OSError)
CHECK_TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True)
class CheckResult:
    state: CheckState
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class DiagnosticCheck:
    name: str
    run: Callable[[], CheckResult]
    default_hint: str  # used when the raised error has no hint


def build_failure_result(error: Exception, default_hint: str) -> CheckResult:
    """Return a failed result with the cause and the hint of `error`, or `default_hint` if it has none."""
    cause, hint = str(error), default_hint
    if isinstance(error, BlockHflError):
        cause, hint = error.cause, error.hint or default_hint
    elif isinstance(error, OSError) and error.filename:
        cause = f"{error.filename}: {error.strerror}"
    return CheckResult("fail", " ".join(cause.split()).rstrip(".") + ".", " ".join(hint.split()))


def run_checks(
    checks: Sequence[DiagnosticCheck], timeout_seconds: float = CHECK_TIMEOUT_SECONDS
) -> dict[str, CheckResult]:
    """Return each check's result by name. A check that times out is abandoned: a DNS lookup cannot be cancelled."""
    results = {
        check.name: CheckResult("fail", f"Timed out after {timeout_seconds:g} s.", check.default_hint)
        for check in checks
    }

    def run_check(check: DiagnosticCheck) -> None:
        try:
            results[check.name] = check.run()
        except Exception as error:  # An exception in one check must not suppress the other results.
            results[check.name] = build_failure_result(error, check.default_hint)

    deadline = time.monotonic() + timeout_seconds
    threads = [threading.Thread(target=run_check, args=(check,), daemon=True) for check in checks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return dict(results)


def format_result(name: str, result: CheckResult) -> str:
    text = " ".join(filter(None, (result.detail, result.remedy)))
    # The text may come from a remote host, so terminal control characters are escaped.
    return f"{result.state:<4}  {name}  {text if text.isprintable() else ascii(text)}"
