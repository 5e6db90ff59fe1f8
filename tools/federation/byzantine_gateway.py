"""A Byzantine gateway for attack experiments. No gateway setting enables this behaviour."""

from collections.abc import Mapping

from chain.keys import SigningKey
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.validator import InputWithUpdate, RoundValidator


class ByzantineValidator(RoundValidator):
    """Signs `poisoned_update` as its input. It follows the rest of the protocol, or peers would reject it."""

    def __init__(self, parent_state: ParentState, poisoned_update: bytes) -> None:
        super().__init__(parent_state)
        self._poisoned_update = poisoned_update

    def build_input(self, key: SigningKey, updates: Mapping[str, bytes]) -> InputWithUpdate:
        return self.sign_input(key, self._poisoned_update, len(updates))
