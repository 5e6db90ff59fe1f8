import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.baseline import conversations, devices
from edge_agent.baseline.clock import MAX_GAP_SECONDS, ObservationClock
from edge_agent.baseline.inventory import list_assets
from edge_agent.baseline.learner import REPEAT_REPORT_IDLE_SECONDS, ConversationBaseline
from edge_agent.baseline.store import BaselineStore, SiteRecord
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import SenderRole
from models.errors import DataError
from tests.support.conversations import (
    CLOUD,
    HMI,
    LAPTOP,
    PLC,
    ROUTER_MAC,
    RST_ACK,
    SYN,
    SYN_ACK,
    UDP,
    BaselineDriver,
    make_connection,
    make_modbus_request,
    make_packet,
    make_poll,
)
from tests.support.row_batches import make_addresses
from wire.messages.annotations import Annotation, AnnotationKind
from wire.messages.packets import PACKET_DTYPE

HMI_MAC, NO_MAC = "02:00:0a:01:00:0a", "00:00:00:00:00:00"


@pytest.fixture
def driver():
    return BaselineDriver()


def test_new_operation_is_reported_once_from_one_packet(driver):
    driver.learn_packets(*make_poll())
    assert driver.send_packets(*make_poll(), make_modbus_request(HMI, PLC, 4)) == []
    write = make_modbus_request(HMI, PLC, 6)
    assert driver.send_packets(write) == ["10.1.0.10 wrote registers on 10.1.0.5 (Modbus function 6)"]
    assert driver.send_packets(write) == []
    assert len(driver.send_packets(write, delay_seconds=REPEAT_REPORT_IDLE_SECONDS + 1)) == 1


def test_late_host_learns_except_with_a_learnt_device(driver):
    driver.learn_packets(*make_poll())
    assert driver.baseline.drain_new_devices() == []
    assert driver.send_packets(*make_connection(LAPTOP, CLOUD, 443)) == []
    assert [device.id for device in driver.baseline.drain_new_devices()] == [LAPTOP]
    assert driver.send_packets(*make_connection(LAPTOP, PLC, 22)) == [
        "10.1.0.66 connected to 10.1.0.5 on TCP port 22 (SSH)"
    ]


def test_external_hosts_are_one_peer(driver):
    driver.learn_packets(*make_connection(HMI, CLOUD, 443))
    assert driver.send_packets(*make_connection(HMI, "203.0.114.9", 443)) == []
    assert driver.send_packets(make_packet(HMI, CLOUD, 40000, 4444, tcp_flags=SYN)) == [
        "10.1.0.10 connected to external host 203.0.113.7 on TCP port 4444"
    ]


def test_external_packets_are_reported_only_if_answered(driver):
    driver.learn_packets(*make_poll())
    noise = [
        make_packet(CLOUD, PLC, 40000, 23, tcp_flags=SYN),
        make_packet(PLC, CLOUD, 23, 40000, tcp_flags=RST_ACK),
        make_packet(CLOUD, PLC, 443, 50000, tcp_flags=SYN_ACK),
        make_packet(CLOUD, PLC, 40000, 161, UDP),
    ]
    assert driver.send_packets(*noise) == []
    assert driver.send_packets(*make_connection(CLOUD, PLC, 80)) == [
        "External host 203.0.113.7 connected to 10.1.0.5 on TCP port 80 (HTTP)"
    ]


def test_housekeeping_is_not_reported(driver):
    driver.learn_packets(*make_poll())
    housekeeping = [
        make_packet(LAPTOP, PLC, protocol=0),
        make_packet(LAPTOP, PLC, protocol=1),
        make_packet(PLC, CLOUD, 123, 123, UDP),
        make_packet(PLC, CLOUD, 40000, 53, UDP),
        make_packet(PLC, "239.255.255.250", 40000, 1900, UDP),
        make_packet(LAPTOP, "10.1.0.255", 40000, 9999, UDP, eth_dst_ig=1),
        make_packet(PLC, LAPTOP, 9999, 40000, UDP),
    ]
    assert driver.send_packets(*housekeeping) == []


