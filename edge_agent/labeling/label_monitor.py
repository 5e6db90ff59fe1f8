"""Connects the label store to a running agent: it applies the exceptions, saves their counts, and builds reports."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from edge_agent.alerts.suppressor import AlertSuppressor, ExceptionMatcher
from edge_agent.labeling.label import Label
from edge_agent.labeling.label_store import LabelStore
from edge_agent.settings import MuteRule
from models.errors import DataError
from models.schema import normalize_name
from wire.messages.labels import MAX_REPORTED_LABELS, LabelReport
from wire.messages.status import MAX_STATUS_BYTES
from wire.messages.verdicts import MAX_DETAIL_CHARACTERS
from wire.service.error_log import RepeatedErrorLog

log = logging.getLogger(__name__)

COUNT_SAVE_INTERVAL_SECONDS = 30  # limits the disk writes while an exception keeps matching
REPORT_INTERVAL_SECONDS = 10  # between unchanged reports, which a restarted gateway needs
MAX_REPORT_BYTES = MAX_STATUS_BYTES * 5 // 8

_ReportPage = tuple[LabelReport, ...]


class LabelMonitor:
    """`refresh_labels` and `save_match_counts` must not run concurrently. The other methods are thread-safe."""

    def __init__(self, label_store: LabelStore, suppressor: AlertSuppressor) -> None:
        self._label_store, self._suppressor = label_store, suppressor
        self._saved_counts: Counter[int] = Counter()
        self._next_save_time = 0.0
        self._pages: list[_ReportPage] = [()]
        self._published_pages: dict[int, tuple[_ReportPage, float]] = {}  # with its time, by page index
        self._mute_errors: list[str] = [""] * len(suppressor.mute_rules)
        self._error_log = RepeatedErrorLog("The exceptions are up to date again.", (DataError, OSError))

    def validate_mute_rules(self, classes: Sequence[str]) -> None:
        """Reject each mute rule whose class is not in `classes`. Detection continues, and the rule matches nothing."""
        errors = [_find_mute_error(rule, classes) for rule in self._suppressor.mute_rules]
        for error in set(errors) - {"", *self._mute_errors}:
            log.error("%s", error)
        self._mute_errors = errors

    def list_mute_errors(self) -> list[str]:
        return list(filter(None, self._mute_errors))

    def refresh_labels(self) -> None:
        """Apply the stored exceptions, and rebuild the reports. After a read error, the previous ones stay in use."""
        if time.monotonic() >= self._next_save_time:
            self.save_match_counts()
        with self._error_log.catch_errors():
            labels = self._label_store.list_labels(include_expired=True)
            self._apply_exceptions([label for label in labels if label.state != "expired"])
            counts = self._suppressor.exception_counts
            label_reports = [
                _build_label_report(label, counts[label.id] - self._saved_counts[label.id])
                for label in labels[::-1][:MAX_REPORTED_LABELS]
            ]
            mute_reports = _truncate_reports(self._build_mute_reports(), MAX_REPORT_BYTES // 2)
            self._pages = _split_pages([*mute_reports, *label_reports])

    def save_match_counts(self) -> None:
        counts = Counter(dict(self._suppressor.exception_counts))  # `dict` copies atomically.
        if unsaved_counts := counts - self._saved_counts:
            self._next_save_time = time.monotonic() + COUNT_SAVE_INTERVAL_SECONDS
            with self._error_log.catch_errors():
                self._label_store.add_match_counts(unsaved_counts)
                self._saved_counts = counts

    def get_due_reports(self, now: float) -> _ReportPage | None:
        """Return the least recently returned page that has changed, or is REPORT_INTERVAL_SECONDS old at `now`."""
        due_pages = []
        for index, page in enumerate(self._pages):
            published_page, publish_time = self._published_pages.get(index, ((), -math.inf))
            if not page or page != published_page or now >= publish_time + REPORT_INTERVAL_SECONDS:
                due_pages.append((publish_time, index, page))
        if not due_pages:
            return None
        _, index, page = min(due_pages)
        self._published_pages[index] = page, now
        return page

    def _apply_exceptions(self, labels: list[Label]) -> None:
        matchers = {matcher.label_id: matcher for matcher in self._suppressor.exceptions}
        self._suppressor.exceptions = [
            matchers.get(label.id)
            or ExceptionMatcher(label.id, rule, [] if rule.has_addresses else [*self._label_store.load_batches(label)])
            for label in labels
            if (rule := label.exception)
        ]

    def _build_mute_reports(self) -> list[LabelReport]:
        rules = zip(self._suppressor.mute_rules, self._suppressor.mute_counts, self._mute_errors, strict=True)
        return [
            LabelReport(
                kind="mute",
                attack=rule.attack and _truncate_text(rule.attack),
                subject="alerts.mute",
                outcome="rejected" if error else "active",
                detail=_truncate_text(error),
                rule=_truncate_text(str(rule)),
                matches=match_count,
            )
            for rule, match_count, error in rules
        ]


def _find_mute_error(rule: MuteRule, classes: Sequence[str]) -> str:
    if rule.attack is None or normalize_name(rule.attack) in map(normalize_name, classes):
        return ""
    return (
        f"A rule in alerts.mute is rejected: the model has no class {rule.attack!r}. "
        f"Correct it in the agent's settings. Choose from: {', '.join(classes)}."
    )


def _build_label_report(label: Label, unsaved_match_count: int) -> LabelReport:
    return LabelReport(
        id=label.id,
        kind=label.kind,
        attack=_truncate_text(label.class_name),
        subject=_truncate_text(label.subject),
        incident=label.incident_id,
        rows=label.row_count,
        outcome=label.state,
        round=label.outcome.round,
        recall=label.outcome.recall,
        detail=_truncate_text(label.outcome.detail or label.note),
        rule=_truncate_text(str(label.exception)) if label.exception else None,
        matches=label.match_count + unsaved_match_count if label.exception else None,
        expires=label.expiry_time,
    )


def _truncate_text(text: str) -> str:
    return text[:MAX_DETAIL_CHARACTERS]


def _truncate_reports(reports: list[LabelReport], max_bytes: int) -> list[LabelReport]:
    """Return the longest prefix of `reports` whose JSON fits in `max_bytes`."""
    byte_count = 0
    for index, report in enumerate(reports):
        if (byte_count := byte_count + len(msgspec.json.encode(report)) + 1) > max_bytes:
            return reports[:index]
    return reports.copy()


def _split_pages(reports: list[LabelReport]) -> list[_ReportPage]:
    pages: list[_ReportPage] = []
    while page := _truncate_reports(reports, MAX_REPORT_BYTES):
        reports = reports[len(page) :]
        page[0] = replace(page[0], follows=pages[-1][-1].id if pages else None)
        page[-1] = replace(page[-1], continues=bool(reports))
        pages.append(tuple(page))
    return pages or [()]
