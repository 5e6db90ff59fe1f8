import socket
import ssl

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.settings import GatewaySettings, SiteHttpSettings
from fog_gateway.site.http.routes import create_app
from fog_gateway.site.http.server import serve_in_background
from fog_gateway.site.schemas import Device, Judgement
from fog_gateway.site.schemas.base import Host
from fog_gateway.site.status import GatewayStatus, build_site_summary
from tests.support import fixtures
from tests.support.site_api import API_TOKEN, make_health, make_incident, make_problem, make_round_record, serve_api
from tools.status.client import SiteApiClient
from tools.status.formatting import format_site_overview
from wire.errors import WireError
from wire.http.token import ensure_token
from wire.tls import NodeIdentity


@pytest.fixture
def api(history):
    history.upsert_incidents(make_incident("a", source="fe80::1"), make_incident("b", attack='S"can\n'))
    with serve_api(history) as client:
        yield client


def test_token_is_required_except_for_probes_and_static_files(api):
    paths = api.get("/openapi.json").json()["paths"]
    protected_routes = [(method, path) for path in paths.keys() - {"/healthz", "/readyz"} for method in paths[path]]
    assert ("post", "/api/incidents/{id}/verdict") in protected_routes
    assert api.get("/docs").status_code == 404
    for authorization in ("", API_TOKEN, f"Basic {API_TOKEN}", f"Bearer {API_TOKEN[:-1]}", b"Bearer \xe9"):
        for method, path in [*protected_routes, ("get", "/openapi.json")]:
            assert api.request(method, path, headers={"Authorization": authorization}).status_code == 401
    del api.headers["Authorization"]
    for path in ("/healthz", "/readyz", "/"):
        response = api.get(path)
        assert response.status_code == 200
        assert response.headers["Content-Security-Policy"].startswith("default-src 'self';")


def test_pagination_and_filters(api, history):
    def fetch_ids(**query):
        page = api.get("/api/incidents", params=query).json()
        return [item["id"] for item in page["items"]], page["next"]

    assert [fetch_ids(limit=1), fetch_ids(limit=1, before=2)] == [(["b"], 2), (["a"], None)]
    assert fetch_ids(address="FE80:0::1") == fetch_ids(**{"class": "Flood"}) == (["a"], None)
    assert fetch_ids(sensor="' OR 1 --") == fetch_ids(verdict="confirm") == ([], None)
    for number in range(3):
        history.upsert_round(make_round_record(number))
    page = api.get("/api/rounds?limit=1&before=2").json()
    assert ([item["cid"] for item in page["items"]], page["next"]) == (["model-1"], 1)
    site = api.get("/api/site").json()
    assert (site["round"], site["counts"]["unjudged"]) == (2, 2)


def test_invalid_requests_are_rejected_and_valid_verdict_is_pending(api):
    for query in ("limit=0", "limit=501", f"before={1 << 63}", "address=x", "verdict=maybe"):
        assert api.get(f"/api/incidents?{query}").status_code == 422
    url, json_headers = "/api/incidents/a/verdict", {"Content-Type": "application/json"}
    for body in (b"", b"{", b'{"kind":NaN}', b'{"kind":"correct"}', b'{"kind":"correct","class":"Nope"}'):
        assert api.post(url, content=body, headers=json_headers).status_code == 422
    assert api.post(url, content=b" " * 70_000).status_code == 413
    assert api.post(url, content=iter([b"{}"])).status_code == 411
    assert api.post("/api/incidents/z/verdict", json={"kind": "confirm"}).status_code == 404
    assert api.get("/api/incidents/a").json()["verdict"] is None
    verdict = api.post(url, json={"kind": "correct", "class": "scan"}).json()["verdict"]
    assert (verdict["class"], verdict["outcome"]) == ("Scan", "pending")


def test_correction_to_normal_class_is_a_dismissal(api):
    incident = api.post("/api/incidents/a/verdict", json={"kind": "correct", "class": "normal"}).json()
    assert (incident["verdict"]["kind"], incident["verdict"]["class"], incident["active"]) == ("dismiss", None, False)


