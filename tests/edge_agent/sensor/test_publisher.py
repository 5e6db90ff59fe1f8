import time
from contextlib import ExitStack

import numpy as np

from edge_agent.sensor import publisher, row_buffer
from edge_agent.sensor.settings import SensorSettings
from tests.support import services
from tests.support.environment import wait_until
from wire.messages.packets import PACKET_DTYPE
from wire.settings.sections import BrokerSettings

CHUNK = row_buffer.RowChunk(np.zeros((10, 1), np.float32), np.zeros(10, PACKET_DTYPE), [])


def test_broker_outage_drops_no_row_of_a_sensor_whose_agent_never_acknowledges(tmp_path, monkeypatch):
    """With an agent of release 0.1.0, the buffer is always full of rows that the broker has delivered."""
    monkeypatch.setattr(row_buffer, "MAX_BUFFER_BYTES", 2 * CHUNK.estimated_bytes)
    monkeypatch.setattr(publisher, "AGENT_TIMEOUT_SECONDS", 0.2)
    with ExitStack() as broker_stack:
        port = broker_stack.enter_context(services.run_mosquitto(tmp_path))
        settings = SensorSettings(site="site", broker=BrokerSettings(host="127.0.0.1", port=port))
        with publisher.RowPublisher(settings, ["size"], lambda _: None, None) as row_publisher:
            row_publisher.connection.connect_blocking()
            for _ in range(2):
                row_publisher.enqueue_rows(*CHUNK)
            row_publisher.wait_until_acknowledged()
            broker_stack.close()
            wait_until(lambda: not row_publisher.connection.is_connected)
            time.sleep(0.1)  # The publisher's loop observes the outage.
            for _ in range(2):
                row_publisher.enqueue_rows(*CHUNK)
            assert row_publisher.counters.dropped == 0
