"""Measures the API with a million generated incidents and 5,000 assets: `python -m tests.history_scale DIRECTORY`.

The database is built once in DIRECTORY. One bucket of incidents is stored as a gateway would, and then copied by SQL.
"""

import itertools
import random
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.host_index import BUCKET_SIZE
from fog_gateway.site.schemas import Evidence, Verdict
from fog_gateway.site.schemas.incidents import MAX_BULK_VERDICTS, Activity
from fog_gateway.site.status import GatewayStatus
from tests.support.site_api import (
    make_conversation_report,
    make_device_report,
    make_incident,
    make_round_record,
    serve_api,
    store_inventory,
)

INCIDENT_COUNT, ASSET_COUNT, SENSOR_COUNT, REPEAT_COUNT = 1_000_000, 5000, 20, 3
CLASSES = ("Scanning", "DDoS", "BruteForce", "MITM", "Injection", "Malware", "Unknown")
ADDRESSES = [f"10.0.{index // 250}.{index % 250 + 1}" for index in range(ASSET_COUNT)]
MACS = [f"02:00:00:00:{index >> 8:02x}:{index & 255:02x}" for index in range(ASSET_COUNT)]
# The server is the destination of every incident but a scan. Every sweep covers a part of the server's /24.
SERVER, SERVER_MAC, UNSWEPT_ADDRESS = ADDRESSES[0], MACS[0], "10.0.0.255"
HOST_FILTERS = [
    *("", f"asset={SERVER_MAC}", f"asset={MACS[4000]}", f"address={SERVER}", f"address={SERVER}:80"),
    *(f"address={text}" for text in (f"{SERVER}:1", ADDRESSES[100], ADDRESSES[4000], UNSWEPT_ADDRESS, "192.0.2.1")),
    *(f"address={text}" for text in ("10.0.0.0/8", "10.0.0.0/24", "0.0.0.0/0", "11.0.0.0/8", "::/0", MACS[7])),
]
GROUP_FILTERS = [
    *("", "class=Scanning", "class=Silent", "verdict=none", "active=true", "active=false", "severity=low"),
    "class=Malware&sensor=sensor-3&verdict=correct",
]


def generate_incident(rng, index):
    attack, source_index = rng.choices(CLASSES, (8, 3, 3, 1, 2, 1, 2))[0], rng.randrange(ASSET_COUNT)
    source = ADDRESSES[source_index] if rng.random() < 0.7 else f"45.{rng.randrange(256)}.{rng.randrange(256)}.7"
    hosts = {"source": source, "sources": {source: 200}, "source_count": 1, "source_mac": MACS[source_index]}
    hosts |= {"destination": SERVER, "destinations": {SERVER: 200}, "destination_count": 1, "destination_port": 80}
    if attack == "Scanning":
        bounds = sorted(rng.sample(range(2, 255), 2 * rng.choice((1, 1, 1, 4))))
        ranges = [f"10.0.0.{first}-10.0.0.{last}" for first, last in itertools.batched(bounds, 2, strict=True)]
        hosts |= {"destination": None, "destinations": dict.fromkeys(rng.sample(ADDRESSES[1:250], 5), 1)}
        hosts |= {"destination_count": 200, "destination_ranges": ranges, "destination_port": 23}
    kind = rng.choices((None, "confirm", "correct", "dismiss", "false-alarm"), (12, 2, 1, 4, 1))[0]
    corrected_class = rng.choice(CLASSES[4:6]) if kind == "correct" else None
    return make_incident(
        f"#{index}",
        attack=attack,
        state="end" if rng.random() < 0.98 else "update",
        sensor=f"sensor-{rng.randrange(SENSOR_COUNT)}",
        count=200,
        summary=f"{source} sent {attack} traffic to {SERVER} on port 80.",
        evidence=[Evidence(kind="ports", value="80")],
        activity=Activity(start=1, interval_seconds=1, counts=[10] * 20),
        features={f"feature.{number}": 1 for number in range(3)},
        inputs={f"feature.{number}": 1 for number in range(15)},
        verdict=kind and Verdict(kind=kind, attack=corrected_class, time=1, outcome="applied"),
        **hosts,
    )


