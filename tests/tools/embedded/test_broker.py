import asyncio
import gc
import socket

import pytest
from amqtt.errors import ProtocolHandlerError
from msgspec.structs import replace

from tests.support.environment import wait_until
from tools.embedded.broker import _handle_task_error, serve_broker
from wire.errors import WireError
from wire.mqtt.connection import MqttConnection


def test_broker_delivers_messages_and_stops_without_logging_errors(caplog):
    payloads = []
    with serve_broker() as broker:
        with MqttConnection(broker, "client", ["topic"], lambda _, payload: payloads.append(payload)) as connection:
            connection.publish_message("topic", b"payload")
            wait_until(lambda: payloads == [b"payload"])
        with pytest.raises(WireError):
            MqttConnection(replace(broker, password="wrong"), "client").connect_blocking()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((broker.host, broker.port))
    gc.collect()  # asyncio logs an unretrieved exception when its task is collected.
    assert caplog.messages == []


def test_port_in_use_is_reported():
    with serve_broker() as broker, pytest.raises(WireError, match="is taken"), serve_broker(broker.port):
        pass


@pytest.mark.parametrize(("error", "is_logged"), [(ProtocolHandlerError("cancelled"), False), (KeyError("bug"), True)])
def test_only_unexpected_task_errors_are_logged(error, is_logged, caplog):
    with asyncio.Runner() as runner:
        _handle_task_error(runner.get_loop(), {"message": "Task failed", "exception": error})
    assert ("Task failed" in caplog.text) == is_logged
