import pytest
from playwright.sync_api import expect

from fog_gateway.site.schemas import Provenance
from tests.support.dashboard_site import ATTACKER, FRAME, PLC, SCANNER
from tests.support.environment import wait_until

pytestmark = pytest.mark.slow

VERDICT_ROUTE = "**/api/incidents/*/verdict"


def test_drawer_explains_incident_and_offers_its_packets(user, site):
    site.add_inventory()
    site.add_attacks()
    site.status.trace_incident = lambda _: Provenance(round=3, detail="Learnt in round 3, from site-2.")
    user.sign_in()
    user.activate(user.get_row_link("scan"))
    for text in (
        f"laptop-7 ({SCANNER}) scanned 212 ports on {PLC}.",
        f"What to check nextFind out who uses laptop-7 ({SCANNER}), which",
        "Ports21-23, 80, 443, 502",
        "T1046 Network Service Discovery (Discovery)",
        "The first row was flagged.",
    ):
        expect(user.drawer).to_contain_text(text)
    expect(user.drawer.get_by_role("img", name="peaking at 52 rows")).to_be_visible()
    with user.page.expect_download() as download:
        user.press_button("Download 2 packets (176 bytes)")
    assert download.value.path().read_bytes().count(FRAME) == 2

    user.activate(user.page.get_by_text("Technical details"))
    expect(user.drawer).to_contain_text("Learnt in round 3, from site-2.")
    expect(user.get_button("Close")).to_be_in_viewport()

    user.activate(user.drawer.get_by_role("link", name="DDoS"))
    expect(user.drawer).to_contain_text("Source1,650 sources")
    expect(user.drawer).to_contain_text("No packets are stored.")
    user.close_drawer()
    assert user.get_fragment() == ""
    user.activate(user.get_row_link("mitm"))
    expect(user.drawer).to_contain_text(f"Attacker{ATTACKER}Posing as10.0.0.1")


def test_each_verdict_is_saved_and_its_outcome_is_shown(user, site):
    def save_verdict(button_name):
        user.press_button(button_name)
        expect(user.drawer.locator("[aria-busy=true]")).to_have_count(0)

    site.add_scans(1)
    user.sign_in("incidents/n0")
    user.fill_field("Note", "Ticket 7")
    save_verdict("Confirm")
    expect(user.drawer).to_contain_text("Waiting for the agent. NoteTicket 7")
    user.select_option("True class", "Malware")
    save_verdict("Correct")
    expect(user.drawer).to_contain_text("Corrected to Malware by token-file")
    user.select_option("Expiry of the dismissal", "For 7 days")
    save_verdict("Dismiss")
    expect(user.drawer).to_contain_text("Dismissed by")
    verdict = site.history.get_incident("n0").verdict
    assert verdict.expires_seconds == 7 * 86_400
    site.history.resolve_verdict("n0", "agent-1", verdict.time, False, "Its rows are gone.")
    expect(user.drawer).to_contain_text("The agent refused the verdict. Its rows are gone.")

    user.activate(user.page.get_by_text("The model is wrong for everyone"))
    save_verdict("Teach every site that this is normal")
    expect(user.drawer).to_contain_text("False alarm by")
    save_verdict("Withdraw verdict")
    expect(user.drawer).to_contain_text("Withdrawing by")


@pytest.mark.parametrize("device", ["keyboard"])
def test_focus_moves_to_next_row_after_verdict(user, site):
    site.add_scans(4)
    user.sign_in("incidents?verdict=none")
    user.activate(user.get_row_link("n2"))
    user.close_drawer()
    expect(user.get_row_link("n2")).to_be_focused()
    for dismissed_id, expected_id in (("n2", "n1"), ("n1", "n0"), ("n0", "n3")):
        user.page.keyboard.press("Enter")
        user.press_button("Dismiss")
        expect(user.drawer).to_contain_text("Dismissed by")
        user.close_drawer()
        expect(user.get_row_link(dismissed_id)).to_have_count(0)
        expect(user.get_row_link(expected_id)).to_be_focused()


def test_verdict_on_slow_or_failing_link_shows_true_state(user, site):
    site.add_scans(1)
    held_routes = []
    user.page.route(VERDICT_ROUTE, lambda route: held_routes.append(route))

    def submit_held_verdict(button_name):
        user.press_button(button_name)
        expect(user.notices).to_have_text("Saving the verdict…")
        wait_until(lambda: user.drawer.is_visible() and held_routes)  # A Playwright call dispatches its events.
        return held_routes.pop()

    user.sign_in("incidents/n0")
    route = submit_held_verdict("Confirm")
    user.close_drawer()
    expect(user.rows).to_contain_text("Saving…")
    route.abort()
    expect(user.notices.get_by_role("alert")).to_contain_text("Could not save the verdict on the Scanning incident.")
    expect(user.rows).to_contain_text("To review")

    user.activate(user.get_row_link("n0"))
    submit_held_verdict("Confirm").continue_()
    expect(user.notices).to_have_text("The verdict was saved.")

    # The gateway stores the verdict, and its response is lost.
    route = submit_held_verdict("Dismiss")
    route.fetch()
    route.abort()
    expect(user.notices).to_have_text("The verdict was saved.")
    expect(user.drawer).to_contain_text("Dismissed by")
