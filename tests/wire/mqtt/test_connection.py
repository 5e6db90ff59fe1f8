import random
import socket

import pytest

from tests.support import services
from tests.support.environment import wait_until
from wire.mqtt import network_loop
from wire.mqtt.connection import MqttConnection
from wire.mqtt.network_loop import TcpEndpoints
from wire.settings.sections import BrokerSettings


@pytest.mark.parametrize(("threshold_seconds", "expected_backlog"), [(0, True), (1e6, False)])
def test_backlog_is_delivered_once_and_in_order(threshold_seconds, expected_backlog, tmp_path, monkeypatch):
    monkeypatch.setattr(network_loop, "BACKLOG_THRESHOLD_SECONDS", threshold_seconds)
    rng = random.Random(0)
    sent_payloads = [rng.randbytes(rng.choice((0, 1, 100, 100, 100, 65_530, 700_000))) for _ in range(100)]
    received_payloads, read_cycles = [], []

    def create_subscriber():
        return MqttConnection(
            broker,
            "subscriber",
            ["topic"],
            lambda _, payload: received_payloads.append(payload),
            persistent_session=True,
            on_read_cycle_end=lambda is_backlogged: read_cycles.append((len(received_payloads), is_backlogged)),
        )

    with services.run_mosquitto(tmp_path) as port:
        broker = BrokerSettings(host="127.0.0.1", port=port)
        with create_subscriber(), MqttConnection(broker, "publisher") as publisher:
            for payload in sent_payloads:
                publisher.publish_message("topic", payload)
            wait_until(lambda: read_cycles[-1:] == [(len(sent_payloads), expected_backlog)])
        # The broker would redeliver any unacknowledged message.
        with create_subscriber() as subscriber:
            subscriber.publish_message("topic", b"last")
            wait_until(lambda: received_payloads[-1] == b"last")
    assert received_payloads == [*sent_payloads, b"last"]


def test_each_connection_attempt_reports_its_endpoints():
    attempts = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        broker = BrokerSettings(host="localhost", port=server.getsockname()[1])
        connection = MqttConnection(broker, "sensor", on_connect_attempt=attempts.append)
        connection.connect_in_background()
        try:
            for _ in range(2):
                stream, client_address = server.accept()
                with stream:
                    assert TcpEndpoints(client_address, server.getsockname()) in attempts
        finally:
            connection.close()


@pytest.mark.parametrize("failing_callback", ["on_message", "on_read_cycle_end"])
def test_exception_in_a_callback_is_logged_and_later_messages_arrive(failing_callback, tmp_path, caplog):
    payloads = []

    def record_message(_, payload):
        payloads.append(payload)
        fail_once("on_message")

    def fail_once(callback_name):
        if callback_name == failing_callback and payloads == [b"first"]:
            raise KeyError("simulated fault")

    with (
        services.run_mosquitto(tmp_path) as port,
        MqttConnection(
            BrokerSettings(host="127.0.0.1", port=port),
            "client",
            ["topic"],
            record_message,
            persistent_session=True,
            on_read_cycle_end=lambda _: fail_once("on_read_cycle_end"),
        ) as connection,
    ):
        connection.publish_message("topic", b"first")
        wait_until(lambda: "simulated fault" in caplog.text)
        connection.publish_message("topic", b"second")
        wait_until(lambda: b"second" in payloads)