def test_metrics_escape_class_names(api, history):
    history.upsert_device(Device(name="pi", role="agent", state="online", last_contact=5, dropped=7))
    families = text_string_to_metric_families(api.get("/metrics").text)
    samples = [(sample.name, sample.labels, sample.value) for family in families for sample in family.samples]
    assert ("blockhfl_incidents", {"class": 'S"can\n', "verdict": "none"}, 1) in samples
    assert ("blockhfl_device_dropped_total", {"role": "agent", "name": "pi"}, 7) in samples


def test_gateway_with_problem_is_healthy_but_not_ready(history):
    with serve_api(history, GatewayStatus("site", get_health=lambda: make_health(make_problem("No broker.")))) as api:
        assert (api.get("/healthz").status_code, api.get("/readyz").status_code) == (200, 503)
        assert api.get("/api/site").json()["problems"] == ["No broker."]


def test_non_loopback_listener_requires_tls(history):
    plaintext_addresses = [
        listen
        for listen in ("127.0.0.1:1", "[::1]:1", "0.0.0.0:1", "[::]:1")
        if not SiteHttpSettings(listen=listen).uses_tls
    ]
    assert plaintext_addresses == ["127.0.0.1:1", "[::1]:1"]
    for listen in ("8080", "example:1", "127.0.0.1:0", "127.0.0.1:1/x"):
        with pytest.raises(ValueError, match="IP address and a port"):
            SiteHttpSettings(listen=listen)


def test_status_shows_host_counts_names_and_the_corrected_class(history):
    sources = {f"10.1.0.{index}": 1 for index in range(5)}
    history.upsert_incidents(make_incident("a", sources=sources, source_count=1650, destination="10.0.0.7"))
    incident = history.set_verdict("a", Judgement(kind="correct", attack="Malware"))
    incident = incident.model_copy(update={"hosts": {"10.0.0.7": Host(asset="10.0.0.7", name="Boiler")}})
    overview = format_site_overview(build_site_summary(history, GatewayStatus("site"), 0), [], [incident])
    assert "Malware  1,650 sources  Boiler (10.0.0.7)" in overview


def test_status_client_uses_tls_and_server_reloads_renewed_certificate(history, tmp_path, closed_port):
    authority, identity = CertificateAuthority.create_self_signed(), NodeIdentity.for_gateway("site")
    tls = authority.issue_node_credentials(identity, tmp_path)
    http = SiteHttpSettings(listen=f"127.0.0.1:{closed_port}", certificate=tls.certificate, key=tls.key)
    settings = GatewaySettings(
        name="site", listen="", key=tmp_path / "key", chain="", store="", anchor=fixtures.ANCHOR, tls=tls, http=http
    )
    app = create_app(history, ensure_token(settings.token_file), GatewayStatus("site"))
    history.upsert_incidents(make_incident("a", attack="\x1b[2J"))
    with pytest.raises(WireError, match="Start the gateway"):
        SiteApiClient(settings).fetch_site()
    with serve_in_background(app, http):
        client = SiteApiClient(settings)
        assert "\\x1b[2J" in format_site_overview(
            client.fetch_site(), client.fetch_devices(), client.fetch_incidents(5).items
        )
        with pytest.raises(WireError):
            SiteApiClient(msgspec.structs.replace(settings, http=SiteHttpSettings(listen=http.listen))).fetch_site()
        stale_client = SiteApiClient(settings)
        tls.key.unlink()  # The same key would get the same certificate.
        authority.issue_node_credentials(identity, tmp_path)
        assert ssl.get_server_certificate(http.address) == tls.certificate.read_text()
        with pytest.raises(WireError, match="does not have this gateway's certificate"):
            stale_client.fetch_site()


def test_port_in_use_is_reported(history):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        http = SiteHttpSettings(listen=f"127.0.0.1:{listener.getsockname()[1]}")
        app = create_app(history, API_TOKEN, GatewayStatus("site"))
        with pytest.raises(WireError, match="port is taken"), serve_in_background(app, http):
            pass


def test_token_file_is_created_once_and_private(tmp_path):
    path = tmp_path / "api.token"
    assert ensure_token(path) == ensure_token(path) != ensure_token(tmp_path / "other")
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("\n")
    assert ensure_token(path) == path.read_text().strip() != ""
    path.chmod(0o644)
    with pytest.raises(WireError, match="chmod 600"):
        ensure_token(path)
