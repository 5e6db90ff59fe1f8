"""The readiness check behind /readyz on agents, sensors and gateways."""

from collections.abc import Callable

# Returns one message for each reason that the service is not ready, and none if it is ready.
type ReadinessCheck = Callable[[], list[str]]
