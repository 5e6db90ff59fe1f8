"""Describes a conversation in words."""

from socket import IPPROTO_TCP

from edge_agent.address_scope import PUBLIC
from edge_agent.baseline import services
from edge_agent.baseline.observations import Observation
from edge_agent.sensor.codes import AppProtocol, IcsOperation

_OPERATION_PHRASES: dict[int, str] = {
    IcsOperation.OTHER: "sent an uncommon request to",
    IcsOperation.READ: "read values from",
    IcsOperation.ENUMERATE: "requested the identity of",
    IcsOperation.WRITE: "wrote values on",
    IcsOperation.PROGRAM: "sent a programming request to",
    IcsOperation.STOP: "sent a stop or restart request to",
}
_MODBUS_PHRASES = {
    1: "read coils from",
    2: "read inputs from",
    **dict.fromkeys((3, 4), "read registers from"),
    **dict.fromkeys((5, 15), "wrote coils on"),
    **dict.fromkeys((6, 16, 22, 23), "wrote registers on"),
}
_FUNCTION_TERMS: dict[int, str] = {AppProtocol.IEC104: "type", AppProtocol.ETHERNET_IP: "service"}


def describe_conversation(observation: Observation) -> str:
    """Return a clause such as `10.1.0.66 wrote registers on 10.1.0.5 (Modbus function 6)`."""
    client, client_scope, server, server_scope = observation.get_endpoints()
    client = f"External host {client}" if client_scope == PUBLIC else client
    server = f"external host {server}" if server_scope == PUBLIC else server
    port, application, function = observation.server_port, observation.application, observation.function
    if observation.operation:
        phrase = _OPERATION_PHRASES[observation.operation]
        if application == AppProtocol.MODBUS:
            phrase = _MODBUS_PHRASES.get(function, phrase)
        term = _FUNCTION_TERMS.get(application, "function")
        return f"{client} {phrase} {server} ({services.get_service_name(port, application)} {term} {function})"
    verb = "connected to" if observation.protocol == IPPROTO_TCP else "sent packets to"
    return f"{client} {verb} {server} on {services.format_service(observation.protocol, port, application)}"
