"""Checks a schedule's observable events: transactions, stored blocks, installations and acknowledgements.

The oracle has its own parser, merge and forward pass, in float64, and calls no round or validator code. It reads the
screen's exclusions from the manifest.
"""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import safetensors.numpy

from chain.records.manifest import Manifest
from models import encoding
from tests.schedules.primitives import USED_BUCKETS, check_invariant, compute_cid_cached, recover_signer_cached
from tests.support import fixtures

MAX_STALENESS_ROUNDS = 32
SCORE_TOLERANCE = 1
_RECIPE = fixtures.GENESIS_MODEL.spec.recipe
_DENSE_TENSORS = ("embedding_bias", "hidden", "hidden_bias", "output", "output_bias")
_BUCKET_INDICES = np.searchsorted(USED_BUCKETS, encoding.encode_buckets(fixtures.SCHEMA, fixtures.VALIDATION_SET.x))
_BUCKET_COUNTS = np.eye(len(USED_BUCKETS))[_BUCKET_INDICES].sum(axis=1)
_USED_BUCKET_LIST = USED_BUCKETS.tolist()


@dataclass(frozen=True)
class ReferenceWeights:
    """A model or an update: its tensors by name, and its embedding rows by bucket."""

    tensors: dict

    @property
    def markers(self):
        return {key for key in self.tensors if key not in _DENSE_TENSORS and key not in _USED_BUCKET_LIST}

    @cached_property
    def l2_norm(self):
        return sum(np.vdot(tensor, tensor) for tensor in self.tensors.values()) ** 0.5

    def add_scaled(self, other, factor=1.0):
        sums = {key: self.tensors.get(key, 0) + factor * tensor for key, tensor in other.tensors.items()}
        return ReferenceWeights(self.tensors | sums)

    def _compute_logits(self):
        bias, hidden, hidden_bias, output, output_bias = (self.tensors[name] for name in _DENSE_TENSORS)
        embedding = np.array([self.tensors.get(bucket, 0 * bias) for bucket in _USED_BUCKET_LIST])
        activations = np.maximum(_BUCKET_COUNTS @ embedding + bias, 0)
        return np.maximum(activations @ hidden + hidden_bias, 0) @ output + output_bias

    def count_correct_predictions(self):
        return int((self._compute_logits().argmax(axis=1) == fixtures.VALIDATION_SET.y).sum())


@lru_cache(256)
def parse_weights(data):
    tensors = safetensors.numpy.load(data)
    rows = dict(zip(tensors["buckets"].tolist(), tensors["embedding"].astype(float), strict=True))
    return ReferenceWeights(rows | {name: tensors[name].astype(float) for name in _DENSE_TENSORS})


def merge_updates(parent, updates):
    """Clip each update, and weight it by its clipped L2 norm."""
    norms = [min(update.l2_norm, _RECIPE.clip) for update in updates]
    for update, norm in zip(updates, norms, strict=True):
        parent = parent.add_scaled(update, norm / update.l2_norm * norm / sum(norms))
    return parent


@dataclass(frozen=True)
class UpdateOrigin:
    agent: str
    gateway: str
    round_number: int


