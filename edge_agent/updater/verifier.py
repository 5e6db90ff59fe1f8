"""Decides whether a model may be installed. Every trust decision is made here, without I/O.

Only the pinned anchor is trusted, not the gateway, chain node or store that supplied a candidate.
"""

from functools import lru_cache

from chain.cid import verify_content
from chain.errors import RejectedError
from chain.records.certificate import Certificate, Head
from chain.records.roster import Anchor, Roster
from models.model import MAX_MODEL_BYTES, Model


class RollbackError(RejectedError):
    """The head is not newer than the installed one."""


class RevokedRosterError(RejectedError):
    """The head is signed under an older roster, and too few of its signers are on the newest one."""


class UpdateVerifier:
    def __init__(self, anchor: Anchor) -> None:
        self._anchor = anchor
        self.head: Head | None = None
        self.roster: Roster | None = None  # the newest seen, which may be newer than the head's
        self._head_rank = (0, 0, 0)  # the installed head's roster rank and round
        self._minimum_head: Head | None = None  # installed before a restart, though its model is lost
        # Cached, because a head is verified before and after its download.
        self._verify_signatures = lru_cache(1)(Certificate.verify_signatures)

    def update_roster(self, roster: Roster) -> None:
        """Adopt `roster` if it is newer, revoking the keys it omits or retires. Raises RejectedError if invalid."""
        if self.roster is None or roster.rank > self.roster.rank or roster.epoch > self.roster.epoch:
            roster.verify_signatures(self._anchor)
            self._check_succession(roster)
            self.roster = roster

    def verify_head(self, certificate: Certificate, roster: Roster) -> None:
        """Raise RejectedError unless a quorum or the owner signed the head, and it is newer than the installed one.

        The epoch is compared before the round, so a new roster overrides any round that stolen keys have signed.
        """
        self._verify_signatures(certificate, self._anchor, roster)
        self._check_succession(roster)
        head = certificate.head
        previous = self.head or (None if head == self._minimum_head else self._minimum_head)
        if previous and (*roster.rank, head.round) <= self._head_rank:
            raise RollbackError(
                f"Round {head.round} of epoch {head.epoch} is no newer than the installed model, "
                f"round {previous.round} of epoch {previous.epoch}."
            )
        # A device without a model accepts a head of an older roster, since the next head may take a long time.
        if self.head and self.roster and roster.rank < self.roster.rank:
            self._check_not_revoked(certificate, self.roster)

    def _check_succession(self, roster: Roster) -> None:
        if self.roster:
            roster.verify_extends(self.roster.succession)

    def _check_not_revoked(self, certificate: Certificate, newest_roster: Roster) -> None:
        head = certificate.head
        remaining_signers = set(certificate.recover_signers(self._anchor)) & set(newest_roster.gateways)
        if len(remaining_signers) < newest_roster.quorum and not head.is_published(self._anchor, newest_roster):
            raise RevokedRosterError(
                f"Round {head.round} is signed under the revoked roster of epoch {head.epoch}, by no quorum "
                f"of epoch {newest_roster.epoch}. The agent keeps its model until the next round or publish."
            )

    def verify_model(self, certificate: Certificate, roster: Roster, model_bytes: bytes) -> Model:
        """Return the model. Raises RejectedError if `verify_head` does, or if `model_bytes` have another CID."""
        self.verify_head(certificate, roster)
        return Model.from_bytes(verify_content(certificate.head.model, model_bytes, MAX_MODEL_BYTES))

    def set_minimum_head(self, certificate: Certificate, roster: Roster) -> None:
        """Accept only the head of `certificate` or a newer one. Raises RejectedError if it is not signed."""
        self._verify_signatures(certificate, self._anchor, roster)
        self._minimum_head, self._head_rank = certificate.head, (*roster.rank, certificate.head.round)

    def record_installation(self, head: Head, roster: Roster) -> None:
        self.head, self._head_rank = head, (*roster.rank, head.round)
        self.update_roster(roster)
