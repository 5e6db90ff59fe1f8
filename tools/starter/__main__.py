"""Rebuild the starter model and its validation set from generated traffic: `python -m tools.starter`."""

import numpy as np

from edge_agent.sensor.codes import IcsOperation
from edge_agent.training.rule_proposals import POLICY_PROTOCOLS
from models import starter
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.training import numba_trainer
from models.weights import EMBEDDING_TENSOR
from tools.starter.dataset import generate_dataset, remove_later_columns
from tools.starter.initialization import initialize_from_rules
from tools.starter.random_rows import generate_random_rows
from tools.starter.rules import classify_rows

TRAINING_SITE_SEEDS, VALIDATION_SITE_SEEDS = range(1000, 1440), range(3000, 3110)
# The rules give most of the weights, so training is short and has small steps.
_TRAINING_RECIPE = Recipe(epochs=2, learning_rate=1e-3, balance=False, rehearsal=0)
_OLD_SENSOR_ROW_STRIDE = 5
_MIN_EMBEDDING_WEIGHT = 0.05  # a row with only smaller weights is dropped, to keep the file small
_VALIDATION_ROW_COUNT = 3000


def generate_validation_rows() -> LabeledRows:
    rows = generate_dataset(VALIDATION_SITE_SEEDS)
    return drop_policy_rows(rows.select_rows(np.random.default_rng(0).permutation(len(rows))[:_VALIDATION_ROW_COUNT]))


def drop_policy_rows(rows: LabeledRows) -> LabeledRows:
    """Omit normal rows that only some sites allow. The screen would otherwise exclude a label on such traffic."""
    columns = dict(zip(rows.schema.feature_names, rows.x.T, strict=True))
    is_policy = np.isin(columns["app.protocol"], POLICY_PROTOCOLS) | (columns["ics.operation"] >= IcsOperation.WRITE)
    return rows.select_rows(~is_policy | (rows.y > 0))


def train_starter_model(rows: LabeledRows, validation: LabeledRows, seed: int) -> Model:
    rng = np.random.default_rng(seed)
    model = initialize_from_rules(Model.create_genesis(_TRAINING_RECIPE, validation, seed))
    old_sensor_features = remove_later_columns(rows.x[::_OLD_SENSOR_ROW_STRIDE])
    features = np.concatenate([rows.x, old_sensor_features, generate_random_rows(rows.x, len(rows), rng).x])
    training_rows = LabeledRows(rows.schema, features, classify_rows(features))
    weights = model.apply_update(numba_trainer.train_update(model, training_rows, seed)).weights
    is_significant = np.abs(weights.tensors[EMBEDDING_TENSOR]).max(axis=1) >= _MIN_EMBEDDING_WEIGHT
    weights = weights.reindex_embedding(weights.buckets[is_significant])
    spec = Model.create_genesis(Recipe(lookalike_search=1 << 15), validation, seed).spec
    return Model(spec, weights)


def main() -> None:
    rows, validation = (generate_dataset(TRAINING_SITE_SEEDS, include_hard_negatives=True), generate_validation_rows())
    model = train_starter_model(rows, validation, seed=0)
    starter.MODEL_PATH.write_bytes(model.to_bytes())
    starter.VALIDATION_PATH.write_bytes(validation.to_bytes())
    accuracy = np.mean(numba_trainer.predict_probabilities(model, validation.x).argmax(axis=1) == validation.y)
    random_rows = generate_random_rows(validation.x, 100_000, np.random.default_rng(1))
    agreement = np.mean(numba_trainer.predict_probabilities(model, random_rows.x).argmax(axis=1) == random_rows.y)
    print(f"Trained on {len(rows):,} generated rows. Validation accuracy: {accuracy:.2%}.")
    print(f"Agreement with the rules on {len(random_rows):,} random rows: {agreement:.3%}.")


if __name__ == "__main__":
    main()
