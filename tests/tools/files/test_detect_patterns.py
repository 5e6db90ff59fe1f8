import json
from io import BytesIO

import pytest

from edge_agent.detection.detector import Detector
from models import starter
from models.runtimes import selection
from tools import traffic
from tools.files.detect import detect_files


class RawValueDetector(Detector):
    embedding_table = None


def list_alerts(detector_type, path):
    detector, output = detector_type(starter.load_model(), selection.load_runtime_with_fallback(), ""), BytesIO()
    detect_files(detector, [path], output)
    alerts = [json.loads(line) for line in output.getvalue().splitlines()]
    return [alert | {"flow_id": None, "blockhfl": alert["blockhfl"] | {"incident": None}} for alert in alerts]


@pytest.mark.parametrize("attack_name", ["spoofed_syn_flood", "sql_injection"])
def test_scoring_patterns_gives_the_alerts_of_scoring_rows(tmp_path, attack_name):
    capture, path = traffic.site(1, 20).merged(traffic.attack(attack_name, seconds=20, seed=1)), tmp_path / "a.pcap"
    path.write_bytes(capture.encode_header() + capture.encode_records(traffic.DEFAULT_EPOCH_SECONDS))
    expected = list_alerts(RawValueDetector, path)
    assert expected
    assert list_alerts(Detector, path) == expected
