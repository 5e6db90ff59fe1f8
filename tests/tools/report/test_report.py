import csv
import json
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from models import encoding
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.schema import Feature, Schema
from models.tables import load_dataset
from models.training.numba_trainer import predict_probabilities
from tests.support.command import run_command
from tests.support.environment import require_program
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.report import scores

pytestmark = pytest.mark.slow

MARKUP_CLASS = "</svg></td><script>document.title='ran'</script><b>flood</b> & {{ 7 * 7 }}"
MARKUP_COLUMN = '"><img src=x onerror=document.body.remove()>'


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run with one agent, whose local model therefore equals the global model."""
    directory = tmp_path_factory.mktemp("report")
    rng = np.random.default_rng(0)
    with (directory / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([MARKUP_COLUMN, "gap", "rate", "label"])
        for class_index in rng.integers(3, size=900):
            size = 100 ** min(class_index, 1) * (1 + rng.random())
            writer.writerow(
                [size, class_index + 3 * rng.random(), rng.random(), ["normal", MARKUP_CLASS, "scan"][class_index]]
            )
    options = ("--agents", 1, "--gateways", 1, "--rounds", 3, "--preset", "paper")
    run_command("federate", directory / "rows.csv", *options, "--out", directory)
    return directory


def test_report_metrics_agree_with_the_data_and_with_each_other(run_directory):
    report = json.loads((run_directory / "report.json").read_text())
    (agent,) = report["agents"]
    rows = load_dataset([run_directory / "rows.csv"]).rows
    experiment = prepare_experiment(rows, ExperimentPlan(1, 1, recipe=PRESETS["paper"]))
    assert agent["train_rows"] == experiment.shards[0].train.count_rows_by_class().tolist()
    assert agent["held_out_rows"] == [sum(row) for row in report["test"]["confusion"]]
    for local_round, round in zip(agent["rounds"], report["rounds"], strict=True):
        model = Model.from_file(run_directory / "rounds" / f"{round['round']}.safetensors")
        assert round["test"]["macro_f1"] == scores.evaluate_model(model, experiment.test).macro_f1
        assert local_round["score"] == round["test"]
        assert round["best_agent_accuracy"] == round["worst_agent_accuracy"] == local_round["score"]["accuracy"]
        assert round["election"] == {"site-1": round["validation_accuracy"]}
        assert round["upload_bytes"] > 0 and round["install_seconds"] > 0
    baselines = report["baselines"]
    assert baselines["central"] == baselines["alone"]["agent-1"]
    assert baselines["central"]["test"]["accuracy"] > 0.6
    assert baselines["validation_only"]["train_rows"] == len(experiment.validation)
    assert baselines["validation_only"]["epochs"] == 15


class HtmlCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts, self.sources = [], set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, text):
        self.texts.append(text)


def test_browser_renders_the_report_with_markup_in_names_escaped(run_directory, tmp_path):
    report = json.loads((run_directory / "report.json").read_text())
    browser = [require_program("chromium"), "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}"]
    offline_flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    result = subprocess.run(
        [*browser, *offline_flags, "--dump-dom", (run_directory / "report.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
    )
    page = HtmlCollector(result.stdout)
    assert MARKUP_CLASS in page.texts
    assert any(MARKUP_COLUMN in text for text in page.texts)  # reported as a leaking column
    assert {f"{report[key]['accuracy']:.2%}" for key in ("test", "unseen")} <= set(page.texts)
    assert not {"script", "svg", "b", "link"} & set(page.tags)
    assert not {"href", "onerror"} & page.attributes
    assert len(page.sources) == 17 and all(source.startswith("data:image/svg+xml;") for source in page.sources)


def test_report_curves_agree_with_scikit_learn(run_directory):
    curves = json.loads((run_directory / "report.json").read_text())["curves"]
    rows = load_dataset([run_directory / "rows.csv"]).rows
    test_rows = prepare_experiment(rows, ExperimentPlan(1, 1, recipe=PRESETS["paper"])).test
    probabilities = predict_probabilities(Model.from_file(run_directory / "model.safetensors"), test_rows.x)
    normal_index = rows.schema.classes.index(rows.schema.normal[0])
    expected = roc_auc_score(test_rows.y != normal_index, -probabilities[:, normal_index])
    assert curves["roc_auc"] == pytest.approx(expected)


@pytest.mark.parametrize(("preset", "expected"), [("default", [64]), ("paper", [8.5, 64])])
def test_row_is_unseen_only_if_its_encoding_differs_from_all_training_rows(preset, expected):
    schema = Schema(tuple(map(Feature, "abc")), ("Normal", "Attack"), ("Normal",))

    def make_rows(*values):
        return LabeledRows(schema, np.float32([[value, 0, 1] for value in values]), np.zeros(len(values), np.int32))

    assert len(np.unique(encoding.encode_buckets(schema, make_rows(8, 8.5).x), axis=0)) == 1
    model = Model.create_genesis(PRESETS[preset], make_rows(1, 100), seed=0)
    unseen = scores.select_unseen_rows(model, make_rows(1, 8, 8.5, 64), [make_rows(1), make_rows(8, 100)])
    assert unseen.x[:, 0].tolist() == expected
