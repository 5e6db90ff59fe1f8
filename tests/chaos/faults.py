"""Seeded faults, which overlap, under a stream of scans."""

import time
from collections import Counter

from tests.chaos.site import NODE_NAMES

_SLICE_INTERVAL_SECONDS = 0.1
_FAULT_INTERVAL_SECONDS, _FAULT_DURATION_SECONDS = (0.3, 1.7), (0.2, 4.0)
_CLOCK_OFFSETS_SECONDS = (-86_400, -3600, -30, 30, 3600, 86_400)
# (kind, node): weight. A sensor writes nothing to its disk.
_FAULT_WEIGHTS = {
    **{("kill", name): 1 if name == "sensor" else 3 for name in NODE_NAMES},
    **{("suspend", name): 1 for name in NODE_NAMES},
    **{("clock", name): 0.5 for name in NODE_NAMES},
    **{("full-disk", name): 1.5 for name in ("broker", "gateway", "agent")},
    ("reload", "broker"): 2,
}


def _start_fault(site, kind, name, rng):
    """Return the function that ends the fault."""
    match kind:
        case "kill":
            site.kill_node(name)
            return lambda: site.start_node(name)
        case "suspend":
            site.suspend_node(name)
            return lambda: site.resume_node(name)
        case "clock":
            site.set_clock_offset(name, rng.choice(_CLOCK_OFFSETS_SECONDS))
            return lambda: site.set_clock_offset(name, 0)
        case "full-disk":
            site.set_disk_full(name, True)
            return lambda: site.set_disk_full(name, False)
        case "reload":
            site.reload_broker()
            return lambda: None


def plan_faults(rng, fault_count):
    """Return (start, end, kind, node) tuples, in seconds. A node has one fault at a time."""
    faults, start, free_times = [], 0.0, dict.fromkeys(NODE_NAMES, 0.0)
    while len(faults) < fault_count:
        start += rng.uniform(*_FAULT_INTERVAL_SECONDS)
        if weights := {fault: weight for fault, weight in _FAULT_WEIGHTS.items() if free_times[fault[1]] < start}:
            ((kind, name),) = rng.choices(list(weights), list(weights.values()))
            free_times[name] = start + (0 if kind == "reload" else rng.uniform(*_FAULT_DURATION_SECONDS))
            faults.append((start, free_times[name], kind, name))
    return faults


def inject_faults(site, rng, fault_count, log_file):
    """Run `fault_count` faults, end them all, and return their number by kind."""
    faults = plan_faults(rng, fault_count)
    events = sorted((fault[edge], edge, index) for index, fault in enumerate(faults) for edge in (0, 1))
    fault_endings, elapsed_seconds = {}, 0.0
    for event_time, is_end, index in events:
        while elapsed_seconds < event_time:
            site.write_slice()
            time.sleep(_SLICE_INTERVAL_SECONDS)
            elapsed_seconds += _SLICE_INTERVAL_SECONDS
        assert not site.list_exited_nodes(), f"these nodes have exited: {site.list_exited_nodes()}"
        _, _, kind, name = faults[index]
        print(time.strftime("%X"), f"scan {len(site.scans) - 1}:", ("start", "end")[is_end], kind, name, file=log_file)
        if is_end:
            fault_endings.pop(index)()
        else:
            fault_endings[index] = _start_fault(site, kind, name, rng)
    return Counter(kind for _, _, kind, _ in faults)