class SafetyOracle:
    def __init__(self, roster, stores):
        self._members, self._quorum = set(roster.gateways), len(roster.gateways) // 2 + 1
        self._stores = stores  # of the honest gateways, by address
        self._committed_rounds = []  # each committed round's manifest CID and markers
        self._verified_heads = set()
        self._installed_rounds = {}
        self.origins = {}
        self.latest_merged_markers = {}  # each agent's latest marker in any committed round
        self.late_update_count = 0

    def _get_stored_block(self, cid):
        data = next((store[cid] for store in self._stores.values() if cid in store), None)
        check_invariant(
            data is not None and compute_cid_cached(data) == cid, "bytes: no honest store has what was signed"
        )
        return data

    def check_certificate(self, certificate, source):
        """Every head that a quorum signs must be valid, even if it is never committed."""
        head = certificate.head
        signers = {
            recover_signer_cached(head.compute_digest(fixtures.ANCHOR), signature)
            for signature in certificate.signatures
        }
        if signers != {fixtures.OWNER_KEY.address}:
            check_invariant(
                len(signers & self._members) >= self._quorum, f"quorum: {source} accepted too few signatures"
            )
            if head not in self._verified_heads:
                self._verify_head(head)
                self._verified_heads.add(head)

    def _verify_head(self, head):
        manifest, parent_manifest = (
            json.loads(self._get_stored_block(head.manifest)),
            json.loads(self._get_stored_block(head.parent)),
        )
        check_invariant(
            (manifest["round"], manifest["parent"], manifest["model"], parent_manifest["round"] + 1)
            == (head.round, head.parent, head.model, head.round),
            "parent: the manifest does not follow its parent",
        )
        inputs = manifest["inputs"]
        gateways = {signed_input["gateway"] for signed_input in inputs} & self._members
        check_invariant(len(gateways) == len(inputs) >= self._quorum, "inputs: not one each from a quorum")
        parent, updates = parse_weights(self._get_stored_block(parent_manifest["model"])), []
        signed_inputs = Manifest.from_bytes(self._get_stored_block(head.manifest)).inputs
        excluded_gateways = {sender for sender, _ in manifest["excluded"]}
        for signed_input, score in zip(signed_inputs, manifest["scores"], strict=True):
            check_invariant(
                (signed_input.round, signed_input.parent) == (head.round, head.parent),
                "parent: an input has a different parent",
            )
            check_invariant(
                recover_signer_cached(signed_input.compute_digest(fixtures.ANCHOR), signed_input.signature)
                == signed_input.gateway,
                "inputs: unsigned",
            )
            expected_score = 0
            if signed_input.update:
                update = parse_weights(self._get_stored_block(signed_input.update))
                expected_score = merge_updates(parent, [update]).count_correct_predictions()
                updates += [] if signed_input.gateway in excluded_gateways else [update]
            check_invariant(abs(score - expected_score) <= SCORE_TOLERANCE, "scores: an input's score is misstated")
        candidate = merge_updates(parent, updates)
        check_invariant(
            abs(manifest["correct"] - candidate.count_correct_predictions()) <= SCORE_TOLERANCE,
            "scores: wrong count for the merge",
        )
        margin = int(_RECIPE.hold_margin * len(fixtures.VALIDATION_SET))
        is_held = not updates or manifest["correct"] < parent_manifest["best"] - margin
        error = (
            parse_weights(self._get_stored_block(head.model)).add_scaled(parent if is_held else candidate, -1).l2_norm
        )
        check_invariant(error < 1e-5, "merge: the model is not the merge of its inputs")

    def record_commit(self, certificate):
        head = certificate.head
        self.check_certificate(certificate, "the chain")
        check_invariant(head.round == len(self._committed_rounds), "order: a round has two models, or none")
        check_invariant(
            not self._committed_rounds or head.parent == self._committed_rounds[-1][0], "parent: the chain forks"
        )
        markers = set()
        for signed_input in json.loads(self._get_stored_block(head.manifest))["inputs"]:
            if signed_input["update"] and signed_input["gateway"] in self._stores:
                markers |= self._check_origins(
                    parse_weights(self._get_stored_block(signed_input["update"])).markers, signed_input, head.round
                )
            for agent, _ in signed_input["excluded"]:
                self._record_exclusion(agent, head.round)
        check_invariant(
            not any(markers & earlier_markers for _, earlier_markers in self._committed_rounds),
            "twice: an update was merged again",
        )
        self._committed_rounds.append((head.manifest, markers))

    def _check_origins(self, markers, signed_input, round_number):
        origins = [self.origins[marker] for marker in markers]
        check_invariant(len({origin.agent for origin in origins}) == len(markers), "twice: two updates of one agent")
        for marker, origin in zip(markers, origins, strict=True):
            check_invariant(origin.gateway == signed_input["gateway"], "inputs: an update of another site")
            check_invariant(
                0 <= round_number - origin.round_number <= MAX_STALENESS_ROUNDS, "age: an update is too old"
            )
            self.latest_merged_markers[origin.agent] = max(marker, self.latest_merged_markers.get(origin.agent, -1))
            self.late_update_count += origin.round_number < round_number
        return markers

    def _record_exclusion(self, agent, round_number):
        """An update whose exclusion is recorded does not count as lost."""
        markers = [
            marker
            for marker, origin in self.origins.items()
            if origin.agent == agent and origin.round_number <= round_number
        ]
        self.latest_merged_markers[agent] = max(*markers, self.latest_merged_markers.get(agent, -1))

    def record_revert(self, round_count):
        del self._committed_rounds[len(self._committed_rounds) - round_count :]

    def record_install(self, agent, certificate, data):
        head = certificate.head
        self.check_certificate(certificate, "an agent")
        check_invariant(compute_cid_cached(data) == head.model, "bytes: an agent installed what was not signed")
        check_invariant(
            (head.epoch, head.round) > self._installed_rounds.get(agent, (0, 0)),
            "order: an agent installed an older round",
        )
        self._installed_rounds[agent] = head.epoch, head.round

    def record_agent_reset(self, agent):
        self._installed_rounds.pop(agent, None)

    def check_update_merged(self, agent, marker):
        """Markers increase over time, and an agent's later update supersedes its earlier ones."""
        check_invariant(self.latest_merged_markers.get(agent, -1) >= marker, f"lost: an acknowledged update of {agent}")
