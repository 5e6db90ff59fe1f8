import pytest

from edge_agent.sensor.codes import IcsOperation
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from tests.edge_agent.sensor.tshark_oracle import run_tshark
from tests.support.content_samples import ICS_REQUESTS, ExtractedRows, build_modbus_message, build_tcp_frames
from tests.support.environment import require_shared_data
from tests.support.packet_builders import build_pcap

READ, WRITE = build_modbus_message(b"\3\0\0\0\2"), build_modbus_message(b"\6\0\x64\0\2")


def compare_functions_with_tshark(path, field_name):
    """Assert that tshark finds each request's function code in the same frame. Return the number of requests."""
    column = FEATURE_NAMES.index("ics.function")
    functions = [int(value) for block in read_capture(path) for value in block.features[:, column]]
    # tshark has other fields for S7 user data, whose codes are above 255.
    pairs = [
        (function, cell)
        for function, (cell,) in zip(functions, run_tshark(path, [field_name], "-E", "occurrence=a"), strict=True)
        if 0 < function < 256
    ]
    assert [pair for pair in pairs if pair[0] not in [int(code or "0", 0) for code in pair[1].split(",")]] == []
    return len(pairs)


@pytest.mark.parametrize("key", ICS_REQUESTS, ids=lambda key: key[0].name)
def test_operation_is_classified_on_any_port_without_a_handshake(key):
    for request, operation, function in ICS_REQUESTS[key]:
        rows = ExtractedRows(build_tcp_frames(request)[3:])
        assert (rows["app.protocol"], rows["ics.operation"], rows["ics.function"]) == (
            [key[0]],
            [operation],
            [function],
        )


@pytest.mark.parametrize("key", ICS_REQUESTS, ids=lambda key: key[0].name)
def test_generated_function_codes_match_tshark(key, tmp_path):
    path = tmp_path / "requests.pcap"
    path.write_bytes(build_pcap(build_tcp_frames([request for request, *_ in ICS_REQUESTS[key]], port=key[1])))
    assert compare_functions_with_tshark(path, key[2]) >= 3


@pytest.mark.parametrize(
    ("pattern", "field_name"),
    [
        ("ics/modbus-file-transfer.*", "modbus.func_code"),
        ("benign/ics-wincc_s400_production.*", "s7comm.param.func"),
        ("benign/ics-dnp3.*", "dnp3.al.func"),
        ("benign/ics-090813_diverse.*", "iec60870_asdu.typeid"),
        ("benign/ics-cip_only.*", "cip.sc"),
    ],
)
def test_corpus_function_codes_match_tshark(pattern, field_name):
    (path,) = require_shared_data("corpus").glob(pattern)
    assert compare_functions_with_tshark(path, field_name) > 10


def test_write_after_a_read_in_one_segment_is_reported_and_its_echo_is_not():
    rows = ExtractedRows(build_tcp_frames(READ + WRITE, WRITE, port=502))
    assert (rows["ics.operation"], rows.texts) == ([IcsOperation.WRITE], ["Modbus function 6, unit 1, address 100"])


def test_modbus_exception_code_is_reported():
    assert ExtractedRows(build_tcp_frames(READ, build_modbus_message(b"\x83\2")))["ics.exception"] == [2]
