"""Network namespaces for tests, isolated from the host's networks."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.environment import require_program, skip_or_fail


class NetworkNamespace:
    def __init__(self, name):
        self.name = name

    def run_ip(self, *arguments):
        """Run `ip` with `arguments` in this namespace, and return its output."""
        command = [require_program("ip"), "-n", self.name, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=30).stdout

    @contextmanager
    def enter_namespace(self):
        """Move the calling thread into this namespace. Sockets, threads and processes that it creates stay there."""
        with Path("/proc/thread-self/ns/net").open() as original, Path("/run/netns", self.name).open() as target:
            os.setns(target, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(original, os.CLONE_NEWNET)


@contextmanager
def create_namespaces(namespace_count):
    """Yield `namespace_count` new namespaces, each with only a loopback interface."""
    if sys.platform != "linux" or os.geteuid() != 0:
        skip_or_fail("needs root on Linux, to make network namespaces")
    with ExitStack() as stack:
        namespaces = [NetworkNamespace(f"blockhfl-{secrets.token_hex(4)}") for _ in range(namespace_count)]
        for namespace in namespaces:
            result = subprocess.run([require_program("ip"), "netns", "add", namespace.name], capture_output=True)
            if result.returncode:
                skip_or_fail(f"needs the right to make network namespaces: {result.stderr.decode().strip()}")
            stack.callback(subprocess.run, [require_program("ip"), "netns", "delete", namespace.name], check=True)
            namespace.run_ip("link", "set", "lo", "up")
        yield namespaces


def create_bridge(bridge_namespace, addresses_by_namespace):
    """Attach each namespace, with its address, to a bridge in `bridge_namespace`, which may be one of them."""
    bridge_namespace.run_ip("link", "add", "switch", "up", "type", "bridge")
    for port_index, (namespace, address) in enumerate(addresses_by_namespace.items()):
        bridge_namespace.run_ip(
            "link", "add", f"port{port_index}", "type", "veth", "peer", "name", "wire", "netns", namespace.name
        )
        bridge_namespace.run_ip("link", "set", f"port{port_index}", "master", "switch", "up")
        namespace.run_ip("address", "add", address, "dev", "wire")
        namespace.run_ip("link", "set", "wire", "up")


def create_veth_pair(first_namespace, first_address, second_namespace, second_address, interface="wire"):
    """Create a veth pair with both ends named `interface`. Addresses are in CIDR notation, such as 10.9.0.1/24."""
    first_namespace.run_ip(
        "link", "add", interface, "type", "veth", "peer", "name", interface, "netns", second_namespace.name
    )
    for namespace, address in ((first_namespace, first_address), (second_namespace, second_address)):
        namespace.run_ip("address", "add", address, "dev", interface, *["nodad"] * (":" in address))
        namespace.run_ip("link", "set", interface, "up")
