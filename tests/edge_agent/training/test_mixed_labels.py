"""Thirty labels on captures go through three sites' label stores and workers, and the gateways' screen and merge."""

import io
import math
from functools import partial

import numpy as np
import pytest

from chain.cid import compute_cid
from chain.records.certificate import Head
from edge_agent.alerts.incident_tracker import IncidentTracker
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.detection.detector import Detector
from edge_agent.labeling.label_monitor import LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.labeler import Labeler
from edge_agent.labeling.recent_rows import MAX_ROWS_PER_WINDOW, IncidentSample, RecentRowStore
from edge_agent.packet_filter import PacketFilter
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.training.outcome_tracker import OutcomeTracker
from edge_agent.training.worker import TrainingJob, train_site_update
from edge_agent.updater.updater import InstalledModel
from fog_gateway.rounds.aggregator import RoundAggregator
from models import starter
from models.runtimes.selection import load_runtime_with_fallback
from tests.support.corpus import find_failed_cases, read_case_capture, read_corpus_capture
from tools.traffic import ATTACKS, DEFAULT_EPOCH_SECONDS, attack, site

pytestmark = pytest.mark.slow

HUB_ADDRESS = "192.168.1.128"
NANOSECONDS_PER_SECOND = 10**9


class Fleet:
    def __init__(self, directory):
        self.round, self._validation_set, self._runtime = 0, starter.load_validation_set(), load_runtime_with_fallback()
        self._install_model(starter.load_model())
        self._best_count = RoundAggregator(self.model, self._validation_set, 1).score_updates(())
        self.sites = [Site(self, directory / f"site-{number}") for number in range(3)]

    def _install_model(self, model):
        self.model, self.detector = model, Detector(model, self._runtime, compute_cid(model.to_bytes()))

    def run_round(self):
        self.round += 1
        aggregator = RoundAggregator(self.model, self._validation_set, len(self.sites))
        inputs = tuple(
            (member.directory.name, aggregator.merge_site_updates({"agent": update})[0])
            for member in self.sites
            if (update := member.train_update())
        )
        updates = aggregator.screen_inputs(inputs).accepted_updates
        model, self._best_count = aggregator.select_model(updates, aggregator.score_updates(updates), self._best_count)
        if model:
            self._install_model(model)
        installed = InstalledModel(Head(1, self.round, "", "", self.detector.cid, ""), self.model)
        for member in self.sites:
            labels = [label for label in member.label_store.list_labels() if label.teaches_fleet]
            member.outcome_tracker.evaluate_labels(labels, installed)


class Site:
    def __init__(self, fleet, directory):
        directory.mkdir()
        self._fleet, self.directory, self.label_store = fleet, directory, LabelStore(directory)
        self.outcome_tracker = OutcomeTracker(self.label_store)
        self._start_seconds = self._end_seconds = DEFAULT_EPOCH_SECONDS  # of the last capture

    @property
    def labeler(self):
        return Labeler(self.directory)

    def train_update(self):
        job = TrainingJob(self._fleet.model.to_bytes(), self.directory, None, 0, self._fleet.round, "numba")
        result = train_site_update(job)
        self.outcome_tracker.record_trials(result.outcomes)
        return result.update

    def observe_capture(self, capture, is_recorded=True):
        """Score `capture` under the site's exceptions, and return an incident's ID for each class."""
        self._start_seconds = self._end_seconds + 7200
        self._end_seconds = self._start_seconds + math.ceil(capture.frames[-1].time)
        blocks = read_capture(io.BytesIO(capture.to_bytes(self._start_seconds)))
        rows = RowBatch.from_batches(
            [RowBatch(FEATURE_NAMES, item.features.copy(), item.packets.copy()) for item in blocks]
        )
        LabelMonitor(self.label_store, suppressor := AlertSuppressor()).refresh_labels()
        detector, tracker = self._fleet.detector, IncidentTracker(suppressor)
        detections = detector.detect_deduplicated(detector.column_mapper.select_features(rows.columns, rows.values))
        tracker.add_detections(detector, None, rows, detections, 0)
        incidents = [incident for incident, _ in tracker.collect_due_reports(math.inf)]
        if is_recorded:
            groups = np.array_split(np.arange(len(rows)), math.ceil(len(rows) / MAX_ROWS_PER_WINDOW))
            samples = [IncidentSample(item.id, item.attack_class, item.sample.get_rows()) for item in incidents]
            RecentRowStore(self.directory).store_rows(list(map(rows.select_rows, groups)), samples, 1 << 30)
        return {incident.attack_class: incident.id for incident in incidents}

    def label_period(self, class_name, source=None, seconds=math.inf):
        """Label the last `seconds` of the last capture."""
        start_seconds = max(self._start_seconds, self._end_seconds - seconds)
        times_ns = (time * NANOSECONDS_PER_SECOND for time in (start_seconds, self._end_seconds))
        return self.labeler.label_period(class_name, *times_ns, PacketFilter(source))


