import numpy as np
import pytest

from models.aggregation import screen
from models.aggregation.validation import count_correct_predictions
from models.model import Model
from models.recipe import PRESETS
from models.training.numba_trainer import predict_probabilities, train_update
from tests.support import fixtures

ROWS = fixtures.make_rows(900)


@pytest.mark.parametrize("preset", PRESETS)
def test_encoded_validation_set_matches_direct_prediction(preset):
    genesis = Model.create_genesis(PRESETS[preset], ROWS, seed=0)
    trained = genesis.apply_update(train_update(genesis, fixtures.make_rows(300, 1), seed=0))
    brier_loss, one_hot_labels = screen.BrierLoss(ROWS, genesis.spec), np.eye(len(ROWS.schema.classes))[ROWS.y]
    for model in (genesis, trained, genesis):
        probabilities = predict_probabilities(model, ROWS.x)
        assert count_correct_predictions(model, ROWS) == (probabilities.argmax(axis=1) == ROWS.y).sum()
        brier = np.square(probabilities - one_hot_labels).sum(axis=1).mean()
        assert brier_loss.compute_loss(model.weights) == pytest.approx(screen.MAX_LOSS * brier / 2, abs=1)
