"""The parameters of differential privacy. This module does not import OpenDP, so a detecting agent may import it."""

from typing import Annotated

from msgspec import Meta, Struct

PRIVACY_UNIT = "one training row of one agent"
DEFAULT_DELTA = 1e-5
MIN_EPSILON, MAX_EPSILON = 0.01, 100.0
MIN_DELTA, MAX_DELTA = 1e-8, 1e-3
MAX_RELEASES = 100


class PrivacyBudget(Struct, frozen=True, forbid_unknown_fields=True):
    """All of an agent's updates together are (`epsilon`, `delta`)-private, for adding or removing one row.

    A release is one set of synthetic rows. Any number of rounds may train on it, and a change of the agent's rows
    needs another. The budget is divided equally among `releases`.
    """

    epsilon: Annotated[float, Meta(ge=MIN_EPSILON, le=MAX_EPSILON)]
    delta: Annotated[float, Meta(ge=MIN_DELTA, le=MAX_DELTA)] = DEFAULT_DELTA
    releases: Annotated[int, Meta(ge=1, le=MAX_RELEASES)] = 4


class PrivacyCost(Struct, frozen=True, forbid_unknown_fields=True):
    """A mechanism's `delta`-approximate `rho`-zCDP (zero-concentrated DP). Both values add under composition."""

    rho: Annotated[float, Meta(ge=0)]
    delta: Annotated[float, Meta(ge=0)]

    def __mul__(self, factor: float) -> PrivacyCost:
        return PrivacyCost(self.rho * factor, self.delta * factor)
