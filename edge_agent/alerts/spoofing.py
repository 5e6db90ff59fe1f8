"""Attributes an MITM incident. The source addresses of its packets are those of its victims, or of relayed servers."""

from collections import Counter
from collections.abc import Collection
from itertools import compress
from socket import IPPROTO_ICMPV6
from typing import NamedTuple

from msgspec.structs import replace

from edge_agent.alerts.host_group import get_mac_keys
from edge_agent.packet_filter import RowMask
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.protocols import ARP_REQUEST
from wire.messages.alerts import MAX_LISTED_ADDRESSES, Alert, identifies_spoofer
from wire.messages.packets import ETHER_TYPE_ARP, PacketRecords, format_address

MAX_CLAIMS = 4096
MAX_AGE_NS = 3600 * 10**9

_MAX_BATCH_ROWS = 1024  # ARP rows; the rest of an ARP flood is ignored


class _Claim(NamedTuple):
    time_ns: int
    has_asked: bool  # An ordinary request was broadcast from this address.


class ArpTable:
    """Records which MAC addresses have sent ARP packets for each IP address. The least recently used is evicted."""

    def __init__(self) -> None:
        self._claims: dict[tuple[bytes, int], _Claim] = {}  # by IP and MAC address

    def add_rows(self, row_batch: RowBatch) -> None:
        (indices,) = (row_batch.packets["ether_type"] == ETHER_TYPE_ARP).nonzero()
        if not len(indices):
            return
        rows = row_batch.select_rows(indices[:_MAX_BATCH_ROWS])
        keys = list(zip(_list_sources(rows.packets), get_mac_keys(rows.packets).tolist(), strict=True))
        asking_keys = set(compress(keys, _match_ordinary_requests(rows).tolist()))
        # A few hosts send most ARP packets, so only each one's last time is visited.
        for key, time_ns in dict(zip(keys, rows.packets["time"].tolist(), strict=True)).items():
            previous = self._claims.pop(key, None)
            if any(key[0][12:]):  # An address probe has no sender.
                self._claims[key] = _Claim(time_ns, key in asking_keys or bool(previous and previous.has_asked))
            if len(self._claims) > MAX_CLAIMS:
                del self._claims[next(iter(self._claims))]

    def split_claims(self, mac: int, forged: Collection[bytes], time_ns: int) -> tuple[bytes | None, list[bytes]]:
        """Return the own address of `mac` if it is beyond doubt, and the addresses that `mac` has taken from others.

        Its own is the only one that no other MAC address has used, that it has asked from, and that is not `forged`.
        """
        claims = {key: claim for key, claim in self._claims.items() if abs(time_ns - claim.time_ns) <= MAX_AGE_NS}
        contested = {address for address, other_mac in claims if other_mac != mac}
        claimed = [address for address, other_mac in claims if other_mac == mac]
        own = [item for item in claimed if claims[item, mac].has_asked and item not in contested and item not in forged]
        if len(own) == 1 and (forged or len(claimed) > 1):
            return own[0], [address for address in claimed if address != own[0]]
        return None, [address for address in claimed if address in contested]


def attribute_spoofing(alert: Alert, sample: RowBatch, arp_table: ArpTable) -> Alert:
    """Return `alert` with the impersonated addresses, and as its source the attacker's own address or none."""
    details, packets = alert.blockhfl, sample.packets
    mac = int.from_bytes(bytes.fromhex((details.source_mac or "").replace(":", "")), "little")
    is_resolution = (packets["ether_type"] == ETHER_TYPE_ARP) | (packets["protocol"] == IPPROTO_ICMPV6)
    is_resolution &= (get_mac_keys(packets) == mac) & packets["source"].any(axis=1)
    # The attacker's own requests are flagged too, and count as forged only if it has forged nothing else.
    is_forged = is_resolution & ~_match_ordinary_requests(sample)
    forged_counts = Counter(_list_sources(packets[is_forged if is_forged.any() else is_resolution]))
    own, taken = None, list[bytes]()
    if mac and identifies_spoofer(alert.src_port):
        own, taken = arp_table.split_claims(mac, forged_counts, int(packets["time"][-1]))
    impersonated = dict.fromkeys([*(address for address, _ in forged_counts.most_common()), *taken])
    addresses = tuple(map(format_address, impersonated))
    # A forged DNS response has the server's address. The sources of other flagged packets may only have been relayed.
    if not (addresses or identifies_spoofer(alert.src_port)):
        addresses = tuple(item.address for item in details.top_sources)
    details = replace(details, impersonated=addresses[:MAX_LISTED_ADDRESSES])
    return replace(alert, src_ip=format_address(own) if own else None, blockhfl=details)


def _match_ordinary_requests(rows: RowBatch) -> RowMask:
    """Return a mask of the broadcast ARP requests that are not gratuitous."""
    is_request: RowMask = (rows.get_column("arp.opcode") == ARP_REQUEST) & (rows.get_column("eth.dst.ig") != 0)
    is_request &= (rows.packets["source"] != rows.packets["destination"]).any(axis=1)
    return is_request


def _list_sources(packets: PacketRecords) -> list[bytes]:
    sources: list[bytes] = packets["source"].view("V16")[:, 0].tolist()
    return sources
