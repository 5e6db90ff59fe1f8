"""Context managers that run Kubo, anvil, ganache and Mosquitto on loopback ports, with no external peers."""

import getpass
import json
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from signal import SIGTERM

import requests

from tests.support.environment import require_program, wait_until
from tools.embedded.ports import reserve_port


@contextmanager
def run_service(command, ready_pattern, env=None, stop_signal=SIGTERM):
    """Run `command` and yield the match once its output matches `ready_pattern`.

    The process receives `stop_signal` on exit; pass SIGKILL to simulate a crash.
    """
    with tempfile.NamedTemporaryFile() as log_file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=env)

        def match_ready_pattern():
            output = Path(log_file.name).read_text(errors="replace")
            assert process.poll() is None, f"{command[0]} exited during startup:\n{output}"
            return re.search(ready_pattern, output)

        try:
            yield wait_until(match_ready_pattern)
        finally:
            process.send_signal(stop_signal)
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def build_kubo_environment(repository_directory):
    return {**os.environ, "IPFS_PATH": str(repository_directory), "IPFS_TELEMETRY": "off"}


def run_ipfs_command(repository_directory, *arguments, stdin_data=None):
    """Return the stdout of the `ipfs` CLI for the repository in `repository_directory`."""
    command, env = [require_program("ipfs"), *arguments], build_kubo_environment(repository_directory)
    return subprocess.run(command, env=env, input=stdin_data, capture_output=True, check=True, timeout=60).stdout


@contextmanager
def run_kubo(repository_directory, port=0, stop_signal=SIGTERM):
    """Yield the URL of Kubo's RPC API. An existing `repository_directory` retains its blocks."""
    config_path = Path(repository_directory) / "config"
    if not config_path.exists():
        Path(repository_directory).mkdir(parents=True, exist_ok=True)
        run_ipfs_command(repository_directory, "init", "--profile", "test")
        config = json.loads(config_path.read_text())
        config["Routing"]["Type"] = "none"
        config["Addresses"]["API"] = f"/ip4/127.0.0.1/tcp/{port}"
        config["AutoConf"] = {"Enabled": False}
        config["AutoTLS"] = {"Enabled": False}
        config_path.write_text(json.dumps(config))
    ready_pattern = r"(?s)RPC API server listening on /ip4/127.0.0.1/tcp/(\d+).*Daemon is ready"
    with run_service(
        [require_program("ipfs"), "daemon"], ready_pattern, build_kubo_environment(repository_directory), stop_signal
    ) as match:
        yield f"http://127.0.0.1:{match[1]}"


@contextmanager
def run_anvil(*options, host="127.0.0.1", port=0, stop_signal=SIGTERM):
    command = [require_program("anvil"), "--host", host, "--port", str(port), *options]
    with run_service(command, r"Listening on ([\d.]+:\d+)\s", stop_signal=stop_signal) as match:
        yield f"http://{match[1]}"


@contextmanager
def run_ganache():
    with reserve_port() as port:
        command = [require_program("ganache"), "--server.host", "127.0.0.1", "--server.port", str(port)]
        with run_service(command, r"RPC Listening on (127.0.0.1:\d+)\s") as match:
            yield f"http://{match[1]}"


@contextmanager
def run_mosquitto(data_directory, port=None, stop_signal=SIGTERM):
    """Yield the port of a broker that allows anonymous clients. Pass `port` to restart it with its sessions."""
    config_path = Path(data_directory) / "mosquitto.conf"
    config_path.parent.mkdir(parents=True, exist_ok=True)
    command = [require_program("mosquitto"), "-c", str(config_path)]
    with nullcontext(port) if port else reserve_port() as listen_port:
        config_path.write_text(
            f"listener {listen_port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
            f"max_queued_messages 100000\nuser {getpass.getuser()}\n"
            f"persistence true\npersistence_location {config_path.parent}/\n"
        )
        with run_service(command, r"mosquitto version \S+ running", stop_signal=stop_signal):
            yield listen_port


def call_rpc(url, method, *params):
    """Return the result of the JSON-RPC `method` on the chain node at `url`."""
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return requests.post(url, json=request, timeout=30, proxies={"no_proxy": "127.0.0.1"}).json()["result"]
