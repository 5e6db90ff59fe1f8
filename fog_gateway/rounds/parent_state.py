"""The state that a round starts from."""

from dataclasses import dataclass

from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.records.roster import Anchor, Roster
from models.model import Model
from models.rows import LabeledRows


@dataclass(frozen=True)
class ParentState:
    """A committed round with its decoded blocks."""

    anchor: Anchor
    certificate: Certificate
    head_roster: Roster  # the roster that signed `certificate`
    current_roster: Roster  # the latest roster, which signs the next round
    manifest: Manifest
    model: Model
    validation_set: LabeledRows
