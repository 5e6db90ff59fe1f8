"""Context features, computed from decaying counters for each flow, host and MAC address."""
