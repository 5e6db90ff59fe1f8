"""Checks the gRPC connection to a gateway, and the local clock's skew from the gateways' clocks."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tools.doctor import certificates
from tools.doctor.checks import CheckResult
from wire.errors import WireError
from wire.settings.sections import GatewayEndpoint, TlsSettings

MAX_CLOCK_SKEW_SECONDS = 60
SET_CLOCK_HINT = "Set the clock, and keep it set: timedatectl set-ntp true"


def check_gateway(endpoint: GatewayEndpoint, tls: TlsSettings) -> CheckResult:
    _measure_clock_skew(endpoint, tls)
    return CheckResult(
        "ok", f"{endpoint.name} at {endpoint.dial} accepts this node, and uses the same protocol version."
    )


def check_clock(tls: TlsSettings, endpoints: Sequence[GatewayEndpoint]) -> CheckResult:
    valid_from = max(
        certificate.not_valid_before_utc for certificate in certificates.read_certificates(tls.certificate)
    )
    if time.time() < valid_from.timestamp():
        detail = f"The clock is before {valid_from:%Y-%m-%d}, when this node's certificate becomes valid."
        return CheckResult("fail", detail, SET_CLOCK_HINT)
    with ThreadPoolExecutor(len(endpoints) or 1) as executor:
        futures = {endpoint.name: executor.submit(_measure_clock_skew, endpoint, tls) for endpoint in endpoints}
    skews = {name: future.result() for name, future in futures.items() if not isinstance(future.exception(), WireError)}
    if not skews:
        return CheckResult("ok", "The certificate's start date has passed. No gateway was reachable to compare clocks.")
    excessive_skews = [
        f"{abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} {name}"
        for name, skew in skews.items()
        if abs(skew) > MAX_CLOCK_SKEW_SECONDS
    ]
    if not excessive_skews:
        return CheckResult("ok", f"It is within {max(map(abs, skews.values())):.1f} s of {', '.join(skews)}.")
    hint = "On the machine that is wrong, run: timedatectl set-ntp true"
    return CheckResult(
        "fail" if len(excessive_skews) == len(skews) else "warn", f"It is {', '.join(excessive_skews)}.", hint
    )


def _measure_clock_skew(endpoint: GatewayEndpoint, tls: TlsSettings) -> float:
    from wire.rpc.client import GatewayClient  # A sensor, which has no gateway, does not install gRPC.

    with closing(GatewayClient(endpoint, tls)) as client:
        gateway_time = client.get_gateway_time()
        return time.time() - gateway_time
