"""`blockhfl run` on live interfaces, in network namespaces."""

import os
import shlex
import socket
import subprocess

import pytest

from tests.support.command import COMMAND
from tests.support.environment import require_program
from tests.support.namespaces import create_namespaces, create_veth_pair
from tests.support.site_process import start_site

pytestmark = pytest.mark.slow

SERVER, CLIENT = "10.9.0.1", "10.9.0.66"
CLOSED_PORTS = range(1, 301)


def connect_to_closed_ports(address, ports):
    for port in ports:
        with socket.socket() as client:
            client.settimeout(1)
            client.connect_ex((address, port))


def get_sensor(site):
    return next((device for device in site.get_json("devices") if device["role"] == "sensor"), {})


def test_connections_to_closed_ports_raise_one_incident_with_its_packets(tmp_path):
    with create_namespaces(2) as (server, client):
        create_veth_pair(server, f"{SERVER}/24", client, f"{CLIENT}/24")
        with server.enter_namespace(), start_site(tmp_path / "state", "--interface", "wire") as site:
            site.wait_for(lambda: get_sensor(site).get("state") == "online")
            with client.enter_namespace():
                connect_to_closed_ports(SERVER, CLOSED_PORTS)
            incident = site.wait_for_incident("class=Scanning")
            assert CLIENT in incident["summary"] and SERVER in incident["summary"]
            packets = site.download_packets(incident, tmp_path, 2 * len(CLOSED_PORTS))
            assert sum(packet[:2] == (CLIENT, SERVER) for packet in packets) == len(CLOSED_PORTS)
            site.wait_for(lambda: site.get_json("site")["health"]["detection"] == "ok")
            site.stop_cleanly()

        # On loopback, the broker, gRPC and API traffic of the site itself must make no row.
        with server.enter_namespace(), start_site(tmp_path / "state", "--interface", "lo") as site:
            site.wait_for(lambda: site.get_json("site")["health"]["detection"] != "starting")
            site.wait_for_output("Capturing on lo")
            site.wait_for(lambda: get_sensor(site).get("rows") == 0 and get_sensor(site)["state"] == "online")
            connect_to_closed_ports("127.0.0.1", [1])
            assert site.wait_for(lambda: get_sensor(site)["rows"]) == 2  # the SYN and the RST
            # The clean stop left no incident and no loss.
            assert [item["id"] for item in site.list_incidents()] == [incident["id"]]
            assert site.get_json("site")["losses"] == []
            site.stop_cleanly()


def test_missing_capability_is_reported_with_the_command_that_grants_it(tmp_path):
    drop_capability = [require_program("setpriv"), "--inh-caps=-all", "--bounding-set=-net_raw"]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with create_namespaces(1) as (namespace,), namespace.enter_namespace():
        command = [*drop_capability, *COMMAND, "run", "--interface", "lo"]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 1 and "CAP_NET_RAW" in result.stderr
        sudo, *suggested_command = shlex.split(result.stderr.splitlines()[-1])
        assert sudo == "sudo"  # The test runs as root already.
        with subprocess.Popen(
            suggested_command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                assert f"state is in {tmp_path / 'blockhfl'}" in process.stdout.readline()
            finally:
                process.terminate()
