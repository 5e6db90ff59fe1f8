"""Decides when the agent trains, and submits its updates to the gateway.

The agent responds to every open round, with an empty update if it has no labels. It opens a bounded number of rounds
when a label is added, removed or lost, so an idle federation writes nothing to the chain. An update that is ready
after its round ended is still submitted, and the gateway merges it into a later round.
"""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Literal

import msgspec

from chain.records.certificate import Head
from edge_agent.labeling.label import Label
from edge_agent.labeling.label_store import LabelStore
from edge_agent.settings import AgentSettings
from edge_agent.training.outcome_tracker import OutcomeTracker
from edge_agent.training.process import TrainingProcess
from edge_agent.training.worker import TrainingJob
from edge_agent.updater.updater import InstalledModel
from models.errors import DataError
from wire.errors import WireError
from wire.messages import events
from wire.rpc.client import GatewayClient
from wire.service import shutdown
from wire.service.error_log import RepeatedErrorLog
from wire.storage.atomic_file import write_atomically
from wire.storage.state_file import StateFile, write_record

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
RESUBMIT_DELAY_SECONDS = 5  # before an acknowledged update is resubmitted, if the gateway still requests one
RETRY_DELAY_SECONDS = 60  # after training has failed
IDLE_TIMEOUT_SECONDS = 120  # after which the training process is stopped


@dataclass(frozen=True)
class TrainingRequest:
    """The gateway accepts an update trained from `parent`."""

    parent: InstalledModel
    is_round_open: bool


class _PendingRounds(msgspec.Struct, frozen=True):
    """The format of rounds.json: the last label fingerprint, and the last round that those labels open."""

    labels: tuple[int, ...]
    until: int
    version: Literal[1] = 1


