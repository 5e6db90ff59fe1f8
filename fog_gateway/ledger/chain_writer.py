"""A gateway's transactions. Other gateways may send the same ones, and any may be mined first."""

from collections.abc import Sequence

from chain.errors import RejectedError
from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.roster import Roster
from chain.registry import RegistryReceipt, RoundRegistry


def commit_round(registry: RoundRegistry, certificate: Certificate, sender_key: SigningKey) -> RegistryReceipt | None:
    """Return the receipt, or None if the round is already committed or the chain has lost its parent."""
    try:
        return registry.commit_certificate(certificate, sender_key)
    except RejectedError:
        if registry.get_head_round() != certificate.head.round - 1:
            return None
        raise


def resubmit_records(registry: RoundRegistry, records: Sequence[Roster | Certificate], sender_key: SigningKey) -> None:
    """Send `records`, which the chain has lost, in order. Records that are already restored are skipped."""
    for record in records:
        if isinstance(record, Certificate):
            commit_round(registry, record, sender_key)
            continue
        try:
            registry.set_roster(record, sender_key)
        except RejectedError:
            if registry.get_roster().epoch < record.epoch:
                raise
