"""A site from real kits (Mosquitto with TLS and an ACL, a gateway, an agent and a sensor) and the faults of each."""

import contextlib
import fcntl
import json
import os
import random
import resource
import signal
import subprocess
import threading
from pathlib import Path

import httpx

from fog_gateway.membership import mosquitto
from fog_gateway.membership.certificate_authority import get_tls_paths
from tests.chaos.launcher import run_chaos_node
from tests.chaos.traffic import SCAN_CLASS, SCAN_PACKET_COUNT, SensorRun, WrittenScan, build_scan
from tests.support import services
from tests.support.environment import require_faketime, require_program, wait_until
from tests.support.fleet import invoke_cli, set_mosquitto_user
from tests.support.site_api import create_api_client
from tools.embedded.ports import reserve_port
from tools.processes import forkserver
from tools.traffic import Capture
from wire.mqtt.connection import MqttConnection
from wire.settings.sections import BrokerSettings

NODE_NAMES = ("broker", "gateway", "agent", "sensor")
_KIT_NAMES = {"broker": "site-1/broker", "gateway": "site-1", "agent": "pi", "sensor": "door"}
_SLICE_PACKET_COUNT = 15  # A scan is written in slices, so that faults also strike in the middle of one.
_PIPE_BYTES = 1 << 20
_PRELOADED_MODULES = (
    *forkserver.NODE_MODULES,
    "models.runtimes.onnx_runtime",
    "edge_agent.sensor.service",
    "tests.chaos.preload",
)


@contextlib.contextmanager
def _set_environment(variables):
    os.environ.update(variables)
    yield
    for name in variables:
        del os.environ[name]


