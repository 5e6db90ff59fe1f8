"""Checks every page with axe-core, in light and dark, and that none scrolls sideways."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_site import PLC_MAC
from tests.support.environment import REPOSITORY_ROOT, skip_or_fail
from tests.support.site_api import make_health, make_problem

pytestmark = pytest.mark.slow

AXE_PATH = REPOSITORY_ROOT / ".tools" / "accessibility" / "node_modules" / "axe-core" / "axe.min.js"
RUN_AXE_SCRIPT = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .map(({id, nodes}) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""
MEASURE_OVERFLOW_SCRIPT = """[document.documentElement, ...document.querySelectorAll("dialog[open]")]
    .some(element => element.scrollWidth > element.clientWidth)"""
# (fragment, text that shows that it has loaded)
VIEWS = [
    ("incidents/scan", "What to check next"),
    ("assets", "Unknown vendor"),
    (f"assets/{PLC_MAC}", "Conversations"),
    ("labels", "Waiting for agent-1"),
    ("devices", "Packets missed"),
    ("rounds", "1 update excluded"),
    ("rounds/4", "Excluded updates"),
    ("fleet", "Older release"),
    ("notifications", "Cannot reach"),
    ("users", "label.remove"),
    ("incidents", "254 hosts"),
]


@pytest.mark.parametrize(("device", "color_scheme"), [("desktop", "light"), ("phone", "dark")])
def test_no_view_has_serious_finding_or_overflows(user, site, api, closed_port, color_scheme):
    if not AXE_PATH.exists():
        skip_or_fail("needs axe-core; .ci/install installs it")
    site.start_channel("siem", f"syslog+tcp://127.0.0.1:{closed_port}")
    site.add_everything()
    site.status.get_health = lambda: make_health(make_problem("Rows were lost.", severity="warning"))
    api.delete("/api/labels/agent-1/1").raise_for_status()
    api.post("/api/users", json={"name": "auditor", "role": "read-only"}).raise_for_status()
    page, findings = user.page, []
    page.emulate_media(color_scheme=color_scheme)

    def check_view(name, text):
        expect(page.get_by_text(text).first).to_be_visible()
        findings.extend(f"{name}: {finding}" for finding in page.evaluate(RUN_AXE_SCRIPT))
        if page.evaluate(MEASURE_OVERFLOW_SCRIPT):
            findings.append(f"{name} scrolls sideways")

    page.goto(user.url)
    page.evaluate(AXE_PATH.read_text())
    check_view("sign-in", "Sign in with")
    user.sign_in()
    for fragment, text in VIEWS:
        user.open_link(fragment)
        check_view(fragment, text)
    user.activate(page.get_by_label("Select DDoS"))
    check_view("selection", "1 selected")
    user.press_button("Dismiss…")
    check_view("form", "Dismiss 1 incident")
    assert findings == []
