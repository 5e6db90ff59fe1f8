import csv
import json
from pathlib import Path

import numpy as np
import pytest

from edge_agent.sensor.extractor import FEATURES, read_capture
from models.errors import DataError
from models.schema import Schema
from models.tables import known_formats, load_dataset, stream_chunks
from tests.support import packet_builders
from tests.support.command import run_command, run_failing_command
from tools.files.extract import convert_to_tables, extract_to_table

TEXTS = ["=1+1", "+1", "-1", "@a", "\t=1", " =1", "1,234", "1 000", "007", "0", "no", "inf", "nan", "'a", "''"]
TEXTS += ['a"b,c\r\n=d', "a\0b", "\uff1d1", "\u0390", "a\u2028b", "plain/topic"]


@pytest.fixture
def capture_path(tmp_path):
    packets = packet_builders.build_protocol_samples()
    for port, text in enumerate([*map(str.encode, TEXTS), b"\xff\xfe"], 5000):
        publish = packet_builders.build_mqtt_packet(0x30, packet_builders.encode_length_prefixed(text))
        packets.append(
            packet_builders.build_ip_packet(
                6, packet_builders.build_tcp_segment(port, 1883, 1, 2**32 - 1, packet_builders.TCP_ACK, publish)
            )
        )
        packets.append(
            packet_builders.build_ip_packet(
                17, packet_builders.build_udp_datagram(port, 53, packet_builders.build_dns_message(1, text))
            )
        )
    path = tmp_path / "site=a.pcap"
    path.write_bytes(packet_builders.build_pcap(map(packet_builders.build_ethernet_frame, packets)))
    return path


@pytest.fixture
def scan_path(tmp_path):
    path = tmp_path / "scan.pcap"
    probes = (
        packet_builders.build_ip_packet(6, packet_builders.build_tcp_segment(999, port, 1, 0, packet_builders.TCP_SYN))
        for port in range(200)
    )
    path.write_bytes(packet_builders.build_pcap(probes, 101))
    return path


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.parquet"])
def test_a_table_reads_back_as_exactly_the_sensors_rows(name, capture_path, scan_path, tmp_path):
    expected = np.concatenate([block.features for path in (capture_path, scan_path) for block in read_capture(path)])
    assert extract_to_table([capture_path, scan_path], None, tmp_path / name) == len(expected)
    chunks = stream_chunks([tmp_path / name], Schema(FEATURES, ("Normal", "Attack"), ("Normal",)))
    np.testing.assert_array_equal(np.concatenate([chunk.x for chunk in chunks]), expected)


def test_standard_input_gives_exact_values_and_escapes_formulas(capture_path, tmp_path):
    with capture_path.open("rb") as stdin:
        run_command("extract", "-", "--label", "Normal", "-o", tmp_path / "rows.csv", stdin=stdin)
    with (tmp_path / "rows.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    source, destination = packet_builders.CLIENT_IPV4, packet_builders.SERVER_IPV4
    expected_metadata = ["2023-11-14 22:13:20.000000000Z", source, "4001", destination, "80", "02:00:00:00:00:01"]
    assert list(rows[0].values())[:6] == expected_metadata
    assert (rows[-2]["tcp.ack_raw"], rows[-2]["Attack_type"]) == ("4294967295", "Normal")
    assert {"'=1+1", "'007", "plain/topic"} <= {row["mqtt.topic"] for row in rows}
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@\t\r "))]


def test_training_keeps_class_names_and_every_feature_but_addresses_and_free_text(capture_path, scan_path):
    with convert_to_tables(
        [Path(f"{capture_path}=benign"), Path(f"{scan_path}=Backdoor"), Path(f"{scan_path}=my=own")]
    ) as tables:
        schema = load_dataset(tables).rows.schema
    shared_features = tuple(feature for feature in FEATURES if feature.name not in ("http.referer", "mqtt.topic"))
    assert schema == Schema(shared_features, ("Normal", "Backdoor", "my=own"), ("Normal",))
    assert not any(table.exists() for table in tables)


@pytest.mark.slow
def test_federate_accepts_extracted_tables(capture_path, scan_path, tmp_path):
    extract_to_table([capture_path], "Normal", tmp_path / "a.csv")
    extract_to_table([scan_path], "Door knocking", tmp_path / "b.parquet")
    options = "--in-process", "--rounds", 1, "--agents", 2, "--out", tmp_path / "run"
    run_command("federate", tmp_path / "a.csv", tmp_path / "b.parquet", *options)
    assert "Door knocking" in json.dumps(json.loads((tmp_path / "run/report.json").read_text())["test"])


def test_tables_pass_through_and_a_capture_needs_a_class(capture_path, tmp_path):
    table = tmp_path / "a=b.csv"
    table.write_text("a,label\n1,x\n")
    with convert_to_tables([table, tmp_path]) as tables:
        assert tables == [table, tmp_path]
    for argument, message in ((capture_path, r"a\.pcap=Normal"), (f"{capture_path}=", "a name")):
        with pytest.raises(DataError, match=message), convert_to_tables([Path(argument)]):
            pass


def test_failure_leaves_the_output_unchanged(capture_path, tmp_path):
    output = tmp_path / "rows.csv"
    original_content = ",".join(known_formats.PACKET_METADATA_COLUMNS) + ",kept\n"
    output.write_text(original_content)
    assert "not a capture" in run_failing_command("extract", capture_path, __file__, "-o", output)
    assert output.read_text() == original_content
    assert set(tmp_path.iterdir()) == {capture_path, output}
    with pytest.raises(DataError, match="End its name in"):
        extract_to_table([capture_path], None, capture_path)


def test_unparsed_packets_are_reported_on_stderr(tmp_path, capsys):
    path = tmp_path / "lldp.pcap"
    path.write_bytes(packet_builders.build_pcap([bytes(12) + b"\x88\xcc" + bytes(46)] * 2))
    assert extract_to_table([path], None, tmp_path / "rows.csv") == 2
    assert capsys.readouterr().err == f"{path}: packets not fully parsed: unsupported_ether_type 2\n"


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
def test_only_an_extracted_table_is_overwritten(capture_path, tmp_path, suffix):
    output_path = tmp_path / f"rows{suffix}"
    output_path.write_text("name,salary\n")
    with pytest.raises(DataError, match="not an extracted table"):
        extract_to_table([capture_path], None, output_path)
    assert output_path.read_text() == "name,salary\n"
    output_path.unlink()
    row_count = extract_to_table([capture_path], None, output_path)
    assert extract_to_table([capture_path] * 2, None, output_path) == 2 * row_count
