"""Loads and checks a committed round's blocks, for gateways, `blockhfl verify` and the owner's commands."""

from chain.errors import RejectedError
from chain.records.certificate import Certificate
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from chain.records.roster import Anchor, Roster
from chain.stores.store import BlockSource
from fog_gateway.rounds.parent_state import ParentState
from models.model import MAX_MODEL_BYTES, Model
from models.rows import LabeledRows
from wire.protocol import MAX_CONTENT_BYTES


def load_round(
    anchor: Anchor, certificate: Certificate, roster: Roster, fetch: BlockSource, previous: ParentState | None = None
) -> ParentState:
    """Return the round of `certificate`, whose signatures the caller has verified against `roster`.

    `fetch` must verify each block's CID. The validation set of `previous` is reused if it is unchanged.
    Raises RejectedError if the blocks are inconsistent, and DataError if one is malformed.
    """
    head = certificate.head
    manifest = Manifest.from_bytes(fetch(head.manifest, MAX_MANIFEST_BYTES))
    if manifest.to_head(head.epoch) != head:
        raise RejectedError(f"The manifest of round {head.round} does not match the signed head.")
    model = Model.from_bytes(fetch(head.model, MAX_MODEL_BYTES))
    if previous and previous.manifest.validation == manifest.validation:
        validation_set = previous.validation_set
    else:
        validation_set = LabeledRows.from_bytes(fetch(manifest.validation, MAX_CONTENT_BYTES))
    if (validation_set.schema, len(validation_set)) != (model.schema, manifest.rows):
        raise RejectedError(f"The validation set of round {head.round} does not match the model's schema and `rows`.")
    return ParentState(anchor, certificate, roster, roster, manifest, model, validation_set)
