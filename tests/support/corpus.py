"""Reads real captures, and scores a model on the corpus in ../shared/data/corpus."""

import csv
import io
import json
from collections import defaultdict

from edge_agent.detection.detector import Detector
from edge_agent.sensor.capture.pcap_reader import read_frames
from models.runtimes.selection import load_runtime_with_fallback
from tests.support.environment import require_shared_data
from tools.files.baseline import fit_baseline
from tools.files.detect import detect_files
from tools.traffic import NORMAL_LABEL, Capture, LabeledFrame

MAX_INCIDENTS_PER_ATTACK = 5


def read_capture_file(path, max_gap_seconds=300):
    """Return the frames of an Ethernet capture, with the first at time 0 and no gap above `max_gap_seconds`."""
    frames, time, last_ns = [], 0.0, None
    with path.open("rb") as file:
        for batch in read_frames(file, path.name):
            columns = (column.tolist() for column in (batch.timestamps_ns, batch.offsets, batch.captured_lengths))
            for time_ns, offset, length in zip(*columns, strict=True):
                time += min(max(time_ns - (last_ns or time_ns), 0) / 1e9, max_gap_seconds)
                frames.append(LabeledFrame(time, batch.data[offset : offset + length].tobytes(), NORMAL_LABEL))
                last_ns = time_ns
    return Capture(tuple(frames))


def read_corpus_capture(name, max_gap_seconds=300):
    return read_capture_file(require_shared_data(f"corpus/{name}"), max_gap_seconds)


def read_case_capture(name):
    return read_capture_file(require_shared_data(f"../cases/captures/{name}.pcap"))


def detect_classes(model, paths, baseline_path=None):
    """Return the class of each incident that `blockhfl detect` reports, by path."""
    detector, output, classes = Detector(model, load_runtime_with_fallback(), ""), io.BytesIO(), defaultdict(list)
    detect_files(detector, paths, output, fit_baseline(detector, [baseline_path]) if baseline_path else None)
    for details in (json.loads(line)["blockhfl"] for line in output.getvalue().splitlines()):
        classes[details["file"]].append(details["class"])
    return {path: classes[str(path)] for path in paths}


def find_failed_cases(model):
    """Return the incidents' classes for each case of the tasks `starter` and `baseline` that `model` fails."""
    directory, cases_by_baseline, failures = require_shared_data("corpus"), defaultdict(list), {}
    with (directory / "cases.tsv").open(newline="") as file:
        for case in csv.DictReader(file, delimiter="\t"):
            if case["task"] != "transfer":
                cases_by_baseline[case["given"]].append(case)
    for name, cases in cases_by_baseline.items():
        classes = detect_classes(model, [directory / case["capture"] for case in cases], name and directory / name)
        for case in cases:
            if not _is_expected(case["expected"], detected := classes[directory / case["capture"]]):
                failures[case["task"], case["capture"]] = detected
    return failures


def _is_expected(expected, classes):
    if expected == "none":
        return not classes
    return 0 < len(classes) <= MAX_INCIDENTS_PER_ATTACK and expected in ("any", *classes)
