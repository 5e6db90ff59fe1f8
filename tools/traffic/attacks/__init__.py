"""Attack generators with randomized rates and variants. They only add frames to a Capture, and send nothing."""

import random
from dataclasses import replace

from tools.traffic import link
from tools.traffic.attacks.catalog import ATTACKS, EXTENDED_ATTACKS, AttackDefinition
from tools.traffic.builder import ATTACKER_ADDRESS, BROKER_ADDRESS, PLC_ADDRESS, SERVER_ADDRESS, TrafficBuilder
from tools.traffic.capture import Capture
from tools.traffic.headers import ROUTER_MAC, Host

# 203.0.113.0/24 and 2001:db8::/32, the documentation networks that stand for hosts beyond the router.
_REMOTE_PREFIXES = (bytes([203, 0, 113]), b"\x20\x01\x0d\xb8")


def attack(
    name: str,
    attacker: str = ATTACKER_ADDRESS,
    target: str = SERVER_ADDRESS,
    start: float = 0,
    seconds: float = 60,
    seed: int = 0,
    held_out_variant: bool = False,
) -> Capture:
    """Return at most `seconds` of the attack `name`. The attacker's frames have its label, and responses are normal.

    For a kind in EXTENDED_ATTACKS, `seed` also selects VLAN tags and one-way capture, and `held_out_variant` selects
    parameters that no seed gives without it. Raises ValueError if `name` is not in ATTACKS, the addresses do not suit
    the attack, or it has no held-out variant.
    """
    definition, hosts = _get_definition(name), [Host.from_address(attacker), Host.from_address(target)]
    if hosts[0].is_ipv6 != hosts[1].is_ipv6 or (hosts[0].is_ipv6 and definition.requires_ipv4):
        raise ValueError(
            f"{attacker} and {target} must be of one IP version, and IPv4 for an ARP attack or a protocol scan."
        )
    if held_out_variant and not definition.variant:
        raise ValueError(f'"{name}" has no held-out variant. Choose from: {", ".join(EXTENDED_ATTACKS)}.')
    rng, is_extended = random.Random(f"{name} {seed}"), name in EXTENDED_ATTACKS
    builder = TrafficBuilder(rng, seconds, definition.label, held_out_variant=held_out_variant)
    if is_extended:
        builder.profile_seed = rng.getrandbits(64)
        hosts = [replace(host, mac=ROUTER_MAC) if host.address.startswith(_REMOTE_PREFIXES) else host for host in hosts]
    is_tagged, is_one_way = (is_extended and builder.sample_bernoulli(0.12) for _ in range(2))
    definition.add_traffic(builder, *hosts)
    capture = Capture.from_frames(builder.frames).slice_time(0, seconds).shift_time(start)
    if is_one_way and not definition.is_on_link:
        capture = capture.filter_by_label(definition.label)
    return link.add_vlan_tags(capture, rng) if is_tagged else capture


def sample_endpoints(name: str, seed: int) -> tuple[str, str]:
    """Return an attacker and a target address that suit the attack `name`: IPv4 or IPv6, local or remote."""
    definition, rng = _get_definition(name), random.Random(f"endpoints {name} {seed}")
    is_remote = not definition.is_on_link and definition.label != "Malware" and rng.random() < 0.3
    if not definition.requires_ipv4 and rng.random() < 0.15:
        return "2001:db8::bad" if is_remote else "fd00::1:66", "fd00::1:3"
    attacker = f"203.0.113.{rng.randint(1, 254)}" if is_remote else ATTACKER_ADDRESS
    return attacker, rng.choice((SERVER_ADDRESS, SERVER_ADDRESS, BROKER_ADDRESS, PLC_ADDRESS))


def _get_definition(name: str) -> AttackDefinition:
    if name not in ATTACKS:
        raise ValueError(f'There is no attack "{name}". Choose from: {", ".join(ATTACKS)}.')
    return ATTACKS[name]
