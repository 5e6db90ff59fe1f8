"""Finds the round that taught the model an incident's class, and the sites whose updates did.

The incident's most confident row is classified by each earlier model, and then by the parent model plus each site's
update. No site has to declare its labels.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from chain.cid import Cid
from chain.errors import ChainError
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.schemas import Incident, Provenance, Round
from models.aggregation.defence import load_clipped_update
from models.aggregation.validation import encode_validation_set
from models.errors import DataError
from models.model import MAX_MODEL_BYTES, Model
from models.rows import LabeledRows

MAX_SEARCHED_ROUNDS = 1000
_MAX_CACHED_RESULTS = 4096

_RowInputs = tuple[tuple[str, float], ...]


class ProvenanceTracer:
    def __init__(self, history: HistoryDatabase, get_block: Callable[[Cid, int], bytes]) -> None:
        self._history, self._get_block = history, get_block
        # The dashboard repeats its request while an incident is open.
        self._predict_class = lru_cache(_MAX_CACHED_RESULTS)(self._predict_stored_model_class)

    def trace_incident(self, incident: Incident) -> Provenance:
        if not incident.inputs or incident.round is None:
            return Provenance(detail="The alert has no model inputs: no model raised it, or its agent sent none.")
        rounds = self._history.list_rounds(incident.round + 1, MAX_SEARCHED_ROUNDS).items
        inputs, origin_index, is_complete = tuple(incident.inputs.items()), None, False
        oldest_indices = {record.cid: index for index, record in enumerate(rounds)}
        index = 0
        try:
            while index < len(rounds) and not is_complete:
                index = oldest_indices[rounds[index].cid]  # A held round or a rollback repeats an earlier model.
                if self._predict_class(rounds[index].cid, None, inputs) == incident.attack:
                    origin_index, is_complete = index, rounds[index].round == 0
                elif origin_index is not None:
                    is_complete = rounds[origin_index + 1].round == rounds[origin_index].round - 1
                    break
                index += 1
        except ChainError, DataError:
            pass  # The model is past `keep_rounds`.
        if origin_index is None:
            return Provenance(detail="This gateway no longer has the model that raised the alert.")
        origin = rounds[origin_index]
        if not is_complete:
            detail = f"Learnt in round {origin.round} or earlier. This gateway has no older model."
            return Provenance(round=origin.round, detail=detail)
        if origin.kind == "published":
            return Provenance(
                round=origin.round, sites=["owner"], detail=f"The owner published it in round {origin.round}."
            )
        sites = self._find_contributors(origin, rounds[origin_index + 1].cid, incident.attack, inputs)
        return Provenance(
            round=origin.round, sites=sites, detail=f"Learnt in round {origin.round}, from {', '.join(sites)}."
        )

    def _find_contributors(self, origin: Round, parent_cid: Cid, class_name: str, inputs: _RowInputs) -> list[str]:
        """Return the sites whose update alone gives the class, or every merged site if none does or is stored."""
        merged_sites = origin.list_merged_sites()
        try:
            manifest = Manifest.from_bytes(self._get_block(origin.manifest, MAX_MANIFEST_BYTES))
            return [
                score.site
                for score, signed_input in zip(origin.scores, manifest.inputs, strict=True)
                if score.site in merged_sites
                and self._predict_class(parent_cid, signed_input.update, inputs) == class_name
            ] or merged_sites
        except ChainError, DataError:
            return merged_sites

    def _predict_stored_model_class(self, model_cid: Cid, update_cid: Cid | None, inputs: _RowInputs) -> str:
        """Return the class of the row `inputs` under the model `model_cid`, plus the update `update_cid` if given."""
        model = Model.from_bytes(self._get_block(model_cid, MAX_MODEL_BYTES))
        if update_cid:
            model = model.apply_update(load_clipped_update(self._get_block(update_cid, MAX_MODEL_BYTES), model.spec))
        schema, values_by_name = model.schema, dict(inputs)
        with np.errstate(over="ignore"):
            features = np.array([[values_by_name.get(name, 0) for name in schema.feature_names]], np.float32)
        row = encode_validation_set(LabeledRows(schema, features, np.zeros(1, np.int32)), model.spec)
        return schema.classes[int(row.predict_with_weights(model.weights).argmax())]
