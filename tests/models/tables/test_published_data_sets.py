"""Made-up rows under the headers and conventions of public data sets, read with the options in the documentation."""

import random

import numpy as np
import pytest

from models.errors import DataError
from models.tables import TableOptions, load_dataset, stream_chunks

ROW_COUNT = 60


def make_lines(template, labels):
    """Return rows of `template`: each {n} is a random number, {id} a shuffled row number, and {label} cycles."""
    rng = random.Random(0)
    row_ids = rng.sample(range(1, 10**6), ROW_COUNT)
    return [
        "".join(
            part + (str(rng.randrange(1, 900)) if index < template.count("{n}") else "")
            for index, part in enumerate(template.split("{n}"))
        ).format(id=row_ids[row], time=1_421_927_414 + 7 * row, label=labels[row % len(labels)])
        for row in range(ROW_COUNT)
    ]


def write_lines(path, lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding)
    return path


def check_dataset(paths, expected_classes, expected_dropped, row_count=ROW_COUNT, **options):
    """Check what `federate` reads, and that `evaluate` reads the same rows."""
    table_options = TableOptions(**options)
    dataset = load_dataset(paths, table_options)
    assert (dataset.rows.schema.classes, len(dataset.rows)) == (expected_classes, row_count)
    assert {item.what for item in dataset.dropped} == set(expected_dropped)
    all_paths = [*paths, *table_options.test_paths]
    chunks = list(stream_chunks(all_paths, dataset.rows.schema, table_options.label_column, with_labels=True))
    assert np.array_equal(np.concatenate([chunk.x for chunk in chunks]), dataset.rows.x)
    assert np.array_equal(np.concatenate([chunk.y for chunk in chunks]), dataset.rows.y)
    return dataset


def test_cicids2017(tmp_path):
    header = (
        "Flow ID, Source IP, Source Port, Destination IP, Destination Port, Protocol, Timestamp, Flow Duration,"
        "Flow Bytes/s, Flow Packets/s, Fwd Header Length,Init_Win_bytes_forward, Fwd Header Length, Label"
    )
    row = "192.168.10.5-8.8.8.8-{n}-80-6,192.168.10.5,{n},8.8.8.8,80,6,6/7/2017 9:15,{n},NaN,Infinity,40,-1,40,{label}"
    write_lines(tmp_path / "Monday.pcap_ISCX.csv", [header, *make_lines(row, ["BENIGN"])])
    thursday_lines = [header, *make_lines(row, ["BENIGN", "Web Attack \u2013 XSS"]), *["," * 13] * 300]
    write_lines(tmp_path / "Thursday.pcap_ISCX.csv", thursday_lines, "cp1252")
    dropped = "flow id", "source ip", "destination ip", "timestamp"
    check_dataset([tmp_path], ("Normal", "Web Attack \u2013 XSS"), dropped, 2 * ROW_COUNT)


def test_unsw_nb15_training_and_testing_sets(tmp_path):
    lines = make_lines("0.{n},udp,-,INT,{n},{label}", ["Normal,0", "Fuzzers,1", "Backdoor,1"])
    lines = ["id,dur,proto,service,state,sbytes,attack_cat,label", *(f"{i},{line}" for i, line in enumerate(lines, 1))]
    train_path, test_path = (write_lines(tmp_path / name, lines, "utf-8-sig") for name in ("train.csv", "test.csv"))
    classes = "Normal", "Backdoor", "Fuzzers"
    check_dataset([train_path], classes, ("id", "label"), 2 * ROW_COUNT, test_paths=(test_path,))


def test_unsw_nb15_files_without_a_header(tmp_path):
    row = "59.166.0.1,{n},149.171.126.6,0x20205321,udp,CON," + "{n}," * 7 + "-," + "{n}," * 14 + "{time},{time},"
    row += "{n}," * 7 + ",, ," + "{n}," * 7 + "{label}"
    labels = [",0", " Fuzzers ,1", " Fuzzers,1", "Backdoors,1", "Backdoor,1"]
    path = write_lines(tmp_path / "UNSW-NB15_1.csv", make_lines(row, labels), "utf-8-sig")
    check_dataset([path], ("Normal", "Backdoor", "Fuzzers"), ("srcip", "dstip", "stime", "ltime", "label"))


def test_nsl_kdd_with_attacks_only_in_the_test_set(tmp_path):
    row = "0,tcp,ftp_data,SF," + "{n}," * 37 + "{label}"
    train_path = write_lines(tmp_path / "KDDTrain+.txt", make_lines(row, ["normal,21", "neptune,19"]))
    test_path = write_lines(tmp_path / "KDDTest+.txt", make_lines(row, ["normal,21", "apache2,11"]))
    classes = "Normal", "apache2", "neptune"
    dataset = check_dataset([train_path], classes, ["difficulty"], 2 * ROW_COUNT, test_paths=(test_path,))
    assert len(dataset.rows.schema.features) == 41


def test_nsl_kdd_as_arff(tmp_path):
    header = [
        "@relation 'KDDTrain'",
        "@attribute 'duration' real",
        "@attribute 'protocol_type' {'tcp','udp', 'icmp'} ",
        "@attribute 'class' {'normal', 'anomaly'}",
        "@data",
    ]
    path = write_lines(tmp_path / "KDDTrain+.arff", header + make_lines("{n},tcp,{label}", ["normal", "anomaly"]))
    check_dataset([path], ("Normal", "anomaly"), ())


