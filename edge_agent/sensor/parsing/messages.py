"""The payloads that the packet parsers pass to content analysis."""

import numpy as np

MESSAGE_DTYPE = np.dtype(
    [
        ("row", "i8"),
        ("start", "i8"),
        ("end", "i8"),  # of the captured bytes
        ("key", "i8"),  # of the conversation
        ("seq", "i8"),  # TCP sequence number of the byte at `start`
        ("protocol", "u1"),  # AppProtocol
        ("role", "u1"),  # SenderRole
        ("is_tcp", "u1"),
        ("is_first", "u1"),  # the conversation's first payload
        ("is_two_way", "u1"),  # the other direction has had a payload
    ],
    align=True,
)
