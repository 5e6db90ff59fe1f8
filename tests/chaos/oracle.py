"""Checks that each scan is in the history exactly once and whole, or else that a loss counter covers it."""

import time
from collections import Counter, defaultdict

from tests.chaos.site import NODE_NAMES
from tests.chaos.traffic import SCAN_PACKET_COUNT, format_attacker

_POLL_INTERVAL_SECONDS = 0.5


def group_incidents(site):
    """Return each scan with its incidents."""
    incidents_by_source = defaultdict(list)
    for incident in site.fetch_scan_incidents():
        incidents_by_source[incident["source"]].append(incident)
    return [(scan, incidents_by_source[format_attacker(scan.index)]) for scan in site.scans]


def count_losses(site):
    totals = Counter()
    for losses in site.fetch_json("/api/site")["losses"]:
        totals.update({name: value for name, value in losses.items() if isinstance(value, int)})
    return +totals


def find_violations(site, first_scan_index):
    scans = group_incidents(site)
    violations = [f"the {name} has exited" for name in site.list_exited_nodes()]
    violations += [f"the {name} logged a traceback" for name in NODE_NAMES if "Traceback" in site.read_log(name)]
    # All scans have the same packets, so the model flags the same number of rows in each.
    expected_count = max((incident["count"] for _, incidents in scans[:1] for incident in incidents), default=None)
    for scan, incidents in scans[first_scan_index:]:
        counts = [incident["count"] for incident in incidents]
        if scan.is_guaranteed and counts != [expected_count]:
            violations.append(f"scan {scan.index} has incidents with {counts} rows, not one with {expected_count}")
    losses = count_losses(site)
    unguaranteed = [(scan, incidents) for scan, incidents in scans if not scan.is_guaranteed]
    missing_count = sum(scan.was_published and not incidents for scan, incidents in unguaranteed)
    unconfirmed_count = sum(run.progress[0] - run.progress[1] for run in site.sensor_runs if run.was_killed)
    if losses["rows_unconfirmed"] < unconfirmed_count:
        violations.append(f"killed sensors lost {missing_count} scans in {unconfirmed_count} rows, and {losses=}")
    max_losses = Counter(
        interruptions=sum(run.was_killed for run in site.sensor_runs),
        rows_lost=len(unguaranteed) * SCAN_PACKET_COUNT,
        rows_unconfirmed=sum(run.packet_count - run.progress[1] for run in site.sensor_runs if run.was_killed),
    )
    if excess_losses := losses - max_losses:
        violations.append(f"the counters exceed what killed sensors can have lost by {dict(excess_losses)}")
    if (repeat_count := len(site.siem_alerts) - len(set(site.siem_alerts))) > len(set(site.siem_alerts)):
        violations.append(f"the SIEM received {repeat_count} repeats")
    return violations


def wait_for_delivery(site, first_scan_index, timeout_seconds):
    """Return the violations that remain after `timeout_seconds`. A final scan shows that the site has caught up."""
    site.write_scans(1)
    deadline = time.monotonic() + timeout_seconds
    while (violations := find_violations(site, first_scan_index)) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return violations


def summarize_delivery(site):
    scans = group_incidents(site)
    outcomes = Counter(min(len(incidents), 2) for scan, incidents in scans if not scan.is_guaranteed)
    unpublished_count = sum(not (scan.is_guaranteed or scan.was_published or incidents) for scan, incidents in scans)
    return (
        f"{len(scans)} scans, of which {outcomes.total()} were unacknowledged when their sensor was killed: "
        f"{outcomes[1]} stored once, {outcomes[2]} more than once, {outcomes[0] - unpublished_count} published and "
        f"missing, {unpublished_count} never published in full. Loss counters: {dict(count_losses(site))}. "
        f"The SIEM received {len(site.siem_alerts)} alerts, of which {len(set(site.siem_alerts))} were distinct."
    )
