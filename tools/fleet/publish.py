"""Publication of a model by the owner, without a training round: the genesis model or a replacement."""

from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.registry import RoundRegistry
from chain.stores.store import ContentStore
from models.aggregation.validation import count_correct_predictions
from models.errors import DataError
from models.model import Model
from models.rows import LabeledRows
from wire.protocol import MAX_CONTENT_BYTES


def publish_model(
    registry: RoundRegistry, store: ContentStore, owner_key: SigningKey, model: Model, validation: LabeledRows
) -> Certificate:
    validation_bytes = validation.to_bytes()
    if len(validation_bytes) > MAX_CONTENT_BYTES:
        raise DataError(
            f"The validation set is over {MAX_CONTENT_BYTES >> 20} MiB, more than gateways exchange. "
            "Use fewer rows or columns."
        )
    round = registry.get_head_round() + 1
    correct_count = count_correct_predictions(model, validation)
    manifest = Manifest(
        round=round,
        parent=registry.get_certificate().head.manifest if round else "",
        kind="published",
        leader=owner_key.address,
        model=store.put_block(model.to_bytes()),
        validation=store.put_block(validation_bytes),
        rows=len(validation),
        correct=correct_count,
        best=correct_count,
    )
    store.put_block(manifest.to_bytes())
    head = manifest.to_head(registry.get_roster().epoch)
    signature = owner_key.sign_digest(head.compute_digest(registry.anchor))
    certificate = Certificate.from_signatures(head, {owner_key.address: signature})
    registry.commit_certificate(certificate, owner_key)
    return certificate
