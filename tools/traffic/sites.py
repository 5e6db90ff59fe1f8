"""Generates a benign site's traffic from a seeded mix of activities."""

import random
from collections.abc import Callable

from tools.traffic import link
from tools.traffic.benign import (
    addressing,
    applications,
    discovery,
    industrial,
    infrastructure,
    media,
    name_resolution,
    operations,
    web,
)
from tools.traffic.builder import TrafficBuilder
from tools.traffic.capture import Capture

# Each activity, and the probability that a site has it.
type _ActivityTable = tuple[tuple[Callable[[TrafficBuilder], None], float], ...]

_BASIC_ACTIVITIES: _ActivityTable = (
    (applications.add_mqtt_fleet, 0.5),
    (applications.add_short_mqtt_sessions, 0.2),
    (applications.add_modbus_polling, 0.35),
    (applications.add_web_browsing, 0.35),
    (applications.add_http_polling, 0.25),
    (applications.add_bulk_transfer, 0.15),
    (applications.add_udp_tunnel, 0.1),
    (applications.add_ftp_transfers, 0.1),
    (applications.add_remote_logins, 0.2),
    (applications.add_udp_streams, 0.25),
    (applications.add_public_server_traffic, 0.1),
    (infrastructure.add_arp_traffic, 0.7),
    (infrastructure.add_dhcp_leases, 0.3),
    (infrastructure.add_router_failover, 0.15),
    (infrastructure.add_multipath_traffic, 0.1),
    (infrastructure.add_dns_and_ntp, 0.5),
    (infrastructure.add_dns_forwarding, 0.1),
    (infrastructure.add_service_discovery, 0.3),
    (infrastructure.add_pings, 0.3),
    (infrastructure.add_unreachable_server_retries, 0.3),
    (infrastructure.add_traceroute, 0.1),
)
_EXTENDED_ACTIVITIES: _ActivityTable = (
    (addressing.add_lease_changes, 0.15),
    (addressing.add_vrrp_failover, 0.1),
    (addressing.add_proxy_arp, 0.1),
    (addressing.add_ipv6_autoconfiguration, 0.2),
    (discovery.add_device_announcements, 0.2),
    (discovery.add_hub_setup, 0.1),
    (industrial.add_controller_polling, 0.15),
    (industrial.add_modbus_gateway_polling, 0.1),
    (industrial.add_controller_broadcasts, 0.1),
    (media.add_call_setup, 0.1),
    (media.add_peer_to_peer, 0.1),
    (media.add_one_way_video, 0.06),
    (media.add_quic_download, 0.08),
    (media.add_fragmented_datagrams, 0.07),
    (name_resolution.add_cdn_lookups, 0.15),
    (name_resolution.add_reputation_lookups, 0.1),
    (name_resolution.add_reverse_lookups, 0.1),
    (name_resolution.add_resolver_traffic, 0.06),
    (name_resolution.add_search_list_misses, 0.1),
    (name_resolution.add_duplicate_dns_responses, 0.1),
    (operations.add_monitoring, 0.1),
    (operations.add_scripted_ssh, 0.1),
    (operations.add_successful_logins, 0.15),
    (operations.add_cloud_retries, 0.1),
    (operations.add_encrypted_sessions, 0.3),
    (operations.add_busy_mqtt_publisher, 0.06),
    (web.add_search_queries, 0.2),
    (web.add_soap_requests, 0.1),
    (web.add_file_uploads, 0.1),
    (web.add_web_crawling, 0.1),
    (web.add_authenticated_polling, 0.1),
)
ACTIVITIES = {
    add_traffic.__name__.removeprefix("add_"): add_traffic
    for add_traffic, _ in _BASIC_ACTIVITIES + _EXTENDED_ACTIVITIES
}


def site(seed: int, seconds: float = 60, cooked: bool = False, extended: bool = False) -> Capture:
    """Return `seconds` of benign traffic, starting at time 0. Each activity is limited to a few thousand frames.

    `extended` adds the activities that resemble EXTENDED_ATTACKS, and gives some sites VLAN tags or a one-way mirror.
    """
    rng = random.Random(f"site {seed}")
    # Half of the captures start after the activities have begun.
    warmup_seconds = rng.uniform(0.1, 10) if rng.random() < 0.5 else 0
    builder = TrafficBuilder(rng, warmup_seconds + seconds)
    table = _BASIC_ACTIVITIES
    if extended:
        builder.profile_seed = rng.getrandbits(64)
        # Halving the basic activities keeps the frame count near that of a basic site.
        table = (*((add_traffic, probability / 2) for add_traffic, probability in table), *_EXTENDED_ACTIVITIES)
    activities = [add_traffic for add_traffic, probability in table if builder.sample_bernoulli(probability)]
    for add_traffic in activities or [applications.add_mqtt_fleet]:
        add_traffic(builder)
    loss_rate = 0.01 * builder.sample_bernoulli(0.2)
    capture = Capture.from_frames(
        (frame for frame in builder.frames if not builder.sample_bernoulli(loss_rate)), cooked
    )
    if extended and builder.sample_bernoulli(0.12):
        capture = link.keep_one_direction(capture, keeps_initiator=builder.sample_bernoulli(0.6))
    if extended and builder.sample_bernoulli(0.12):
        capture = link.add_vlan_tags(capture, rng)
    return capture.shift_time(-warmup_seconds).slice_time(0, seconds)


def activity(name: str, seconds: float = 60, seed: int = 0) -> Capture:
    """Return at most `seconds` of the benign activity `name` alone. Raises ValueError if it is not in ACTIVITIES."""
    if name not in ACTIVITIES:
        raise ValueError(f'There is no activity "{name}". Choose from: {", ".join(ACTIVITIES)}.')
    rng = random.Random(f"{name} {seed}")
    builder = TrafficBuilder(rng, seconds, profile_seed=rng.getrandbits(64))
    ACTIVITIES[name](builder)
    return Capture.from_frames(builder.frames).slice_time(0, seconds)