def test_other_table_of_the_same_width_still_needs_column_names(tmp_path):
    path = write_lines(tmp_path / "rows.csv", make_lines("{n}," * 42 + "{label}", ["normal", "dos"]))
    with pytest.raises(DataError, match="no header"):
        load_dataset([path])


def test_ton_iot(tmp_path):
    header = (
        "ts,src_ip,src_port,dst_ip,dst_port,proto,service,src_bytes,dns_AA,http_trans_depth,weird_notice,label,type"
    )
    row = "{time},192.168.1.30,{n},192.168.1.1,53,udp,-,{n},F,-,-,{label}"
    path = write_lines(tmp_path / "network.csv", [header, *make_lines(row, ["1,ddos", "0,normal", "1,xss"])])
    check_dataset([path], ("Normal", "ddos", "xss"), ("ts", "src_ip", "dst_ip", "label"))


BOT_IOT_LABELS = ["0,Normal,Normal", "1,DoS,TCP", "1,DDoS,TCP"]


def test_bot_iot_ten_best_features(tmp_path):
    header = "pkSeqID,proto,saddr,sport,daddr,dport,seq,stddev,N_IN_Conn_P_SrcIP,attack,category,subcategory "
    row = "{id},icmp,192.168.100.150,0x0303,192.168.100.3,-1,{n},0.{n},100,{label}"
    path = write_lines(tmp_path / "10_best_Training.csv", [header, *make_lines(row, BOT_IOT_LABELS)])
    check_dataset([path], ("Normal", "DDoS", "DoS"), ("pkseqid", "saddr", "daddr", "attack", "subcategory"))


def test_bot_iot_files_without_a_header(tmp_path):
    row = '{id},{time}.5,"e","arp","192.168.100.1",,"192.168.100.3",,4,240,"CON",{time}.9,9,{n},{n},{n},,,1,2,3,,,,,'
    path = write_lines(tmp_path / "Dataset_1.csv", make_lines(row + "{n}," * 7 + "{label}", BOT_IOT_LABELS))
    dropped = "pkseqid", "stime", "ltime", "saddr", "daddr", "attack", "subcategory"
    check_dataset([path], ("Normal", "DDoS", "DoS"), dropped)


@pytest.mark.parametrize(
    ("names", "expected_classes"),
    [
        (["1.benign", "1.gafgyt.udp", "1.mirai.udp", "2.benign", "2.mirai.udp"], ("Normal", "gafgyt.udp", "mirai.udp")),
        (
            ["Doorbell/benign_traffic", "Doorbell/gafgyt/udp", "Doorbell/mirai/udp", "Webcam/benign_traffic"],
            ("Normal", "gafgyt/udp", "mirai/udp"),
        ),
    ],
)
def test_n_baiot_takes_classes_from_file_names(tmp_path, names, expected_classes):
    for name in names:
        write_lines(tmp_path / f"{name}.csv", ["MI_dir_L5_weight,HpHp_L0.01_pcc", *make_lines("1.{n},{n}e-05", [""])])
    dataset = check_dataset([tmp_path], expected_classes, (), len(names) * ROW_COUNT)
    assert dataset.rows.count_rows_by_class()[0] == 2 * ROW_COUNT


def test_file_names_are_not_classes_without_a_normal_file(tmp_path):
    for name in ("monday", "tuesday"):
        write_lines(tmp_path / f"{name}.csv", ["size,rate", *make_lines("{n},{n}", [""])])
    with pytest.raises(DataError, match="TABLE=CLASS"):
        load_dataset([tmp_path])


def test_iot_23(tmp_path):
    fields = "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes history".split()  # noqa: SIM905
    header = [r"#separator \x09", "\t".join(["#fields", *fields, "tunnel_parents   label   detailed-label"])]
    header.append("#types" + "\tstring" * len(fields) + "\tset[string]   string   string")
    row = "{time}.1\tC{id}\t192.168.1.195\t{n}\t185.244.25.235\t23\ttcp\t-\t-\t{n}\tS\t(empty)   {label}"
    for scenario, labels in (("Malware-34-1", ["Benign   -", "Malicious   C&C"]), ("Honeypot-4-1", ["benign   -"])):
        lines = [line.replace("\tC", f"\t{scenario}") for line in make_lines(row, labels)]
        write_lines(tmp_path / scenario / "bro" / "conn.log.labeled", [*header, *lines, "#close\t2019-03-15-14-50-54"])
    dropped = "ts", "uid", "id.orig_h", "id.resp_h", "label"
    check_dataset([tmp_path], ("Normal", "C&C"), dropped, 2 * ROW_COUNT, label_column="detailed-label")


def test_netflow_data_sets(tmp_path):
    header = (
        "FLOW_START_MILLISECONDS,FLOW_END_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,L7_PROTO,"
        "SRC_TO_DST_SECOND_BYTES,Label,Attack,Dataset"
    )
    row = "{time}000,{time}500,172.31.0.2,{n},172.31.69.28,443,7.178,{n}e+200,{label}"
    labels = ["0,Benign,NF-BoT-IoT", "1,DoS,NF-BoT-IoT", "0,Benign,NF-ToN-IoT", "1,xss,NF-ToN-IoT"]
    path = write_lines(tmp_path / "NF-UQ-NIDS.csv", [header, *make_lines(row, labels)])
    dropped = "flow_start_milliseconds", "flow_end_milliseconds", "ipv4_src_addr", "ipv4_dst_addr", "label", "dataset"
    dataset = check_dataset([path], ("Normal", "DoS", "xss"), dropped, partition_by="Dataset")
    assert dataset.site_names == ("NF-BoT-IoT", "NF-ToN-IoT")
