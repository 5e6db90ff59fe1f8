"""A model of contracts/Registry.sol on a chain that can revert its last blocks."""

from tests.schedules.primitives import recover_signer_cached
from tests.support import fixtures


class SimulatedRegistry:
    def __init__(self, roster, genesis):
        self.roster = roster
        self.rounds = [genesis]

    def commit_round(self, certificate):
        """Return whether the transaction succeeds."""
        head, roster = certificate.head, self.roster
        if (head.epoch, head.round) != (roster.epoch, len(self.rounds)):
            return False
        if head.parent != self.rounds[-1].head.manifest:
            return False
        signers = [
            recover_signer_cached(head.compute_digest(fixtures.ANCHOR), signature)
            for signature in certificate.signatures
        ]
        if head.leader == fixtures.OWNER_KEY.address:
            is_authorized = signers == [head.leader]
        else:
            is_authorized = (
                len(signers) >= roster.quorum
                and {head.leader, *signers} <= set(roster.gateways)
                and signers == sorted(set(signers))
            )
        if is_authorized:
            self.rounds.append(certificate)
        return is_authorized

    def revert_rounds(self, round_count):
        retained_count = max(1, len(self.rounds) - round_count)
        self.rounds, reverted_certificates = self.rounds[:retained_count], self.rounds[retained_count:]
        return reverted_certificates
