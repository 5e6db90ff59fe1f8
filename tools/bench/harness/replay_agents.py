"""Runs one agent for each settings file in the arguments. The agents read recorded updates instead of training."""

import os
import sys
import threading
import time
from pathlib import Path

from edge_agent.service import AgentService
from edge_agent.settings import AgentSettings
from edge_agent.training.scheduler import TrainingScheduler
from edge_agent.updater.updater import InstalledModel
from wire.settings import loader

_POLL_SECONDS = 0.5


class _ReplayScheduler(TrainingScheduler):
    def _train_update(self, parent: InstalledModel) -> bytes:
        assert self._settings.training.keep_updates
        return (self._settings.training.keep_updates / str(parent.head.round + 1)).read_bytes()


class _ReplayAgent(AgentService):
    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        self._scheduler = _ReplayScheduler(settings, self._gateway)

    @property
    def is_done(self) -> bool:
        installed = self._updater.installed_model
        return installed is not None and installed.head.round == self._settings.training.rounds


def main() -> None:
    parent_pid = os.getppid()
    agents = [_ReplayAgent(loader.load_settings(Path(path), AgentSettings)) for path in sys.argv[1:]]
    for agent in agents:
        threading.Thread(target=agent.run, daemon=True).start()
    while os.getppid() == parent_pid and not all(agent.is_done for agent in agents):
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # An exit must not take the CPU from other agents' last round.


if __name__ == "__main__":
    main()