def test_negotiated_ports_are_covered_by_their_control_service(driver):
    driver.learn_packets(*make_connection(HMI, PLC, 21), *make_connection(LAPTOP, PLC, 554))
    flows = [
        *make_connection(HMI, PLC, 2025),
        *make_connection(PLC, HMI, 50123, client_port=20),
        make_packet(PLC, LAPTOP, 6970, 16384, UDP),
    ]
    assert driver.send_packets(*flows) == []
    assert len(driver.send_packets(*make_connection(LAPTOP, PLC, 2025), *make_connection(HMI, PLC, 3389))) == 2


def test_varying_udp_ports_are_generalized(driver):
    driver.learn_packets(*(make_packet(HMI, CLOUD, 40000 + port, port, UDP) for port in (10001, 12002, 14003)))
    assert driver.send_packets(make_packet(HMI, CLOUD, 45000, 20004, UDP)) == []
    assert len(driver.send_packets(make_packet(HMI, CLOUD, 45000, 161, UDP))) == 1


@pytest.mark.parametrize("role", [SenderRole.UNKNOWN, SenderRole.CLIENT])
def test_flow_learnt_from_its_middle_matches_a_later_connection(driver, role):
    driver.learn_packets(make_packet(PLC, HMI, 5007, 1030, flow_role=role), make_packet(HMI, PLC, 1030, 5007))
    assert driver.send_packets(*make_connection(HMI, PLC, 5007, client_port=1883)) == []
    assert len(driver.send_packets(*make_connection(HMI, PLC, 5008, client_port=1032))) == 1


def test_unflagged_start_of_a_scan_is_not_learnt(driver):
    driver.send_packets(*make_poll(), *make_connection(LAPTOP, PLC, 22), *make_connection(LAPTOP, HMI, 23))
    probes = [make_packet(LAPTOP, PLC, 40000, port, tcp_flags=SYN, class_name="Scan") for port in (23, 23, 23, 80)]
    driver.learn_packets(*probes, *make_connection(LAPTOP, PLC, 443))
    assert driver.send_packets(*make_poll()) == []
    for server, port in ((PLC, 22), (PLC, 80), (PLC, 443), (HMI, 23)):
        assert len(driver.send_packets(*make_connection(LAPTOP, server, port))) == 1


def test_replies_to_a_spoofed_flood_are_not_learnt(driver):
    def make_attempts(sources, class_name):
        for source in sources:
            yield make_packet(source, PLC, 40000, 80, tcp_flags=SYN, class_name=class_name)
            yield make_packet(PLC, source, 80, 40000, tcp_flags=SYN_ACK)

    sources = make_addresses(400, "203.0")
    driver.learn_packets(*make_attempts(sources[:5], "Normal"), *make_attempts(sources[5:], "Flood"))
    assert driver.baseline.conversations.entries == {}


def test_classified_scan_is_not_reported_again_but_a_following_write_is(driver):
    driver.learn_packets(*make_poll())
    probes = [
        make_packet(LAPTOP, PLC, 40000, port, tcp_flags=SYN, class_name="Scan" if port > 5 else "Normal")
        for port in range(1, 20)
    ]
    assert driver.send_packets(*probes) == []
    assert len(driver.send_packets(make_modbus_request(LAPTOP, PLC, 6))) == 1


def test_flagged_row_below_the_incident_minimum_is_reported_as_new(driver):
    driver.learn_packets(*make_poll(), make_modbus_request(HMI, PLC, 6, class_name="Scan"))
    assert len(driver.send_packets(make_modbus_request(HMI, PLC, 6, class_name="Scan"))) == 1


def test_device_keeps_its_conversations_across_leases(driver):
    driver.learn_packets(*make_poll())
    assert driver.send_packets(*make_poll("10.1.0.77", mac=HMI_MAC)) == []
    assert len(driver.send_packets(*make_poll(HMI, mac="02:00:00:00:00:99"))) == 2


