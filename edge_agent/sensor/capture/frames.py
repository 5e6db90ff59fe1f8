"""The batch of frames that a capture file or an interface passes to the extractor."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.arrays import AnyArray

ByteArray = NDArray[np.uint8]

# Values from tcpdump.org's link type registry.
LINKTYPE_NULL, LINKTYPE_ETHERNET, LINKTYPE_RAW, LINKTYPE_IPV4, LINKTYPE_IPV6 = 0, 1, 101, 228, 229
LINKTYPE_LINUX_SLL, LINKTYPE_LINUX_SLL2 = 113, 276
RAW_IP_LINK_TYPES = (LINKTYPE_NULL, LINKTYPE_RAW, LINKTYPE_IPV4, LINKTYPE_IPV6)
SUPPORTED_LINK_TYPES = (LINKTYPE_ETHERNET, LINKTYPE_LINUX_SLL, LINKTYPE_LINUX_SLL2, *RAW_IP_LINK_TYPES)


@dataclass(frozen=True, eq=False)
class FrameBatch:
    """Frame i is `data[offsets[i]:][:captured_lengths[i]]`. The other arrays hold one integer per frame."""

    data: ByteArray
    offsets: AnyArray
    captured_lengths: AnyArray
    wire_lengths: AnyArray
    timestamps_ns: AnyArray  # since the Unix epoch
    link_types: AnyArray

    def __len__(self) -> int:
        return len(self.offsets)
