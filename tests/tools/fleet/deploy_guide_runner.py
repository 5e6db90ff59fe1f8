"""Runs the commands of docs/deploy.md and docs/operations.md, each in the network namespace of its host."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support import services
from tests.support.environment import REPOSITORY_ROOT, require_faketime, require_program, wait_until
from tests.support.fleet import set_mosquitto_user
from tests.support.namespaces import create_bridge, create_namespaces

# The last octet of each host's address in the guide. The owner runs on site-1, instead of through a tunnel.
HOST_OCTETS = {"chain": 100, "door": 21} | {
    f"{role}-{index}": first_octet + index for role, first_octet in [("site", 0), ("pi", 10)] for index in (1, 2, 3, 4)
}
CHAIN_HOST = "192.0.2.100"
# libfaketime 0.9.10 breaks the system call behind time.sleep when the monotonic clock is not faked.
_SLEEP_PATCH = "import select, time; time.sleep = lambda seconds: select.select([], [], [], seconds)"


class DeployGuideRunner:
    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack
        self.host_namespaces = dict(
            zip(HOST_OCTETS, stack.enter_context(create_namespaces(len(HOST_OCTETS))), strict=True)
        )
        address_by_namespace = {
            self.host_namespaces[name]: f"192.0.2.{octet}/24" for name, octet in HOST_OCTETS.items()
        }
        create_bridge(self.host_namespaces["chain"], address_by_namespace)
        with self.host_namespaces["chain"].enter_namespace():
            self.chain_url = stack.enter_context(services.run_anvil(host=CHAIN_HOST))
        pages = [(REPOSITORY_ROOT / "docs" / name).read_text() for name in ("deploy.md", "operations.md")]
        text = "".join(pages).replace("\\\n", "")
        text = text.replace("http://127.0.0.1:8545", self.chain_url)
        self._commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines()
        self.processes = []
        (directory / "sitecustomize.py").write_text(_SLEEP_PATCH)
        self.set_clocks(time.time())
        program_directories = [Path(path).parent for path in (sys.executable, require_program("mosquitto"))]
        self._subprocess_options = {
            "cwd": directory,
            "env": {
                **os.environ,
                "PATH": os.pathsep.join([*map(str, program_directories), os.environ["PATH"]]),
                "no_proxy": CHAIN_HOST,
                "LD_PRELOAD": require_faketime(),
                "FAKETIME_TIMESTAMP_FILE": str(directory / "clock"),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "PYTHONPATH": os.pathsep.join([str(directory), str(REPOSITORY_ROOT)]),
                "NO_FAKE_STAT": "1",
            },
        }

    def set_clocks(self, now):
        (self.directory / "clock.new").write_text(f"{now - time.time():+.0f}")
        (self.directory / "clock.new").replace(self.directory / "clock")

    def find_command(self, substring):
        (matching_command,) = (command for command in self._commands if substring in command)
        return matching_command

    def _get_namespace(self, command):
        kit = re.match(r"cd ([\w-]+)", command)
        return self.host_namespaces.get(kit and kit[1], self.host_namespaces["site-1"])

    def run_unchecked(self, command):
        with self._get_namespace(command).enter_namespace():
            return subprocess.run(["bash", "-c", command], capture_output=True, text=True, **self._subprocess_options)

    def run_checked(self, command):
        result = self.run_unchecked(command)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_documented_command(self, substring):
        return self.run_checked(self.find_command(substring))

    def start_process(self, command):
        """Start `command`, and return a function that reads its output so far."""
        log_path = self.directory / f"{len(list(self.directory.glob('*.log')))}.log"
        with log_path.open("w") as file, self._get_namespace(command).enter_namespace():
            exec_command = command.replace("&& ", "&& exec stdbuf -oL ")
            process = subprocess.Popen(
                ["bash", "-c", exec_command], stdout=file, stderr=file, **self._subprocess_options
            )
        self.processes.append(process)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        self._stack.callback(lambda: print(command, log_path.read_text()[-3000:], sep="\n"))
        return log_path.read_text

    def start_store(self, site):
        with self.host_namespaces[site].enter_namespace():
            self._stack.enter_context(services.run_kubo(self.directory / f"ipfs-{site}", port=5001))

    def start_broker(self, site):
        set_mosquitto_user(self.directory / site)
        read_log = self.start_process(self.find_command("mosquitto -c").replace("site-1", site))
        wait_until(lambda: " running" in read_log())
        return read_log

    def start_gateway(self, site):
        fast_timing = "export BLOCKHFL_TIMING__INTERVAL=0 BLOCKHFL_TIMING__POLL=0.5; exec"
        return self.start_process(
            f"cd {site}; {fast_timing} {self.find_command('&& blockhfl gateway').partition('&& ')[2]}"
        )

    def start_agent(self, name):
        return self.start_process(self.find_command("&& blockhfl agent").replace("pi-1", name))
