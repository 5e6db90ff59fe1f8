"""The fleet's privacy budget in a gateway's kit, for the agent of a site that uses the kit with `blockhfl join`."""

from pathlib import Path

from models.privacy.budget import PrivacyBudget
from tools.errors import RunError
from wire.storage.state_file import read_record

BUDGET_FILENAME = "privacy-budget.json"


def load_kit_budget(kit_directory: Path) -> PrivacyBudget | None:
    """Return the budget, or None if the kit has none or does not exist. Raises RunError if the file is corrupt."""
    try:
        return read_record(path := kit_directory / BUDGET_FILENAME, PrivacyBudget)
    except ValueError as error:
        raise RunError(
            f"{path} is corrupt, so the fleet's privacy budget is unknown: {error}. Copy it from the owner's kit again."
        ) from error
