import time

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_site import PLC, PLC_MAC, SCANNER, build_device, build_label
from tests.support.notification_servers import run_tcp_syslog_server
from tests.support.site_api import make_health, make_problem
from tools.embedded.ports import reserve_port

pytestmark = pytest.mark.slow


def test_asset_is_found_and_named_and_name_follows_its_address(user, site):
    site.add_inventory()
    site.add_attacks()
    user.sign_in()
    user.open_page("Assets")
    user.fill_field("Search", "siemens")
    user.expect_rows(PLC_MAC)
    user.activate(user.get_row_link(PLC_MAC))
    user.fill_field("Name", "Boiler PLC")
    user.press_button("Save name")
    expect(user.drawer.get_by_role("heading", level=2)).to_have_text("Boiler PLC")
    expect(user.drawer).to_contain_text(f"From laptop-7 {SCANNER} NewTCP port 502 (Modbus) · write")
    expect(user.drawer).to_contain_text("To outside hosts UDP port 123 (NTP)")

    user.activate(user.drawer.get_by_role("link", name="Show in the incident list"))
    user.expect_rows("scan", "flood")
    expect(user.page.get_by_text("Asset: Boiler PLC")).to_be_visible()
    expect(user.rows.first).to_contain_text("laptop-7 scanned 212 ports on Boiler PLC.")
    expect(user.rows.last).to_contain_text(f"To Boiler PLC {PLC}:80")
    user.fill_field("Address", "10.2.0.9")
    user.expect_rows("sweep")


def test_labels_show_outcomes_and_changes_become_requests(user, site):
    site.add_inventory()
    site.add_labels()
    user.sign_in()
    user.open_page("Labels")
    expect(user.rows).to_contain_text(
        ["10.9.0.0/16", f"Scanning from laptop-7 ({SCANNER})", "RejectedLabel more rows.", "in round 3, recall 45%"]
    )

    def submit_form(button_name):
        user.press_button(button_name, user.form)
        expect(user.form).to_have_count(0)
        return site.history.label_requests.list_pending("agent-1")[-1].arguments

    user.press_button("Add an exception…")
    user.fill_field("Source", "10.0.0", user.form)
    user.press_button("Add", user.form)
    expect(user.form.get_by_role("alert")).to_contain_text("give one address")
    user.fill_field("Source", SCANNER, user.form)
    user.select_option("Allow", "For 1 day")
    assert submit_form("Add") == {"source": SCANNER, "expires_seconds": 86_400}

    user.press_button("Report a missed attack…")
    user.fill_field("Port", "23", user.form)
    user.select_option("Class", "Malware")
    arguments = submit_form("Report")
    assert (arguments["class"], arguments["port"], arguments["end"] - arguments["start"]) == ("Malware", 23, 600)
    assert arguments["end"] == pytest.approx(time.time(), abs=300)

    user.press_button("Mark a period as clean…")
    assert set(submit_form("Mark as clean")) == {"start", "end"}
    user.press_button("Expiry: label 3 on agent-1")
    user.select_option("Allow", "No longer (expire now)")
    assert submit_form("Save")["expires_seconds"] == 0
    user.press_button("Remove: label 1 on agent-1")
    assert submit_form("Remove")["label"] == 1

    site.history.label_requests.finish_request(2, "refused", "No recent row matches.")
    user.press_button("Cancel request 5")
    expect(user.rows).to_contain_text(["Cancelled", "Waiting for agent-1", "RefusedNo recent row matches."])


@pytest.mark.parametrize("device", ["desktop"])
def test_long_label_list_is_shown_in_parts(user, site):
    site.status.labels_by_agent["agent-1"] = [build_label(number, outcome="pending") for number in range(30)]
    user.sign_in("labels")
    expect(user.rows).to_have_count(25)
    user.press_button("More labels")
    expect(user.rows).to_have_count(30)
    expect(user.get_button("More labels")).to_be_hidden()


