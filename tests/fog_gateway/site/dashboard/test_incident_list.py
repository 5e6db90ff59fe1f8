import csv
import json

import pytest
from playwright.sync_api import expect

from fog_gateway.site.schemas import Judgement
from tests.support.dashboard_site import ATTACKER, ATTACKER_MAC, LONG_DESTINATION, LONG_SOURCE, PLC, build_incident

pytestmark = pytest.mark.slow

MEASURE_CLIPPING_SCRIPT = """elements => elements
    .filter(element => element.scrollWidth > element.clientWidth || element.offsetHeight > 24)
    .map(element => element.textContent)"""


def test_filters_find_incidents_by_any_address_class_and_retired_sensor(user, site):
    site.add_attacks()
    site.history.set_verdict("sweep", Judgement(kind="correct", attack="Malware"))
    user.sign_in()
    for address, expected_id in (
        (ATTACKER_MAC.upper().replace(":", "-"), "mitm"),
        (f"{PLC}:80", "flood"),
        ("192.168.0.0/16", "sweep"),
        (ATTACKER, "mitm"),
        ("10.2.0.200", "sweep"),
    ):
        user.fill_field("Address", address)
        user.page.keyboard.press("Enter")
        user.expect_rows(expected_id)
    user.fill_field("Address", "10.0.x")
    expect(user.page.get_by_text("give an IP address")).to_be_visible()
    for name, text, expected_id in (("Class", "Malware", "sweep"), ("Sensor", "attic (retired)", "ipv6")):
        user.press_button("Clear filters")
        expect(user.rows).to_have_count(5)
        user.set_filter(name, text)
        user.expect_rows(expected_id)


def test_confirmed_flood_stays_active_and_tiles_filter(user, site):
    site.add_attacks()
    for incident_id in ("ipv6", "mitm", "sweep", "flood"):
        site.history.set_verdict(incident_id, Judgement(kind="confirm"))
    user.sign_in()
    user.activate(user.page.get_by_role("link", name="To review 1"))
    user.expect_rows("scan")
    site.history.set_verdict("scan", Judgement(kind="confirm"))
    user.activate(user.page.get_by_role("link", name="Active attacks 1"))
    user.expect_rows("flood")
    expect(user.rows).to_contain_text("Active")
    expect(user.banner).to_have_text("An attack is in progress 1 active attack Detection working Learning working")


def test_url_holds_view_and_new_filter_starts_at_first_page(user, site):
    site.add_scans(260)
    user.sign_in(f"incidents?class=Scanning&cursors={'-'.join(str(236 - 25 * index) for index in range(8))}")
    expect(user.page.get_by_text("Page 9")).to_be_visible()
    user.press_button("Older")
    expect(user.rows.first).to_have_attribute("data-key", "n34")
    expect(user.rows.first).to_be_in_viewport()
    list_fragment = user.get_fragment()

    user.activate(user.get_row_link("n34"))
    expect(user.drawer).to_contain_text("10.1.0.34")
    user.page.reload()
    expect(user.drawer).to_contain_text("10.1.0.34")
    user.close_drawer()
    assert user.get_fragment() == list_fragment
    expect(user.page.get_by_text("Page 10")).to_be_visible()
    expect(user.page.locator("select[name=class]")).to_have_value("Scanning")
    user.page.go_back()
    expect(user.page.get_by_text("Page 9")).to_be_visible()
    expect(user.drawer).to_be_hidden()

    user.press_button("Older")
    expect(user.page.get_by_text("Page 10")).to_be_visible()
    user.fill_field("Address", "10.1.1.3")
    user.expect_rows("n259")
    assert user.get_fragment() == "incidents?class=Scanning&address=10.1.1.3"


def test_new_incident_does_not_move_row_that_user_aims_at(user, site, device):
    site.add_scans(3)
    user.sign_in()
    link = user.get_row_link("n1")
    if device == "keyboard":
        link.focus()
    elif device == "desktop":
        link.hover()
    position = link.bounding_box()
    site.history.upsert_incidents(build_incident("new", attack="DDoS", state="new"))
    expect(user.banner).to_contain_text("An attack is in progress")
    if device == "keyboard":
        user.expect_rows("new", "n2", "n1", "n0")
        user.page.keyboard.press("Enter")
    else:
        expect(user.get_button("Show 1 new")).to_be_visible()
        assert link.bounding_box() == position
        user.activate(link)
    expect(user.drawer).to_contain_text("10.1.0.1")
    user.close_drawer()
    if device == "phone":
        user.press_button("Show 1 new")
    user.page.mouse.move(0, 0)
    user.expect_rows("new", "n2", "n1", "n0")


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_list_shows_host_counts_and_whole_ipv6_addresses(user, site, device):
    site.add_attacks()
    user.sign_in()
    expect(user.page.locator("td.hosts")).to_contain_text(
        ["From 10.0.0.6", "From 1,650 sources", "To 254 hosts, port 23", f"From {ATTACKER}", f"From {LONG_SOURCE}"]
    )
    expect(user.rows.last).to_contain_text(f"[{LONG_DESTINATION}]:50443")
    assert len(set(user.rows.evaluate_all("rows => rows.map(row => row.offsetHeight)"))) == 1
    if device == "desktop":
        assert user.page.locator("td .line, td .badge").evaluate_all(MEASURE_CLIPPING_SCRIPT) == []


def test_bulk_verdict_with_note(user, site):
    site.add_scans(4)
    user.sign_in("incidents?verdict=none")
    for number in (4, 2):
        user.activate(user.page.get_by_label(f"Select Scanning incident {number}"))
    user.press_button("Dismiss…")
    user.select_option("Allow", "For 7 days")
    user.fill_field("Note", "Our own scanner", user.form)
    user.press_button("Dismiss", user.form)
    user.expect_rows("n2", "n0")
    verdicts = [incident.verdict for incident in site.history.list_pending_verdicts("agent-1", 9)]
    assert [(item.kind, item.note, item.expires_seconds) for item in verdicts] == [
        ("dismiss", "Our own scanner", 7 * 86_400)
    ] * 2

    user.activate(user.page.get_by_label("Select Scanning incident 1"))
    user.press_button("Select all")
    user.press_button("Correct…")
    user.select_option("True class", "Malware")
    user.press_button("Correct", user.form)
    expect(user.page.get_by_text("No incident matches.")).to_be_visible()
    assert site.history.get_incident("n2").effective_class == "Malware"


def test_export_has_every_page_of_filtered_list(user, site):
    site.add_scans(30)
    site.add_attacks()
    user.sign_in("incidents?address=10.1.0.0/16")
    expect(user.rows.first).to_have_attribute("data-key", "n29")
    for name, parse_file in (("CSV", csv.DictReader), ("JSON", json.load)):
        with user.page.expect_download() as download:
            user.activate(user.page.get_by_role("button", name=name))
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            assert [row["id"] for row in parse_file(file)] == [f"n{index}" for index in reversed(range(30))]
        assert download.value.suggested_filename == f"incidents.{name.lower()}"
