"""The fleet view: each site's health, round and incident counts, which gateways request from each other."""
