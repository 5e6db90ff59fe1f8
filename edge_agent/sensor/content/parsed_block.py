"""The arguments that the content kernels share."""

from typing import NamedTuple

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.details import PacketDetails
from models.arrays import AnyArray, FloatArray
from wire.messages.packets import PacketRecords


class ParsedBlock(NamedTuple):
    """Each message refers to bytes of `data`, and to one row of the last three arrays."""

    data: ByteArray
    messages: AnyArray
    features: FloatArray
    packets: PacketRecords
    details: PacketDetails
