"""Parses link-layer headers, VLAN tags, MPLS, PPPoE and ARP."""

from edge_agent.sensor.capture import frames
from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import RejectReason
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import copy_bytes, read_little_endian, read_u8, read_u16, read_u32
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.protocols import ARP_REQUEST, IPV4_ADDRESS_BYTES, IPV6_ADDRESS_BYTES, MAC_BYTES
from models.kernels.decorators import compile_inline
from wire.messages.packets import ETHER_TYPE_ARP

ETHERTYPE_IPV4, ETHERTYPE_IPV6 = 0x0800, 0x86DD

_VLAN_ETHERTYPES = (0x8100, 0x88A8, 0x9100)
_VLAN_ID_MASK = 0xFFF
_MPLS_ETHERTYPES, _MPLS_BOTTOM_OF_STACK, _MAX_MPLS_LABELS = (0x8847, 0x8848), 0x100, 8
_PPPOE_SESSION, _PPP_IP_PROTOCOLS = 0x8864, (0x0021, 0x0057)
_MIN_ETHERTYPE = 0x0600  # a lower value is an IEEE 802.3 length
_SNAP_SAPS = 0xAAAA
_BROADCAST, _MULTICAST, _OUTGOING = 1, 2, 4  # packet types in a Linux cooked header

# Field offsets and length of each header.
_ETHERNET_SOURCE, _ETHERNET_TYPE, _ETHERNET_BYTES = 6, 12, 14
_SLL_ADDRESS_LENGTH, _SLL_ADDRESS, _SLL_PROTOCOL, _SLL_BYTES = 4, 6, 14, 16
_SLL2_PACKET_TYPE, _SLL2_ADDRESS_LENGTH, _SLL2_ADDRESS, _SLL2_BYTES = 10, 11, 12, 20
_NULL_BYTES = _MPLS_BYTES = 4
_PPP_PROTOCOL, _PPPOE_BYTES = 6, 8
_VLAN_TYPE, _VLAN_BYTES = 2, 4
_SNAP_OUI_LOW, _SNAP_TYPE, _SNAP_BYTES = 4, 6, 8
_ARP_PROTOCOL, _ARP_HARDWARE_LENGTH, _ARP_PROTOCOL_LENGTH, _ARP_OPCODE, _ARP_BYTES = 2, 4, 5, 6, 8


@compile_inline
def store_address(data: ByteArray, offset: int, address_length: int, address: ByteArray) -> None:
    """Copy an IP address to the 16-byte array `address`. An IPv4 address is stored in IPv4-mapped form."""
    if address_length == IPV4_ADDRESS_BYTES:
        address[10] = address[11] = 0xFF
    copy_bytes(data, offset, address_length, address, IPV6_ADDRESS_BYTES - address_length)


@compile_inline
def _infer_ip_ether_type(data: ByteArray, offset: int, end: int) -> int:
    version = read_u8(data, offset) >> 4 if offset < end else 0
    return ETHERTYPE_IPV4 if version == 4 else ETHERTYPE_IPV6 if version == 6 else 0


