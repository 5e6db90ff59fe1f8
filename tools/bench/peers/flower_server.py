"""Flower's server with FedAvg: ADDRESS CLIENTS ROUNDS WEIGHTS.npz. It needs no TensorFlow.

It prints a line of JSON for each round, and at the end replaces the file's weights with the last round's.
`start_server` is Flower's quickest transport: clients hold a stream open, where a SuperNode polls.
"""

import json
import sys
import time
from typing import Any

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg


class TimedServer(Server):  # type: ignore[misc]
    def fit_round(self, server_round: int, timeout: float | None) -> Any:
        self.client_manager().wait_for(self.strategy.min_available_clients)
        start = time.perf_counter()
        outcome = super().fit_round(server_round, timeout)
        seconds = time.perf_counter() - start
        _, _, (results, _) = outcome
        row_count = sum(result.num_examples for _, result in results)
        record = {"seconds": seconds, "updates": len(results), "rows": row_count, "version": flwr.__version__}
        print(json.dumps(record), flush=True)
        return outcome


def main(address: str, client_count: int, round_count: int, weights_path: str) -> None:
    strategy = FedAvg(
        min_fit_clients=client_count,
        min_available_clients=client_count,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(list(np.load(weights_path).values())),
    )
    server = TimedServer(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(client_count)
    start_server(server_address=address, server=server, config=ServerConfig(round_count))
    np.savez(weights_path, *parameters_to_ndarrays(server.parameters))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
