"""The fleet's members, as stored in the owner's `fleet.toml`."""

from collections.abc import Callable
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from chain.keys import AddressField
from chain.records.roster import Anchor
from fog_gateway.membership.directory import DeviceRole, MemberDirectory
from models.privacy.budget import PrivacyBudget
from tools.errors import RunError
from tools.fleet.addresses import HostPort, parse_ip_address
from wire.settings.sections import NAME_PATTERN, NodeName, SettingsSection

DEFAULT_GATEWAY_PORT = 7443
DEFAULT_BROKER_PORT = 8883
DEFAULT_HTTP_PORT = 7480  # Kubo uses 8080.

_RESERVED_NAMES = ("gateway", "owner")  # A site authority with one of these names could issue other nodes' identities.


def validate_member_name(name: str) -> str:
    if not NAME_PATTERN.match(name):
        raise RunError(f"{name[:60]!r} is not a name. Use up to 40 lower-case letters, digits and hyphens.")
    if name in _RESERVED_NAMES:
        raise RunError(f"The name {name} is reserved for certificates. Choose another.")
    return name


class InventorySite(SettingsSection, frozen=True, kw_only=True):
    """A gateway and its addresses, each `host:port`."""

    name: NodeName
    dial: str  # for other gateways
    listen: str
    lan: str  # for its agents
    http: str  # the API's listen address
    broker: str | None = None  # A witness has none.

    @classmethod
    def from_string(cls, text: str, is_witness: bool = False) -> InventorySite:
        """Parse `NAME=ADDRESS[,KEY=ADDRESS...]`. Raises RunError if `text` is invalid."""
        (name, address), *option_pairs = (item.partition("=")[::2] for item in text.split(","))
        options, valid_keys = (
            dict(option_pairs),
            ("listen", "http") if is_witness else ("listen", "http", "lan", "broker"),
        )
        if not address or not options.keys() <= set(valid_keys):
            usage = "".join(f"[,{key}=ADDRESS]" for key in valid_keys)
            raise RunError(f"Cannot read {text[:80]!r}. Write it as NAME=ADDRESS{usage}.")
        dial = HostPort.from_string(address, DEFAULT_GATEWAY_PORT).require_connectable()
        listen = HostPort.from_string(options.get("listen", dial.host if dial.is_loopback else "::"), dial.port)
        lan = HostPort.from_string(options["lan"], listen.port).require_connectable() if "lan" in options else dial
        broker = None
        if not is_witness:
            broker = str(
                HostPort.from_string(options.get("broker", lan.host), DEFAULT_BROKER_PORT).require_connectable()
            )
        default_http_host = dial.host if dial.is_loopback and parse_ip_address(dial.host) else "127.0.0.1"
        http = HostPort.from_string(options.get("http", default_http_host), DEFAULT_HTTP_PORT)
        if not parse_ip_address(http.host):
            raise RunError(f"http= takes an IP address, such as [::]:{DEFAULT_HTTP_PORT}, not a name.")
        validate_member_name(name)
        return cls(name=name, dial=str(dial), listen=str(listen), lan=str(lan), http=str(http), broker=broker)


class InventoryDevice(SettingsSection, frozen=True, kw_only=True):
    name: NodeName
    role: DeviceRole
    site: NodeName
    ip: tuple[str, ...] = ()
    sensors: tuple[NodeName, ...] = ()  # agents only; empty means all sensors
    interface: str | None = None  # sensors only