def build_history(history):
    rng = random.Random(0)
    history.upsert_incidents(*(generate_incident(rng, index) for index in range(1, BUCKET_SIZE)))
    for copy in range(1, -(-INCIDENT_COUNT // BUCKET_SIZE)):
        parameters = {"copy": copy, "size": BUCKET_SIZE}
        with history.open_transaction() as connection:
            connection.execute(
                "INSERT INTO incidents SELECT number + :copy * :size, :copy || id, heard, group_id, awaits, "
                "replace(record, '#', :copy || '#') FROM incidents WHERE number < :size",
                parameters,
            )
            connection.execute(
                "INSERT INTO incident_hosts SELECT bucket + :copy, key, number + :copy * :size, low, high, group_id "
                "FROM incident_hosts WHERE bucket = 0",
                parameters,
            )
            connection.execute(
                "INSERT OR IGNORE INTO swept_blocks SELECT :copy, key, group_id, bits_0, bits_1, bits_2, bits_3 "
                "FROM swept_blocks WHERE bucket = 0",
                parameters,
            )
    with history.open_transaction() as connection:
        connection.execute("UPDATE incident_groups SET size = size * ?", [copy + 1])
        for number in range(10_000):
            history.upsert_round(make_round_record(number))
    for agent, indices in (("pi", range(ASSET_COUNT // 2)), ("pi-2", [0, *range(ASSET_COUNT // 2, ASSET_COUNT)])):
        devices = [make_device_report(ADDRESSES[index], mac=MACS[index], names=(f"plug-{index}",)) for index in indices]
        pairs = itertools.product(devices[1:], range(1, 11))
        store_inventory(
            history, devices, [make_conversation_report(item.id, SERVER, port) for item, port in pairs], agent
        )


def list_requests(history):
    """Yield the kind, method, path and body of each request."""
    for hosts, groups, page in itertools.product(HOST_FILTERS, GROUP_FILTERS, ("", "before=500000")):
        kind = "incidents by host" if hosts else "incidents"
        yield kind, "GET", f"/api/incidents?{'&'.join(filter(None, [hosts, groups, page]))}", None
    for query in ("", "address=10.0.0.0/8", "verdict=none"):
        yield "500 incidents", "GET", f"/api/incidents?limit=500&{query}", None
    incident_ids = [incident.id for incident in history.list_incidents(limit=MAX_BULK_VERDICTS).items]
    for path in (f"/api/incidents/{item.replace('#', '%23')}" for item in incident_ids[:10]):
        yield from (("one incident", "GET", path + suffix, None) for suffix in ("", "/explanation", "/provenance"))
        yield "one incident", "POST", f"{path}/verdict", {"kind": "confirm"}
    yield "200 verdicts", "POST", "/api/verdicts", {"kind": "dismiss", "incidents": incident_ids}
    for search, order in itertools.product(("", "plug", "10.0.0.0/8", "absent"), ("address", "name", "last_seen")):
        yield from (("assets", "GET", f"/api/assets?search={search}&sort={order}&offset={n}", None) for n in (0, 4950))
    yield "assets", "GET", "/api/assets?limit=500", None
    for path in (f"/api/assets/{mac}" for mac in (SERVER_MAC, MACS[7])):
        for suffix in ("", "/conversations", "/conversations?offset=40000", "/conversations?limit=500"):
            yield "one asset", "GET", path + suffix, None
        yield "one asset", "PUT", f"{path}/name", {"name": "Server"}
    for path in ("site", "incident-filters", "devices", "labels", "label-requests", "rounds", "users", "audit"):
        yield "others", "GET", f"/api/{path}", None
    yield "others", "GET", "/metrics", None


def measure_request(api, method, path, body):
    """Return the median CPU time in milliseconds, of the server and the client together."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        api.request(method, path, json=body).raise_for_status()
        durations.append(1000 * (time.process_time() - start_time))
    return statistics.median(durations)


def main(directory, *kinds):
    with closing(HistoryDatabase(Path(directory, "history.sqlite"))) as history:
        if not history.get_last_incident_number():
            build_history(history)
        group_count = history.connection.execute("SELECT count(*) FROM incident_groups").fetchone()[0]
        size = history.path.stat().st_size
        print(f"{history.list_incidents().total:,} incidents, {group_count:,} groups, {size / 1e6:,.0f} MB")
        with serve_api(history, GatewayStatus("site", CLASSES)) as api:
            results = {}
            for kind, method, path, body in list_requests(history):
                if kind in kinds or not kinds:
                    results.setdefault(kind, []).append((measure_request(api, method, path, body), path))
    for kind, rows in results.items():
        print(f"{kind}: {len(rows)} requests, median {statistics.median(row[0] for row in rows):.0f} ms")
        for milliseconds, path in sorted(rows, reverse=True)[:4]:
            print(f"  {milliseconds:4.0f} ms {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
