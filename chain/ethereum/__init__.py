"""The registry contract's client, and the Ethereum JSON-RPC layer below it."""
