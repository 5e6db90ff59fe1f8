"""The gateway's gRPC API."""
