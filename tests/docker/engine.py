"""Runs a Compose project's services as local processes, using the host's programs instead of images.

Each service has separate namespaces, a read-only root with only its volumes, its user ID and no capabilities. Each
network is a bridge, and names resolve only on a shared network. The checkout stays writable for Numba's cache.
"""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp

import psutil

from tests.docker.definitions import parse_dockerfile_stage
from tests.support.environment import REPOSITORY_ROOT, require_program, skip_or_fail, wait_until
from tests.support.namespaces import create_namespaces

_PROGRAMS = ("anvil", "ipfs", "mosquitto", "mosquitto_pub", "mosquitto_sub", "nsenter", "chroot")
_SYSTEM_PATHS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr", sys.base_prefix, sys.prefix)


@contextmanager
def create_engine(project, directory):
    with ExitStack() as stack:
        yield ComposeEngine(project, directory, stack)


class ComposeEngine:
    def __init__(self, project, directory, stack):
        self.services, self._directory, self._stack = project["services"], directory, stack
        self._launchers, self._healthy = {}, set()
        program_directories = [Path(path).parent for path in (sys.executable, *map(require_program, _PROGRAMS))]
        self._path = os.pathsep.join([*map(str, program_directories), os.defpath])
        for name in project["volumes"]:
            self.get_volume_path(name).mkdir(0o700, parents=True)
        self._create_networks(list(project["networks"]))
        self._user_namespace_path = self._create_user_namespace()

    def get_volume_path(self, name):
        return self._directory / "volumes" / name

    def read_log(self, name):
        return (self._directory / f"{name}.log").read_text()

    def start_all_services(self):
        pending_names = [name for name, service in self.services.items() if "profiles" not in service]
        health_checked_names = [name for name in pending_names if "healthcheck" in self.services[name]]

        def start_ready_services():
            for name in pending_names.copy():
                dependencies = self.services[name].get("depends_on", {})
                if all(
                    self._is_condition_met(other_name, dependency["condition"])
                    for other_name, dependency in dependencies.items()
                ):
                    self.start_service(name)
                    pending_names.remove(name)
            return not pending_names

        wait_until(start_ready_services, 180)
        wait_until(lambda: all(self._is_condition_met(name, "service_healthy") for name in health_checked_names), 120)

    def start_service(self, name, *command):
        """Start the service `name` and return its launcher. `command` overrides its default command."""
        service, defaults = self.services[name], self._get_image_config(name)
        entrypoint, command = service["entrypoint"], list(command) or service["command"]
        if entrypoint is None:
            entrypoint, command = json.loads(defaults["ENTRYPOINT"]), command or json.loads(defaults["CMD"])
        if "pid" in service:
            namespace_process = self.get_process(service["pid"].removeprefix("service:"))
            wrapper = ["nsenter", f"--pid=/proc/{namespace_process.pid}/ns/pid", "unshare", "--mount"]
        else:
            wrapper = ["unshare", "--pid", "--kill-child", "--mount"]
        root = Path(mkdtemp(dir=self._directory))
        chroot_command = shlex.join(
            ["chroot", str(root), *self._build_user_prefix(name), *entrypoint, *(command or [])]
        )
        script = "\n".join([*map(shlex.join, self._build_mount_commands(name, root)), f"exec {chroot_command}"])
        log = self._directory / f"{name}.log"
        with self._networks[self._get_network_host(name)].enter_namespace(), log.open("w") as file:
            options = {"env": self._build_environment(name), "stdout": file, "stderr": file}
            launcher = self._launchers[name] = self._start_process([*wrapper, "sh", "-ec", script], **options)
        self._healthy.discard(name)
        self._stack.callback(lambda: print(f"== {name}", log.read_text(), sep="\n"))
        return launcher

    def get_process(self, name):
        return wait_until(self._launchers[name].children)[0]

    def stop_service(self, name):
        """Send SIGTERM to the service `name` and return its exit code."""
        self.get_process(name).terminate()
        return self._launchers[name].wait(30)

    def run_in_service(self, name, *command):
        nsenter_command = [
            "nsenter",
            "--target",
            str(self.get_process(name).pid),
            "--net",
            "--pid",
            "--mount",
            "--root",
        ]
        options = {"env": self._build_environment(name), "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([*nsenter_command, *self._build_user_prefix(name), *command], **options)

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.run_in_service(name, *command).returncode == 0

    def _is_condition_met(self, name, condition):
        if name not in self._launchers:
            return False
        exit_code = self._launchers[name].poll()
        if condition == "service_completed_successfully":
            assert not exit_code, self.read_log(name)
            return exit_code == 0
        assert exit_code is None, self.read_log(name)
        if condition == "service_healthy" and name not in self._healthy:
            # Pause between health checks, as Docker does, so that they do not starve the services of CPU.
            if psutil.wait_procs([self._launchers[name]], 0.5)[1] and self.is_healthy(name):
                self._healthy.add(name)
            return name in self._healthy
        return True

    def _start_process(self, command, **options):
        def kill_launcher():
            if launcher.poll() is None:
                for child in launcher.children():
                    child.kill()
                launcher.kill()
                launcher.wait()

        launcher = psutil.Popen(command, stdin=subprocess.DEVNULL, **options)
        self._stack.callback(kill_launcher)
        return launcher

    def _create_user_namespace(self):
        """Return the path of a user namespace that maps root to the services' user and grants no capabilities."""
        (user,) = {service["user"] for service in self.services.values()}
        uid, gid = user.split(":")
        command = ["unshare", f"--map-user={uid}", f"--map-group={gid}", "sh", "-c", "echo; exec sleep 1h"]
        namespace_process = self._start_process(command, stdout=subprocess.PIPE)
        with namespace_process.stdout:
            if not namespace_process.stdout.readline():
                skip_or_fail("needs permission to create user namespaces")
        return f"/proc/{namespace_process.pid}/ns/user"

    def _build_user_prefix(self, name):
        working_directory = self.services[name].get("working_dir") or self._get_image_config(name).get("WORKDIR", "/")
        return ["nsenter", "--user=/user", "--preserve-credentials", "env", "--chdir", working_directory]

    def _get_image_config(self, name):
        tag = self.services[name]["image"]
        builds = {
            service["image"]: service["build"]["target"] for service in self.services.values() if "build" in service
        }
        return parse_dockerfile_stage(builds[tag]) if tag in builds else {}

    def _build_environment(self, name):
        image_environment = dict(pair.split("=") for pair in self._get_image_config(name).get("ENV", "").split())
        return {**image_environment, **self.services[name].get("environment", {}), "PATH": self._path}

    def _build_mount_commands(self, name, root):
        def create_mount_point(target, is_file=False):
            path = root / target.lstrip("/")
            yield ["install", "-D", os.devnull, str(path)] if is_file else ["mkdir", "-p", str(path)]

        service, hosts = self.services[name], root.with_suffix(".hosts")
        hosts.write_text(self._format_hosts_file(self._get_network_host(name)))
        yield ["mount", "-t", "tmpfs", "root", str(root)]
        for entry in ["/proc", *service["tmpfs"]]:
            target, _, options = entry.partition(":")
            kind = "proc" if target == "/proc" else "tmpfs"
            yield ["mount", "--mkdir", "-t", kind, "-o", options or "rw", kind, f"{root}{target}"]
        # .tools may be a symbolic link to a directory outside the checkout.
        host_paths = dict.fromkeys([*_SYSTEM_PATHS, str(REPOSITORY_ROOT), str((REPOSITORY_ROOT / ".tools").resolve())])
        binds = [(path, path, "rw") for path in host_paths if Path(path).exists()]
        binds.append((self._user_namespace_path, "/user", "rw"))
        for volume in service.get("volumes", []):
            source = volume["source"]
            if volume["type"] == "volume":
                source = self.get_volume_path(source) / volume["volume"].get("subpath", "")
            binds.append((str(source), volume["target"], "ro" if volume.get("read_only") else "rw"))
        for source, target, mode in binds:
            yield from create_mount_point(target, not Path(source).is_dir())
            yield ["mount", "--no-canonicalize", "--rbind", "-o", mode, source, f"{root}{target}"]
        yield ["mount", "--bind", str(hosts), f"{root}/etc/hosts"]
        if "WORKDIR" in self._get_image_config(name):
            yield from create_mount_point(self._get_image_config(name)["WORKDIR"])
        if service.get("read_only"):
            yield ["mount", "-o", "remount,ro", str(root)]

    def _get_network_host(self, name):
        return self.services[name].get("network_mode", name).removeprefix("service:")

    def _format_hosts_file(self, name):
        attached_networks = self.addresses[name]
        lines = [
            f"{address} {other_name}\n"
            for other_name, addresses in self.addresses.items()
            for network, address in addresses.items()
            if network in attached_networks
        ]
        return "".join(["127.0.0.1 localhost\n", *lines])

    def _create_networks(self, networks):
        hosts = [name for name in self.services if self._get_network_host(name) == name]
        switch, *host_namespaces = self._stack.enter_context(create_namespaces(1 + len(hosts)))
        self._networks, self.addresses = dict(zip(hosts, host_namespaces, strict=True)), {name: {} for name in hosts}
        for network_index, network in enumerate(networks):
            switch.run_ip("link", "add", "name", f"bridge{network_index}", "up", "type", "bridge")
            for host_index, (name, host) in enumerate(self._networks.items(), 1):
                if network in self.services[name]["networks"]:
                    port, interface = f"port{network_index}-{host_index}", f"eth{network_index}"
                    switch.run_ip("link", "add", port, "type", "veth", "peer", "name", interface, "netns", host.name)
                    switch.run_ip("link", "set", port, "master", f"bridge{network_index}", "up")
                    address = self.addresses[name][network] = f"10.9.{network_index}.{host_index}"
                    host.run_ip("address", "add", f"{address}/24", "dev", interface)
                    host.run_ip("link", "set", interface, "up")
