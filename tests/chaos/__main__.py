"""`make chaos`: injects faults into a real site under a stream of scans, and checks that its history is complete."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.chaos import oracle
from tests.chaos.cases import CASES
from tests.chaos.faults import inject_faults
from tests.chaos.site import ChaosSite

# The site must catch up after each series, since the next crash of a sensor would hide that it is stalled.
_SERIES_FAULT_COUNT = 20


def run_steps(site, options):
    """Return whether every step passed."""
    rng, fault_counts, results = random.Random(options.seed), Counter(), []

    def check_delivery(name, first_scan_index):
        violations = oracle.wait_for_delivery(site, first_scan_index, options.timeout)
        result = f"{len(violations)} violations" if violations else "passed"
        print(time.strftime("%X"), f"{name}: {result}", *(f"\n  {text}" for text in violations[:20]), flush=True)
        results.append(not violations)

    for run_case in CASES if options.cases else CASES[:1]:
        first_scan_index = len(site.scans)
        run_case(site)
        check_delivery(run_case.__name__, first_scan_index)
    with (site.directory / "faults.log").open("w", buffering=1) as log_file:
        while (remaining_count := options.faults - fault_counts.total()) > 0 and all(results):
            fault_counts += inject_faults(site, rng, min(remaining_count, _SERIES_FAULT_COUNT), log_file)
            check_delivery(f"{fault_counts.total()} random faults", 0)  # A fault may repeat an earlier scan.
    print(f"Seed {options.seed}: {dict(fault_counts)}.", oracle.summarize_delivery(site))
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", action=argparse.BooleanOptionalAction, default=True, help="run the fixed cases")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for the site to catch up after a step")
    options, directory = parser.parse_args(), Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"The logs are in {directory}, which is kept after a failure.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that no node outlives this process.
    with ExitStack() as stack:
        has_passed = run_steps(ChaosSite(directory, stack), options)
    if has_passed:
        shutil.rmtree(directory)
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
