"""Run many schedules, or replay one: python -m tests.schedules --first SEED --count 1"""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.schedules.simulation import ScheduleSimulation

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--count", type=int, default=10_000)
options = parser.parse_args()

event_counts, failure_count, max_wait_ratio = Counter(), 0, 0.0
for seed in range(options.first, options.first + options.count):
    try:
        simulation = ScheduleSimulation(seed).run()
    except Exception as error:
        failure_count += 1
        print(f"Seed {seed}: {traceback.format_exc() if options.count == 1 else repr(error)}", flush=True)
    else:
        event_counts += simulation.event_counts
        max_wait_ratio = max(max_wait_ratio, simulation.max_wait_ratio)
print(f"{options.count:,} schedules, {failure_count} failed, {time.process_time():.0f} CPU-seconds.")
print(f"The longest wait for a commit was {max_wait_ratio:.0%} of the bound.")
print(", ".join(f"{event_name}: {count:,}" for event_name, count in sorted(event_counts.items())))
sys.exit(bool(failure_count))
