"""mqtt_loop.py PORT SITE [MODEL.onnx]: paho's plain loop, on one thread and at QoS 1.

It echoes each message of the sensor `probe` on the site's alerts topic. With a model it scores every other
message as one JSON row, and without one it drops them unread. It needs only what Block-HFL installs.
"""

import json
import socket
import sys
from collections import Counter
from typing import Any

import msgspec
import numpy as np
import onnxruntime
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion


class PahoScoringLoop:
    def __init__(self, site: str, model_path: str | None = None) -> None:
        self.topic_prefix = f"blockhfl/{site}"
        self.class_counts: Counter[int] = Counter()
        self.client = client = Client(CallbackAPIVersion.VERSION2)
        client.on_socket_open = self.on_socket_open
        client.on_connect = self.on_connect
        client.on_subscribe = lambda *_: print("listening", flush=True)
        client.message_callback_add(f"{self.topic_prefix}/rows/probe", self.echo_probe)
        if model_path:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self.session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
            names = json.loads(self.session.get_modelmeta().custom_metadata_map["features"])
            self.column_indices = {name: column for column, name in enumerate(names)}
            client.on_message = self.score_message

    def on_socket_open(self, client: Client, _: object, sock: Any) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_connect(self, client: Client, *_: object) -> None:
        client.subscribe(f"{self.topic_prefix}/rows/+", qos=1)

    def score_message(self, client: Client, _: object, message: MQTTMessage) -> None:
        features = np.zeros((1, len(self.column_indices)), np.float32)
        for name, value in msgspec.json.decode(message.payload).items():
            features[0, self.column_indices[name]] = value
        self.class_counts[self.session.run(None, {"features": features})[0].argmax()] += 1

    def echo_probe(self, client: Client, _: object, message: MQTTMessage) -> None:
        client.publish(f"{self.topic_prefix}/alerts/peer", message.payload, qos=1)
        if self.class_counts:
            status = {"online": True, "scored": self.class_counts.total(), "dropped": 0}
            client.publish(f"{self.topic_prefix}/status/peer", json.dumps(status), qos=1)


if __name__ == "__main__":
    loop = PahoScoringLoop(*sys.argv[2:])
    loop.client.connect("127.0.0.1", int(sys.argv[1]))
    loop.client.loop_forever()
