"""The site's devices. A device is identified by its MAC address where that is its own, and otherwise by IP address."""

import itertools
import math
from dataclasses import dataclass

import msgspec

from wire.messages.inventory import MAX_ADDRESSES, MAX_DEVICES, MAX_NAMES

# An address that was used this recently is still in use.
ADDRESS_ACTIVITY_SECONDS = 10

_EVICTION_INTERVAL_SECONDS = 60
_MAX_IDLE_SECONDS = 30 * 86400  # before a device may be evicted from a full table


class DeviceRecord(msgspec.Struct, eq=False):
    """Times are Unix seconds by the sensor's clock. `learning_start` is by the baseline's clock."""

    id: str
    first_seen: float
    last_seen: float
    learning_start: float
    mac: int = 0  # as a little-endian integer; 0 if unknown
    addresses: list[str] = []  # the latest last
    names: list[str] = []
    leased_address: str | None = None
    has_clean_traffic: bool = False  # An operator's clean traffic ends the learning period.


@dataclass(slots=True)
class _Binding:
    device: DeviceRecord
    last_clock: float = -math.inf


def format_mac(mac: int) -> str:
    return mac.to_bytes(8, "little")[:6].hex(":")


def _is_exclusive(address: str) -> bool:
    """Return whether a host normally has one such address at a time, unlike IPv6 and link-local addresses."""
    return ":" not in address and not address.startswith("169.254.")


