import numpy as np

from edge_agent.labeling.label_store import LabelStore
from edge_agent.training.worker import TrainingJob, train_site_update
from models.aggregation import update_file
from models.training.labels import predict_classes
from tests.support import fixtures
from tests.support.row_batches import make_row_batch


def run_round(model, state_directory):
    result = train_site_update(TrainingJob(model.to_bytes(), state_directory, None, 0, 1, "numba"))
    return model.apply_update(update_file.decode_update(result.update, model.spec)) if result.update else model, result


def test_label_is_learnt_once_and_only_its_site_retracts_it(tmp_path):
    bias = fixtures.GENESIS_MODEL.weights * 0
    bias.tensors["output_bias"][0] = 10
    parent, label_store = fixtures.GENESIS_MODEL.apply_update(bias), LabelStore(tmp_path)
    (label,) = label_store.add_labels("subject", {"Scan": [make_row_batch("Scan", [("10.0.0.1", "10.0.0.2")] * 50)]})

    model, result = run_round(parent, tmp_path)
    assert [(item.label_id, item.is_accepted, item.recall) for item in result.outcomes] == [(label.id, True, 1)]
    np.testing.assert_array_equal(predict_classes(model, fixtures.make_rows(3, seed=5).x), [0, 0, 2])
    assert run_round(model, tmp_path)[1].update == run_round(model, tmp_path / "other site")[1].update == b""
    assert (tmp_path / "rules.key").stat().st_mode & 0o777 == 0o600

    label_store.remove_label(label.id)
    assert run_round(model, tmp_path)[0].to_bytes() == parent.to_bytes()
