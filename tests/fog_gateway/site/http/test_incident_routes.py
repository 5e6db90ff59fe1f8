import csv
import io

import pytest

from fog_gateway.site.explanation import list_next_steps
from fog_gateway.site.http import export_routes
from fog_gateway.site.schemas import Evidence, Exclusion, Score
from tests.support.site_api import make_device_report, make_incident, make_round_record, serve_api, store_inventory

ATTACKER, SERVER = "10.0.0.66", "10.0.0.7"
FORMULAS = ["=cmd|' /C calc'!A0", "+1", "-1", "@SUM(1)", "\t=1", "\r=1", " =1", "\N{FULLWIDTH EQUALS SIGN}1", "1e5"]


@pytest.fixture
def api(history):
    history.upsert_incidents(
        make_incident("scan", attack="Scan", source=ATTACKER, destination=SERVER, count=212, state="end"),
        make_incident("other", source="10.0.0.8", destination="10.0.0.9"),
        make_incident("flood", sources={"45.0.0.1": 1, "45.0.0.2": 1}, source_count=1650, destination=SERVER),
    )
    store_inventory(history, [make_device_report(ATTACKER, names=("laptop",))])
    with serve_api(history) as client:
        yield client


def test_explanation_has_a_timeline_steps_a_technique_and_related_incidents(api):
    for body in ({"kind": "dismiss"}, {"kind": "confirm", "note": "Not {ours}"}):
        api.post("/api/incidents/scan/verdict", json=body).raise_for_status()
    explanation = api.get("/api/incidents/scan/explanation").json()
    assert [event["text"] for event in explanation["timeline"]] == [
        "The first row was flagged.",
        "The last of 212 rows was flagged. The incident has ended.",
        "The gateway received the first alert.",
        "token-file: Dismissed.",
        'token-file: Confirmed, with the note "Not {ours}". The agent has not answered yet.',
    ]
    assert explanation["next_steps"][0].startswith("Find out who uses laptop (10.0.0.66), which is inside the site.")
    assert [(item["id"], item["name"]) for item in explanation["techniques"]] == [
        ("T1046", "Network Service Discovery")
    ]
    assert [(item["id"], item["source_text"]) for item in explanation["related"]] == [("flood", "1,650 sources")]


@pytest.mark.parametrize(
    ("fields", "expected_step"),
    [
        ({"sources": {"45.0.0.1": 1, "45.0.0.2": 1}, "source_port": 53}, "Filter traffic from port 53 to the target"),
        ({"source": "45.0.0.1"}, "Block 45.0.0.1 at the firewall"),
        ({"attack": "MITM", "impersonated": ["10.0.0.1"], "source_mac": "02:00:00:00:00:66"}, "Do not block 10.0.0.1"),
        ({"attack": "MITM", "source_port": 53, "source_mac": "02:00:00:00:00:01"}, "Compare the MAC addresses"),
        ({"attack": "BruteForce", "destination": SERVER}, f"Change any default or weak password of {SERVER}"),
        ({"attack": "Injection"}, "Look in the log of the target for the requests"),
        ({"attack": "Malware"}, "Look up the domains"),
        ({"attack": "Unknown"}, "If it is, dismiss"),
        ({"attack": "Silent"}, "Run `blockhfl doctor` on pi"),
    ],
)
def test_next_steps_depend_on_the_attack(history, fields, expected_step):
    history.upsert_incidents(make_incident("a", **fields))
    assert any(step.startswith(expected_step) for step in list_next_steps(history.get_incident("a")))


def test_bulk_verdict_stores_its_note_and_reports_missing_incidents(api):
    body = {"kind": "correct", "class": "scan", "note": "Our audit", "incidents": ["flood", "gone", "other", "flood"]}
    assert api.post("/api/verdicts", json=body).json() == {"updated": ["flood", "other"], "missing": ["gone"]}
    page = api.get("/api/incidents?class=Scan&verdict=correct").json()
    verdicts = [(item["verdict"]["note"], item["verdict"]["user"]) for item in page["items"]]
    assert (verdicts, page["total"]) == ([("Our audit", "token-file")] * 2, 2)
    for changes, status_code in [({"incidents": ["gone"]}, 404), ({"incidents": []}, 422), ({"class": "x"}, 422)]:
        assert api.post("/api/verdicts", json=body | changes).status_code == status_code
    assert api.get("/api/site").json()["counts"].items() >= {"active": 2, "assets": 1, "unjudged": 1}.items()


def test_invalid_address_gets_a_plain_message(api):
    for text in ("printer", "10.0.0.1:0", "10.0.0.1:70000", "10.0.0.0/33", "10.0.0", ""):
        response = api.get("/api/incidents", params={"address": text})
        assert response.json()["detail"].startswith("'address' is not valid: give an IP address, an address and a port")
    assert api.get("/api/incidents?address=10.0.0.1&asset=a").status_code == 422


def test_export_streams_every_page_of_the_filtered_list(api, monkeypatch):
    monkeypatch.setattr(export_routes, "EXPORT_PAGE_SIZE", 1)
    for query in (f"address={SERVER}", "class=Absent"):
        response = api.get(f"/api/export/incidents?format=json&{query}")
        assert response.json() == api.get(f"/api/incidents?{query}").json()["items"]
        assert response.headers["Transfer-Encoding"] == "chunked"
    flood, scan = read_csv_export(api, f"address={SERVER}")
    assert (flood["source"], flood["source_count"], flood["first"]) == ("", "1650", "1970-01-01T00:00:01.000+00:00")
    assert (scan["source"], scan["source_name"], scan["rows"], scan["verdict_note"]) == (ATTACKER, "laptop", "212", "")


def read_csv_export(api, query):
    content = api.get(f"/api/export/incidents?{query}").content.decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(content, newline="")))


def test_text_from_packets_stays_text_in_the_csv(api, history):
    for text in FORMULAS:
        fields = dict.fromkeys(("attack", "sensor", "summary", "protocol", "source_mac", "destination"), text)
        evidence = [Evidence(kind=text, value='","=1')]
        history.upsert_incidents(make_incident(text, source="10.1.1.1", evidence=evidence, techniques=[text], **fields))
        store_inventory(history, [make_device_report("10.1.1.1", names=(text,))])
        api.post("/api/verdicts", json={"kind": "confirm", "note": text, "incidents": [text]}).raise_for_status()
        row = read_csv_export(api, "address=10.1.1.1")[0]
        cells = [cell for cell in row.values() if text in cell and not cell.startswith("1970-")]
        assert len(cells) == 12 and all(cell.startswith(f"'{text}") for cell in cells)


def test_only_update_of_a_round_is_shown_as_excluded_with_its_reason(api, history):
    scores = [Score(site=site, accuracy=None, agents=0) for site in ("north", "south")]
    exclusions = [Exclusion(site="north", agent="pi", reason="harms-parent")]
    history.upsert_round(
        make_round_record(3).model_copy(update={"kind": "held", "scores": scores, "exclusions": exclusions})
    )
    record = api.get("/api/rounds/3").json()
    assert [score["status"] for score in record["scores"]] == ["excluded", "none"]
    assert record["exclusions"][0]["explanation"].startswith("The update made the current model worse")
    assert "Check the labels of pi at north" in record["reason"]
    assert [api.get(f"/api/rounds/{number}").status_code for number in (2, 4, "abc")] == [404, 404, 422]
