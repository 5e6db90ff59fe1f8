"""SNMP and SSDP messages."""

from tools.traffic.builder import TrafficBuilder


def build_snmp_exchange(request_id: int, value_bytes: int) -> tuple[bytes, bytes]:
    """Return an SNMPv2c request for sysDescr, and a response with a value of `value_bytes`."""

    def build_message(pdu_tag: int, value: bytes) -> bytes:
        bindings = _encode_ber(0x30, _encode_ber(0x30, bytes.fromhex("06082b06010201010100") + value))
        pdu = _encode_ber(2, (0x1000 + request_id % 0x6000).to_bytes(2)) + b"\x02\x01\x00" * 2 + bindings
        return _encode_ber(0x30, b"\x02\x01\x01\x04\x06public" + _encode_ber(pdu_tag, pdu))

    return build_message(0xA0, b"\x05\x00"), build_message(0xA2, _encode_ber(4, b"d" * value_bytes))


def build_ssdp_message(builder: TrafficBuilder, start_line: str) -> bytes:
    service = f"urn:schemas-upnp-org:service:{builder.sample_word(5, 20)}:1"
    if start_line.startswith("M-SEARCH"):
        fields = 'HOST: 239.255.255.250:1900\r\nMAN: "ssdp:discover"\r\nMX: 2'
    else:
        fields = (
            "CACHE-CONTROL: max-age=1800\r\nLOCATION: http://192.0.2.1:49152/description.xml\r\n"
            f"SERVER: Linux/4.9 UPnP/1.0\r\nUSN: uuid:{builder.rng.randbytes(16).hex()}::{service}"
        )
    return f"{start_line}\r\n{fields}\r\nST: {service}\r\n\r\n".encode()


def _encode_ber(tag: int, content: bytes) -> bytes:
    length = bytes([len(content)]) if len(content) < 128 else b"\x82" + len(content).to_bytes(2)
    return bytes([tag]) + length + content
