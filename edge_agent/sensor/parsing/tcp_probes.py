"""Classifies the TCP headers that scanners and fingerprinting tools send."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import TcpProbe
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u16, read_u32
from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_RST, TCP_SYN, TCP_URG
from models.kernels.decorators import compile_inline

_FLAGS, _URGENT_POINTER, _OPTIONS = 12, 18, 20
_CONTROL_FLAGS, _RESERVED_FLAGS = 0x3F, 0xE00
_END_OPTION, _NO_OPERATION, _MSS, _WINDOW_SCALE, _TIMESTAMPS = 0, 1, 2, 3, 8
_TIMESTAMPS_BYTES, _OPTION_VALUE = 10, 2
_USUAL_HEADER_BYTES = 32  # with timestamps alone


@compile_inline
def _has_odd_options(data: ByteArray, offset: int, end: int, is_syn: bool) -> bool:
    while offset + _OPTION_VALUE <= end and read_u8(data, offset) != _END_OPTION:
        kind = read_u8(data, offset)
        if not is_syn and kind in (_MSS, _WINDOW_SCALE):
            return True
        if is_syn and kind == _TIMESTAMPS and offset + _TIMESTAMPS_BYTES <= end:
            return read_u32(data, offset + _OPTION_VALUE) == 0xFFFFFFFF
        offset += 1 if kind == _NO_OPERATION else max(read_u8(data, offset + 1), _OPTION_VALUE)
    return False


@compile_inline
def classify_tcp_probe(data: ByteArray, offset: int, end: int, header_length: int) -> int:
    """Return the TcpProbe of the header at `offset`, whose first 20 bytes are readable."""
    flags = read_u16(data, offset + _FLAGS)
    if not flags & (TCP_SYN | TCP_RST | TCP_ACK):
        return TcpProbe.NO_ACK.value if flags & _CONTROL_FLAGS else TcpProbe.NO_FLAGS.value
    if flags & TCP_SYN and flags & (TCP_FIN | TCP_RST):
        return TcpProbe.CONFLICTING_FLAGS.value
    is_syn = flags & (TCP_SYN | TCP_ACK) == TCP_SYN
    if is_syn and (flags & (_RESERVED_FLAGS | TCP_URG) or read_u16(data, offset + _URGENT_POINTER)):
        return TcpProbe.UNUSED_FIELD.value
    is_long_ack = flags & _CONTROL_FLAGS == TCP_ACK and header_length > _USUAL_HEADER_BYTES
    if (is_syn or is_long_ack) and _has_odd_options(data, offset + _OPTIONS, min(end, offset + header_length), is_syn):
        return TcpProbe.ODD_OPTIONS.value
    return TcpProbe.NONE.value
