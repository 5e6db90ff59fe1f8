"""Port scans with hosts of their own, which are written to a sensor's pipe. Nothing is sent on a network."""

import random
from dataclasses import dataclass

from tools.traffic import Capture
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host

SCAN_CLASS = "Scanning"
SCAN_PACKET_COUNT = 60
# In packet time, so that the agent ends old incidents before it has too many open ones.
_SCAN_INTERVAL_SECONDS = 20


def format_attacker(scan_index):
    return f"10.1.{scan_index // 250}.{scan_index % 250 + 1}"


def build_scan(scan_index):
    builder = TrafficBuilder(random.Random(0), 1, SCAN_CLASS)
    attacker = format_attacker(scan_index)
    hosts = Host.from_address(attacker), Host.from_address(attacker.replace("10.1.", "10.2.", 1))
    for port in range(1, SCAN_PACKET_COUNT + 1):
        TcpConnection(builder, port / 1000, *hosts, port).attempt_connection()
    return Capture.from_frames(builder.frames).shift_time(scan_index * _SCAN_INTERVAL_SECONDS)


@dataclass(eq=False)
class SensorRun:
    progress: object  # shared with the process: the rows that it has sent, and those that an agent has acknowledged
    packet_count: int = 0
    was_killed: bool = False


@dataclass
class WrittenScan:
    index: int
    run: SensorRun
    first_row: int

    @property
    def is_guaranteed(self):
        """False if its sensor was killed before an agent had acknowledged all of it."""
        return not self.run.was_killed or self.run.progress[1] >= self.first_row + SCAN_PACKET_COUNT

    @property
    def was_published(self):
        return self.run.progress[0] >= self.first_row + SCAN_PACKET_COUNT
