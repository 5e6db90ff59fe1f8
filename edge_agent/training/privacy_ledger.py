"""The agent's spent privacy budget, and the synthetic rows of its latest release. Importing this loads OpenDP."""

import hashlib
import logging
from pathlib import Path
from typing import Literal

import msgspec

from models.errors import DataError
from models.privacy import accountant, synthesis
from models.privacy.budget import PrivacyBudget, PrivacyCost
from models.rows import LabeledRows
from wire.storage.atomic_file import write_atomically
from wire.storage.state_file import read_record, write_record

log = logging.getLogger(__name__)

LEDGER_FILENAME = "privacy.json"
SYNTHETIC_ROWS_FILENAME = "synthetic-rows.safetensors"


class _LedgerRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The format of privacy.json. The SHA-256 digests are those of the latest release's input and output."""

    costs: tuple[PrivacyCost, ...]
    source_digest: str
    synthetic_digest: str
    version: Literal[1] = 1


class PrivacyLedger:
    def __init__(self, state_directory: Path, budget: PrivacyBudget) -> None:
        self._ledger_path = state_directory / LEDGER_FILENAME
        self._rows_path = state_directory / SYNTHETIC_ROWS_FILENAME
        self._budget = budget

    def release_rows(self, rows: LabeledRows) -> LabeledRows:
        """Return synthetic rows for `rows`. They are released again only if `rows` have changed.

        A new release's cost is on disk before this returns. Raises OSError, and DataError if the release would exceed
        the budget or the ledger is corrupt.
        """
        record, budget, source_digest = self._read_ledger(), self._budget, _compute_digest(rows.to_bytes())
        if record.source_digest == source_digest and self._rows_path.exists():
            data = self._rows_path.read_bytes()
            if _compute_digest(data) == record.synthetic_digest:
                return LabeledRows.from_bytes(data)
        costs = (*record.costs, accountant.compute_release_cost(budget))
        epsilon = accountant.compute_epsilon(costs, budget.delta)
        if epsilon > budget.epsilon:
            spent_epsilon = accountant.compute_epsilon(record.costs, budget.delta)
            raise DataError(
                f"The privacy budget is spent (epsilon {spent_epsilon:.3g} of {budget.epsilon:g} at delta "
                f"{budget.delta:g}; releases: {len(record.costs)}), so this agent uploads no more updates. "
                "To continue with a weaker guarantee, raise training.privacy.epsilon and training.privacy.releases."
            )
        synthetic_rows = synthesis.synthesize_rows(rows, costs[-1])
        # A crash between the writes costs nothing: rows that the ledger does not name are never trained on.
        write_atomically(self._rows_path, data := synthetic_rows.to_bytes())
        write_record(self._ledger_path, _LedgerRecord(costs, source_digest, _compute_digest(data)))
        log.info("Privacy release %d: epsilon %.3g of %g is spent.", len(costs), epsilon, budget.epsilon)
        return synthetic_rows

    def _read_ledger(self) -> _LedgerRecord:
        try:
            return read_record(self._ledger_path, _LedgerRecord) or _LedgerRecord((), "", "")
        except ValueError as error:
            raise DataError(
                f"{self._ledger_path} is corrupt, so the spent privacy budget is unknown: {error}. "
                "Restore it from a backup. Deleting it resets the budget."
            ) from error


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
