import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from tools.report.curves import FALSE_ALARM_RATES, RECALLS, compute_curves

IS_ATTACK = (False, True, True)


def compute_from_scores(scores, y):
    """Each score is divided between the two attack classes."""
    scores = np.float32(scores)
    return compute_curves(np.column_stack([1 - scores, scores / 2, scores / 2]), np.array(y), IS_ATTACK)


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2)), max_size=60))
def test_areas_and_precisions_agree_with_scikit_learn_despite_ties(pairs):
    numerators, y = np.array([*pairs, (3, 0), (4, 1)]).T
    curves = compute_from_scores(numerators / 8, y)
    assert curves.roc_auc == pytest.approx(roc_auc_score(y > 0, numerators))
    assert curves.average_precision == pytest.approx(average_precision_score(y > 0, numerators))
    precisions, recalls, _ = precision_recall_curve(y > 0, numerators)
    expected = [precisions[:-1][recalls[:-1] >= recall][-1] for recall in RECALLS]
    assert curves.precisions == pytest.approx(expected)


def test_detection_rate_is_the_highest_at_each_false_alarm_rate():
    curves = compute_from_scores([0.9, 0.8, 0.7, 0.2, 0.1], [1, 2, 0, 1, 0])
    assert curves.detection_rates == pytest.approx([2 / 3 if rate < 0.5 else 1 for rate in FALSE_ALARM_RATES])


def test_confident_rows_are_ranked_although_their_float32_probability_is_one():
    probabilities = np.float32([[1e-9, 1, 0], [1e-12, 1, 0]])
    assert compute_curves(probabilities, np.array([0, 1]), IS_ATTACK).roc_auc == 1


@pytest.mark.parametrize("y", [[0, 0], [1, 2]])
def test_curves_need_normal_and_attack_rows(y):
    assert compute_from_scores([0.1, 0.9], y) is None
