"""Fills Numba's cache ahead of use, so that no service waits for the compiler when it first starts."""

import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from models.recipe import COMPILED_NETWORKS
from tools.traffic import site
from wire.messages.packets import PACKET_DTYPE


def compile_sensor_kernels() -> None:
    """Compile the sensor's kernels into the cache, or load them from it."""
    from edge_agent.sensor.extractor import read_capture

    list(read_capture(io.BytesIO(site(seed=0, seconds=1).to_bytes())))


def _compile_detection_kernels() -> None:
    from models import starter
    from models.kernels.inputs import PatternEncoder
    from models.kernels.pattern_embedder import embed_patterns
    from models.runtimes.embedder import Embedder

    model = starter.load_model()
    feature_count = len(model.schema.features)
    encoder = PatternEncoder(model.schema, np.arange(feature_count), feature_count)
    embed_patterns(Embedder(model).table, encoder, np.zeros((1, feature_count), np.float32))


def _compile_flow_and_training_kernels() -> None:
    """The flow tracker is the sensor's last kernel, so it is cached by the time that the other process needs it."""
    from edge_agent.sensor.extractor import FEATURES
    from edge_agent.sensor.flows.features import FlowTracker
    from models.training.numba_trainer import warm_up_kernels

    FlowTracker().compute_features(np.zeros(1, PACKET_DTYPE), np.zeros((1, len(FEATURES)), np.float32))
    for network in COMPILED_NETWORKS:
        warm_up_kernels(network)
    _compile_detection_kernels()


def compile_all_kernels() -> None:
    """Compile the sensor, training and detection kernels, in two processes because Numba compiles on one thread."""
    # A spawned process runs as `python -c`, which would otherwise import from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        future = executor.submit(_compile_flow_and_training_kernels)
        compile_sensor_kernels()
        future.result()
