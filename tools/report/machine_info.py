"""A description of the machine on which a measurement was made."""

import os
import platform
import re
from pathlib import Path

from msgspec import Struct

_CPUINFO_PATH = Path("/proc/cpuinfo")


class MachineInfo(Struct, frozen=True):
    cpu: str
    cores: int
    system: str
    python: str

    def __str__(self) -> str:
        return f"{self.cpu}, {self.cores} cores, {self.system}, Python {self.python}"


def get_machine_info() -> MachineInfo:
    cpu_match = _CPUINFO_PATH.exists() and re.search(r"^(?:model name|Model)\s*: (.+)", _CPUINFO_PATH.read_text(), re.M)
    return MachineInfo(
        cpu=cpu_match[1] if cpu_match else platform.processor() or "unknown CPU",
        cores=os.cpu_count() or 1,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
    )
