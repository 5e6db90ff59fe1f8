"""What a sensor knows of its own health: its interface, its capture loop and the kind of frames that it gets."""

import socket
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_agent.health.status import Heartbeat
from edge_agent.sensor.capture.interface import is_interface_running
from edge_agent.sensor.codes import RejectReason
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureBlock
from wire.messages.health import DeviceHealth, NodeProblem
from wire.storage.damage_report import DamageScanner

CAPTURE_STALL_SECONDS = 60

_GROUP_ADDRESS_COLUMN = FEATURE_NAMES.index("eth.dst.ig")
# By RejectReason: whether the row lacks the endpoints that detection needs.
_IS_UNUSABLE = np.array(
    [
        reason not in (RejectReason.NONE, RejectReason.MISSING_FIRST_FRAGMENT, RejectReason.MALFORMED_DNS)
        for reason in RejectReason
    ]
)


class SensorHealth:
    """One thread records blocks, and any thread may read."""

    def __init__(self, canary_seconds: float, capture_heartbeat: Heartbeat, directories: Sequence[Path]) -> None:
        self.interface_name: str | None = None
        self.has_input_ended = False
        self._canary_seconds, self._capture_heartbeat = canary_seconds, capture_heartbeat
        self._damage_scanner = DamageScanner(directories)
        self._unicast_count = self._unparsed_count = 0

    def record_block(self, block: FeatureBlock) -> None:
        """Count only unicast: a switch floods the rest to any port, and much of it, such as STP, is not IP."""
        is_unicast = block.features[:, _GROUP_ADDRESS_COLUMN] == 0
        self._unicast_count += int(np.count_nonzero(is_unicast))
        if block.unparsed_counts:
            is_encrypted = block.packets["protocol"] == socket.IPPROTO_ESP  # A VPN may be all that runs at night.
            is_unusable = _IS_UNUSABLE[block.reject_reasons] & ~is_encrypted
            self._unparsed_count += int(np.count_nonzero(is_unicast & is_unusable))

    def list_problems(self) -> list[NodeProblem]:
        problems = []
        if (name := self.interface_name) and not is_interface_running(name):
            cause = f"The interface {name} is down, has no carrier or is gone, so nothing is captured."
            problems.append(NodeProblem("capture", "interface_down", cause, "Check its cable and `ip link`."))
        if self.has_input_ended:
            cause = "The capture has been read to its end, so no live traffic is checked."
            problems.append(NodeProblem("capture", "capture_ended", cause, "Use --interface for that.", "warning"))
        if self._capture_heartbeat.idle_seconds > CAPTURE_STALL_SECONDS:
            problems.append(NodeProblem("capture", "capture_stalled", "The capture loop is stalled.", "Restart it."))
        return problems + self._damage_scanner.list_problems()

    def build_report(self) -> DeviceHealth:
        return DeviceHealth(
            tuple(self.list_problems()),
            interface=self.interface_name,
            canary_seconds=self._canary_seconds,
            unicast_unparsed=self._unparsed_count,
            unicast=self._unicast_count,
        )
