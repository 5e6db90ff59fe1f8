"""Runs Flower's server and clients as processes on loopback, without TLS or telemetry."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from models import encoding, networks
from models.arrays import FloatArray
from models.model import Model
from models.rows import LabeledRows
from models.weights import Weights
from tools.bench import peers
from tools.bench.harness.command_timer import run_process
from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from tools.errors import RunError
from wire.service.shutdown import temporary_directory

RUN_TIMEOUT_SECONDS = 3600
_POLL_SECONDS = 0.2


class FlowerRound(msgspec.Struct, frozen=True):
    seconds: float  # at the server, from sending the weights to having their average
    updates: int
    rows: int
    version: str  # of Flower


@dataclass(frozen=True)
class FlowerRun:
    """The processes of a running Flower federation."""

    server: subprocess.Popen[bytes]
    clients: Sequence[subprocess.Popen[bytes]]
    directory: Path

    def wait_for_rounds(self) -> list[FlowerRound]:
        """Return every round after the server exits. Raises RunError unless every client took part in each."""
        for _ in range(int(RUN_TIMEOUT_SECONDS / _POLL_SECONDS)):
            try:
                output, _ = self.server.communicate(timeout=_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                if any(client.poll() for client in self.clients):
                    break
            else:
                rounds = msgspec.json.Decoder(FlowerRound).decode_lines(output)
                if not self.server.returncode and {round.updates for round in rounds} == {len(self.clients)}:
                    return rounds
                break
        log_lines = (self.directory / "log").read_text(errors="replace").splitlines()
        raise RunError("\n".join(["Flower did not finish its rounds. Its log ends:", *log_lines[-10:]]))

    def wait_for_training(self, row_count: int, round_count: int) -> list[FlowerRound]:
        """Like `wait_for_rounds`, and raises RunError unless `round_count` rounds each trained on `row_count` rows."""
        rounds = self.wait_for_rounds()
        if [round.rows for round in rounds] != [row_count] * round_count:
            raise RunError("Flower did not train on every row in every round.")
        return rounds

    def load_final_model(self, genesis: Model) -> Model:
        """Return `genesis` with the weights of the last round."""
        shapes = networks.get_tensor_shapes("cnn", genesis.schema)
        with np.load(self.directory / "weights.npz") as arrays:
            shapes_and_arrays = zip(shapes.items(), arrays.values(), strict=True)
            tensors = {name: tensor.reshape(shape).astype(np.float32) for (name, shape), tensor in shapes_and_arrays}
        return replace(genesis, weights=Weights(tensors))


def start_training_run(
    genesis: Model, shards: Sequence[LabeledRows], round_count: int
) -> AbstractContextManager[FlowerRun]:
    """Start one Keras client for each of `shards`. `genesis` must use the paper's preset."""
    recipe = genesis.spec.recipe
    client_inputs = [
        {
            "x": encoding.scale_min_max(shard.x, *genesis.spec.feature_bounds),
            "y": shard.y,
            "classes": len(genesis.schema.classes),
            "epochs": recipe.epochs,
            "batch_size": recipe.batch_size,
        }
        for shard in shards
    ]
    weights = [genesis.weights.tensors[name] for name in networks.get_tensor_shapes("cnn", genesis.schema)]
    return _launch_processes(weights, client_inputs, round_count)


def start_echo_run(client_count: int, payload_bytes: int, round_count: int) -> AbstractContextManager[FlowerRun]:
    """Start clients that return the weights unchanged, without importing TensorFlow."""
    return _launch_processes(
        [np.random.default_rng(0).random(payload_bytes // 4, np.float32)], [{}] * client_count, round_count
    )


@contextmanager
def _launch_processes(
    weights: Sequence[FloatArray], client_inputs: Sequence[Mapping[str, Any]], round_count: int
) -> Iterator[FlowerRun]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(temporary_directory()))
        address = f"{LOOPBACK_HOST}:{stack.enter_context(reserve_port())}"
        log_file = stack.enter_context((directory / "log").open("ab"))
        environment = peers.build_peer_environment() | {"FLWR_HOME": str(directory), "OPENBLAS_NUM_THREADS": "1"}

        def start_script(script: str, *arguments: object) -> subprocess.Popen[bytes]:
            command = peers.build_peer_command(script, address, *arguments)
            return stack.enter_context(run_process(command, stdout=subprocess.PIPE, stderr=log_file, env=environment))

        def start_client(index: int) -> subprocess.Popen[bytes]:
            if not client_inputs[index]:
                return start_script("flower_client")
            np.savez(path := directory / f"{index}.npz", **client_inputs[index])
            return start_script("flower_client", path)

        np.savez(directory / "weights.npz", *weights)
        server = start_script("flower_server", len(client_inputs), round_count, directory / "weights.npz")
        yield FlowerRun(server, [start_client(index) for index in range(len(client_inputs))], directory)
