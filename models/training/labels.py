"""An operator's label as training input, and how well a model has learnt it. Importing this does not load Numba."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from models import encoding
from models.arrays import FloatArray, IndexArray
from models.command_rules import is_command_rule
from models.dimensions import CONV_KERNEL_SIZE
from models.export.rule_units import expand_rules
from models.model import Model
from models.recipe import COMPILED_NETWORKS
from models.runtimes.embedder import Embedder
from models.training import backends

MIN_MATCHED_ROWS = 3  # as many as open an incident, unless they are industrial commands
# Most packets of an attack's flows are ordinary handshakes and acknowledgements, which no model should flag.
MIN_NETWORK_RECALL = 0.2

_ROWS_PER_CHUNK = 1024


@dataclass(frozen=True, eq=False)
class TrainingLabel:
    """The rows of one label, in the model's schema. A normal class means that the model is wrong to flag them."""

    id: int
    class_index: int
    x: FloatArray

    @property
    def min_matched_rows(self) -> int:
        return min(max(len(self.x), 1), MIN_MATCHED_ROWS)


@dataclass(frozen=True)
class LabelOutcome:
    """The result of trying a label on the agent. `reason` gives a rejection's cause and remedy."""

    label_id: int
    is_accepted: bool
    recall: float
    reason: str = ""


def predict_classes(model: Model, x: FloatArray) -> IndexArray:
    """Return each row's most probable class, computed with NumPy alone for the compiled networks."""
    if model.spec.recipe.network not in COMPILED_NETWORKS:
        return backends.predict_probabilities(model, x).argmax(axis=1)
    model, embedder = _prepare_model(model)
    tensors, classes = model.weights.tensors, np.empty(len(x), np.intp)
    for start in range(0, len(x), _ROWS_PER_CHUNK):
        chunk = np.ascontiguousarray(x[start : start + _ROWS_PER_CHUNK], np.float32)
        activations = np.maximum(embedder(chunk) if embedder else _apply_convolution(model, chunk), 0)
        hidden = np.maximum(activations @ tensors["hidden"] + tensors["hidden_bias"], 0)
        classes[start : start + len(chunk)] = (hidden @ tensors["output"] + tensors["output_bias"]).argmax(axis=1)
    return classes


@lru_cache(2)  # Each of a site's labels is evaluated with the same model.
def _prepare_model(model: Model) -> tuple[Model, Embedder | None]:
    model = expand_rules(model)
    return model, Embedder(model) if model.spec.recipe.network == "buckets" else None


def _apply_convolution(model: Model, x: FloatArray) -> FloatArray:
    scaled, tensors = encoding.scale_min_max(x, *model.spec.feature_bounds), model.weights.tensors
    windows = np.lib.stride_tricks.sliding_window_view(scaled, CONV_KERNEL_SIZE, axis=1)
    activations: FloatArray = (windows @ tensors["conv"] + tensors["conv_bias"]).reshape(len(x), -1)
    return activations


def measure_recall(model: Model, label: TrainingLabel) -> float:
    """Return the fraction of the label's rows to which `model` gives the label's class."""
    return float(np.mean(predict_classes(model, label.x) == label.class_index)) if len(label.x) else 0.0


def is_label_learnt(model: Model, label: TrainingLabel) -> bool:
    """Return whether `model` detects an attack label's rows, or flags none of a normal label's."""
    classes, is_attack = predict_classes(model, label.x), np.array(model.schema.is_attack)
    if not is_attack[label.class_index]:
        return not is_attack[classes].any()
    detected_rows = label.x[classes == label.class_index]
    if len(detected_rows) >= max(label.min_matched_rows, MIN_NETWORK_RECALL * len(label.x)):
        return True
    buckets = encoding.encode_buckets(model.schema, detected_rows)
    return any(
        rule.match_rows(buckets).sum() >= (1 if is_command_rule(model.schema, rule) else label.min_matched_rows)
        for rule in model.weights.rule_set.rules
        if rule.class_index == label.class_index
    )
