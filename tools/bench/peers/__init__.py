"""The peers' scripts. They run in a separate virtual environment, since Flower requires older libraries.

A script in this directory therefore imports nothing from Block-HFL.
"""

import os
from pathlib import Path

from models.errors import DataError

PYTHON_ENVIRONMENT_VARIABLE = "PEERS_PYTHON"
NO_TELEMETRY_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def find_peer_python() -> Path:
    path = Path(
        os.environ.get(PYTHON_ENVIRONMENT_VARIABLE) or Path(__file__).parents[3] / ".tools" / "peers" / "bin" / "python"
    )
    if not path.exists():
        raise DataError(
            f"This benchmark needs its peers. Run `make peers` in a clone, or set {PYTHON_ENVIRONMENT_VARIABLE} "
            "to a Python that has the packages of tools/bench/peers/requirements.txt."
        )
    return path


def build_peer_command(script_name: str, *arguments: object) -> list[str]:
    return [str(find_peer_python()), "-P", str(Path(__file__).with_name(f"{script_name}.py")), *map(str, arguments)]


def build_peer_environment() -> dict[str, str]:
    return {**os.environ, **NO_TELEMETRY_ENVIRONMENT, "TF_CPP_MIN_LOG_LEVEL": "3"}
