"""The API's request and response models. Times are Unix seconds, and `attack` is serialized as `class`."""

from fog_gateway.site.schemas.base import ApiSchema
from fog_gateway.site.schemas.devices import Device
from fog_gateway.site.schemas.incidents import (
    SILENT_CLASS,
    Evidence,
    Incident,
    Incidents,
    Judgement,
    Provenance,
    Verdict,
)
from fog_gateway.site.schemas.labels import SiteLabel
from fog_gateway.site.schemas.rounds import Exclusion, Round, Rounds, Score
from fog_gateway.site.schemas.site import Counts, Site

__all__ = [
    "SILENT_CLASS",
    "ApiSchema",
    "Counts",
    "Device",
    "Evidence",
    "Exclusion",
    "Incident",
    "Incidents",
    "Judgement",
    "Provenance",
    "Round",
    "Rounds",
    "Score",
    "Site",
    "SiteLabel",
    "Verdict",
]
