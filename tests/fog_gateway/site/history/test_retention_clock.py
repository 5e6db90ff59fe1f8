import time
from types import SimpleNamespace

import pytest

from fog_gateway.settings import SiteHttpSettings
from fog_gateway.site import service
from fog_gateway.site.history.retention_clock import WINDOW_SECONDS, RetentionClock
from tests.support.site_api import make_incident

CLOCK_STEP_SECONDS = 91 * 24 * 3600


@pytest.mark.parametrize("step_uptime", [0, 2 * WINDOW_SECONDS], ids=["at startup", "while running"])
def test_clock_step_expires_incidents_only_if_it_persists(history, monkeypatch, step_uptime):
    history.upsert_incidents(make_incident("a"))
    site = SimpleNamespace(_history=history, _http_settings=SiteHttpSettings(), _retention_clock=RetentionClock())
    start_time = time.time()

    def prune_during(start_uptime, end_uptime, clock_offset):
        for uptime in range(start_uptime, end_uptime, service.PRUNE_INTERVAL_SECONDS):
            clock = SimpleNamespace(monotonic=uptime.__float__, time=(start_time + uptime + clock_offset).__float__)
            monkeypatch.setattr(service, "time", clock)
            service.SiteService._prune_history(site)

    prune_during(0, step_uptime, 0)
    prune_during(step_uptime, step_uptime + 20, CLOCK_STEP_SECONDS)
    prune_during(step_uptime + 20, 4 * WINDOW_SECONDS, 0)
    assert history.get_incident("a")
    prune_during(4 * WINDOW_SECONDS, 5 * WINDOW_SECONDS + 20, CLOCK_STEP_SECONDS)
    assert history.get_incident("a") is None
