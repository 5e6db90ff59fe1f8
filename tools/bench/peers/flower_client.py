"""Flower's client: ADDRESS [SHARD.npz]. It trains the paper's CNN, or without a shard echoes the weights.

Keras is tuned: XLA, a whole round in one call, one compilation for all rounds, and no short last batch.
"""

import os
import socket
import sys
import time
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client

_SERVER_TIMEOUT_SECONDS = 60


class FlowerEchoClient(NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: list[Any], config: object) -> Any:
        return parameters, 1, {}


class FlowerKerasClient(NumPyClient):  # type: ignore[misc]
    def __init__(self, shard: Any) -> None:
        import tensorflow as tf

        # The clients share the cores, and more threads only slow batches this small.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        keras, layers = tf.keras, tf.keras.layers
        self._create_dataset = tf.data.Dataset.from_tensor_slices
        self._features, self._labels = shard["x"][..., None], shard["y"]
        self._epoch_count = int(shard["epochs"])
        self._batch_size = min(int(shard["batch_size"]), len(self._labels))
        self._step_count = self._epoch_count * len(self._labels) // self._batch_size
        self._rng = np.random.default_rng(0)
        self._network = keras.Sequential(
            [
                layers.Input(self._features.shape[1:]),
                layers.Conv1D(64, 3, activation="relu"),
                layers.Flatten(),
                layers.Dense(32, activation="relu"),
                layers.Dense(int(shard["classes"])),
            ]
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self._network.compile("adam", loss, jit_compile=True, steps_per_execution=self._step_count)

    def fit(self, parameters: list[Any], config: object) -> Any:
        shapes = (variable.shape for variable in self._network.weights)
        self._network.set_weights(list(map(np.reshape, parameters, shapes, strict=True)))
        permutations = [self._rng.permutation(len(self._labels)) for _ in range(self._epoch_count)]
        order = np.concatenate(permutations)[: self._step_count * self._batch_size].reshape(
            self._step_count, self._batch_size
        )
        self._network.fit(self._create_dataset((self._features[order], self._labels[order])), shuffle=False, verbose=0)
        return self._network.get_weights(), len(self._labels), {}


def wait_for_server(address: str) -> None:
    """Poll `address` until it accepts connections. Flower retries only every few seconds, which would be timed."""
    host, port = address.split(":")
    deadline = time.monotonic() + _SERVER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex((host, int(port))):
                return
        time.sleep(0.02)


def main(address: str, shard_path: str | None = None) -> None:
    client = FlowerKerasClient(np.load(shard_path)) if shard_path else FlowerEchoClient()
    wait_for_server(address)
    start_client(server_address=address, client=client.to_client(), insecure=True, max_retries=0)
    # Skip TensorFlow's teardown, which must not be timed.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
