"""The protocol version that nodes declare in gRPC metadata and MQTT status, and the protocol's size limits."""

PROTOCOL_VERSION = 1
METADATA_KEY = "blockhfl-protocol"
MAX_CONTENT_BYTES = 80 << 20  # of one model, update or validation set
MAX_REASON_CHARACTERS = 500  # of the error text that a peer sends


def describe_version_mismatch(peer_name: str, peer_version: int | None) -> str | None:
    """Return an error message for the operator, or None if `peer_version` equals PROTOCOL_VERSION."""
    if peer_version == PROTOCOL_VERSION:
        return None
    if peer_version is None:
        return (
            f"{peer_name} states no protocol version, and version {PROTOCOL_VERSION} is needed. Check what runs there."
        )
    outdated_node = peer_name if peer_version < PROTOCOL_VERSION else "the gateway"
    mismatch = f"{peer_name} uses protocol {peer_version}, and the gateway {PROTOCOL_VERSION}."
    return f"{mismatch} Upgrade Block-HFL on {outdated_node}."