@compile_inline
def _skip_mpls_labels(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the EtherType and offset of the IP packet below a label stack. The EtherType is 0 if there is none."""
    for _ in range(min(_MAX_MPLS_LABELS, (end - offset) // _MPLS_BYTES)):
        offset += _MPLS_BYTES
        if read_u16(data, offset - 2) & _MPLS_BOTTOM_OF_STACK:
            return _infer_ip_ether_type(data, offset, end), offset
    return 0, offset


@compile_inline
def parse_link_header(
    data: ByteArray,
    offset: int,
    end: int,
    link_type: int,
    row: FieldRow,
    packet: StructuredRecord,
    details: StructuredRecord,
) -> tuple[int, int]:
    """Return the EtherType of the frame's payload, or 0 if it is unknown, and the payload's offset."""
    ether_type, mac_offset, packet_type = 0, -1, 0
    if link_type == frames.LINKTYPE_ETHERNET and offset + _ETHERNET_BYTES <= end:
        row[COLUMNS.eth_dst_ig] = read_u8(data, offset) & 1
        mac_offset = offset + _ETHERNET_SOURCE
        ether_type, offset = read_u16(data, offset + _ETHERNET_TYPE), offset + _ETHERNET_BYTES
    elif link_type == frames.LINKTYPE_LINUX_SLL and offset + _SLL_BYTES <= end:
        packet_type = read_u16(data, offset)
        mac_offset = offset + _SLL_ADDRESS if read_u16(data, offset + _SLL_ADDRESS_LENGTH) == MAC_BYTES else -1
        ether_type, offset = read_u16(data, offset + _SLL_PROTOCOL), offset + _SLL_BYTES
    elif link_type == frames.LINKTYPE_LINUX_SLL2 and offset + _SLL2_BYTES <= end:
        packet_type = read_u8(data, offset + _SLL2_PACKET_TYPE)
        mac_offset = offset + _SLL2_ADDRESS if read_u8(data, offset + _SLL2_ADDRESS_LENGTH) == MAC_BYTES else -1
        ether_type, offset = read_u16(data, offset), offset + _SLL2_BYTES
    elif link_type in frames.RAW_IP_LINK_TYPES:
        offset += _NULL_BYTES if link_type == frames.LINKTYPE_NULL else 0
        ether_type = _infer_ip_ether_type(data, offset, end)
    else:
        details["reject_reason"] = RejectReason.TRUNCATED_LINK_HEADER.value
    if mac_offset >= 0:
        copy_bytes(data, mac_offset, MAC_BYTES, packet["source_mac"], 0)
        details["link_mac"] = read_little_endian(data, mac_offset, MAC_BYTES)
    while ether_type in _VLAN_ETHERTYPES and offset + _VLAN_BYTES <= end:
        details["vlan_id"] = read_u16(data, offset) & _VLAN_ID_MASK
        ether_type, offset = read_u16(data, offset + _VLAN_TYPE), offset + _VLAN_BYTES
    if ether_type < _MIN_ETHERTYPE:
        is_snap = ether_type > 0 and offset + _SNAP_BYTES <= end and read_u16(data, offset) == _SNAP_SAPS
        has_ether_type = is_snap and read_u16(data, offset + _SNAP_OUI_LOW) == 0
        ether_type, offset = read_u16(data, offset + _SNAP_TYPE) if has_ether_type else 0, offset + _SNAP_BYTES
    if ether_type in _MPLS_ETHERTYPES:
        ether_type, offset = _skip_mpls_labels(data, offset, end)
    elif (
        ether_type == _PPPOE_SESSION
        and offset + _PPPOE_BYTES <= end
        and read_u16(data, offset + _PPP_PROTOCOL) in _PPP_IP_PROTOCOLS
    ):
        ether_type, offset = _infer_ip_ether_type(data, offset + _PPPOE_BYTES, end), offset + _PPPOE_BYTES
    # A cooked header omits the destination MAC. Outgoing ARP requests are usually broadcast, so count them as such.
    is_outgoing_arp = packet_type == _OUTGOING and ether_type == ETHER_TYPE_ARP and offset + _ARP_BYTES <= end
    is_outgoing_request = is_outgoing_arp and read_u16(data, offset + _ARP_OPCODE) == ARP_REQUEST
    if is_outgoing_request or packet_type in (_BROADCAST, _MULTICAST):
        row[COLUMNS.eth_dst_ig] = 1
    return ether_type, offset


@compile_inline
def parse_arp(data: ByteArray, offset: int, end: int, row: FieldRow, packet: StructuredRecord) -> bool:
    """Fill the ARP fields, and return whether the message has a sender and a target IPv4 address."""
    if offset + _ARP_BYTES > end:
        return False
    mac_length, ip_length = read_u8(data, offset + _ARP_HARDWARE_LENGTH), read_u8(data, offset + _ARP_PROTOCOL_LENGTH)
    row[COLUMNS.arp_hw_size] = mac_length
    row[COLUMNS.arp_opcode] = read_u16(data, offset + _ARP_OPCODE)
    is_ipv4 = read_u16(data, offset + _ARP_PROTOCOL) == ETHERTYPE_IPV4 and ip_length == IPV4_ADDRESS_BYTES
    sender_offset = offset + _ARP_BYTES
    target_offset = sender_offset + mac_length + ip_length
    if is_ipv4 and target_offset + mac_length + ip_length <= end:
        if mac_length == MAC_BYTES:
            copy_bytes(data, sender_offset, mac_length, packet["source_mac"], 0)
        store_address(data, sender_offset + mac_length, ip_length, packet["source"])
        store_address(data, target_offset + mac_length, ip_length, packet["destination"])
        row[COLUMNS.arp_gratuitous] = read_u32(data, sender_offset + mac_length) == read_u32(
            data, target_offset + mac_length
        )
        return True
    return False
