"""Notification channels against real webhook, SMTP and syslog servers."""

import io
import logging
import re
import stat
from contextlib import closing

import pytest

from fog_gateway.settings import NotificationSettings
from fog_gateway.site.health.schemas import SiteHealth
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.notifications.channel import HEALTH_DEBOUNCE_SECONDS, MAX_REJECTIONS, NotificationChannel
from fog_gateway.site.notifications.senders import INVALID_URL_MESSAGE
from tests.support import notification_servers as servers
from tests.support.environment import wait_until
from tests.support.site_api import make_health, make_incident, make_problem
from tools.embedded.ports import reserve_port

pytestmark = pytest.mark.slow  # Apprise takes seconds to load its plug-ins.

HOSTILE_TEXT = "x\r\nBcc: a@b.example\n<13>forged <img src=x> [a](http://evil.example) @everyone <!channel> *b*"
WEBHOOK_URL = "json://127.0.0.1:{port}/hooks/s3cr3t"
MAIL_URL = "mailto://127.0.0.1:{port}?from=gateway@site.example&to=ops@site.example"


def format_webhook_message(message):
    return f"{message['title']}\n{message['message']}"


def format_email(message):
    return f"{message['Subject']}\n{message.get_body().get_content()}"


# (URL, server, conversion of a received message to text)
SERVICES = {
    "webhook": (WEBHOOK_URL, servers.run_webhook_server, format_webhook_message),
    "email": (MAIL_URL, servers.run_smtp_server, format_email),
    "tcp-syslog": ("syslog+tcp://127.0.0.1:{port}", servers.run_tcp_syslog_server, str),
    "udp-syslog": ("rsyslog://127.0.0.1:{port}", servers.run_udp_syslog_server, str),
    "chat": ("mmost://127.0.0.1:{port}/s3cr3t", servers.run_webhook_server, lambda message: message["text"]),
}


@pytest.fixture
def port():
    with reserve_port() as port:
        yield port


@pytest.fixture
def create_channel(history, tmp_path, port):
    def create(url=WEBHOOK_URL, get_health=SiteHealth, history=history, **fields):
        settings = NotificationSettings(name="ops", url=url.format(port=port), **fields)
        return NotificationChannel(settings, "site-1", history, tmp_path, get_health)

    return create


@pytest.fixture
def log_stream(caplog):
    """What a service's log receives. `caplog.text` also has the records of loggers that do not propagate."""
    caplog.set_level(logging.DEBUG)
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield handler.stream
    logging.root.removeHandler(handler)


def run_until_idle(channel, now=1000):
    while channel.run_step(now, now):
        pass
    return channel.get_status()


@pytest.mark.parametrize("service", SERVICES)
def test_server_receives_incident_with_packet_text_escaped(history, create_channel, port, service):
    url, run_server, format_message = SERVICES[service]
    channel = create_channel(url)
    evidence = [{"kind": "request", "value": HOSTILE_TEXT}]
    history.upsert_incidents(
        make_incident(
            "a1", attack="XSS\n<b>", source="10.0.0.6", summary=f"10.0.0.6 sent {HOSTILE_TEXT}", evidence=evidence
        )
    )
    with run_server(port) as messages:
        assert run_until_idle(channel).error is None
        (message,) = wait_until(lambda: messages)
    text = format_message(message)
    assert "XSS%0A%3Cb%3E at site-1 (high severity)" in text
    assert "10.0.0.6 sent x%0D%0ABcc: a%40b[.]example" in text
    assert not re.search(r"[<@*]|://|\nBcc", text.removeprefix("<10>"))
    if "syslog" in service:
        assert text.startswith("<10>")
        assert text.isprintable()
    if service == "email":
        assert (message["To"], message["Bcc"], message.get_content_type()) == ("ops@site.example", None, "text/plain")


