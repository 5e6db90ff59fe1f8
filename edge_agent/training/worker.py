"""The code that runs in the training process: it receives jobs, and returns updates."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from edge_agent.labeling.label_store import LabelStore, concatenate_features
from edge_agent.labeling.normal_rows import load_normal_rows
from edge_agent.training.label_trainer import LabelTrainer, encode_rule_update, supports_rules
from models.aggregation import update_file
from models.errors import DataError
from models.model import Model
from models.privacy.budget import PrivacyBudget
from models.recipe import TrainerName
from models.rows import LabeledRows
from models.schema import Schema
from models.training.labels import LabelOutcome, TrainingLabel, measure_recall
from models.training.local_update import train_local_update
from wire.extras import describe_missing_extra
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file

_NICENESS = 10
_SECRET_BYTES = 32


@dataclass(frozen=True)
class TrainingJob:
    model_bytes: bytes
    state_directory: Path
    rows_path: Path | None  # a file of labelled rows, in addition to the label store
    seed: int
    round: int
    trainer: TrainerName
    privacy: PrivacyBudget | None = None


@dataclass(frozen=True)
class TrainingJobResult:
    update: bytes = b""
    row_count: int = 0
    seconds: float = 0.0
    error: str | None = None
    outcomes: tuple[LabelOutcome, ...] = ()


def serve_jobs(connection: Connection) -> None:
    """Send a TrainingJobResult for each TrainingJob received on `connection`, until it closes or the agent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # The agent's standard output is reserved for its events.
    os.nice(_NICENESS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            connection.send(_run_job(connection.recv()))


def _exit_with_parent() -> None:
    """Exit when the agent does, even if it is killed during an epoch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _run_job(job: TrainingJob) -> TrainingJobResult:
    try:
        return train_site_update(job)
    except (DataError, OSError) as error:
        return TrainingJobResult(error=f"Cannot train: {error}")
    except ModuleNotFoundError as error:
        if not (message := describe_missing_extra(error, "privacy" if job.privacy else "training")):
            raise
        return TrainingJobResult(error=f"Cannot train: {message}")


def train_site_update(job: TrainingJob) -> TrainingJobResult:
    """Train rules on the labels of packets, and the network on tables. Raises DataError or OSError."""
    model = Model.from_bytes(job.model_bytes)
    # An outcome depends on the real rows, so one row could otherwise remove a whole label from a private release.
    label_store = LabelStore(job.state_directory, ignores_outcomes=job.privacy is not None)
    rule_labels: list[TrainingLabel] = []
    gradient_labels: list[TrainingLabel] = []
    # A rule describes real rows exactly, so a private agent learns none.
    can_learn_rules = supports_rules(model) and job.privacy is None
    for entry in label_store.load_fleet_labels(model.schema):
        label = TrainingLabel(entry.label.id, entry.class_index, entry.features)
        (rule_labels if entry.has_packets and can_learn_rules else gradient_labels).append(label)
    update, seconds, outcomes = b"", 0.0, []
    if len(rows := _load_gradient_rows(job, label_store, model.schema, gradient_labels)):
        update, seconds = _train_network(job, model, rows)
    if gradient_labels and update:
        trained_model = model.apply_update(update_file.decode_update(update, model.spec))
        outcomes += [LabelOutcome(label.id, True, measure_recall(trained_model, label)) for label in gradient_labels]
    if rule_labels or model.weights.rule_set:
        start_time, secret = time.perf_counter(), _load_rule_secret(job.state_directory)
        load_site_rows = partial(load_normal_rows, job.state_directory, model.schema)
        result = LabelTrainer(model, rule_labels, load_site_rows, secret, job.round).train_rules()
        update = encode_rule_update(model, result.rule_set, update)
        outcomes += result.outcomes
        seconds += time.perf_counter() - start_time
    row_count = len(rows) + sum(len(label.x) for label in rule_labels)
    return TrainingJobResult(update, row_count, seconds, outcomes=tuple(outcomes))


def _load_rule_secret(state_directory: Path) -> bytes:
    """Return the key with which the agent tags and retracts its rules, creating it at first use."""
    path = state_directory / "rules.key"
    if path.exists() and (byte_count := path.stat().st_size) != _SECRET_BYTES:
        set_aside_file(path, f"it has {byte_count} bytes, not {_SECRET_BYTES}")
    if not path.exists():
        write_atomically(path, secrets.token_bytes(_SECRET_BYTES), 0o600)
    return path.read_bytes()


def _load_gradient_rows(
    job: TrainingJob, label_store: LabelStore, schema: Schema, labels: Sequence[TrainingLabel]
) -> LabeledRows:
    """Return the rows of `job.rows_path` and of `labels` and, if there are any, the rows labelled clean."""
    parts = [LabeledRows(schema, label.x, np.full(len(label.x), label.class_index, np.int32)) for label in labels]
    if job.rows_path:
        parts.insert(0, LabeledRows.from_bytes(job.rows_path.read_bytes()))
        if parts[0].schema != schema:
            raise DataError(f"{job.rows_path} has other features or classes than the model.")
    if parts and schema.normal and len(x := label_store.load_clean_rows(schema)):
        parts.append(LabeledRows(schema, x, np.full(len(x), schema.classes.index(schema.normal[0]), np.int32)))
    if len(parts) == 1:
        return parts[0]
    return LabeledRows(
        schema,
        concatenate_features((part.x for part in parts), schema),
        np.concatenate([np.empty(0, np.int32), *(part.y for part in parts)]),
    )


def _train_network(job: TrainingJob, model: Model, rows: LabeledRows) -> tuple[bytes, float]:
    """With `job.privacy`, the update depends on `rows` only through a release that the ledger has recorded."""
    if job.privacy:
        from edge_agent.training.privacy_ledger import PrivacyLedger  # This loads OpenDP.

        rows = PrivacyLedger(job.state_directory, job.privacy).release_rows(rows)
    return train_local_update(model, rows, job.seed, job.round, job.trainer)
