"""Content-addressed stores: a local directory, or IPFS through Kubo."""
