"""The layout of a site's state directory, and the lock that gives it to one process."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tools.errors import RunError

LOCK_FILE_NAME = "run.lock"
SITE_RECORD_FILE_NAME = "site.json"


@dataclass(frozen=True)
class StateDirectory:
    path: Path  # absolute

    @classmethod
    def from_option(cls, path: Path | None) -> Self:
        """Return the directory `path`, by default `$XDG_STATE_HOME/blockhfl`."""
        state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        return cls((path or state_home / "blockhfl").absolute())

    @property
    def agent_path(self) -> Path:
        return self.path / "agent"

    @property
    def gateway_path(self) -> Path:
        return self.path / "gateway"

    @property
    def standalone_path(self) -> Path:
        """The keys, registry and blocks of the federation that the site forms alone."""
        return self.path / "standalone"

    @property
    def kit_path(self) -> Path:
        """The gateway's kit. It exists only after `blockhfl join`."""
        return self.path / "fleet-kit"

    @property
    def site_record_path(self) -> Path:
        return self.path / SITE_RECORD_FILE_NAME

    @property
    def read_captures_path(self) -> Path:
        return self.path / "read-captures.json"

    def get_settings_path(self, role: str) -> Path:
        return self.path / f"{role}.toml"

    def check_not_kit(self) -> None:
        """Raise RunError for a fleet's kit or owner directory, whose settings `run` would rewrite."""
        if any((self.path / name).exists() for name in ("tls.key", "fleet.toml")):
            raise RunError(
                f"{self.path} belongs to a fleet. Name another directory with --state. "
                "To add this site to the fleet, use blockhfl join."
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the directory. Raises RunError if another process has the lock, which ends with it."""
        self.check_not_kit()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(self.path / LOCK_FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pid = lock_file.read(10).strip()
                raise RunError(
                    f"Another blockhfl run{f' (process {int(pid)})' if pid.isdigit() else ''} uses {self.path}. "
                    "Stop it, or name another directory with --state."
                ) from None
            with contextlib.suppress(OSError):  # The disk may be full.
                lock_file.write(b"%-10d" % os.getpid())
            for directory in (self.agent_path, self.gateway_path):
                directory.mkdir(0o700, exist_ok=True)
            yield
