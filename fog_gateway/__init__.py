"""The site server: federated rounds, leader election and the gRPC API for agents."""