@pytest.mark.parametrize("service", ["webhook", "email", "tcp-syslog"])
def test_server_that_was_down_receives_queue_after_restart(history, create_channel, port, service):
    url, run_server, format_message = SERVICES[service]
    channel = create_channel(url)
    history.upsert_incidents(make_incident("before"))
    status = run_until_idle(channel)
    assert (status.queued, status.failing_since, bool(status.error)) == (1, 1000, True)

    history.upsert_incidents(make_incident("while-stopped"))
    with run_server(port) as messages:
        status = run_until_idle(create_channel(url))
        assert (status.queued, status.sent, status.error) == (0, 2, None)
        assert run_until_idle(create_channel(url)).sent == 2
        wait_until(lambda: len(messages) == 2)
    assert [format_message(message).split()[-1] for message in messages] == ["before", "while-stopped"]


def test_failed_delivery_is_retried_with_backoff(history, create_channel, port):
    channel = create_channel(f"{WEBHOOK_URL}?rto=60")
    history.upsert_incidents(make_incident("a1"))
    with servers.run_webhook_server(port, b"HTTP/1.0 503 Unavailable\r\n\r\n") as messages:
        for now in (0, 0.5, 1, 2, 2.9):
            status = run_until_idle(channel, now)
    assert (len(messages), "503" in status.error, status.failing_since) == (2, True, 0)
    with servers.run_webhook_server(port):
        assert run_until_idle(channel, 3).error is None


def run_retries(channel):
    return [run_until_idle(channel, 60 * index) for index in range(MAX_REJECTIONS)][-1]


@pytest.mark.parametrize(("status_code", "expected_ids"), [(400, ["b"]), (429, ["a", "b"]), (503, ["a", "b"])])
def test_only_rejected_webhook_message_is_discarded(history, create_channel, port, status_code, expected_ids):
    channel = create_channel(f"{WEBHOOK_URL}?rto=60")
    history.upsert_incidents(make_incident("a"), make_incident("b"))
    with servers.run_webhook_server(port, b"HTTP/1.0 %d Error\r\n\r\n" % status_code):
        assert str(status_code) in run_retries(channel).error
    with servers.run_webhook_server(port) as messages:
        assert run_until_idle(channel, 500).error is None
    assert [message["message"].split()[-1] for message in messages] == expected_ids


@pytest.mark.parametrize(
    ("other_recipient", "reply", "expected_counts"),
    [("", "550 Unknown", (0, 0)), ("", "451 Later", (1, 0)), (",b@site.example", "452 Full", (0, MAX_REJECTIONS))],
)
def test_failing_recipient_has_bounded_retries(history, create_channel, port, other_recipient, reply, expected_counts):
    channel = create_channel(MAIL_URL + other_recipient)
    history.upsert_incidents(make_incident("a"))
    with servers.run_smtp_server(port, {"ops@site.example": reply}) as messages:
        run_retries(channel)
        assert (run_until_idle(channel, 500).queued, len(messages)) == expected_counts


def test_flood_sends_bounded_messages_and_digest_across_restart(history, create_channel, port):
    url = SERVICES["tcp-syslog"][0]
    channel = create_channel(url)
    history.upsert_incidents(*(make_incident(str(index), attack=("DDoS", "MITM")[index % 2]) for index in range(450)))
    with servers.run_tcp_syslog_server(port) as messages:
        status = run_until_idle(channel)
        assert (status.sent, status.held) == (5, 445)
        history.upsert_incidents(make_incident("late", attack="DDoS"))
        assert run_until_idle(create_channel(url), 1599).sent == 5
        assert run_until_idle(create_channel(url), 1600).held == 0
        wait_until(lambda: len(messages) == 6)
    assert re.search(r"446 more notifications at site-1: .* \| Class MITM: 223 \| Class DDoS: 223$", messages[-1])