class DeviceTable:
    def __init__(self) -> None:
        self.devices: dict[str, DeviceRecord] = {}
        self.shared_macs: set[int] = set()  # of routers, and of anything else that sends for several IPv4 addresses
        self.changed_ids: set[str] = set()  # since the last save, including those of evicted devices
        self.new_devices: list[DeviceRecord] = []  # until the caller clears it
        self.clock = self.time = 0.0  # of the current observation
        self._seen_ids: set[str] = set()
        self._device_by_mac: dict[int, DeviceRecord] = {}
        self._bindings: dict[str, _Binding] = {}
        self._next_eviction_clock = 0.0

    def insert_device(self, device: DeviceRecord) -> None:
        self.devices[device.id] = device
        self._bindings |= {address: _Binding(device) for address in device.addresses}
        if device.mac:
            self._device_by_mac[device.mac] = device

    def find_by_address(self, address: str) -> DeviceRecord | None:
        return binding.device if (binding := self._bindings.get(address)) else None

    def find_by_mac(self, mac: int) -> DeviceRecord | None:
        return self._device_by_mac.get(mac)

    def mark_shared(self, mac: int) -> None:
        if mac and len(self.shared_macs) < MAX_DEVICES:
            self.shared_macs.add(mac)

    def record_mac(self, mac: int) -> DeviceRecord | None:
        """Record a frame without a source address. Return its device, or None if the table is full."""
        if device := self._device_by_mac.get(mac) or self._create_device(format_mac(mac), mac):
            device.last_seen = self.time
            self._seen_ids.add(device.id)
        return device

    def record_source(self, address: str, mac: int, is_arp: bool) -> DeviceRecord | None:
        """Record a packet from `address`, with `mac` 0 if it was routed. Return its device, or None if full."""
        binding = self._bindings.get(address)
        if binding and mac in (0, binding.device.mac) and binding.device.addresses[-1] == address:
            device: DeviceRecord | None = binding.device
        else:
            device = self._identify_source(address, mac, is_arp)
        if device:
            device.last_seen, self._bindings[address].last_clock = self.time, self.clock
            self._seen_ids.add(device.id)
        return device

    def record_lease(self, address: str, mac: int) -> None:
        owner = self.find_by_address(address)
        if owner and not owner.mac and mac not in self._device_by_mac:
            self._assign_mac(owner, mac)
        if device := self._device_by_mac.get(mac) or self._create_device(address, mac):
            self._bind_address(device, address)
            if device.leased_address != address:
                device.leased_address = address
                self.changed_ids.add(device.id)

    def add_name(self, device: DeviceRecord | None, name: str) -> None:
        if device and name and name not in device.names:
            # Some devices announce random names, which must not cause a write each.
            if len(device.names) < MAX_NAMES:
                self.changed_ids.add(device.id)
            device.names = [*device.names, name][-MAX_NAMES:]

    def mark_seen_as_changed(self) -> None:
        """Include in the next save the devices of which only `last_seen` has changed."""
        self.changed_ids |= self._seen_ids
        self._seen_ids = set()

    def set_clean_devices(self, clean: DeviceTable, clock: float) -> dict[str, str]:
        """Set `has_clean_traffic` on exactly the devices of `clean`, adding any missing. Return their ids here."""
        id_by_clean_id = {}
        for device in clean.devices.values():
            by_address = (self.find_by_address(address) for address in reversed(device.addresses))
            # An address of the clean period may since have been leased to another device.
            matches = (other for other in by_address if other and not (other.mac and device.mac))
            if (match := self.find_by_mac(device.mac) or next(matches, None)) is None:
                self.clock, self.time = clock, device.last_seen
                if (match := self._create_device(device.id.partition("#")[0], device.mac)) is None:
                    continue
                match.first_seen, match.names = device.first_seen, list(device.names)
                for address in device.addresses:
                    if address not in self._bindings:
                        self._bind_address(match, address)
            id_by_clean_id[device.id] = match.id
        for mac in clean.shared_macs:
            self.mark_shared(mac)
        clean_ids = set(id_by_clean_id.values())
        for device in self.devices.values():
            if device.has_clean_traffic != (device.id in clean_ids):
                device.has_clean_traffic = device.id in clean_ids
                self.changed_ids.add(device.id)
        return id_by_clean_id

    def _identify_source(self, address: str, mac: int, is_arp: bool) -> DeviceRecord | None:
        owner, mac_owner = self.find_by_address(address), self._device_by_mac.get(mac)
        is_exclusive = _is_exclusive(address)
        exclusive_addresses = [*filter(_is_exclusive, mac_owner.addresses)] if mac_owner and is_exclusive else []
        if is_exclusive and mac in self.shared_macs and (exclusive_addresses or not is_arp):
            mac, mac_owner = 0, None
        # Two IPv4 addresses in use at once behind one MAC address are two hosts.
        active_addresses = [other for other in exclusive_addresses if other != address and self._is_active(other)]
        is_concurrent = bool(mac_owner and active_addresses and not is_arp)
        if owner and owner is mac_owner:
            if is_concurrent and (latest := exclusive_addresses[-1]) in active_addresses:
                if latest != owner.leased_address:
                    self.mark_shared(mac)
                    self._unbind_address(latest)
            elif is_exclusive and exclusive_addresses[-1] != address:
                self._bind_address(owner, address)
            return owner
        if owner and not owner.mac and mac and not mac_owner:
            self._assign_mac(owner, mac)
        # An address in use keeps its device, so that spoofing does not transfer an identity.
        if owner and (not mac or owner.mac in (0, mac) or self._is_active(address)):
            return owner
        if is_concurrent:
            self.mark_shared(mac)
            mac, mac_owner = 0, None
        if device := mac_owner or self._create_device(address, mac):
            self._bind_address(device, address)
        return device

    def _is_active(self, address: str) -> bool:
        return self.clock - self._bindings[address].last_clock < ADDRESS_ACTIVITY_SECONDS

    def _assign_mac(self, device: DeviceRecord, mac: int) -> None:
        device.mac, self._device_by_mac[mac] = mac, device
        self.changed_ids.add(device.id)

    def _create_device(self, name: str, mac: int) -> DeviceRecord | None:
        """Return a new device. Its id is `name` if free, since conversations with a silent host use its address."""
        if len(self.devices) >= MAX_DEVICES:
            self._evict_devices()
        if len(self.devices) >= MAX_DEVICES:
            return None
        candidate_ids = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        device_id = next(candidate for candidate in candidate_ids if candidate not in self.devices)
        device = DeviceRecord(device_id, self.time, self.time, self.clock, mac)
        self.insert_device(device)
        self.changed_ids.add(device_id)
        if len(self.new_devices) < MAX_DEVICES:
            self.new_devices.append(device)
        return device

    def _bind_address(self, device: DeviceRecord, address: str) -> None:
        if device.addresses[-1:] == [address]:
            return
        if address in self._bindings:
            self._unbind_address(address)
        if len(device.addresses) >= MAX_ADDRESSES:
            self._unbind_address(min(device.addresses, key=lambda other: self._bindings[other].last_clock))
        device.addresses.append(address)
        self._bindings[address] = _Binding(device)
        self.changed_ids.add(device.id)

    def _unbind_address(self, address: str) -> None:
        device = self._bindings.pop(address).device
        device.addresses.remove(address)
        self.changed_ids.add(device.id)

    def _evict_devices(self) -> None:
        """Remove the newest of the devices that are long idle or were seen only briefly, such as spoofed sources."""
        if self.clock < self._next_eviction_clock:
            return
        self._next_eviction_clock = self.clock + _EVICTION_INTERVAL_SECONDS
        for device in [*filter(self._is_evictable, reversed(self.devices.values()))][: MAX_DEVICES // 4]:
            for address in list(device.addresses):
                self._unbind_address(address)
            self._device_by_mac.pop(device.mac, None)
            del self.devices[device.id]
            self._seen_ids.discard(device.id)
            self.changed_ids.add(device.id)

    def _is_evictable(self, device: DeviceRecord) -> bool:
        is_transient = device.last_seen - device.first_seen < ADDRESS_ACTIVITY_SECONDS
        max_idle_seconds = _EVICTION_INTERVAL_SECONDS if is_transient else _MAX_IDLE_SECONDS
        return self.time - device.last_seen > max_idle_seconds and not device.has_clean_traffic