def test_routed_device_is_identified_by_its_lease(driver):
    def make_lease(address):
        annotation = (AnnotationKind.DHCP_LEASE, f"{HMI_MAC} {address} 3600")
        return make_packet("10.1.0.2", "10.2.0.1", 67, 67, UDP, annotation=annotation)

    driver.learn_packets(make_lease("10.2.0.5"), *make_poll("10.2.0.5", mac=ROUTER_MAC, ip_ttl=63))
    assert driver.send_packets(make_lease("10.2.0.6"), *make_poll("10.2.0.6", mac=ROUTER_MAC, ip_ttl=63)) == []


@pytest.mark.parametrize("options", [{"mac": ROUTER_MAC, "ip_ttl": 63}, {"mac": NO_MAC}])
def test_hosts_without_their_own_mac_are_distinct(driver, options):
    driver.learn_packets(*make_poll("10.2.0.5", **options))
    assert driver.send_packets(*make_poll("10.2.0.5", **options)) == []
    assert len(driver.send_packets(*make_poll("10.2.0.66", **options))) == 2


def test_mac_with_concurrent_addresses_is_shared(driver):
    driver.learn_packets(*make_poll("10.2.0.5", mac=ROUTER_MAC), *make_poll("10.2.0.6", mac=ROUTER_MAC))
    assert len(driver.send_packets(*make_poll("10.2.0.66", mac=ROUTER_MAC))) == 2


def test_temporary_ipv6_addresses_are_one_device(driver):
    def make_request(index, port=443):
        return make_packet(f"2001:db8:1::{index + 1:x}", "2001:db8:2::1", 40000, port, tcp_flags=SYN, mac=HMI_MAC)

    driver.learn_packets(make_request(0))
    assert driver.send_packets(*map(make_request, range(1, 30))) == []
    (asset,) = list_assets(driver.baseline)
    assert len(asset.addresses) == devices.MAX_ADDRESSES
    assert len(driver.send_packets(make_request(30, port=22))) == 1


@pytest.mark.parametrize(("networks", "ttl"), [((), 64), (("198.51.100.0/24",), 63)])
def test_site_with_public_addresses_has_devices(networks, ttl):
    driver = BaselineDriver(networks=networks)
    requests = [make_packet(f"198.51.100.{host}", "198.51.100.5", 40000, 80, ip_ttl=ttl) for host in (10, 66)]
    driver.learn_packets(requests[0], make_packet("198.51.100.5", "198.51.100.10", 80, 40000, ip_ttl=ttl))
    assert driver.send_packets(*requests) == ["198.51.100.66 connected to 198.51.100.5 on TCP port 80 (HTTP)"]


def test_clock_counts_no_outage_and_no_period_twice():
    clock = ObservationClock()
    for seconds in range(0, 101, 10):
        for sensor, offset in (("door", 0), ("yard", 10**6)):
            clock.advance_clock(sensor, np.array([seconds + offset]) * 10**9)
    assert clock.seconds == 100
    clock.advance_clock("door", np.array([10**8]) * 10**9)
    clock.advance_clock("door", np.array([5, 15]) * 10**9)
    assert clock.seconds == 100 + MAX_GAP_SECONDS + 10


def test_tables_are_bounded_and_still_report(driver, monkeypatch):
    monkeypatch.setattr(devices, "MAX_DEVICES", 50)
    monkeypatch.setattr(conversations, "MAX_CONVERSATIONS", 100)
    driver.learn_packets(*make_poll(), *(make_packet(source, PLC, 40000, 80) for source in make_addresses(300)))
    assert (len(driver.baseline.devices.devices), len(driver.baseline.conversations.entries)) == (50, 100)
    assert len(driver.send_packets(make_modbus_request(LAPTOP, PLC, 6))) == 1