def test_burst_below_rate_limit_is_sent_whole(history, create_channel, port):
    channel = create_channel(SERVICES["tcp-syslog"][0], max_messages=1000)
    history.upsert_incidents(*(make_incident(str(index)) for index in range(110)))
    with servers.run_tcp_syslog_server(port) as messages:
        assert run_until_idle(channel).held == 0
        wait_until(lambda: len(messages) == 110)


def test_earlier_updated_and_filtered_incidents_are_not_sent(history, create_channel, tmp_path):
    history.upsert_incidents(make_incident("earlier"))
    channel = create_channel(classes=("Flood",))
    history.upsert_incidents(make_incident("new"), make_incident("filtered", attack="MITM"))
    assert run_until_idle(channel).queued == 1
    history.upsert_incidents(make_incident("earlier", count=9), make_incident("new", count=9, state="end"))
    assert run_until_idle(channel).queued == 1
    assert stat.S_IMODE((tmp_path / "notifications").stat().st_mode) == 0o700


def test_replaced_history_is_read_from_its_start(history, create_channel, tmp_path):
    history.upsert_incidents(*(make_incident(str(index)) for index in range(3)))
    create_channel()
    with closing(HistoryDatabase(tmp_path / "new" / "history.sqlite")) as new_history:
        channel = create_channel(history=new_history)
        new_history.upsert_incidents(make_incident("first"))
        assert run_until_idle(channel).queued == 1


def test_damaged_state_file_is_set_aside(history, create_channel, tmp_path):
    create_channel()
    (tmp_path / "notifications" / "ops.json").write_text('{"cursor": ')
    channel = create_channel()
    history.upsert_incidents(make_incident("a1"))
    assert run_until_idle(channel).queued == 1
    assert len(list(tmp_path.glob("notifications/ops.json.damaged-*"))) == 1


def test_lasting_failure_of_detection_and_its_recovery_are_sent(create_channel, port):
    failed, starting, healthy = make_health(make_problem("No agent.")), SiteHealth(detection="starting"), SiteHealth()
    channel = create_channel(SERVICES["tcp-syslog"][0], lambda: health)
    with servers.run_tcp_syslog_server(port) as messages:
        sent_counts = []
        for index, health in enumerate([failed, healthy, failed, failed, starting, starting, healthy, healthy]):  # noqa: B007
            sent_counts.append(run_until_idle(channel, index * HEALTH_DEBOUNCE_SECONDS).sent)
        wait_until(lambda: len(messages) == 2)
    assert sent_counts == [0, 0, 0, 1, 1, 1, 1, 2]
    assert "Detection has failed at site-1: Cause: No agent." in messages[0]
    assert "Detection works again at site-1" in messages[1]


@pytest.mark.parametrize(
    "url", ["s3cr3t", "s3cr3t://x", "json://", "slack://s3cr3t!", "syslog+tcp://", "syslog+tcp://127.0.0.1:s3cr3t"]
)
def test_invalid_url_shows_before_first_incident(create_channel, log_stream, url):
    status = run_until_idle(create_channel(url))
    assert (status.error, status.scheme) == (INVALID_URL_MESSAGE, "")
    assert "ops fails" in log_stream.getvalue()
    assert "s3cr3t" not in log_stream.getvalue()


@pytest.mark.parametrize("response", [b"", b"HTTP/1.0 403 s3cr3t\r\nmalformed header\r\n\r\ns3cr3t"])
def test_url_is_absent_from_status_and_log(create_channel, port, log_stream, response):
    channel = create_channel("json://alice:pa%24sw0rd@127.0.0.1:{port}/hooks/s3cr3t")
    channel.request_test()
    with servers.run_webhook_server(port, response):
        status = run_until_idle(channel)
    assert (status.test, status.scheme) == ("failed", "json")
    assert status.error in log_stream.getvalue()
    assert not re.search(
        r"alice|sw0rd|s3cr3t|127\.0", f"{status.model_dump_json()}{log_stream.getvalue()}{channel.settings}"
    )
