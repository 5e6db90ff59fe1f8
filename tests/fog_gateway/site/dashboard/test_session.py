"""Signing in, the read-only role, outages, and text from packets."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_site import PLC_MAC, SCANNER, SCANNER_MAC, build_device, build_incident, build_label
from tests.support.site_api import API_TOKEN, make_health, make_problem

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)"><b id=bold>x</b>'
LIST_CONTROLS_SCRIPT = """elements => elements.filter(element => element.checkVisibility())
    .map(element => element.ariaLabel ?? element.textContent)"""
READ_ONLY_CONTROLS = {
    *("Skip to the content", "Sign out", "Close", "Technical details", "Export CSV", "Export JSON"),
    *("Address", "Filters", "Class", "Severity", "Sensor", "State", "Verdict", "Search", "Order"),
}


def test_sign_in_old_link_and_sign_out(user, site):
    user.open_link("token=expired")
    for token in ("wrong ✓", API_TOKEN):
        expect(user.page.get_by_role("alert")).to_contain_text("does not accept this token")
        expect(user.page.get_by_role("navigation")).to_be_hidden()
        user.fill_field("Token", token)
        user.press_button("Sign in")
    user.open_page("Assets")

    user.open_link("token=expired")
    expect(user.notices).to_contain_text("The link's token is no longer valid. You are still signed in")
    assert user.get_fragment() == "assets"
    user.page.reload()
    expect(user.page.get_by_text("No assets yet.")).to_be_visible()
    user.press_button("Sign out")
    expect(user.page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_read_only_user_sees_no_control_that_changes_anything(user, site, api, closed_port):
    site.add_everything()
    site.start_channel("siem", f"syslog+tcp://127.0.0.1:{closed_port}")
    api.delete("/api/labels/agent-1/1").raise_for_status()
    user.sign_in(token=api.post("/api/users", json={"name": "auditor", "role": "read-only"}).json()["token"])
    expect(user.page.get_by_role("link", name="Users")).to_be_hidden()
    for fragment, text in (
        ("incidents/scan", "What to check next"),
        (f"assets/{PLC_MAC}", "Conversations"),
        ("labels", "Waiting for agent-1"),
        ("notifications", "Not used yet"),
        ("users", "This token is read-only."),
    ):
        user.open_link(fragment)
        expect(user.page.get_by_text(text)).to_be_visible()
        controls = user.page.locator("button, input, select, summary").evaluate_all(LIST_CONTROLS_SCRIPT)
        assert set(controls) <= READ_ONLY_CONTROLS

    api.delete("/api/users/auditor").raise_for_status()
    expect(user.page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize("device", ["desktop"])
def test_outage_is_shown_with_last_data_until_gateway_responds(user, site):
    site.add_scans(1)
    user.sign_in()
    user.expect_rows("n0")
    user.page.route("**/api/**", lambda route: route.abort())
    expect(user.banner).to_contain_text("The gateway is unreachable What you see is from")
    user.expect_rows("n0")
    user.page.unroute_all()
    expect(user.banner).to_contain_text("1 incident to review")


@pytest.mark.parametrize("device", ["phone"])
def test_text_from_packets_and_users_stays_text(user, site, api):
    site.add_inventory(announced_name=MARKUP)
    site.history.upsert_device(build_device(MARKUP, outdated_sensors=[MARKUP], problem=MARKUP))
    site.status.get_health = lambda: make_health(make_problem(MARKUP))
    site.status.labels_by_agent["agent-1"] = [build_label(1, outcome="rejected", detail=MARKUP, subject=MARKUP)]
    text_fields = dict.fromkeys(("attack", "sensor", "protocol"), MARKUP)
    evidence = [{"kind": "request", "value": MARKUP}]
    site.history.upsert_incidents(
        build_incident("one", summary=f"{SCANNER} {MARKUP}", evidence=evidence, **text_fields)
    )
    api.post("/api/incidents/one/verdict", json={"kind": "confirm", "note": MARKUP}).raise_for_status()
    user.sign_in()
    expect(user.banner).to_contain_text(MARKUP)
    for fragment, scope, text in (
        ("incidents", user.rows, f"From {MARKUP}"),
        ("incidents/one", user.drawer, f"Request{MARKUP}Protocol{MARKUP}"),
        (f"assets/{SCANNER_MAC}", user.drawer, f"Announces itself as{MARKUP}"),
        ("labels", user.rows, f"Rejected{MARKUP}"),
        ("devices", user.rows.first, f"Outdated sensors: {MARKUP}"),
        ("users", user.rows, f'with the note "{MARKUP}"'),
    ):
        user.open_link(fragment)
        expect(scope).to_contain_text(text)
        assert user.page.locator("img[src=x], #bold").count() == 0
        assert user.page.evaluate("document.documentElement.scrollWidth") == 360
