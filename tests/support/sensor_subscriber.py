"""An MQTT subscriber that collects a sensor's rows and status messages."""

import json
from contextlib import contextmanager

import numpy as np

from tests.support import services
from tests.support.environment import require_program
from wire.messages import batch
from wire.messages.packets import PACKET_DTYPE
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings.sections import BrokerSettings

BROKER_PORT = 1883  # free in a namespace


class SensorMessageCollector:
    def __init__(self):
        self.batches, self.status = {}, {}

    def __call__(self, topic, payload):
        if "/rows/" in topic:
            if (rows := batch.decode_rows(payload)).cells:  # A probe has none.
                self.batches[rows.stream, rows.first] = rows
        else:
            self.status = json.loads(payload)

    @property
    def features(self):
        return np.concatenate([rows.values for rows in list(self.batches.values())])

    @property
    def packets(self):
        return np.concatenate([np.empty(0, PACKET_DTYPE), *(rows.packets for rows in list(self.batches.values()))])


@contextmanager
def subscribe_to_sensor(port):
    collector = SensorMessageCollector()
    subscriptions = [topics.format_rows_topic("site", "sensor"), topics.format_status_topic("site", "sensor")]
    with MqttConnection(BrokerSettings(host="127.0.0.1", port=port), "listener", subscriptions, collector):
        yield collector


def build_sensor_arguments(port, *source_options, host="127.0.0.1"):
    return "sensor", "--broker", f"mqtt://{host}:{port}", "--site", "site", *source_options


def run_anonymous_broker(directory):
    """Run Mosquitto with its default limits. It listens on every address, so call this only inside a namespace."""
    (config_path := directory / "open.conf").write_text(f"listener {BROKER_PORT}\nallow_anonymous true\n")
    return services.run_service(
        [require_program("mosquitto"), "-c", str(config_path)], r"mosquitto version \S+ running"
    )
