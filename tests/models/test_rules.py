from dataclasses import replace

import numpy as np
import pytest

from models import encoding
from models.aggregation import defence, update_file
from models.errors import DataError
from models.export import export_model
from models.model import Model
from models.rules import MAX_RULES, LearnedRule, RuleCondition, RuleSet
from models.runtimes import selection
from models.runtimes.scorer import Scorer
from models.training.labels import predict_classes
from models.training.numba_trainer import predict_probabilities
from tests.support import fixtures

SECRET = b"secret"
ROWS = np.float32([[7, 0, 0], [7, 3, 0], [7, 3, 9], [0, 3, 0], [100, 1, 1], [0, 0, 0]])
SIZE_BUCKET, FLAGS_BUCKET, _ = encoding.encode_buckets(fixtures.SCHEMA, ROWS)[2].tolist()
SIZE, FLAGS = RuleCondition(SIZE_BUCKET - 1, SIZE_BUCKET + 1), RuleCondition(FLAGS_BUCKET, FLAGS_BUCKET)
NO_RATE = RuleCondition(1024, 1535, is_negated=True)
SCAN_RULE = LearnedRule(1, 2, (SIZE, FLAGS, NO_RATE)).add_tag(SECRET)
NORMAL_RULES = tuple(LearnedRule(1, 0, conditions) for conditions in ((SIZE,), (FLAGS,), (SIZE, FLAGS)))


def encode_rule_set(rule_set):
    return update_file.encode_update(replace(fixtures.GENESIS_MODEL.weights * 0, rule_set=rule_set), quantize=True)


def merge_rule_sets(model, *rule_sets):
    return model.apply_update(defence.merge_updates(map(encode_rule_set, rule_sets), model.spec))


@pytest.mark.parametrize("runtime_name", ["numba", "onnx", "tflite"])
def test_attack_rule_overrides_normal_rules_and_other_rows_are_unchanged(runtime_name):
    def predict_rows(model):
        if runtime_name == "numba":
            return predict_probabilities(model, ROWS)
        return Scorer(model, selection.load_runtime(runtime_name, ()))(ROWS)

    model = merge_rule_sets(fixtures.GENESIS_MODEL, RuleSet((SCAN_RULE,)), RuleSet(NORMAL_RULES))
    model = Model.from_bytes(model.to_bytes())
    probabilities = predict_rows(model)
    np.testing.assert_allclose(probabilities[:4], np.eye(3)[[0, 2, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(probabilities[4:], predict_rows(fixtures.GENESIS_MODEL)[4:], atol=1e-6)
    assert predict_classes(model, ROWS).tolist() == probabilities.argmax(axis=1).tolist()


def test_export_contains_the_rules():
    from models.runtimes.onnx_runtime import onnxruntime

    model = merge_rule_sets(fixtures.GENESIS_MODEL, RuleSet((SCAN_RULE, *NORMAL_RULES)))
    (probabilities,) = onnxruntime.InferenceSession(export_model(model, "onnx")).run(None, {"features": ROWS})
    assert probabilities[:4].argmax(axis=1).tolist() == [0, 2, 0, 0]


def test_only_the_token_of_the_author_retracts_a_rule():
    model = merge_rule_sets(fixtures.GENESIS_MODEL, RuleSet((SCAN_RULE,)))
    for token in (SCAN_RULE.tag, SCAN_RULE.compute_token(b"another site")):
        assert merge_rule_sets(model, RuleSet(retractions=(token,))).to_bytes() == model.to_bytes()
    retracted_model = merge_rule_sets(model, RuleSet(retractions=(SCAN_RULE.compute_token(SECRET),)))
    assert retracted_model.to_bytes() == fixtures.GENESIS_MODEL.to_bytes()


def test_model_with_rules_has_a_version_that_release_0_1_0_refuses():
    assert b'\\"version\\":2' in merge_rule_sets(fixtures.GENESIS_MODEL, RuleSet((SCAN_RULE,))).to_bytes()
    assert b'\\"version\\":1' in fixtures.GENESIS_MODEL.to_bytes()


def test_full_model_keeps_its_rules():
    rule_set = RuleSet(tuple(LearnedRule(2 + index, 1, (SIZE,)) for index in range(MAX_RULES)))
    model = merge_rule_sets(merge_rule_sets(fixtures.GENESIS_MODEL, rule_set), RuleSet((SCAN_RULE,)))
    assert model.weights.rule_set == rule_set


@pytest.mark.parametrize(
    ("class_index", "conditions"),
    [
        (3, (SIZE,)),
        (1, ()),
        (1, (SIZE, SIZE)),
        (1, (RuleCondition(1536, 1536),)),
        (1, (RuleCondition(500, 512),)),
        (1, (RuleCondition(5, 4),)),
        (1, (RuleCondition(-1, 4),)),
    ],
)
def test_update_with_a_malformed_rule_is_rejected(class_index, conditions):
    data = encode_rule_set(RuleSet((LearnedRule(1, class_index, conditions),)))
    with pytest.raises(DataError, match="rule"):
        update_file.decode_update(data, fixtures.GENESIS_MODEL.spec)
