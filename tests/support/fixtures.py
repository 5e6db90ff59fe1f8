"""Small in-memory federation records: a schema, keys, rows, a model, rosters and certificates."""

import numpy as np

from chain.cid import compute_cid
from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.records.roster import Anchor, Roster
from fog_gateway.rounds.parent_state import ParentState
from models.aggregation import update_file
from models.aggregation.validation import count_correct_predictions
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import Feature, Schema
from models.training import numba_trainer

SCHEMA = Schema((Feature("size"), Feature("flags"), Feature("rate")), ("Normal", "Flood", "Scan"), ("Normal",))
OWNER_KEY = SigningKey(b"\x7f" * 32)
GATEWAY_KEYS = [SigningKey(bytes([number]) * 32) for number in range(1, 8)]
ANCHOR = Anchor(1337, "0x" + "ab" * 20, OWNER_KEY.address)


def make_rows(row_count, seed=0):
    """Return labelled rows in which class k has feature k near 100, and the other features at 1."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(row_count) % 3).astype(np.int32)
    features = np.ones((row_count, 3), np.float32)
    features[np.arange(row_count), labels] = rng.uniform(96, 112, row_count)
    return LabeledRows(SCHEMA, features, labels)


VALIDATION_SET = make_rows(60, seed=99)
GENESIS_MODEL = Model.create_genesis(Recipe(), VALIDATION_SET, seed=0)


def train_update(model=GENESIS_MODEL, seed=0, training_rows=None):
    rows = make_rows(150, seed) if training_rows is None else training_rows
    return update_file.encode_update(numba_trainer.train_update(model, rows, seed), quantize=True)


def make_roster(gateway_count=3, epoch=1):
    return Roster.create_signed(ANCHOR, OWNER_KEY, epoch, [key.address for key in GATEWAY_KEYS[:gateway_count]])


def make_certificate(head, keys):
    return Certificate.from_signatures(
        head, {key.address: key.sign_digest(head.compute_digest(ANCHOR)) for key in keys}
    )


def make_parent_state(gateway_count=3, model=GENESIS_MODEL):
    correct_count = count_correct_predictions(model, VALIDATION_SET)
    cids = compute_cid(model.to_bytes()), compute_cid(VALIDATION_SET.to_bytes())
    manifest = Manifest(0, "", "published", OWNER_KEY.address, *cids, len(VALIDATION_SET), correct_count, correct_count)
    roster = make_roster(gateway_count)
    return ParentState(
        ANCHOR, make_certificate(manifest.to_head(1), [OWNER_KEY]), roster, roster, manifest, model, VALIDATION_SET
    )
