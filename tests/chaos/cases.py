"""Fixed sequences of faults. Each reaches a state that random faults reach only by chance."""

import time

from tests.chaos.traffic import format_attacker
from tests.support.environment import wait_until


def wait_for_broker(site):
    """Wait until the broker has acknowledged every row."""
    wait_until(lambda: site.statuses.get("door", {}).get("published") == site.sensor_runs[-1].packet_count)


def wait_for_alert(site):
    """Wait until the agent has published an alert for the latest scan."""
    address = f'"{format_attacker(site.scans[-1].index)}"'.encode()
    wait_until(lambda: any(address in alert for alert in site.siem_alerts))


def publish_before_the_agents_first_connection(site):
    site.start_node("sensor")
    site.write_scans(3)
    wait_for_broker(site)
    site.start_node("agent")


def kill_the_broker_while_the_gateway_is_down(site):
    site.kill_node("gateway")
    site.write_scans(20)
    wait_until(lambda: site.statuses["pi"].get("scored") == site.sensor_runs[-1].packet_count)
    site.kill_node("broker")
    (site.kits / "site-1" / "broker" / "mosquitto.db").unlink(missing_ok=True)
    site.start_node("broker")
    site.start_node("gateway")


def reload_the_broker_while_the_agent_is_down(site):
    site.kill_node("agent")
    wait_until(lambda: not site.statuses["pi"]["online"])
    site.reload_broker()
    site.write_scans(150)
    wait_for_broker(site)
    site.start_node("agent")


def fill_the_gateways_disk(site):
    site.set_disk_full("gateway", True)
    site.write_scans(5)
    wait_until(lambda: "The history" in site.read_log("gateway"))
    wait_for_alert(site)
    site.set_disk_full("gateway", False)


def kill_the_agent_during_a_scan(site):
    """The first half of the scan is acknowledged, so only the agent's checkpoint has it."""
    run = site.sensor_runs[-1]
    site.write_slice()
    site.write_slice()
    wait_until(lambda: run.progress[1] == run.packet_count)
    site.kill_node("agent")
    site.start_node("agent")


def kill_the_agent_while_its_disk_is_full(site):
    """The alerts are published, and no checkpoint has them, so the same rows must give the same incidents."""
    site.set_disk_full("agent", True)
    site.write_scans(3)
    wait_for_alert(site)
    site.kill_node("agent")
    site.start_node("agent")


def deny_publishing_in_the_acl(site):
    """Mosquitto acknowledges a denied message. The gateway is suspended, since it would restore the ACL."""
    acl_path = site.kits / "site-1" / "broker" / "rights.acl"
    rules, reload_count = acl_path.read_text(), site.read_log("broker").count("Reloading config")
    site.suspend_node("gateway")
    acl_path.write_text(rules.replace("topic write blockhfl/site-1/rows/door\n", ""))
    site.reload_broker()
    wait_until(lambda: site.read_log("broker").count("Reloading config") > reload_count)
    site.write_scans(3)
    wait_for_broker(site)
    wait_until(lambda: site.statuses["door"]["delivery"]["unacknowledged_seconds"] >= 2)
    acl_path.write_text(rules)
    site.reload_broker()
    site.resume_node("gateway")


def move_the_clocks_apart(site):
    for name, offset_seconds in (("gateway", 86_400), ("agent", -86_400)):
        site.set_clock_offset(name, offset_seconds)
    wait_until(lambda: site.fetch_json("/api/site")["time"] > time.time() + 80_000)
    site.write_scans(3)
    wait_for_alert(site)
    for name in ("gateway", "agent"):
        site.set_clock_offset(name, 0)


# The first starts the sensor and the agent.
CASES = (
    publish_before_the_agents_first_connection,
    kill_the_broker_while_the_gateway_is_down,
    reload_the_broker_while_the_agent_is_down,
    fill_the_gateways_disk,
    kill_the_agent_during_a_scan,
    kill_the_agent_while_its_disk_is_full,
    deny_publishing_in_the_acl,
    move_the_clocks_apart,
)
