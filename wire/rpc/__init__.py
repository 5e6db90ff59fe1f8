"""The gateway's gRPC API: its definition, generated stubs and client."""
