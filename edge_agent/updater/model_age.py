"""Tracks the installed model's age, which exposes a source that withholds new heads (a freeze attack).

A device without a real-time clock boots with a past date and then jumps, so uptime is counted on the monotonic
clock. The wall clock gives only the downtime between two runs, and only if that is plausible.
"""

import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from chain.cid import Cid
from wire.storage.state_file import StateFile

SAVE_INTERVAL_SECONDS = 600  # long, to limit SD card wear

_MIN_VALID_TIME = 1_735_689_600  # A clock that shows a time before 2025 has not been set.
_MAX_DOWNTIME_SECONDS = 5 * 365 * 24 * 3600


class _AgeCheckpoint(msgspec.Struct, frozen=True):
    """The format of age.json: `model` was `seconds` old at the wall-clock time `time`."""

    model: Cid
    seconds: Annotated[float, msgspec.Meta(ge=0)]
    time: float
    version: Literal[1] = 1


class ModelAgeTracker:
    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, _AgeCheckpoint)
        self._installation: tuple[Cid, float] | None = None  # the model, and its monotonic installation time

    def get_age_seconds(self) -> int | None:
        installation = self._installation
        return None if installation is None else int(time.monotonic() - installation[1])

    def start_tracking(self, model_cid: Cid) -> None:
        """Restart the age at 0, unless `model_cid` is unchanged, as after a held round."""
        if self._installation is None or self._installation[0] != model_cid:
            self._installation = (model_cid, time.monotonic())

    def resume_tracking(self, model_cid: Cid, installed_at: float) -> None:
        """Continue from the saved checkpoint of `model_cid`, or else from the wall-clock time `installed_at`."""
        checkpoint = self._file.load_record()
        if checkpoint is None or checkpoint.model != model_cid:
            checkpoint = _AgeCheckpoint(model_cid, 0, installed_at)
        downtime = time.time() - checkpoint.time
        is_plausible = checkpoint.time > _MIN_VALID_TIME and 0 < downtime < _MAX_DOWNTIME_SECONDS
        self._installation = (model_cid, time.monotonic() - checkpoint.seconds - (downtime if is_plausible else 0))

    def save_checkpoint(self) -> None:
        if installation := self._installation:
            model_cid, start_time = installation
            self._file.save_record(_AgeCheckpoint(model_cid, time.monotonic() - start_time, time.time()))
