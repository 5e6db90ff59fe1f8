import pytest
from click.testing import CliRunner
from fastapi import APIRouter

from fog_gateway.settings import GatewaySettings
from fog_gateway.site.schemas import Device, SiteLabel
from fog_gateway.site.status import GatewayStatus
from fog_gateway.site.users import audit_log
from tests.support import fixtures
from tests.support.read_only import assert_read_only_changes_nothing, dump_databases
from tests.support.site_api import make_device_report, make_incident, serve_api, store_inventory
from tools.commands import users as user_commands
from wire.settings import loader
from wire.settings.sections import TlsSettings

PERIOD = {"start": 1, "end": 2, "source": "10.0.0.1"}
BODIES = {
    ("POST", "/api/incidents/{id}/verdict"): {"kind": "confirm"},
    ("POST", "/api/verdicts"): {"kind": "dismiss", "incidents": ["1"]},
    ("PUT", "/api/assets/{id}/name"): {"name": "Door"},
    ("POST", "/api/labels/missed"): PERIOD | {"class": "Scan"},
    ("POST", "/api/labels/clean"): PERIOD,
    ("POST", "/api/labels/exceptions"): {"source": "10.0.0.1"},
    ("PUT", "/api/labels/{agent}/{number}/expiry"): {"expires_seconds": 0},
    ("POST", "/api/users"): {"name": "1", "role": "operator"},
}


@pytest.fixture
def api(history):
    """Each resource has an item with the id 1. The last route stands for one that is added later."""
    history.upsert_incidents(make_incident("1"))
    history.upsert_device(Device(name="1", role="agent", state="online", last_contact=1))
    store_inventory(history, [make_device_report("10.0.0.1", id="1")])
    gateway_status, router = GatewayStatus("site", ("Normal", "Scan"), ("Normal",)), APIRouter()
    gateway_status.labels_by_agent["1"] = [SiteLabel(agent="1", id=1, kind="exception", subject="s", outcome="active")]
    router.patch("/api/later")(lambda: history.upsert_incidents(make_incident("2")))
    with serve_api(history, gateway_status, [router]) as client:
        yield client


def get_identity(api, token):
    response = api.get("/api/me", headers={"Authorization": f"Bearer {token}"})
    return response.json() if response.is_success else response.status_code


def test_read_only_token_changes_nothing_and_each_change_of_an_operator_is_audited(api, tmp_path):
    operations = assert_read_only_changes_nothing(api, tmp_path, bodies=BODIES)
    token = api.post("/api/users", json={"name": "Ana", "role": "operator"}).json()["token"]
    for method, template, path in (operation for operation in operations if operation[0] != "GET"):
        previous_dump = dump_databases(tmp_path, ("audit", "sqlite_sequence"))
        previous_number = api.get("/api/audit").json()["items"][0]["number"]
        body, headers = BODIES.get((method, template)), {"Authorization": f"Bearer {token}"}
        api.request(method, path, json=body, headers=headers).raise_for_status()
        assert dump_databases(tmp_path, ("audit", "sqlite_sequence")) != previous_dump, template
        entry = api.get("/api/audit").json()["items"][0]
        assert (entry["number"], entry["user"]) == (previous_number + 1, "ana"), template
    assert entry["action"] == "PATCH /api/later"


def test_token_is_stored_hashed_and_revoked_at_once(api, tmp_path):
    token = api.post("/api/users", json={"name": "viewer", "role": "read-only"}).json()["token"]
    assert get_identity(api, token) == {"name": "viewer", "role": "read-only"}
    assert api.get("/api/me").json() == {"name": "token-file", "role": "operator"}
    for path in ("/api/users", "/api/audit"):
        assert api.get(path, headers={"Authorization": f"Bearer {token}"}).status_code == 403
        assert token not in api.get(path).text
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.iterdir())
    assert [api.delete("/api/users/viewer").status_code for _ in range(2)] == [204, 404]
    assert get_identity(api, token) == 401


def test_invalid_and_taken_names_are_rejected_and_not_audited(api):
    names = ["ana", "ANA", "token-file", "command-line", "", "a/b", "a\nb", "x" * 65]
    status_codes = [api.post("/api/users", json={"name": name, "role": "operator"}).status_code for name in names]
    assert status_codes == [201, 409, 409, 409, 422, 422, 422, 422]
    assert [entry["target"] for entry in api.get("/api/audit").json()["items"]] == ["ana"]


def test_audit_log_is_bounded_and_paged(api, monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_AUDIT_ENTRIES", 3)
    for index in range(5):
        api.put("/api/assets/1/name", json={"name": f"Door {index}"})
    first_page = api.get("/api/audit?limit=2").json()
    second_page = api.get("/api/audit", params={"before": first_page["next"]}).json()
    details = [entry["detail"] for entry in first_page["items"] + second_page["items"]]
    assert (details, second_page["next"]) == ([f'Named it "Door {index}".' for index in (4, 3, 2)], None)


def test_token_file_works_and_changes_are_logged_without_the_user_database(api, tmp_path, caplog):
    (tmp_path / "users.sqlite").mkdir()
    assert get_identity(api, "any-other-token") == 503
    assert api.put("/api/assets/1/name", json={"name": "Door"}).json()["name"] == "Door"
    assert "The audit log lacks these changes by token-file: [('asset.name', '1'" in caplog.text


def test_command_line_manages_the_users_of_a_running_gateway(api, tmp_path):
    def run_user(*arguments):
        return CliRunner().invoke(user_commands.user, ["--settings", str(tmp_path / "gateway.toml"), *arguments])

    assert "There is no" in run_user("list").output
    paths = {"key": tmp_path / "key", "state": tmp_path, "tls": TlsSettings(*[tmp_path / "tls"] * 3)}
    settings = GatewaySettings(name="site", listen="127.0.0.1:1", chain="", store="", anchor=fixtures.ANCHOR, **paths)
    (tmp_path / "gateway.toml").write_bytes(loader.encode_settings(settings))
    token = run_user("add", "ana").stdout.strip()
    assert get_identity(api, token) == {"name": "ana", "role": "read-only"}
    assert run_user("list").stdout.startswith("ana\tread-only\t")
    assert [run_user("revoke", "ana").exit_code for _ in range(2)] == [0, 1]
    assert get_identity(api, token) == 401
    api.post("/api/incidents/1/verdict", json={"kind": "dismiss", "note": "\x1b[2J\n"})
    lines = [line.split("\t")[1:] for line in run_user("audit").stdout.splitlines()]
    assert [line[:3] for line in lines[:2]] == [
        ["command-line", action, "ana"] for action in ("user.add", "user.revoke")
    ]
    assert lines[2:] == [["token-file", "verdict.dismiss", "1", 'Dismissed, with the note "\\x1b[2J\\n".']]