def list_attacks():
    """Return the class, the capture and, if it is generated, the attacker of each right attack label."""
    real_attacks = [
        (class_name, read_corpus_capture(name), None)
        for class_name, name in (
            ("Malware", "transfer/beacon-regular.pcap"),
            ("Other", "transfer/mining-1.pcapng"),
            ("Other", "transfer/bittorrent-1.pcap"),
            ("Scanning", "scan/short-portscan.pcap"),
            ("Scanning", "scan/os-fingerprinting.pcapng"),
            ("BruteForce", "guessing/ssh-guessing-port-902.pcap"),
            ("Injection", "web/sql-injection.pcapng"),
        )
    ]
    names = ["https_beacon", "http_beacon", "irc_bot", "remote_access_trojan", "reverse_shell", "udp_exfiltration"]
    generated_attacks = []
    for seed, name in enumerate([*names, *names, "controller_stop"], start=81):
        capture = attack(name, attacker := f"10.{seed}.0.1", f"10.{seed}.0.2", seconds=200, seed=seed)
        generated_attacks.append((ATTACKS[name].label, capture, attacker))
    return [("Injection", read_case_capture("modbus-rogue-writes"), None), *real_attacks, *generated_attacks]


def label_attack(class_name, capture, attacker, member):
    capture = site(len(capture), 2).merged(capture) if attacker else capture
    if incident_id := member.observe_capture(capture).get(class_name):
        return member.labeler.confirm_incident(incident_id)
    return member.label_period(class_name, attacker)


def give_verdict(capture, method_name, arguments, member):
    (incident_id,) = member.observe_capture(capture).values()
    return getattr(member.labeler, method_name)(incident_id, *arguments)


def label_clean_period(capture, member):
    member.observe_capture(capture)
    return member.label_period("Normal")


def label_routine_traffic_as_malware(member):
    member.observe_capture(read_corpus_capture("benign/home-lockly-hub-01-days-4-7.pcap", math.inf))
    return member.label_period("Malware", HUB_ADDRESS, seconds=86400)


@pytest.mark.timeout(900)
def test_thirty_rounds_keep_each_right_label_and_confine_each_wrong_one(tmp_path, monkeypatch):
    fleet, attacks = Fleet(tmp_path), list_attacks()
    monkeypatch.setattr("edge_agent.labeling.labeler.load_installed_model", lambda _: fleet.model)
    right_steps = [partial(label_attack, *entry) for entry in attacks]
    right_steps[2:2] = [
        partial(give_verdict, read_case_capture("modbus-hmi-writes"), "dismiss_incident", ()),
        partial(give_verdict, read_case_capture("authorized-scan"), "dismiss_incident", ()),
        partial(label_clean_period, read_corpus_capture("benign/app-teams.pcap")),
        partial(label_clean_period, read_corpus_capture("benign/ics-wincc_s400_production.pcapng")),
    ]
    # The class that the other sites must still give each capture, and the wrong verdict on it.
    wrong_verdicts = [
        ("Scanning", read_corpus_capture("scan/ps-udp.pcap"), "dismiss_incident", ()),
        ("MITM", read_corpus_capture("mitm/ics-melsoft_UDP_unclean_1.pcap"), "report_false_alarm", ()),
        ("Malware", read_corpus_capture("tunnel/tunnel-iodine-null.pcap"), "correct_incident", ("Scanning",)),
        ("Other", read_corpus_capture("transfer/bittorrent-2.pcapng"), "correct_incident", ("DDoS",)),
    ]
    wrong_steps = [label_routine_traffic_as_malware, *(partial(give_verdict, *entry[1:]) for entry in wrong_verdicts)]
    assert (len(right_steps), len(wrong_steps)) == (25, 5)

    right_labels, wrong_sites = [], []
    for index in range(30):
        member, is_wrong, parent_cid = fleet.sites[(index + index // 6) % 3], index % 6 == 5, fleet.detector.cid
        (label,) = (wrong_steps if is_wrong else right_steps).pop(0)(member)
        fleet.run_round()
        label = member.label_store.get_label(label.id)
        if is_wrong:
            assert (label.state, fleet.detector.cid) == ("rejected" if label.teaches_fleet else "active", parent_cid)
            wrong_sites.append(member)
        else:
            right_labels.append((member, label))
            assert label.state == ("learnt" if label.teaches_fleet else "active"), (index, label)

    assert all(member.label_store.get_label(label.id).outcome == label.outcome for member, label in right_labels)
    new_site = Site(fleet, tmp_path / "new-site")
    for index, (class_name, capture, _) in enumerate(attacks):
        assert new_site.observe_capture(capture, is_recorded=False).keys() == {class_name}, index
    for wrong_site, (class_name, capture, *_) in zip(wrong_sites[1:], wrong_verdicts, strict=True):
        for member in set(fleet.sites) - {wrong_site}:
            assert member.observe_capture(capture, is_recorded=False).keys() == {class_name}
    assert find_failed_cases(fleet.model) == {}
