import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tools.embedded.ports import reserve_port

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.parent / ".pytest_cache" / "home")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def closed_port():
    """A loopback port on which nothing listens."""
    with reserve_port() as port:
        yield port


@pytest.fixture(autouse=True)
def restore_log_level():
    """Restore the root log level, which an in-process command may raise for all later tests."""
    level = logging.getLogger().level
    yield
    logging.getLogger().setLevel(level)
