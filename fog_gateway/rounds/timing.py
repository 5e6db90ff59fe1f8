"""The `timing` section of a gateway's settings. All values are in seconds."""

from typing import Annotated

from msgspec import Meta

from wire.settings.sections import PositiveSeconds, SettingsSection


class RoundTiming(SettingsSection, frozen=True):
    collect: PositiveSeconds = 300  # wait for agents' updates, from when a round opens
    timeout: PositiveSeconds = 15  # wait for an unresponsive peer or leader
    interval: Annotated[float, Meta(ge=0)] = 60  # minimum from one round's end to the next round
    poll: PositiveSeconds = 2  # between reads of the chain

    @property
    def resend_interval(self) -> float:
        """Seconds between resends: short enough that a few lost messages do not time out a peer."""
        return min(self.timeout / 5, 3)
