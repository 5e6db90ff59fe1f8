"""Benign DNS that resembles tunnels or spoofing."""

from tools.traffic import headers
from tools.traffic.builder import TrafficBuilder
from tools.traffic.protocols import dns, tls

_HOST_LABELS = (
    "www",
    "api",
    "cdn",
    "static",
    "img",
    "mail",
    "login",
    "time",
    "update",
    "telemetry",
    "eu-west-1",
    "edge",
)


def _sample_host_name(builder: TrafficBuilder, domain: str) -> str:
    return ".".join((*builder.rng.sample(_HOST_LABELS, builder.rng.randint(0, 3)), domain))


def add_cdn_lookups(builder: TrafficBuilder) -> None:
    """Add look-ups of long, generated host names. Clients repeat them, and connect to the hosts."""
    rng, hosts = builder.rng, builder.sample_host_pair(0.4)
    domains = [dns.sample_domain(builder) for _ in range(builder.sample_count(1, 8))]
    names = []
    for _ in range(builder.sample_count(3, 50)):
        token = rng.randbytes(builder.sample_count(4, 20)).hex()
        label = rng.choice(
            (
                token,
                f"r{rng.randint(1, 9)}---sn-{token[:8]}",
                f"{builder.sample_word(14, 14)}-ats.iot",
                f"{builder.sample_word(4, 12)}-prod-{token}.elb",
                f"{token}.{token[::-1][:16]}.metrics",
            )
        )
        names.append(f"{label}.{_sample_host_name(builder, rng.choice(domains))}")
    for time in builder.generate_times(builder.sample_log_uniform(0.05, 20), 120):
        name = rng.choice(names)
        for record_type in (dns.A, dns.AAAA, dns.HTTPS)[: rng.randint(1, 3)]:
            dns.add_lookup(builder, time, hosts, name, record_type)
        if builder.sample_bernoulli(0.2):
            connection = builder.open_connection(
                time + 0.1, hosts[0], builder.sample_remote_host(hosts[0].is_ipv6), 443
            )
            tls.add_handshake(connection, name)


def add_reputation_lookups(builder: TrafficBuilder) -> None:
    """Add antivirus look-ups of file hashes, or a mail server's blocklist and policy look-ups."""
    rng, hosts, domain = builder.rng, builder.sample_host_pair(0.3), dns.sample_domain(builder)
    is_antivirus, digest_bytes = builder.sample_bernoulli(0.5), rng.choice((16, 16, 20))
    record_type = rng.choice((dns.A, dns.A, dns.TXT))
    for time in builder.generate_times(
        builder.sample_log_uniform(0.3, 60), builder.sample_count(3, 30 if is_antivirus else 150)
    ):
        if is_antivirus:
            name = f"{rng.randbytes(digest_bytes).hex()}.hash.{domain}"
            dns.add_lookup(builder, time, hosts, name, record_type, builder.sample_bernoulli(0.4))
            continue
        dns.add_lookup(
            builder,
            time,
            hosts,
            ".".join(map(str, rng.randbytes(4))) + f".bl.{domain}",
            dns.A,
            builder.sample_bernoulli(0.1),
        )
        prefix, policy_type = rng.choice(
            (("", dns.MX), ("", dns.TXT), ("_dmarc.", dns.TXT), ("s1._domainkey.", dns.TXT))
        )
        dns.add_lookup(builder, time, hosts, prefix + dns.sample_domain(builder), policy_type)


def add_reverse_lookups(builder: TrafficBuilder) -> None:
    rng, hosts, ipv6_fraction = builder.rng, builder.sample_host_pair(0.3), builder.rng.choice((0, 0.3, 1))
    for time in builder.generate_times(builder.sample_log_uniform(0.01, 5), builder.sample_count(10, 300)):
        name = ".".join(map(str, rng.randbytes(4))) + ".in-addr.arpa"
        if builder.sample_bernoulli(ipv6_fraction):
            name = ".".join(rng.randbytes(12).hex() + "8bd01002") + ".ip6.arpa"
        dns.add_lookup(builder, time, hosts, name, dns.PTR, builder.sample_bernoulli(0.6))


def add_resolver_traffic(builder: TrafficBuilder) -> None:
    """Add a resolver that asks a few forwarders, or many authoritative servers, for up to 2,000 popular names."""
    rng, resolver = builder.rng, builder.allocate_local_host()
    servers = [builder.sample_remote_host() for _ in range(rng.choice((1, 2, 200)))]
    domains = [dns.sample_domain(builder) for _ in range(builder.sample_count(30, 1000))]
    for time in builder.generate_times(builder.sample_log_uniform(0.002, 0.5), builder.sample_count(100, 2000)):
        name = _sample_host_name(builder, domains[builder.sample_count(1, len(domains)) - 1])
        record_type = rng.choice((*[dns.A] * 6, dns.AAAA, dns.AAAA, dns.HTTPS, dns.NS, dns.MX, dns.TXT, dns.SRV))
        dns.add_lookup(
            builder, time, (resolver, rng.choice(servers)), name, record_type, builder.sample_bernoulli(0.93)
        )


def add_search_list_misses(builder: TrafficBuilder) -> None:
    """Add names that fail under each search suffix first, and a browser's random interception probes."""
    hosts, domain = builder.sample_host_pair(0.1), dns.sample_domain(builder)
    suffixes = (f"default.svc.cluster.{domain}", f"corp.{domain}", "lan")[builder.rng.randrange(3) :]
    names = [_sample_host_name(builder, dns.sample_domain(builder)) for _ in range(builder.sample_count(1, 25))]
    names += ["wpad", "_ldap._tcp.dc._msdcs", *(builder.sample_word(7, 15) for _ in range(3))]
    for time in builder.generate_times(builder.sample_log_uniform(0.1, 20), 80):
        name = builder.rng.choice(names)
        for index, suffix in enumerate(suffixes):
            dns.add_lookup(builder, time + index * 0.03, hosts, f"{name}.{suffix}", exists=False)
        dns.add_lookup(builder, time + 0.1, hosts, name, exists=name.endswith(("example", "test")))


def add_duplicate_dns_responses(builder: TrafficBuilder) -> None:
    """Add duplicated and late responses, and retransmitted queries whose two responses may differ."""
    rng, (client, resolver) = builder.rng, builder.sample_host_pair(0.6)
    for time in builder.generate_times(builder.sample_log_uniform(0.2, 10), builder.sample_count(5, 80)):
        name, query_id, ports = (
            _sample_host_name(builder, dns.sample_domain(builder)),
            rng.getrandbits(16),
            (builder.allocate_port(), 53),
        )
        records = [dns.sample_record(builder, dns.A) for _ in range(rng.randint(1, 3))]
        query, response = dns.build_exchange(query_id, name, dns.A, records)
        builder.add_datagram(time, client, resolver, ports, query)
        delay_seconds, second_response = builder.sample_log_uniform(0.005, 0.2), response
        if builder.sample_bernoulli(0.4):
            delay_seconds += rng.choice((1, 5, 12))
            builder.add_datagram(time + 1, client, resolver, ports, query)
            second_response = dns.build_exchange(query_id, name, dns.A, records[::-1])[1]
        builder.add_datagram(time + delay_seconds, resolver, client, ports[::-1], response)
        if builder.sample_bernoulli(0.6):
            frame = headers.build_udp_frame(resolver, client, ports[::-1], second_response)
            duplicate_time = time + delay_seconds + builder.sample_log_uniform(0.0001, 1)
            builder.add_frame(duplicate_time, frame)
            builder.add_port_unreachable(duplicate_time + 0.001, client, resolver, frame)
