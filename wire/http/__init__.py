"""The listening socket, TLS context and bearer token of a node's HTTP server."""
