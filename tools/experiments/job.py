"""The arguments of an experiment, and their validation."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from models import plugins
from models.tables import TableOptions
from tools.errors import RunError
from tools.federation.experiment import ExperimentPlan
from tools.federation.plugin_loader import PluginReferences


@dataclass(frozen=True)
class ExperimentJob:
    """The arguments of an experiment. `command_line` reproduces it."""

    data_paths: Sequence[Path]
    table_options: TableOptions
    plan: ExperimentPlan
    output_directory: Path
    command_line: str
    plugins: PluginReferences = PluginReferences()  # noqa: RUF009 (frozen)

    @property
    def in_process_reason(self) -> str | None:
        """Why the federation cannot run as separate processes, or None if it can."""
        if self.plan.attack:
            return "Attackers collude and see the honest updates"
        if self.plugins != PluginReferences():
            return "Gateways and agents never load a plug-in"
        return (
            "A deployed agent trains in every round, whatever --participation is"
            if self.plan.participation < 1
            else None
        )

    @property
    def requires_in_process(self) -> bool:
        return self.in_process_reason is not None

    def activate_plugins(self) -> AbstractContextManager[None]:
        """Load the job's plug-ins for the duration of a block. Raises RunError if one fails to load."""
        return plugins.activate_plugins(self.plugins.load_plugins())


def validate_attack(plan: ExperimentPlan) -> None:
    """Raise RunError if `plan.attack` needs more agents or gateways than `plan` has."""
    if plan.attack and plan.attack.agents > plan.agents:
        raise RunError(f"--attackers is {plan.attack.agents}, but there are {plan.agents} agents. Lower it.")
    if plan.attack and plan.attack.gateways > (site_count := min(plan.gateways, plan.agents)):
        raise RunError(f"--liars is {plan.attack.gateways}, but {site_count} gateways have agents. Lower it.")