class FleetInventory(SettingsSection, frozen=True, kw_only=True):
    """Member names are unique across sites, since a broker identifies a client by name alone."""

    version: Literal[1]
    chain: str
    store: str
    anchor: Anchor | None = None  # once the contract is deployed
    accounts: dict[NodeName, AddressField] = field(default_factory=dict)  # by site
    sites: tuple[InventorySite, ...] = ()
    devices: tuple[InventoryDevice, ...] = ()  # including revoked devices
    keys: dict[NodeName, bytes] = field(default_factory=dict)  # each device's public key
    revoked: tuple[NodeName, ...] = ()
    former_accounts: dict[NodeName, AddressField] = field(default_factory=dict)  # of revoked sites
    privacy: PrivacyBudget | None = None  # `training.privacy` in each new agent's kit

    def __post_init__(self) -> None:
        if missing_keys := {device.name for device in self.devices} - self.keys.keys():
            raise ValueError(f"`keys` is missing the device {min(missing_keys)}, which only blockhfl enroll can add")

    def get_site(self, name: str) -> InventorySite:
        for site in self.sites:
            if site.name == name:
                return site
        raise RunError(f"There is no site {name[:60]!r}. Choose from: {', '.join(self.accounts)}.")

    def get_active_devices(self, site: InventorySite) -> list[InventoryDevice]:
        return [device for device in self.devices if device.site == site.name and device.name not in self.revoked]

    def is_enrolled(self, member: InventorySite | InventoryDevice) -> bool:
        """Return whether `member` is enrolled. Raises RunError if its name is revoked or has other settings."""
        if member.name in self.revoked:
            raise RunError(f"{member.name} is revoked, and its name is never used again. Choose another.")
        members: list[InventorySite | InventoryDevice] = [*self.sites, *self.devices]
        if member not in members and any(other.name == member.name for other in members):
            raise RunError(f"The name {member.name} is taken, with other settings. Choose another.")
        return member in members

    def with_site(self, site: InventorySite) -> FleetInventory:
        if self.is_enrolled(site):
            return self
        if any(other.dial == site.dial for other in self.sites):
            raise RunError(f"Two gateways cannot both be at {site.dial}. Give {site.name} another address.")
        return replace(self, sites=(*self.sites, site))

    def with_device(self, device: InventoryDevice, get_public_key: Callable[[], bytes]) -> FleetInventory:
        if self.get_site(device.site).broker is None:
            raise RunError(f"{device.site} is a witness, which has no devices. Name another site.")
        if self.is_enrolled(device):
            return self
        return replace(self, devices=(*self.devices, device), keys={**self.keys, device.name: get_public_key()})

    def merge_member_directory(self, member_directory: MemberDirectory) -> FleetInventory:
        """Return a copy with the devices and revocations of `member_directory`. Raises RunError for a conflict."""
        known_names = {*self.accounts, *self.revoked, *member_directory.revoked}
        unknown_gateways = [peer.name for peer in member_directory.gateways if peer.name not in known_names]
        rekeyed_devices = [
            entry.name for entry in member_directory.devices if self.keys.get(entry.name, entry.key) != entry.key
        ]
        if unknown_gateways or rekeyed_devices:
            raise RunError(
                f"The gateways' member {min(unknown_gateways or rekeyed_devices)} is missing from fleet.toml, or has "
                "another key there. Restore the newest backup of the owner directory, and repeat the command."
            )
        new_entries = [entry for entry in member_directory.devices if entry.name not in self.keys]
        devices = (
            InventoryDevice(name=entry.name, role=entry.role, site=entry.site, sensors=entry.sensors)
            for entry in new_entries
        )
        keys = {**self.keys, **{entry.name: entry.key for entry in new_entries}}
        fleet = replace(self, devices=(*self.devices, *devices), keys=keys)
        for name in member_directory.revoked:
            if name in fleet.accounts:
                fleet = fleet.without_member(name)
        # A newly merged device is revoked too if its site is already revoked.
        revoked_names = [
            *member_directory.revoked,
            *(entry.name for entry in new_entries if entry.site in fleet.revoked),
        ]
        return replace(fleet, revoked=tuple(dict.fromkeys([*fleet.revoked, *revoked_names])))

    def without_member(self, name: str) -> FleetInventory:
        """Return a copy with `name` revoked. Revoking a site revokes its devices, whose certificates it issues."""
        if name in self.revoked:
            return self
        if any(device.name == name for device in self.devices):
            return replace(self, revoked=(*self.revoked, name))
        if name not in self.accounts:
            raise RunError(f"No site or device is named {name[:60]!r}. fleet.toml lists the members.")
        if len(self.sites) == 1:
            raise RunError(f"{name} is the last gateway. Enroll another first.")
        site = self.get_site(name)
        return replace(
            self,
            sites=tuple(other for other in self.sites if other != site),
            accounts={other: account for other, account in self.accounts.items() if other != name},
            revoked=(*self.revoked, name, *(device.name for device in self.get_active_devices(site))),
            former_accounts={**self.former_accounts, name: self.accounts[name]},
        )