def test_banner_names_broken_link_and_devices_show_unknown_state_and_losses(user, site):
    health = make_health()
    site.status.get_health = lambda: health
    user.sign_in()
    expect(user.banner).to_contain_text("All is well")

    chain_problem = make_problem("The chain does not respond.", area="learning", link="chain", remedy="Start it.")
    health = make_health(chain_problem)
    expect(user.banner).to_have_text(
        "Learning has stopped Detection working Learning failedLearning, chain: The chain does not respond. Start it."
    )

    health = make_health(make_problem("No broker."), chain_problem, make_problem("Rows were lost.", severity="warning"))
    site.history.upsert_device(build_device("door", role="sensor", state="unknown"))
    site.history.upsert_device(build_device("yard", role="sensor", protocol=7, problem="yard uses protocol 7."))
    site.add_losses()
    expect(user.banner).to_contain_text("Detection has failed Detection failed Learning failedDetection, broker: No")
    user.activate(user.banner.get_by_role("link", name="1 more problem"))
    expect(user.page.locator("#page")).to_contain_text("Rows were lost.")
    expect(user.rows).to_contain_text(["doorSensorUnknown", "Online Protocol 7", "Packets missed: 1,234"])


def test_round_shows_its_excluded_update_and_bad_links_get_plain_messages(user, site):
    site.add_rounds()
    user.sign_in()
    user.open_page("Rounds")
    expect(user.page.get_by_role("img", name="from 90.00% in round 0 to 88.00% in round 4")).to_be_visible()
    expect(user.rows.first).to_contain_text("Held 1 update excludedEvery update failed the validation screen.")
    user.activate(user.get_row_link("4"))
    expect(user.drawer).to_contain_text("agent-9 at site-2The update made the current model worse")
    expect(user.drawer).to_contain_text("site-2Excludedsite-3No update")
    user.close_drawer()
    user.activate(user.get_row_link("3"))
    for text in ("Signerssite-1, site-3", "site-287.50%, from 2 agents", "Transaction0xfeedGas61,234"):
        expect(user.drawer).to_contain_text(text)

    for fragment, message in (
        ("rounds/abc", "This link does not name a round."),
        ("rounds/99", "no record of round 99"),
        ("incidents/%zz?verdict=x&cursors=y", "There is no such incident."),
    ):
        user.open_link(fragment)
        expect(user.drawer.get_by_role("alert")).to_contain_text(message)
    user.close_drawer()
    expect(user.page.get_by_text("No incidents.")).to_be_visible()
    user.open_link("nothing")
    expect(user.page.get_by_text("There is no such page.")).to_be_visible()


def test_fleet_shows_each_site(user, site):
    site.add_peers()
    user.sign_in()
    user.open_page("Fleet")
    expect(user.rows).to_contain_text(
        [
            "site-1This gateway4WorkingWorking3 of 417MITM 1,200DDoS 2",
            "site-2Reachable3 of 4FailedWorking",
            "site-3Older release",
            "site-4UnreachableCounts from 5 min ago4UnknownUnknown",
        ]
    )


def test_failing_channel_is_shown_until_test_succeeds(user, site):
    with reserve_port() as port:
        site.start_channel("siem", f"syslog+tcp://127.0.0.1:{port}")
        user.sign_in()
        user.open_page("Notifications")
        user.press_button("Send a test to siem")
        expect(user.notices).not_to_contain_text("Requesting")
        expect(user.rows).to_contain_text("FailingCannot reach the syslog server")
        expect(user.banner).to_contain_text("Needs attention 1 failing notification channel")
        with run_tcp_syslog_server(port) as messages:
            user.press_button("Send a test to siem")
            expect(user.rows).to_contain_text("WorkingThe test was sent.")
    assert "Test from site-1" in messages[0]
    expect(user.banner).to_contain_text("All is well")


def test_user_is_added_and_revoked_and_audit_log_shows_both(user, api):
    user.sign_in()
    user.open_page("Users")
    user.press_button("Add a user…")
    user.fill_field("Name", "auditor", user.form)
    user.press_button("Add", user.form)
    headers = {"Authorization": f"Bearer {user.form.get_by_label('Token', exact=True).input_value()}"}
    assert api.get("/api/me", headers=headers).json() == {"name": "auditor", "role": "read-only"}
    user.press_button("Done")
    user.press_button("Revoke auditor")
    user.press_button("Revoke", user.form)
    expect(user.rows).to_contain_text(["token-fileuser.revoke auditor", "token-fileuser.add auditor"])
    assert api.get("/api/me", headers=headers).status_code == 401
