"""Runs in the peers' environment: applies Flower's strategies to the updates in one file, and saves every round."""

import sys

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAdam, FedAvg, FedProx, Krum

inputs, models = np.load(sys.argv[1]), {}
# A tau of 0.001 is the default of the same strategy in `flwr.serverapp`, which needs a running app.
strategies = {
    "fedavg": FedAvg(),
    "fedprox": FedProx(proximal_mu=0.01),
    "fedadam": FedAdam(initial_parameters=ndarrays_to_parameters([inputs["genesis"]]), tau=1e-3),
    "krum": Krum(num_malicious_clients=2),
    "krum-0": Krum(num_malicious_clients=0),
}
for name, strategy in strategies.items():
    weights, models[name] = inputs["genesis"], []
    for round_number, updates in enumerate(inputs["updates"], 1):
        results = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters([weights + update]), int(row_count), {}))
            for update, row_count in zip(updates, inputs["row_counts"], strict=True)
        ]
        (weights,) = parameters_to_ndarrays(strategy.aggregate_fit(round_number, results, [])[0])
        models[name].append(weights)
np.savez(sys.argv[2], **models)
