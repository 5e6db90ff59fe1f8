"""Runs `blockhfl run` in a subprocess, and calls its API through the link that it prints."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import psutil

from tests.support.command import COMMAND
from tests.support.environment import require_program, wait_until
from tests.support.site_api import create_api_client
from tools.traffic import Capture

TIMEOUT_SECONDS = 150


class ApiReader:
    """Queries a gateway through `self.api`."""

    def get_json(self, path):
        return self.api.get(f"/api/{path}").raise_for_status().json()

    def wait_for(self, condition):
        return wait_until(condition, TIMEOUT_SECONDS, interval_seconds=0.2)

    def list_incidents(self, query=""):
        return self.get_json(f"incidents?limit=500&{query}")["items"]

    def wait_for_incident(self, query):
        return self.wait_for(lambda: self.list_incidents(query))[-1]

    def download_packets(self, incident, directory, min_count=1):
        """Return the incident's capture as tshark reads it: a (source, destination, frame length) for each packet."""
        path = f"incidents/{incident['id']}/capture"
        self.wait_for(lambda: self.get_json(path)["packets"] >= min_count)
        (capture_path := directory / "incident.pcap").write_bytes(
            self.api.get(f"/api/{path}.pcap").raise_for_status().content
        )
        fields = [argument for field in ("ip.src", "ip.dst", "frame.len") for argument in ("-e", field)]
        command = [require_program("tshark"), "-n", "-r", capture_path, "-T", "fields", *fields]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return [tuple(line.split("\t")) for line in output.splitlines()]


class RunningSite(ApiReader):
    def __init__(self, process, log_path, stack):
        self.process, self._log_path, self._stack = process, log_path, stack
        self._has_sent_header = False

    @property
    def output(self):
        return self._log_path.read_text()

    @cached_property
    def api(self):
        address, token = self.wait_for_output(r"Dashboard: http://(\S+)/#token=(\S+)").groups()
        return self._stack.enter_context(create_api_client(address, token))

    def wait_for_output(self, pattern):
        def match_pattern():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return self.wait_for(match_pattern)

    def send_capture(self, capture, start_seconds=0):
        """Write `capture` to the standard input of a site that was started with `--read -`."""
        header, self._has_sent_header = b"" if self._has_sent_header else Capture(()).encode_header(), True
        self.process.stdin.write(header + capture.shift_time(start_seconds).encode_records())
        self.process.stdin.flush()

    def stop_cleanly(self):
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert "Traceback" not in self.output


@contextmanager
def start_site(state_directory, *arguments, program=COMMAND, **options):
    """Yield a RunningSite on a free port. Its output is printed at the end, for a failed test's report."""
    command = [*program, "run", "--state", state_directory, "--listen", "127.0.0.1:0", *arguments]
    with ExitStack() as stack:
        log_file = stack.enter_context(tempfile.NamedTemporaryFile())
        process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file, **options)
        site = RunningSite(stack.enter_context(process), Path(log_file.name), stack)
        try:
            yield site
        finally:
            if process.poll() is None:
                process.kill()
            print(site.output)
