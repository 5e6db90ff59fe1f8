"""Leader election."""

import hashlib
from collections.abc import Mapping

from chain.cid import Cid
from chain.keys import Address


def rank_gateways(scores: Mapping[Address, int], parent: Cid) -> list[Address]:
    """Return the gateways in descending order of score, the count of correct validation rows (equation 4).

    Ties break on a hash of `parent` and the address, so no address wins the ties of every round.
    """
    return sorted(scores, key=lambda gateway: (-scores[gateway], hashlib.sha256((parent + gateway).encode()).digest()))
