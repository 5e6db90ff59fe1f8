"""A seeded generator of labelled traffic. It writes capture files and never sends a packet."""

from tools.traffic.attacks import attack, sample_endpoints
from tools.traffic.attacks.catalog import ATTACKS, BASIC_ATTACKS, EXTENDED_ATTACKS
from tools.traffic.builder import (
    ATTACKER_ADDRESS,
    BROKER_ADDRESS,
    MONITOR_ADDRESS,
    PLC_ADDRESS,
    ROUTER_ADDRESS,
    SERVER_ADDRESS,
)
from tools.traffic.capture import DEFAULT_EPOCH_SECONDS, NORMAL_LABEL, Capture, LabeledFrame
from tools.traffic.sites import ACTIVITIES, activity, site

__all__ = [
    "ACTIVITIES",
    "ATTACKER_ADDRESS",
    "ATTACKS",
    "BASIC_ATTACKS",
    "BROKER_ADDRESS",
    "DEFAULT_EPOCH_SECONDS",
    "EXTENDED_ATTACKS",
    "MONITOR_ADDRESS",
    "NORMAL_LABEL",
    "PLC_ADDRESS",
    "ROUTER_ADDRESS",
    "SERVER_ADDRESS",
    "Capture",
    "LabeledFrame",
    "activity",
    "attack",
    "sample_endpoints",
    "site",
]
