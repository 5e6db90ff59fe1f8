"""MQTT topics. Each ends in a device's name, so a broker ACL can restrict a device to its topics."""


def format_rows_topic(site: str, sensor: str) -> str:
    return f"blockhfl/{site}/rows/{sensor}"


def format_alerts_topic(site: str, agent: str) -> str:
    return f"blockhfl/{site}/alerts/{agent}"


def format_status_topic(site: str, device: str) -> str:
    return f"blockhfl/{site}/status/{device}"


def format_labels_topic(site: str, agent: str) -> str:
    """Return the topic on which the gateway publishes verdicts for `agent`."""
    return f"blockhfl/{site}/labels/{agent}"


def format_certificate_topic(site: str, device: str) -> str:
    """Return the topic on which the gateway publishes the latest certificate of `device`."""
    return f"blockhfl/{site}/certificates/{device}"


def format_row_ack_topic(site: str, sensor: str) -> str:
    """Return the topic on which agents acknowledge the rows of `sensor`."""
    return f"blockhfl/{site}/row-acks/{sensor}"


def format_alert_ack_topic(site: str, agent: str) -> str:
    """Return the topic on which the gateway acknowledges the alerts of `agent`."""
    return f"blockhfl/{site}/alert-acks/{agent}"


def format_resent_alerts_topic(site: str, agent: str) -> str:
    """Return the topic on which `agent` repeats unacknowledged alerts. Only the gateway reads it."""
    return f"blockhfl/{site}/resent-alerts/{agent}"


def format_inventory_topic(site: str, agent: str) -> str:
    """Return the topic on which `agent` publishes its devices and conversations."""
    return f"blockhfl/{site}/inventory/{agent}"


def format_inventory_ack_topic(site: str, agent: str) -> str:
    """Return the topic on which the gateway acknowledges the inventory of `agent`."""
    return f"blockhfl/{site}/inventory-acks/{agent}"


def format_capture_requests_topic(site: str, sensor: str) -> str:
    """Return the topic on which the gateway requests an incident's packets from `sensor`."""
    return f"blockhfl/{site}/capture-requests/{sensor}"


def format_captures_topic(site: str, sensor: str) -> str:
    """Return the topic on which `sensor` publishes the requested packets."""
    return f"blockhfl/{site}/captures/{sensor}"


def parse_topic_kind(topic: str) -> str:
    return topic.rpartition("/")[0].rpartition("/")[2]


def parse_device_name(topic: str) -> str:
    return topic.rpartition("/")[2]
