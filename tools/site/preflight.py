"""The checks of a site's packet source and listen address, which fail before any state is created."""

import os
import shlex
import socket
import sys
from pathlib import Path

from edge_agent.sensor.capture.interface import CapturePermissionError, InterfaceCapture
from tools.errors import RunError
from wire.errors import WireError
from wire.http.listener import create_listening_socket
from wire.settings.sections import ListenerSettings


def check_interface(interface_name: str, state_path: Path) -> None:
    """Raise WireError or RunError unless this process can capture on `interface_name`."""
    try:
        InterfaceCapture(interface_name).close()
    except CapturePermissionError as error:
        command = _format_privileged_command(state_path)
        raise RunError(
            f"{error.cause} In a container, add --cap-add NET_RAW --entrypoint with-net-raw. "
            f"Elsewhere, this command grants only that capability, and keeps your user:\n{command}"
        ) from None


def _format_privileged_command(state_path: Path) -> str:
    """Return this command under setpriv. A file capability on the interpreter would apply to every script."""
    identity = f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--init-groups", "--reset-env"
    capabilities = "--inh-caps=+net_raw", "--ambient-caps=+net_raw"
    is_module = Path(sys.argv[0]).name == "__main__.py"
    program = [sys.executable, "-P", "-m", "tools"] if is_module else [str(Path(sys.argv[0]).absolute())]
    # sudo resets the variables that select the default state directory.
    has_state_option = any(argument.partition("=")[0] == "--state" for argument in sys.argv)
    state_option = [] if has_state_option else ["--state", str(state_path)]
    return shlex.join(["sudo", "setpriv", *identity, *capabilities, *program, *sys.argv[1:], *state_option])


def resolve_listen_address(listen: str) -> str:
    """Return `listen` with a free port in place of port 0. Raises RunError if it is invalid or unavailable."""
    host, _, port = listen.rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    try:
        if port == "0":
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host.strip("[]"), 0), family=family) as listener:
                port = str(listener.getsockname()[1])
        settings = ListenerSettings(listen=f"{host}:{port}")
    except ValueError, OSError:
        raise RunError("--listen takes an IP address and a port, such as 127.0.0.1:7480 or [::]:8443.") from None
    try:
        create_listening_socket(settings).close()
    except WireError:
        raise RunError(
            f"Cannot listen on {settings.listen}: the port is taken, or the address is not this machine's. "
            "Stop what uses it, or choose another with --listen."
        ) from None
    return settings.listen