def test_inventory_has_names_vendor_and_answered_services(driver):
    mac = "b8:27:eb:00:00:01"
    driver.send_packets(
        make_packet(
            "0.0.0.0", "255.255.255.255", 68, 67, UDP, mac, annotation=(AnnotationKind.DHCP_HOST_NAME, f"{mac} hmi\x1b")
        ),
        *make_poll(mac=mac),
        make_packet(HMI, PLC, 40000, 23, mac=mac, tcp_flags=SYN),
        make_packet(PLC, "224.0.0.251", 5353, 5353, UDP, annotation=(AnnotationKind.MDNS_NAME, "plc.local")),
    )
    hmi, plc = list_assets(driver.baseline)
    assert (hmi.addresses, hmi.mac, hmi.vendor, hmi.names) == ([HMI], mac, "Raspberry Pi Foundation", ["hmi\\x1b"])
    assert hmi.services_used == ["TCP port 23 (Telnet)", "TCP port 502 (Modbus)"]
    assert (plc.names, plc.services_offered, plc.learning) == (["plc.local"], ["TCP port 502 (Modbus)"], True)


def test_store_edits_reach_a_running_baseline(driver, tmp_path):
    def save_changes():
        BaselineStore(tmp_path).save_changes(driver.baseline, SiteRecord.from_baseline(driver.baseline, []))

    store, write = BaselineStore(tmp_path), make_modbus_request(HMI, PLC, 6)
    driver.learn_packets(*make_poll())
    driver.send_packets(write)
    save_changes()
    (entry,) = (entry for entry in store.list_entries() if entry.status == "reported")
    store.add_entry(entry)
    driver.baseline.conversations.changed_keys.add(entry.key)
    save_changes()
    assert [entry.status for entry in store.list_entries()].count("added") == 1
    assert driver.send_packets(write, delay_seconds=2 * REPEAT_REPORT_IDLE_SECONDS) == []
    store.remove_entry(entry.key)
    save_changes()
    assert len(driver.send_packets(write)) == 1
    with pytest.raises(DataError, match="has no entry"):
        store.remove_entry(entry.key)


@given(st.integers(0, 2**32))
def test_arbitrary_rows_keep_the_tables_consistent(seed):
    rng, template = np.random.default_rng(seed), make_packet(HMI, PLC)
    addresses = [HMI, PLC, LAPTOP, CLOUD, "0.0.0.0", "::", "fe80::1", "2001:db8::1", "224.0.0.1", "169.254.0.1"]
    address_bytes = np.concatenate([make_packet(address, PLC).packets["source"] for address in addresses])
    baseline = ConversationBaseline(30)
    for step in range(4):
        packets = np.frombuffer(rng.bytes(60 * PACKET_DTYPE.itemsize), PACKET_DTYPE).copy()
        if step:
            packets["time"] = np.sort(rng.integers(100 * step, 100 * step + 100, 60)) * 10**9
            packets["source"], packets["destination"] = rng.choice(address_bytes, (2, 60))
            packets["source_mac"] = rng.integers(0, 4, (60, 1)) * (np.arange(8) == 0)
            packets["protocol"], packets["ether_type"] = rng.choice([0, 6, 17, 47], 60), rng.choice([0x800, 0x806], 60)
        values = rng.choice(np.float32([0, 0, 0, 1, 2, 4, 18, 64, -1, 1e30, np.nan]), (60, len(template.columns)))
        texts = [f"01:00:00:00:00:00 {PLC} 1", f"02:00:00:00:00:00 {HMI} 1", "", "zz y"]
        annotations = [Annotation(row, int(rng.integers(9)), str(rng.choice(texts))) for row in range(0, 60, 6)]
        weights = rng.choice(np.float32([np.nan] * 8 + [0, 1]), 60)
        baseline.add_rows("probe", RowBatch(template.columns, values, packets, annotations), weights)
        baseline.collect_findings(math.inf)
    for device in baseline.devices.devices.values():
        assert all(baseline.devices.find_by_address(address) is device for address in device.addresses)
    assert len(list_assets(baseline)) == len(baseline.devices.devices)