class TrainingScheduler:
    def __init__(self, settings: AgentSettings, gateway: GatewayClient, process: TrainingProcess | None = None) -> None:
        self._settings = settings
        self._gateway = gateway
        self._label_store = LabelStore(settings.state)
        self._outcome_tracker = OutcomeTracker(self._label_store)
        self._has_trained = False  # whether an update was trained since the labels last opened rounds
        self._pending_path = settings.state / "rounds.json"
        self._pending_rounds = StateFile(self._pending_path, _PendingRounds).load_record()
        self._request: TrainingRequest | None = None
        self._request_changed = threading.Event()
        self._process = process
        self._last_training_time = time.monotonic()  # so that `process` is not stopped as idle before its first job
        self._retry_time = 0.0
        self.training_error: str | None = None  # of the last attempt
        self._cached_update: tuple[Head, bytes] | None = None
        self._must_resubmit = False  # whether the last trained update is unacknowledged
        self._acknowledged: tuple[Head, float] | None = None  # the last submission's parent and time

    def set_request(self, request: TrainingRequest | None) -> None:
        self._request = request
        if request is None:  # The gateway may restart and lose the update.
            self._acknowledged = None
        self._request_changed.set()

    def run(self, stopping: threading.Event) -> None:
        error_log = RepeatedErrorLog("The gateway accepts updates again.")
        while not stopping.is_set():
            self._request_changed.wait(POLL_INTERVAL_SECONDS)
            self._request_changed.clear()
            try:
                if (request := self._request) and not self._is_recently_submitted(request):
                    self._update_outcomes(request.parent)
                    self._handle_request(request)
                    error_log.log_recovery()
            except (DataError, WireError, OSError) as error:
                error_log.log_failure(error)
            if time.monotonic() > self._last_training_time + IDLE_TIMEOUT_SECONDS:
                self.stop_training_process()

    def stop_training_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _is_recently_submitted(self, request: TrainingRequest) -> bool:
        """Return whether `request` was just served, since a view may be older than the submission."""
        parent, submit_time = self._acknowledged or (None, 0.0)
        return parent == request.parent.head and time.monotonic() < submit_time + RESUBMIT_DELAY_SECONDS

    def _update_outcomes(self, parent: InstalledModel) -> None:
        """Evaluate the labels with `parent`. Open rounds for lost labels, and reject those whose rounds are over."""
        next_round = parent.head.round + 1
        if self._outcome_tracker.evaluate_labels(self._list_fleet_labels(), parent) and self._pending_rounds:
            self._restart_rounds(next_round)
        # Listed first, so that a label which is added concurrently has opened its rounds.
        pending_labels = [label for label in self._list_fleet_labels() if label.state == "pending"]
        if not pending_labels or not self._settings.training.rounds or self._should_open_round(next_round):
            return
        if not self._has_trained:  # The rounds passed while the agent was offline.
            self._restart_rounds(next_round)
        elif not self._must_resubmit:
            self._outcome_tracker.reject_unlearnt(pending_labels, parent.head.round)

    def _list_fleet_labels(self) -> list[Label]:
        return [label for label in self._label_store.list_labels() if label.teaches_fleet]

    def _handle_request(self, request: TrainingRequest) -> None:
        head = request.parent.head
        if self._must_resubmit and self._cached_update and self._cached_update[0] != head:
            # One attempt: if the gateway rejects it as too old, the next iteration trains from the head.
            (parent, late_update), self._cached_update = self._cached_update, None
            self._submit_update(parent, late_update)
            return
        if not (self._should_open_round(head.round + 1) or request.is_round_open or self._must_resubmit):
            return
        # Cached, so that it can be resubmitted to a restarted gateway without training again.
        if (self._cached_update is None or self._cached_update[0] != head) and time.monotonic() >= self._retry_time:
            try:
                self._cached_update = (head, self._train_update(request.parent))
                self._must_resubmit, self.training_error = bool(self._cached_update[1]), None
            except (DataError, OSError) as error:
                shutdown.block_if_requested()  # The shutdown killed the training process.
                self.stop_training_process()
                self._retry_time = time.monotonic() + RETRY_DELAY_SECONDS
                events.emit_event(events.FailedEvent(head.round + 1, str(error), node=self._settings.name))
                log.warning("No update for round %d. %s", head.round + 1, error)
                self.training_error = str(error)
        update = self._cached_update[1] if self._cached_update and self._cached_update[0] == head else b""
        if update or request.is_round_open:
            self._submit_update(head, update)

    def _submit_update(self, parent: Head, update: bytes) -> None:
        self._gateway.submit_update(parent.round + 1, parent.manifest, update)
        self._must_resubmit, self._acknowledged = False, (parent, time.monotonic())

    def _compute_label_fingerprint(self) -> tuple[int, ...]:
        """Return a value that changes whenever the labels do, and is empty if there are none."""
        rows_path = self._settings.training.rows
        file_stat = rows_path.stat() if rows_path else None
        label_ids = [label.id for label in self._list_fleet_labels()]
        return (
            *((file_stat.st_mtime_ns, file_stat.st_size) if file_stat else ()),
            *((len(label_ids), label_ids[-1]) if label_ids else ()),
        )

    def _should_open_round(self, round: int) -> bool:
        fingerprint, pending = self._compute_label_fingerprint(), self._pending_rounds
        if fingerprint != (pending.labels if pending else ()):
            self._restart_rounds(round)
        elif pending and pending.until >= round + self._settings.training.rounds:
            # The round number decreased, as when a new roster overrides stolen keys.
            self._save_pending_rounds(round)
        return self._pending_rounds is not None and round <= self._pending_rounds.until

    def _restart_rounds(self, first_round: int) -> None:
        self._save_pending_rounds(first_round)
        self._cached_update, self._has_trained = None, False

    def _save_pending_rounds(self, first_round: int) -> None:
        pending = _PendingRounds(self._compute_label_fingerprint(), first_round - 1 + self._settings.training.rounds)
        write_record(self._pending_path, pending)
        self._pending_rounds = pending

    def _train_update(self, parent: InstalledModel) -> bytes:
        training, round = self._settings.training, parent.head.round + 1
        # After its last label is removed, the agent still has to retract what that label taught.
        if not (self._pending_rounds or self._compute_label_fingerprint()):
            return b""
        self._process = self._process or TrainingProcess()
        model_bytes, state_directory = parent.model.to_bytes(), self._settings.state
        job = TrainingJob(
            model_bytes, state_directory, training.rows, training.seed, round, training.trainer, training.privacy
        )
        result = self._process.run_job(job)
        self._last_training_time = time.monotonic()
        self._has_trained |= bool(result.update)
        self._outcome_tracker.record_trials(result.outcomes)
        if training.keep_updates:
            write_atomically(training.keep_updates / str(round), result.update)
        events.emit_event(
            events.TrainedEvent(round, result.row_count, result.seconds, len(result.update), node=self._settings.name)
        )
        return result.update
