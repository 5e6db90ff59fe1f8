"""Builds the list of checks for each role. Imports are deferred, so a role loads only the modules that it needs."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tools.doctor import broker, gateways, health
from tools.doctor.certificates import RECOPY_KIT_HINT, check_certificate, check_secret_permissions
from tools.doctor.checks import CheckResult, DiagnosticCheck
from wire.http.token import TOKEN_FILE_NAME
from wire.settings import loader
from wire.settings.sections import BrokerSettings, GatewayEndpoint, ListenerSettings, TlsSettings
from wire.tls import NodeIdentity

_ENROLLMENT_HINT = "Check with the owner that this node is enrolled there, and that both run one release."
_CHAIN_HINT = "Check `chain` and `anchor` in the settings."
_STORE_HINT = "Start Kubo, or correct `store`."


def detect_role(path: Path) -> str:
    """Return the role from the file name, or else from a section that is specific to one role."""
    if path.stem in ("gateway", "agent", "sensor"):
        return path.stem
    document = {}
    with suppress(ValueError):  # load_settings() reports the syntax error later.
        document = tomllib.loads(path.read_text("utf-8-sig"))
    return "agent" if "gateway" in document else "gateway" if "anchor" in document else "sensor"


def build_gateway_checks(path: Path, environment: Mapping[str, str]) -> Iterator[DiagnosticCheck]:
    from fog_gateway.membership.members import GatewayMembers
    from fog_gateway.settings import GatewaySettings
    from tools.doctor import chain

    settings = loader.load_settings(path, GatewaySettings, environment)
    peers, key_paths = (
        GatewayMembers.from_settings(settings).peers,
        [settings.key, *filter(None, [settings.site_authority])],
    )
    yield from _build_common_checks(
        settings.tls, NodeIdentity.for_gateway(settings.name), settings.broker, peers, key_paths
    )
    if settings.broker and settings.mosquitto and settings.directory and settings.site_authority:
        yield DiagnosticCheck("rights", partial(broker.check_broker_acl, settings), broker.STALE_ACL_HINT)
    for peer in peers:
        yield DiagnosticCheck(
            f"peer {peer.name}", partial(gateways.check_gateway, peer, settings.tls), _ENROLLMENT_HINT
        )
    yield DiagnosticCheck(
        "chain", partial(chain.check_chain, settings.chain, settings.anchor, settings.key), _CHAIN_HINT
    )
    yield DiagnosticCheck("ipfs", partial(chain.check_store, settings.store), _STORE_HINT)
    yield DiagnosticCheck("funds", partial(chain.check_funds, settings.chain, settings.key), _CHAIN_HINT)
    for area in ("detection", "learning") if settings.http else ():
        yield DiagnosticCheck(area, partial(health.check_site_health, settings, area), health.SERVICE_HINT)


def build_agent_checks(path: Path, environment: Mapping[str, str]) -> Iterator[DiagnosticCheck]:
    from edge_agent.settings import AgentSettings
    from tools.doctor import runtime

    settings = loader.load_settings(path, AgentSettings, environment)
    identity = NodeIdentity("agent", settings.name, settings.gateway.name)
    yield from _build_common_checks(settings.tls, identity, settings.broker, [settings.gateway])
    yield DiagnosticCheck("gateway", partial(gateways.check_gateway, settings.gateway, settings.tls), _ENROLLMENT_HINT)
    yield DiagnosticCheck("state", partial(health.check_state_files, [settings.state]), "Check `state`.")
    yield from _build_service_check("agent", settings.http, settings.state, settings.tls)
    if settings.broker:  # An agent without a broker only trains.
        hint = runtime.INFERENCE_SETTINGS_HINT
        yield DiagnosticCheck("runtime", partial(runtime.check_runtime, settings.inference), hint)
    if settings.chain or settings.store:
        from tools.doctor import chain

        if settings.chain:
            yield DiagnosticCheck("chain", partial(chain.check_chain, settings.chain, settings.anchor), _CHAIN_HINT)
        if settings.store:
            yield DiagnosticCheck("ipfs", partial(chain.check_store, settings.store), _STORE_HINT)


def build_sensor_checks(
    path: Path, environment: Mapping[str, str], interface: str | None, capture_seconds: float
) -> Iterator[DiagnosticCheck]:
    from edge_agent.sensor.settings import SensorSettings
    from tools.doctor import capture

    settings = loader.load_settings(path, SensorSettings, environment)
    yield from _build_common_checks(settings.broker.tls, None, settings.broker, [])
    yield from _build_service_check("sensor", settings.http, path.parent, settings.broker.tls)
    if interface_name := interface or settings.interface:
        yield DiagnosticCheck(
            "capture", partial(capture.check_capture_permission, interface_name), "Correct `interface`."
        )
        hint = capture.MIRROR_PORT_HINT
        yield DiagnosticCheck("mirror", partial(capture.check_port_mirroring, interface_name, capture_seconds), hint)
    else:
        skipped_result = CheckResult("skip", "No interface is set.", "Give --interface NAME.")
        yield DiagnosticCheck("capture", lambda: skipped_result, "")


def _build_service_check(
    role: str, http: ListenerSettings | None, token_directory: Path, tls: TlsSettings | None
) -> Iterator[DiagnosticCheck]:
    if http:
        token_file = http.token or token_directory / TOKEN_FILE_NAME
        yield DiagnosticCheck(
            "service", partial(health.check_device_readiness, role, http, token_file, tls), health.SERVICE_HINT
        )


def _build_common_checks(
    tls: TlsSettings | None,
    identity: NodeIdentity | None,
    broker_settings: BrokerSettings | None,
    clock_endpoints: Sequence[GatewayEndpoint],
    key_paths: Sequence[Path] = (),
) -> Iterator[DiagnosticCheck]:
    if tls:
        yield DiagnosticCheck("certificate", partial(check_certificate, tls, identity), RECOPY_KIT_HINT)
        key_paths = [tls.key, *key_paths]
        if broker_settings and broker_settings.tls and broker_settings.tls != tls:
            check_broker_certificate = partial(check_certificate, broker_settings.tls, None)
            yield DiagnosticCheck("broker certificate", check_broker_certificate, RECOPY_KIT_HINT)
            key_paths.append(broker_settings.tls.key)
        yield DiagnosticCheck("keys", partial(check_secret_permissions, key_paths), RECOPY_KIT_HINT)
        yield DiagnosticCheck("clock", partial(gateways.check_clock, tls, clock_endpoints), gateways.SET_CLOCK_HINT)
    if broker_settings:
        yield DiagnosticCheck("broker", partial(broker.check_broker, broker_settings), broker.START_BROKER_HINT)
