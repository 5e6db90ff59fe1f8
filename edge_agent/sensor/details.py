"""What the parsers tell the flow tracker about each packet. These records are not features, and are not published."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SHAPE_PAYLOAD_COUNT = 4  # payloads in each direction of a conversation whose shape is measured
SHAPE_SAMPLE_BYTES = 64  # bytes at the start of a payload that are measured

# A field that does not apply to a packet is 0. Each hash is a nonzero 64-bit value.
DETAILS_DTYPE = np.dtype(
    [
        # DNS: the lower-case question name without a leading IPv4 address, and its registered domain.
        # HTTP request: the path, and the Host header.
        ("name_hash", "i8"),
        ("parent_hash", "i8"),
        # A login attempt whose password is in clear text or Base64: the password. The hash never leaves the sensor.
        ("credential_hash", "i8"),
        # Neighbour solicitation or advertisement: the target address, as the two words of a packet record's address.
        ("nd_target", "i8", 2),
        # Neighbour discovery: the link-layer address option, or else the frame's source. ARP: the frame's source.
        ("link_mac", "i8"),
        ("payload_length", "i4"),  # TCP or UDP payload on the wire; for ICMP and later fragments, the IP payload
        ("payload_signature", "u2"),  # nonzero if the payload's shape was measured
        ("payload_entropy", "u1"),  # 0 to 100, as a percentage of the maximum for the sample's length
        ("payload_printable", "u1"),  # percentage of printable ASCII
        # A fragment after the first: the ports of the first fragment, if that was captured.
        ("fragment_source_port", "u2"),
        ("fragment_destination_port", "u2"),
        # An ICMP error: the destination port and the protocol of the packet that it quotes.
        ("quoted_port", "u2"),
        ("quoted_protocol", "u1"),
        ("vlan_id", "u2"),
        ("sender_role", "u1"),  # SenderRole
        ("is_retransmission", "u1"),  # a TCP segment whose bytes were already seen
        ("reject_reason", "u1"),  # RejectReason
    ],
    align=True,
)

PacketDetails = NDArray[Any]
