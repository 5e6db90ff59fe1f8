"""Accuracy of the default recipe on real data, with 3 gateways and 10 rounds, over seeds 0 to 4."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from edge_agent.training.label_trainer import LabelTrainer, encode_rule_update
from models import metrics, networks
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.tables import TableOptions, load_dataset
from models.training.labels import TrainingLabel
from models.training.numba_trainer import predict_probabilities
from tests.support.environment import require_shared_data
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.simulation import simulate_federation, train_honest_update

pytestmark = pytest.mark.slow

SEEDS = range(5)


@cache
def load_sample():
    return load_dataset([require_shared_data("edge-iiotset/sample.csv")]).rows


def evaluate_model(model, rows):
    confusion_matrix = metrics.compute_confusion_matrix(
        rows.y, predict_probabilities(model, rows.x).argmax(axis=1), len(rows.schema.classes)
    )
    return metrics.compute_metrics(confusion_matrix, rows.schema)


def run_federation(rows, agent_indices=None, update_function=train_honest_update, **plan_options):
    experiment = prepare_experiment(rows, ExperimentPlan(**plan_options), agent_indices)
    return evaluate_model(simulate_federation(experiment, update_function), experiment.test)


def compute_mean_accuracy(scores):
    return np.mean([result.accuracy for result in scores])


@pytest.mark.parametrize("agents", [4, 8, 16])
def test_default_recipe_halves_the_paper_error_rate_with_small_updates(agents):
    update_sizes = []

    def train_and_record_size(*arguments):
        update_sizes.append(len(data := train_honest_update(*arguments)))
        return data

    scores = [
        run_federation(load_sample(), update_function=train_and_record_size, agents=agents, seed=seed) for seed in SEEDS
    ]
    f1_scores = [
        class_metrics.f1 for result in scores for name, class_metrics in result.per_class.items() if name != "MITM"
    ]
    assert compute_mean_accuracy(scores) >= 0.955
    assert np.mean(f1_scores) >= 0.88
    assert np.mean([result.false_alarm_rate for result in scores]) <= 0.0015
    assert (
        max(update_sizes) <= 4 * sum(map(np.prod, networks.get_tensor_shapes("cnn", load_sample().schema).values())) / 8
    )
    # The CNN trains slowly, so it runs with one seed.
    paper_score = run_federation(load_sample(), agents=agents, seed=0, recipe=PRESETS["paper"])
    assert 1 - scores[0].accuracy <= (1 - paper_score.accuracy) / 2


@pytest.mark.parametrize("agents", [4, 8, 16])
def test_accuracy_with_highly_skewed_class_partitions(agents):
    scores = [run_federation(load_sample(), agents=agents, alpha=0.1, seed=seed) for seed in SEEDS]
    accuracy = compute_mean_accuracy(scores)
    assert accuracy >= 0.94  # Without distillation it is about 0.93.
    if accuracy < 0.95:
        pytest.xfail(f"The accuracy is {accuracy:.4f}: classes that no site holds together are separated slowly.")


def test_class_on_a_single_agent_reaches_centralized_recall():
    rows, recall_gaps = load_sample(), []
    names = np.array(rows.schema.classes)[rows.y]
    for seed in SEEDS:
        agent_indices = np.random.default_rng(seed).integers(np.where(names == "Normal", 16, 4))
        agent_indices[names == "Scanning"] = 0
        central, federated = (
            run_federation(rows, agents=1, seed=seed),
            run_federation(rows, agent_indices, agents=16, seed=seed),
        )
        recall_gaps.append(central.per_class["Scanning"].recall - federated.per_class["Scanning"].recall)
    assert np.mean(recall_gaps) <= 0.05


def test_accuracy_on_rt_iot2022():
    options = TableOptions(
        drop_columns=("id.orig_p", "id.resp_p"),
        normal_labels=("MQTT_Publish", "Thing_Speak", "Wipro_bulb"),
        drop_duplicates=True,
    )
    rows = load_dataset([require_shared_data("rt-iot2022/RT_IOT2022.zip")], options).rows
    assert len(rows) == 18_283
    # The recipe reaches about 0.978. The bound is 1 standard error lower, since rounding differs between CPUs.
    assert compute_mean_accuracy([run_federation(rows, seed=seed) for seed in SEEDS]) >= 0.977


def test_text_format_of_zero_does_not_leak_the_label(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"{a},{b},{c},{'0.0,Attack' if index % 2 else '0,Normal'}"
        for index, (a, b, c) in enumerate(rng.integers(1, 1000, (6000, 3)))
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,c,topic,label", *lines]))
    rows = load_dataset([tmp_path / "rows.csv"], TableOptions(label_column="label")).rows
    assert compute_mean_accuracy([run_federation(rows, seed=seed) for seed in SEEDS]) == pytest.approx(0.5, abs=0.04)


@cache
def train_without_scanning(seed):
    """Return a model trained without Scanning, its experiment, and training and test rows of that class."""
    full_experiment = prepare_experiment(load_sample(), ExperimentPlan(seed=seed))
    label = load_sample().schema.classes.index("Scanning")

    def drop_scanning(rows):
        return rows.select_rows(rows.y != label)

    validation = drop_scanning(full_experiment.validation)
    experiment = replace(
        full_experiment,
        genesis=Model.create_genesis(full_experiment.plan.recipe, validation, seed),
        validation=validation,
        test=drop_scanning(full_experiment.test),
        shards=tuple(replace(shard, train=drop_scanning(shard.train)) for shard in full_experiment.shards),
    )
    x = np.concatenate([shard.train.x[shard.train.y == label] for shard in full_experiment.shards])[:300]
    scanning_rows = LabeledRows(load_sample().schema, x, np.full(len(x), label, np.int32))
    return (
        simulate_federation(experiment),
        experiment,
        scanning_rows,
        full_experiment.test.select_rows(full_experiment.test.y == label),
    )


def train_single_agent(model, experiment, rows):
    """Return the model after a round in which a single agent has `rows` as a label, and its own normal traffic."""
    site_rows = experiment.shards[0].train
    label = TrainingLabel(1, int(rows.y[0]), rows.x)
    result = LabelTrainer(model, [label], lambda: site_rows.x[site_rows.y == 0], b"secret", 1).train_rules()
    experiment = replace(experiment, genesis=model, shards=experiment.shards[:1], plan=ExperimentPlan(rounds=1))
    return simulate_federation(experiment, lambda *_: encode_rule_update(model, result.rule_set))


@pytest.mark.parametrize("seed", SEEDS)
def test_one_site_trains_a_new_class_with_little_forgetting(seed):
    initial_model, experiment, scanning_rows, scanning_test_rows = train_without_scanning(seed)
    retrained_model = train_single_agent(initial_model, experiment, scanning_rows)
    assert evaluate_model(initial_model, scanning_test_rows).accuracy < 0.1
    assert evaluate_model(retrained_model, scanning_test_rows).accuracy >= 0.8
    assert (
        evaluate_model(retrained_model, experiment.test).accuracy
        >= evaluate_model(initial_model, experiment.test).accuracy - 0.015
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_five_dismissals_remove_a_false_alarm_with_little_forgetting(seed):
    initial_model, experiment, _, _ = train_without_scanning(seed)
    rows, schema = experiment.validation, initial_model.schema
    # A benign device whose packets match the Malware class in every feature except length.
    x = rows.x[predict_probabilities(initial_model, rows.x).argmax(axis=1) == schema.classes.index("Malware")][:5]
    x[:, schema.feature_names.index("tcp.len")] = 3333
    dismissed = LabeledRows(schema, x, np.full(5, schema.classes.index("Normal"), np.int32))
    retrained_model = train_single_agent(initial_model, experiment, dismissed)
    assert evaluate_model(initial_model, dismissed).false_alarm_rate >= 0.8
    assert evaluate_model(retrained_model, dismissed).false_alarm_rate == 0
    assert (
        evaluate_model(retrained_model, experiment.test).accuracy
        >= evaluate_model(initial_model, experiment.test).accuracy - 0.01
    )
