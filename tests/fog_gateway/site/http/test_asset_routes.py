import pytest

from tests.support.site_api import (
    make_conversation_report,
    make_device_report,
    make_incident,
    serve_api,
    store_inventory,
)

PLC, HMI, PRINTER = "10.0.0.5", "10.0.0.10", "10.0.1.9"
PLC_MAC = "b8:27:eb:00:00:05"


@pytest.fixture
def api(history):
    devices = [make_device_report(HMI, names=("Old", "Küche"), last_seen=9), make_device_report(PLC, mac=PLC_MAC)]
    conversations = [
        make_conversation_report(HMI, PLC, operation="read", last_seen=8),
        make_conversation_report(HMI, PLC, 23, answered=False, status="reported", incident="a"),
        make_conversation_report(PLC, "external", 123, last_seen=5),
    ]
    store_inventory(history, devices, conversations)
    devices = [make_device_report("10.0.0.6", mac=PLC_MAC, last_seen=1), make_device_report(PRINTER, id=f"{PRINTER}#2")]
    store_inventory(history, devices, [make_conversation_report(f"{PRINTER}#2", "10.0.0.6", 80, last_seen=3)], "pi-2")
    with serve_api(history) as client:
        yield client


def list_addresses(api, **query):
    return [asset["addresses"][0] for asset in api.get("/api/assets", params=query).json()["items"]]


def test_reports_of_two_agents_are_one_asset(api):
    asset = api.get(f"/api/assets/{PLC_MAC}").json()
    assert (asset["addresses"], asset["agents"]) == ([PLC, "10.0.0.6"], ["pi", "pi-2"])
    assert (asset["services_offered"], asset["services_used"]) == (["TCP port 80", "TCP port 502"], ["TCP port 123"])
    assert asset["vendor"].startswith("Raspberry Pi")
    assert [api.get(f"/api/assets/{name}").status_code for name in (f"{PRINTER}%232", "absent")] == [200, 404]


def test_assets_are_searched_sorted_and_paged(api):
    assert (list_addresses(api), list_addresses(api, sort="last_seen")[0]) == ([PLC, HMI, PRINTER], HMI)
    searches = {"KÜCHE": [HMI], "raspberry 0.0.6": [PLC], "B8-27-EB-00-00-05": [PLC], "10.0.1.0/24": [PRINTER], "%": []}
    assert {search: list_addresses(api, search=search) for search in searches} == searches
    pages = [api.get(f"/api/assets?limit=2&offset={offset}").json() for offset in (0, 2)]
    assert [(len(page["items"]), page["total"], page["next"]) for page in pages] == [(2, 3, 2), (1, 3, None)]


def test_conversations_name_their_peers(api):
    page = api.get(f"/api/assets/{PLC_MAC}/conversations").json()
    fields = ("direction", "peer", "peer_name", "service", "incident")
    assert [tuple(map(item.get, fields)) for item in page["items"]] == [
        ("inbound", HMI, "Küche", "TCP port 502", None),
        ("outbound", "external", None, "TCP port 123", None),
        ("inbound", PRINTER, None, "TCP port 80", None),
        ("inbound", HMI, "Küche", "TCP port 23", "a"),
    ]
    assert api.get(f"/api/assets/{PLC_MAC}/conversations?offset=3").json() == page | {"items": page["items"][3:]}


def test_name_accompanies_addresses_and_outlasts_a_new_mac_and_a_lost_inventory(api, history):
    def get_source_host():
        return api.get("/api/incidents/a").json()["hosts"].get(HMI)

    history.upsert_incidents(make_incident("a", source=HMI))
    assert api.put(f"/api/assets/{HMI}/name", json={"name": " Panel\n 1 "}).json()["display_name"] == "Panel 1"
    assert list_addresses(api, search="panel") == [HMI]
    report = make_device_report(HMI, mac="02:00:00:00:00:10")
    for devices in ([report], [], [report]):
        store_inventory(history, devices)
        assert get_source_host() == ({"asset": report.mac, "name": "Panel 1"} if devices else None)
    for name, status_code in [("\x1b", 422), ("x" * 81, 422), ("", 200)]:
        assert api.put(f"/api/assets/{report.mac}/name", json={"name": name}).status_code == status_code
    assert get_source_host()["name"] is None
