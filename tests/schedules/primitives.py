"""Building blocks of schedules: small traceable updates, and caches around pure functions."""

from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from unittest.mock import patch

import numpy as np

from chain import cid, keys
from chain.keys import SigningKey
from chain.records import eip712
from fog_gateway.rounds import messages
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.rounds.validator import RoundValidator
from models import encoding
from models.aggregation import defence, update_file
from models.model import Model
from models.training.numba_trainer import train_update
from models.weights import EMBEDDING_TENSOR
from tests.support import fixtures

TIMING = RoundTiming(collect=8, timeout=5, interval=2, poll=1)
BASE_UPDATE_COUNT = 4

# Each update has a unique embedding row, in a bucket that no data row uses. That marker survives
# every merge, so the committed bytes identify the updates that they contain.
USED_BUCKETS = np.unique(encoding.encode_buckets(fixtures.SCHEMA, fixtures.make_rows(3000).x))
MARKER_BUCKETS = np.setdiff1d(np.arange(3 * encoding.BUCKETS_PER_FEATURE, dtype=np.int32), USED_BUCKETS).tolist()

_memoize = lru_cache(2048)
compute_cid_cached = _memoize(cid.compute_cid)
recover_signer_cached = _memoize(keys.recover_signer)
_merge_updates_cached = lru_cache(512)(defence.merge_updates)
decode_model_cached = lru_cache(64)(Model.from_bytes)


class InvariantViolationError(AssertionError):
    """A safety or liveness invariant is violated."""


def check_invariant(condition, message):
    if not condition:
        raise InvariantViolationError(message)


@cache
def _train_base_update(seed):
    """Return a scaled-down update, so that scores differ and rise over several rounds."""
    return train_update(fixtures.GENESIS_MODEL, fixtures.make_rows(150, seed), seed) * 0.1


@cache
def make_marked_update(base_update_index, marker, factor=1):
    update = _train_base_update(base_update_index) * factor
    update = update.reindex_embedding(
        np.union1d(np.intersect1d(update.buckets, USED_BUCKETS), [marker]).astype(np.int32)
    )
    update.tensors[EMBEDDING_TENSOR][update.buckets == marker] = 1e-3
    return update_file.encode_update(update)


@lru_cache(256)
def round_trip_message(message):
    return messages.decode_message(messages.encode_message(message))


class CachingRoundValidator:
    """A RoundValidator whose results are cached across gateways. Rejections are not cached."""

    def __init__(self, parent_state):
        self._validator = validator = RoundValidator(parent_state)
        self.round_number, self.parent_cid = validator.round_number, validator.parent_cid
        self.validate_input = validator.validate_input = cache(validator.validate_input)
        self.validate_proposal = cache(validator.validate_proposal)
        self._build_proposal = cache(validator.build_proposal)

    def build_proposal(self, leader, inputs):
        return self._build_proposal(leader, tuple(inputs))

    def __getattr__(self, name):
        return getattr(self._validator, name)


_CACHES = {
    "models.aggregation.defence.merge_updates": lambda updates, spec, _: _merge_updates_cached(tuple(updates), spec),
    "chain.records.roster.compute_typed_digest": _memoize(eip712.compute_typed_digest),
    "fog_gateway.rounds.validator.log.disabled": True,
    "chain.keys.SigningKey.sign_digest": _memoize(SigningKey.sign_digest),
    "models.aggregation.update_file.decode_update": lru_cache(256)(update_file.decode_update),
    "models.model.Model.from_bytes": staticmethod(decode_model_cached),
    **{
        f"chain.records.{module}.recover_signer": recover_signer_cached
        for module in ("certificate", "manifest", "roster")
    },
    "fog_gateway.rounds.round.recover_signer": recover_signer_cached,
    **{
        f"{module}.compute_cid": compute_cid_cached
        for module in ("chain.cid", "chain.records.manifest", "fog_gateway.rounds.validator")
    },
}


@contextmanager
def patch_with_caches(get_validator):
    with ExitStack() as stack:
        for name, replacement in {**_CACHES, "fog_gateway.rounds.round.RoundValidator": get_validator}.items():
            stack.enter_context(patch(name, replacement))
        yield
