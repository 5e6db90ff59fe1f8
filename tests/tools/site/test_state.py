"""A site's settings files, certificates and standalone federation."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from fog_gateway.membership import certificate_authority
from fog_gateway.membership.certificate_authority import TERM_SECONDS
from models.privacy.budget import PrivacyBudget
from tools.errors import RunError
from tools.fleet.kit_privacy import BUDGET_FILENAME
from tools.site import credentials
from tools.site.credentials import SiteCredentials
from tools.site.read_captures import ReadCaptureLog, compute_fingerprint
from tools.site.settings_files import SiteWiring, merge_settings
from tools.site.standalone import open_standalone_federation
from tools.site.state_directory import StateDirectory
from wire.errors import WireError
from wire.settings.sections import BrokerSettings


@pytest.fixture
def federation(tmp_path):
    return open_standalone_federation(tmp_path / "standalone", "127.0.0.1:7443")


def merge_with_broker(directory, federation, broker_port, variables=None):
    broker = BrokerSettings(host="127.0.0.1", port=broker_port)
    wiring = SiteWiring(federation, federation.tls, broker, "127.0.0.1:7480", None)
    return merge_settings(StateDirectory(directory), wiring, variables or {})


def test_user_settings_and_comments_survive_each_start(tmp_path, federation):
    merge_with_broker(tmp_path, federation, 1000)
    additions = {
        "gateway": 'keep_days = 7\n\n# Our webhook\n[[notifications]]\nname = "hook"\nurl = "json://127.0.0.1/"\n',
        "agent": '\n# Our scanner\n[[alerts.mute]]\naddress = "10.0.0.9"\n',
    }
    for role, text in additions.items():
        with (tmp_path / f"{role}.toml").open("a") as file:
            file.write(text)
    for broker_port in (1001, 1002):
        settings = merge_with_broker(tmp_path, federation, broker_port, {"BLOCKHFL_BASELINE__ENABLED": "false"})
        assert settings.gateway.broker.port == settings.agent.broker.port == settings.sensor.broker.port == broker_port
        assert (settings.gateway.http.keep_days, settings.gateway.notifications[0].name) == (7, "hook")
        assert (settings.agent.alerts.mute[0].address, settings.agent.baseline.enabled) == ("10.0.0.9", False)
        assert all(text in (tmp_path / f"{role}.toml").read_text() for role, text in additions.items())


def test_joined_site_has_the_fleets_privacy_budget_unless_it_sets_its_own(tmp_path, federation):
    def get_budget(variables=None):
        return merge_with_broker(tmp_path, federation, 1000, variables).agent.training.privacy

    assert get_budget() is None
    (kit_path := StateDirectory(tmp_path).kit_path).mkdir()
    (kit_path / BUDGET_FILENAME).write_text('{"epsilon": 2}')
    assert get_budget() == PrivacyBudget(2)
    assert get_budget({"BLOCKHFL_TRAINING__PRIVACY__EPSILON": "8"}) == PrivacyBudget(8)
    (kit_path / BUDGET_FILENAME).write_text("")
    with pytest.raises(RunError, match="privacy budget is unknown"):
        get_budget()


@pytest.mark.parametrize("variable", ["BLOCKHFL_STATE", "BLOCKHFL_BROKER__HOST", "BLOCKHFL_SITE"])
def test_variable_cannot_move_the_state_or_disconnect_a_role(tmp_path, federation, variable):
    with pytest.raises(WireError, match=f"{variable} overrides"):
        merge_with_broker(tmp_path, federation, 1000, {variable: "other"})


@pytest.mark.parametrize(("text", "cause"), [("[http", "line 1"), ("keep_day = 1", "keep_day"), ("http = 1", "http")])
def test_invalid_settings_file_is_reported_and_unchanged(tmp_path, federation, text, cause):
    (tmp_path / "gateway.toml").write_text(text)
    with pytest.raises(WireError, match=f"gateway.toml: .*{cause}"):
        merge_with_broker(tmp_path, federation, 1000)
    assert (tmp_path / "gateway.toml").read_text() == text


@pytest.mark.parametrize(
    "offset", [timedelta(seconds=4 * TERM_SECONDS), timedelta(days=25 * 365), timedelta(days=-9000)]
)
def test_certificates_are_valid_at_any_date(federation, monkeypatch, offset):
    site_credentials, now = SiteCredentials(federation, "agent"), datetime.now(UTC) + offset
    site_credentials.renew_certificates()

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return now

    for module in (credentials, certificate_authority):
        monkeypatch.setattr(module, "datetime", ShiftedDatetime)
    monkeypatch.setattr(certificate_authority.time, "time", now.timestamp)
    site_credentials.renew_certificates()
    for tls in (federation.tls, site_credentials.agent_tls):
        certificate, authority = (
            x509.load_pem_x509_certificate(path.read_bytes()) for path in (tls.certificate, federation.tls.authority)
        )
        certificate.verify_directly_issued_by(authority)
        assert all(item.not_valid_before_utc < now < item.not_valid_after_utc for item in (certificate, authority))
    modification_time = federation.tls.certificate.stat().st_mtime_ns
    site_credentials.renew_certificates()
    assert federation.tls.certificate.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("name", ["owner.key", "gateway.key", "registry.sqlite"])
def test_damaged_federation_is_set_aside_and_replaced(tmp_path, federation, name):
    assert open_standalone_federation(tmp_path / "standalone", federation.listen) == federation
    (tmp_path / "standalone" / name).write_bytes(b"damaged" * 100)
    assert open_standalone_federation(tmp_path / "standalone", federation.listen).anchor != federation.anchor
    assert len(list(tmp_path.glob("standalone.damaged-*"))) == 1


def test_lost_blocks_are_published_again_under_the_same_anchor(tmp_path, federation):
    block_paths = list((tmp_path / "standalone" / "blocks").iterdir())
    for path in block_paths:
        path.write_bytes(b"damaged")
    assert open_standalone_federation(tmp_path / "standalone", federation.listen) == federation
    assert sum(path.read_bytes() == b"damaged" for path in block_paths) == 1  # the manifest of round 0


def test_capture_is_remembered_by_content_and_not_by_name(tmp_path):
    def get_fingerprint(name, content):
        (tmp_path / name).write_bytes(content)
        with (tmp_path / name).open("rb") as stream:
            return compute_fingerprint(stream)

    content = bytes(3 << 20)
    ReadCaptureLog(tmp_path / "log.json").add_fingerprint(get_fingerprint("a.pcap", content))
    capture_log = ReadCaptureLog(tmp_path / "log.json")
    assert get_fingerprint("b.pcap", content) in capture_log
    for other_content in (content + b"\0", b"\1" + content[1:], content[:-1] + b"\1"):
        assert get_fingerprint("a.pcap", other_content) not in capture_log