class ChaosSite:
    """It starts this process's forkserver with libfaketime, so it needs a process of its own."""

    def __init__(self, directory, stack):
        self.directory, self.kits = directory, directory / "fleet" / "kits"
        self.scans, self.sensor_runs, self.siem_alerts, self.statuses = [], [], [], {}
        self._processes, self._stdin_pipes, self._slices = {}, {}, []
        self._clock_variables = {
            "LD_PRELOAD": require_faketime(),
            "FAKETIME_TIMESTAMP_FILE": str(directory / "broker.clock"),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        for name in NODE_NAMES:
            self.set_clock_offset(name, 0)
        with _set_environment(self._clock_variables):
            stack.enter_context(forkserver.start_forkserver("buckets", _PRELOADED_MODULES))
        host = f"127.{random.randrange(1, 255)}.{random.randrange(255)}.1"
        chain, http_port = stack.enter_context(services.run_anvil()), stack.enter_context(reserve_port())
        with contextlib.chdir(directory):
            invoke_cli(f"init --chain {chain} --ipfs blocks --fund --site site-1={host},http=127.0.0.1:{http_port}")
            for role, name in (("agent", "pi"), ("sensor", "door"), ("reader", "siem")):
                invoke_cli(f"enroll {role} {name} --site site-1 --offline")
        set_mosquitto_user(self.kits / "site-1")
        stack.callback(lambda: [self.kill_node(name) for name in list(self._processes)])
        self.start_node("broker")
        self.start_node("gateway")
        tls = get_tls_paths(self.kits / "siem")
        topics = ["blockhfl/site-1/alerts/pi", "blockhfl/site-1/status/+"]
        self.siem = MqttConnection(
            BrokerSettings(host=host, port=8883, tls=tls), "siem", topics, self._record_message, persistent_session=True
        )
        self.siem.connect_in_background()
        stack.callback(self.siem.close)
        token_path = self.kits / "site-1" / "site-1-state" / "api.token"
        wait_until(token_path.exists, 200)
        self._api = stack.enter_context(create_api_client(f"127.0.0.1:{http_port}", token_path.read_text().strip()))

    def start_node(self, name):
        kit_directory, clock_path = self.kits / _KIT_NAMES[name], self.directory / f"{name}.clock"
        output_reader, output_writer = forkserver.CONTEXT.Pipe(duplex=False)
        threading.Thread(target=self._copy_log, args=(name, output_reader), daemon=True).start()
        if name == "broker":
            with output_writer:
                # Python ignores SIGXFSZ, and so does this child, for which a file size limit is then a write error.
                self._processes[name] = subprocess.Popen(
                    [require_program("mosquitto"), "-c", "mosquitto.conf"],
                    cwd=kit_directory,
                    env=os.environ | self._clock_variables,
                    stdout=output_writer.fileno(),
                    stderr=subprocess.STDOUT,
                    restore_signals=False,
                )
            return
        stdin_reader, self._stdin_pipes[name] = forkserver.CONTEXT.Pipe(duplex=False)
        progress = forkserver.CONTEXT.RawArray("q", 2)
        arguments = name, kit_directory, stdin_reader, output_writer, clock_path, progress
        self._processes[name] = forkserver.CONTEXT.Process(target=run_chaos_node, args=arguments)
        forkserver.start_child(self._processes[name], stdin_reader, output_writer)
        if name == "sensor":
            fcntl.fcntl(self._stdin_pipes[name].fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            os.write(self._stdin_pipes[name].fileno(), Capture(()).encode_header())
            self.sensor_runs.append(SensorRun(progress))

    def kill_node(self, name):
        process = self._processes.pop(name)
        process.kill()
        if name == "broker":
            process.wait()
            for prefix in ("faketime_shm", "sem.faketime_sem"):  # libfaketime removes these only at a normal exit.
                Path(f"/dev/shm/{prefix}_{process.pid}").unlink(missing_ok=True)
        else:
            process.join()
        if pipe := self._stdin_pipes.pop(name, None):
            pipe.close()
        if name == "sensor":
            self.sensor_runs[-1].was_killed, self._slices = True, []

    def suspend_node(self, name):
        os.kill(self._processes[name].pid, signal.SIGSTOP)

    def resume_node(self, name):
        os.kill(self._processes[name].pid, signal.SIGCONT)

    def reload_broker(self):
        wait_until(lambda: mosquitto.reload_broker(self.kits / _KIT_NAMES["broker"]))

    def set_disk_full(self, name, is_full):
        """With a file size limit of zero, every write to a file fails."""
        if name == "gateway":  # It exits with an error if it cannot open its history at startup.
            self.fetch_json("/api/site")
        soft_limit = 0 if is_full else resource.RLIM_INFINITY
        resource.prlimit(self._processes[name].pid, resource.RLIMIT_FSIZE, (soft_limit, resource.RLIM_INFINITY))

    def set_clock_offset(self, name, seconds):
        (temporary_path := self.directory / "clock.new").write_text(f"{seconds:+}\n")
        temporary_path.replace(self.directory / f"{name}.clock")

    def list_exited_nodes(self):
        """Return the nodes that have ended without being killed."""
        return [
            name
            for name, process in self._processes.items()
            if (process.poll() if name == "broker" else process.exitcode) is not None
        ]

    def write_slice(self):
        """Write the next part of a scan to the sensor, if it runs."""
        if "sensor" not in self._processes:
            return
        run = self.sensor_runs[-1]
        if not self._slices:
            frames = build_scan(len(self.scans)).frames
            self.scans.append(WrittenScan(len(self.scans), run, run.packet_count))
            starts = range(0, SCAN_PACKET_COUNT, _SLICE_PACKET_COUNT)
            self._slices = [Capture(frames[start : start + _SLICE_PACKET_COUNT]) for start in starts]
        os.write(self._stdin_pipes["sensor"].fileno(), self._slices.pop(0).encode_records())
        run.packet_count += _SLICE_PACKET_COUNT

    def write_scans(self, count):
        """Finish the scan in progress, write `count` more, and wait until the sensor has published them."""
        end_count = len(self.scans) + count
        while self._slices or len(self.scans) < end_count:
            self.write_slice()
        run = self.sensor_runs[-1]
        wait_until(lambda: run.progress[0] == run.packet_count)

    def fetch_json(self, path, **parameters):
        """Return the gateway's response, once it responds."""

        def try_request():
            with contextlib.suppress(httpx.TransportError):
                return [self._api.get(path, params=parameters).raise_for_status().json()]

        return wait_until(try_request)[0]

    def fetch_scan_incidents(self):
        incidents, parameters = [], {"class": SCAN_CLASS, "limit": 500}
        while True:
            page = self.fetch_json("/api/incidents", **parameters)
            incidents += page["items"]
            if page["next"] is None:
                return incidents
            parameters["before"] = page["next"]

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def _record_message(self, topic, payload):
        if "/alerts/" in topic:
            self.siem_alerts.append(payload)
        else:
            self.statuses[topic.rpartition("/")[2]] = json.loads(payload)

    def _copy_log(self, name, reader):
        with reader, (self.directory / f"{name}.log").open("ab", buffering=0) as log_file:
            while data := os.read(reader.fileno(), 1 << 16):
                log_file.write(data)
