"""The latest certificates and rosters that a gateway has seen on the chain. No I/O.

Agents reject a round that is not newer than their installed one, so a chain that loses rounds must be sent the same
rounds again.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from chain.errors import RejectedError
from chain.records.certificate import Certificate, Head
from chain.records.roster import Anchor, Roster, Succession, extends_succession

MAX_JOURNAL_ROUNDS = 256


class Journal(msgspec.Struct, frozen=True):
    """Each certificate is the parent of the next. Rosters ascend from the first certificate's epoch."""

    anchor: Anchor
    certificates: tuple[Certificate, ...] = ()
    rosters: tuple[Roster, ...] = ()
    version: Literal[1] = 1

    def verify_records(self) -> None:
        """Raise RejectedError unless each record is signed under the journal's own anchor."""
        for roster in self.rosters:
            roster.verify_signatures(self.anchor)
        for certificate in self.certificates:
            if (head_roster := self.get_roster(certificate.head.epoch)) is None:
                raise RejectedError(f"The journal has no roster {certificate.head.epoch}.")
            certificate.verify_signatures(self.anchor, head_roster)

    def get_roster(self, epoch: int) -> Roster | None:
        return next((roster for roster in self.rosters if roster.epoch == epoch), None)

    @property
    def succession(self) -> Succession:
        return self.rosters[-1].succession if self.rosters else ()

    def check_roster(self, roster: Roster) -> None:
        """Raise RejectedError for a retired key's roster, unless the journal recorded it before the rotation."""
        if roster not in self.rosters:
            roster.verify_extends(self.succession)

    def check_head(self, certificate: Certificate, roster: Roster) -> None:
        """Raise RejectedError for a head that a retired key published, unless it is in the journal.

        `roster` is the roster of the head's epoch.
        """
        self.check_roster(roster)
        head = certificate.head
        is_retired = not extends_succession(roster.succession, self.succession)
        if is_retired and head.is_published(self.anchor, roster) and certificate not in self.certificates:
            raise RejectedError(f"Round {head.round} is published by a retired key, {head.leader}.")

    def contains_parent(self, head: Head) -> bool:
        return any(certificate.head.manifest == head.parent for certificate in self.certificates)

    def find_lost_records(self, head: Head, roster: Roster) -> list[Roster | Certificate]:
        """Return the records to resubmit, in order, to a chain at `head` and `roster`.

        An empty list means that the gateway should follow the chain. Raises RejectedError if the loss is deeper than
        the journal.
        """
        # A key rotation overrides the whole journal, which a stolen key may have signed.
        if not self.certificates or len(roster.succession) > len(self.succession):
            return []
        first_head, last_head = self.certificates[0].head, self.certificates[-1].head
        journal_roster = self.get_roster(roster.epoch)
        rosters = [later for later in self.rosters if later.epoch > roster.epoch]
        tail = [later for later in self.certificates if later.head.round > head.round]
        is_tail_attachable = tail and tail[0].head.parent == head.manifest and tail[0].head.epoch >= roster.epoch
        if (
            is_tail_attachable
            and journal_roster in (roster, None)
            and len(rosters) == self.rosters[-1].epoch - roster.epoch
        ):
            return sorted([*rosters, *tail], key=_get_replay_order)
        # The owner has signed a roster that no journaled round uses, which overrides those rounds.
        if not rosters and (roster.epoch > last_head.epoch or journal_roster != roster):
            return []
        if head.round < first_head.round or (head.epoch < last_head.epoch and not rosters):
            raise RejectedError(
                f"The chain's head is round {head.round} of epoch {head.epoch}, but this gateway has seen "
                f"round {last_head.round} of epoch {last_head.epoch} and cannot restore it. Let the node catch up. "
                "If the rounds are lost permanently, the owner must sign a new roster."
            )
        return list(rosters)

    def with_certificates(self, certificates: list[Certificate], rosters: Iterable[Roster]) -> Journal:
        """Return a journal that ends with `certificates` and `rosters`, replacing any conflicting records."""
        first_head = certificates[0].head
        earlier_certificates = self.certificates if self.contains_parent(first_head) else ()
        retained_certificates = [
            *(certificate for certificate in earlier_certificates if certificate.head.round < first_head.round),
            *certificates,
        ][-MAX_JOURNAL_ROUNDS:]
        new_rosters = {roster.epoch: roster for roster in rosters}
        rosters_by_epoch = {
            roster.epoch: roster for roster in self.rosters if roster.epoch < max(new_rosters)
        } | new_rosters
        required_rosters = (
            rosters_by_epoch[epoch]
            for epoch in sorted(rosters_by_epoch)
            if epoch >= retained_certificates[0].head.epoch
        )
        return Journal(self.anchor, tuple(retained_certificates), tuple(required_rosters))


def _get_replay_order(record: Roster | Certificate) -> tuple[int, int]:
    return (record.epoch, -1) if isinstance(record, Roster) else (record.head.epoch, record.head.round)
