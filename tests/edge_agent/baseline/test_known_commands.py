"""A fleet's rule on Modbus writes, at a site whose baseline or exceptions allow one master's writes."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.alerts.suppressor import AlertSuppressor, ExceptionMatcher
from edge_agent.baseline.known_commands import find_command_sources, remove_known_commands
from edge_agent.baseline.learner import MIN_ESTABLISHED_SECONDS, ConversationBaseline, compute_flag_weights
from edge_agent.detection.detector import Detector
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import AppProtocol, IcsOperation
from edge_agent.training.label_trainer import LabelTrainer
from models import starter
from models.runtimes.selection import load_runtime_with_fallback
from models.training.labels import TrainingLabel
from tests.support.conversations import CLOUD, HMI, LAPTOP, PLC, make_packet
from tests.support.corpus import detect_classes
from tests.support.environment import require_shared_data

SCHEMA = starter.load_model().schema
LEARNING_SECONDS = 4 * MIN_ESTABLISHED_SECONDS


def make_rows(source=HMI, destination=PLC, port=502, mac=None, **cells):
    """Return one Modbus write, unless `cells` replace its features."""
    cells = {"app_protocol": AppProtocol.MODBUS, "ics_operation": IcsOperation.WRITE, "flow_role": 1} | cells
    values = np.float32([[cells.get(name.replace(".", "_"), 0) for name in SCHEMA.feature_names]])
    return RowBatch(SCHEMA.feature_names, values, make_packet(source, destination, 40000, port, mac=mac).packets)


@cache
def train_model():
    model, label = starter.load_model(), TrainingLabel(1, SCHEMA.classes.index("Injection"), make_rows().values)
    rule_set = LabelTrainer(model, [label], lambda: label.x[:0], b"secret", 1).train_rules().rule_set
    return replace(model, weights=replace(model.weights, rule_set=rule_set))


@cache
def get_detector(has_rule):
    return Detector(train_model() if has_rule else starter.load_model(), load_runtime_with_fallback(), "cid")


class SiteDriver:
    """Passes rows through the steps of an agent's pipeline."""

    def __init__(self):
        self.baseline, self.suppressor = ConversationBaseline(LEARNING_SECONDS), AlertSuppressor()
        self.labeled_sources, self._seconds = (), 1_800_000_000

    def send_rows(self, rows, has_rule=True, delay_seconds=1):
        """Return whether `rows` raise an alert of the classifier, and whether one of the baseline."""
        self._seconds += delay_seconds
        rows.packets["time"], detector = self._seconds * 10**9, get_detector(has_rule)
        detections = detector.detect_attacks(rows.values)
        detections = remove_known_commands(self.baseline, detector, rows, detections, self.labeled_sources)
        detections = self.suppressor.discount_commands(detector, rows, detections)
        self.baseline.add_rows(None, rows, compute_flag_weights(rows, detections, detector.unknown_index))
        findings = (finding.conversation.rows for finding in self.baseline.collect_findings(math.inf))
        is_new = any(self._is_alerted(item, detector.flag_as_unknown(len(item))) for item in findings)
        return self._is_alerted(rows, detections), is_new

    def _is_alerted(self, rows, detections):
        return len(self.suppressor.filter_detections(get_detector(True), rows, detections).row_indices) > 0

    def learn_writes(self, source=HMI, hours=2):
        for _ in range(hours):
            assert self.send_rows(make_rows(source), False, MIN_ESTABLISHED_SECONDS) == (False, False)

    def end_learning(self):
        for _ in range(LEARNING_SECONDS // MIN_ESTABLISHED_SECONDS + 1):
            self.send_rows(make_rows(ics_operation=IcsOperation.READ), delay_seconds=MIN_ESTABLISHED_SECONDS)


@pytest.fixture
def driver():
    return SiteDriver()


@pytest.mark.parametrize(
    ("options", "is_flagged"),
    [
        ({}, False),
        ({"source": LAPTOP}, True),
        ({"destination": "10.1.0.6"}, True),
        ({"port": 5020}, True),
        ({"mac": "02:00:00:00:00:66"}, True),
        ({"service_units": 64}, True),
    ],
    ids=["established", "other_client", "other_server", "other_port", "other_mac", "flagged_by_the_network"],
)
def test_only_an_established_command_is_exempt(driver, options, is_flagged):
    driver.learn_writes()
    driver.end_learning()
    assert driver.send_rows(make_rows(**options))[0] == is_flagged


@pytest.mark.parametrize(("source", "hours"), [(HMI, 1), (CLOUD, 2)], ids=["one_burst", "external_client"])
def test_learnt_command_is_not_always_established(driver, source, hours):
    driver.learn_writes(source, hours)
    driver.end_learning()
    assert driver.send_rows(make_rows(source))[0]


def test_command_that_is_flagged_in_the_learning_period_stays_flagged(driver):
    driver.learn_writes()
    assert driver.send_rows(make_rows())[0]
    driver.end_learning()
    assert driver.send_rows(make_rows())[0]


def test_command_that_the_site_labelled_is_not_exempt(driver):
    driver.learn_writes()
    driver.end_learning()
    driver.labeled_sources = find_command_sources([make_rows(), make_rows(LAPTOP, ics_operation=IcsOperation.READ)])
    assert len(driver.labeled_sources) == 1 and driver.send_rows(make_rows())[0]


def test_dismissal_allows_writes_to_any_controller_and_hides_nothing_else(driver):
    driver.end_learning()
    rule = ExceptionRule.from_incident("Injection", make_rows())
    assert str(rule) == f"Injection from {HMI} on port 502 for operations up to write"
    driver.suppressor.exceptions = [ExceptionMatcher(1, rule)]
    for destination in (PLC, PLC, "10.1.0.6"):
        assert driver.send_rows(make_rows(destination=destination)) == (False, False)
    assert driver.send_rows(make_rows(port=22, app_protocol=AppProtocol.SSH, ics_operation=0)) == (False, True)
    assert driver.send_rows(make_rows(ics_operation=IcsOperation.STOP)) == (False, True)
    assert driver.send_rows(make_rows(LAPTOP))[0]


def test_detect_exempts_the_writes_in_its_baseline():
    hmi_path = require_shared_data("captures/ModbusTCP.pcap")
    rogue_path = require_shared_data("../cases/captures/modbus-rogue-writes.pcap")
    assert detect_classes(train_model(), [hmi_path]) == {hmi_path: ["Injection"]}
    assert detect_classes(train_model(), [hmi_path, rogue_path], hmi_path) == {hmi_path: [], rogue_path: ["Injection"]}
