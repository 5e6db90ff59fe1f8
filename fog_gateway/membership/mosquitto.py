"""Builds a site broker's ACL and CRL from the member directory, and signals Mosquitto to reload them."""

import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from fog_gateway.membership.certificate_authority import CertificateAuthority, CertificateSubject
from fog_gateway.membership.directory import DeviceEntry, MemberDirectory
from wire.mqtt import topics

ACL_FILE_NAME, CRL_FILE_NAME, PID_FILE_NAME = "rights.acl", "revoked.crl", "mosquitto.pid"
RENEWAL_CLIENT_NAME = "_renewer"  # the gateway's second MQTT client; not a valid member name


def build_access_files(
    member_directory: MemberDirectory, gateway_subject: CertificateSubject, authority: CertificateAuthority
) -> dict[str, bytes]:
    """Return the contents of the ACL and the CRL by file name. A revoked site gets an empty ACL."""
    site = gateway_subject.common_name
    devices, revoked = member_directory.get_site_devices(site)
    revoked_subjects = [device.certificate_subject for device in revoked]
    rules_by_user = _build_acl_rules(site, devices)
    if site in member_directory.revoked:
        rules_by_user, revoked_subjects = {}, [*revoked_subjects, gateway_subject]
    return {ACL_FILE_NAME: _format_acl(rules_by_user), CRL_FILE_NAME: authority.build_revocation_list(revoked_subjects)}


def _build_acl_rules(site: str, devices: Sequence[DeviceEntry]) -> dict[str, list[str]]:
    reader_rules = [f"read {topics.format_alerts_topic(site, '+')}", f"read {topics.format_status_topic(site, '+')}"]
    rules_by_user = {
        site: [
            *reader_rules,
            f"write {topics.format_labels_topic(site, '+')}",
            f"write {topics.format_alerts_topic(site, site)}",
            f"read {topics.format_resent_alerts_topic(site, '+')}",
            f"write {topics.format_alert_ack_topic(site, '+')}",
            f"read {topics.format_inventory_topic(site, '+')}",
            f"write {topics.format_inventory_ack_topic(site, '+')}",
            f"write {topics.format_capture_requests_topic(site, '+')}",
            f"read {topics.format_captures_topic(site, '+')}",
        ],
        RENEWAL_CLIENT_NAME: [f"write {topics.format_certificate_topic(site, '+')}"],
    }
    for device in devices:
        name = device.name
        status_rule = f"write {topics.format_status_topic(site, name)}"
        rules = {
            "reader": reader_rules,
            "sensor": [
                f"write {topics.format_rows_topic(site, name)}",
                f"read {topics.format_row_ack_topic(site, name)}",
                f"read {topics.format_capture_requests_topic(site, name)}",
                f"write {topics.format_captures_topic(site, name)}",
                status_rule,
            ],
            "agent": [
                *(f"read {topics.format_rows_topic(site, sensor)}" for sensor in device.sensors or ["+"]),
                *(f"write {topics.format_row_ack_topic(site, sensor)}" for sensor in device.sensors or ["+"]),
                f"read {topics.format_labels_topic(site, name)}",
                f"write {topics.format_alerts_topic(site, name)}",
                f"write {topics.format_resent_alerts_topic(site, name)}",
                f"read {topics.format_alert_ack_topic(site, name)}",
                f"write {topics.format_inventory_topic(site, name)}",
                f"read {topics.format_inventory_ack_topic(site, name)}",
                status_rule,
            ],
        }[device.role]
        rules_by_user[name] = [*rules, f"read {topics.format_certificate_topic(site, name)}"]
    return rules_by_user


def _format_acl(rules_by_user: dict[str, list[str]]) -> bytes:
    lines = ["# Block-HFL writes this file, and replaces any change. What is not listed is denied."]
    for name, rules in rules_by_user.items():
        lines += ["", f"user {name}", *(f"topic {rule}" for rule in rules)]
    return "\n".join([*lines, ""]).encode()


def reload_broker(broker_directory: Path) -> bool:
    """Send SIGHUP to the Mosquitto that runs in `broker_directory`. Return False if there is none."""
    return _signal_broker(broker_directory, signal.SIGHUP)


def can_reload_broker(broker_directory: Path) -> bool:
    return _signal_broker(broker_directory, 0)


def _signal_broker(broker_directory: Path, signal_number: int) -> bool:
    """Verify the process before signalling it: the PID file may be stale, and an unhandled SIGHUP is fatal."""
    try:
        proc_path = Path("/proc", str(int((broker_directory / PID_FILE_NAME).read_text())))
        status = dict(re.findall(r"(\w+):\s(.*)", (proc_path / "status").read_text()))
        handles_sighup = int(status["SigCgt"], 16) >> (signal.SIGHUP - 1) & 1
        if status["Name"] == "mosquitto" and handles_sighup and (proc_path / "cwd").samefile(broker_directory):
            os.kill(int(proc_path.name), signal_number)
            return True
    except OSError, ValueError:
        pass
    return False
