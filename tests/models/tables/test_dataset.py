import numpy as np
import pytest

from models.errors import DataError
from models.schema import encode_text
from models.tables import DroppedItem, TableOptions, dataset, known_formats, load_dataset
from tests.support.environment import require_shared_data

ROW_COUNT = 400
IS_ATTACK = np.arange(ROW_COUNT) >= 200
LABELS = np.repeat(["benign", "benign", "dos", "scan"], 100)
NOISE = np.random.default_rng(0).random(ROW_COUNT)


@pytest.fixture
def load_columns(write_table_file):
    def write_and_load(columns, **options):
        rows = [columns, *zip(*columns.values(), strict=True)]
        path = write_table_file("".join(",".join(map(str, row)) + "\n" for row in rows))
        return load_dataset([path], TableOptions(**options))

    return write_and_load


def test_text_format_of_zero_does_not_leak_the_label(load_columns):
    zero = np.where(IS_ATTACK, "0.0", "0")
    topic = np.where(np.arange(ROW_COUNT) % 2, "temperature", zero)
    loaded = load_columns({"count": zero, "topic": topic, "label": LABELS}, drop_duplicates=True)
    assert loaded.rows.x.tolist() == [[0, 0], [0, encode_text("temperature")]] * 3
    assert loaded.leaking_columns == ()


def test_row_numbers_and_label_copies_are_dropped(load_columns):
    columns = {
        "": NOISE,
        "counter": np.arange(ROW_COUNT) % 100,
        "shuffled": NOISE.argsort(),
        "id": np.arange(ROW_COUNT) * 7,
        "is_bad": IS_ATTACK,
        "verdict": np.char.upper(LABELS),
        "category": np.char.add(LABELS, (np.arange(ROW_COUNT) % 2).astype(str)),
        "size": NOISE,
        "label": LABELS,
    }
    loaded = load_columns(columns)
    assert loaded.rows.schema.feature_names == ("size",)
    assert {item.what for item in loaded.dropped if "row number" in item.why} == {
        "(unnamed)",
        "counter",
        "shuffled",
        "id",
    }
    assert {item.what for item in loaded.dropped if "copy" in item.why} == {"is_bad", "verdict", "category"}


def test_leaking_columns_are_reported_but_unique_ids_are_not(load_columns):
    port = np.repeat([1, 1, 2, 3], 100) + NOISE / 2
    loaded = load_columns({"port": port, "ttl": IS_ATTACK + NOISE / 2, "uid": NOISE, "label": LABELS})
    assert [(item.column, item.accuracy, item.of) for item in loaded.leaking_columns] == [
        ("port", 1, "class"),
        ("ttl", 1, "attack"),
    ]


def test_class_imbalance_is_not_reported_as_a_leak(load_columns):
    assert load_columns({"size": NOISE, "label": ["dos"] * 2 + ["normal"] * (ROW_COUNT - 2)}).leaking_columns == ()


def test_duplicates_are_compared_on_exact_feature_values_and_the_class(load_columns):
    colliding_text = next(word for word in map("w{}".format, range(9999)) if encode_text(word) == encode_text("tcp"))
    columns = {
        "seq": [2**31, "0x80000000", 2**31 + 1, 2**31, 2**31],
        "proto": ["tcp", "TCP", "tcp", colliding_text, "tcp"],
        "port": [1, 2, 3, 4, 5],
        "label": ["normal", "Benign", "normal", "normal", "dos"],
    }
    loaded = load_columns(columns, drop_columns=("PORT",), drop_duplicates=True)
    assert loaded.rows.y.tolist() == [0, 0, 0, 1]
    assert len(np.unique(loaded.rows.x, axis=0)) == 2
    assert loaded.dropped == (DroppedItem("port", "named by --drop"), DroppedItem("1 row", "duplicates"))


def test_column_type_may_change_in_a_later_block_and_progress_is_reported(write_table_file):
    text = "a,b,label\n" + "".join(f"{3 * row},{'pad' * 40},normal\n" for row in range(40_000))
    progress_counts = []
    loaded = load_dataset(
        [write_table_file(text + "0xff,7,dos\nshifted,x,dos\n-inf,,dos\n1,1,\n")], on_progress=progress_counts.append
    )
    assert loaded.rows.x[-3:].tolist() == [[255, encode_text("7")], [0, encode_text("x")], [np.finfo("f4").min, 0]]
    assert [item.what for item in loaded.dropped] == ["1 cell of a", "1 row"]
    assert len(progress_counts) > 1
    assert progress_counts[-1] == loaded.rows_read == 40_004


def test_a_file_with_no_labels_adds_no_rows(write_table_file):
    paths = [write_table_file("a,label\n5,\n", "a.csv"), write_table_file("a,label\ntrue,normal\nFALSE,dos\n", "b.csv")]
    assert load_dataset(paths).rows.x.tolist() == [[1], [0]]


def test_normal_classes_are_merged_and_class_count_2_merges_attacks(load_columns):
    columns = {"a": [1, 2, 3, 4, 5], "kind": ["web", "0.0", "Worm", "dos", "WORM"]}
    rows = load_columns(columns, label_column="Kind", normal_labels=("WEB", "0")).rows
    assert (rows.schema.classes, rows.y.tolist()) == (("Normal", "dos", "Worm"), [0, 0, 2, 1, 2])
    assert load_columns(columns, label_column="kind", normal_labels=("web",), class_count=2).rows.schema.classes == (
        "Normal",
        "Attack",
    )


def test_partition_column_gives_site_indices_and_is_not_a_feature(load_columns):
    columns = {"a": [1, 1, 2, 3, 4], "site": ["b", "c", "A", "", "B"], "label": ["normal"] * 4 + ["dos"]}
    loaded = load_columns(columns, partition_by="Site", drop_duplicates=True)
    assert loaded.rows.schema.feature_names == ("a",)
    assert (loaded.site_names, loaded.site_indices.tolist()) == (("(empty)", "A", "b", "c"), [2, 3, 1, 0, 2])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["web", "dos"], {}, r"--normal \(found: dos, web\)"),
        (["normal", "benign"], {}, "one class"),
        (["normal", "dos"], {"normal_labels": ("wbe",)}, 'class "wbe"'),
        (["normal", "dos"], {"label_column": "kind"}, r'no column "kind".*found: a, label'),
        (["normal", "dos"], {"drop_columns": ("b",)}, "--drop"),
        (["normal", "dos"], {"drop_columns": ("a",)}, "No column is left"),
        (["normal", "dos"], {"partition_by": "b"}, "--partition-by"),
        (["normal", "dos"], {"class_count": 15}, "Edge-IIoTset"),
        (["normal", *range(300)], {}, "over 256 classes"),
        (range(2000), {}, "at most 1024"),
    ],
)
def test_invalid_options_and_labels_are_rejected(load_columns, labels, options, message):
    with pytest.raises(DataError, match=message):
        load_columns({"a": range(len(labels)), "label": labels}, **options)


def test_too_many_cells_are_rejected(load_columns, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CELLS", ROW_COUNT - 1)
    with pytest.raises(DataError, match="over 399 cells"):
        load_columns({"a": NOISE, "label": LABELS})


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({}, ("Normal", "DDoS", "Scanning")),
        ({"class_count": 2}, ("Normal", "Attack")),
        ({"label_column": "Attack_label"}, ("Normal", "Attack")),
        ({"class_count": 15}, ("Normal", "DDoS_TCP", "DDoS_UDP", "Fingerprinting")),
    ],
)
def test_edge_iiotset_is_recognised_by_its_columns(load_columns, options, classes):
    columns = {name.upper(): [1, 2, 3, 4] for name in sorted(known_formats.EDGE_IIOTSET_COLUMNS)}
    labels = {"Attack_label": [0, 1, 1, 1], "Attack_type": ["Normal", "ddos_udp", "DDoS_TCP", "OS_Fingerprinting"]}
    schema = load_columns(columns | labels, **options).rows.schema
    assert schema.classes == classes
    assert (len(schema.feature_names), schema.feature_names[:3]) == (46, ("arp.opcode", "arp.hw.size", "icmp.checksum"))
    kinds = {feature.name: feature.kind for feature in schema.features}
    assert (kinds["tcp.checksum"], kinds["mqtt.topic"], kinds["tcp.seq"]) == ("presence", "text", "number")


def test_the_edge_iiotset_files_load_together_on_the_columns_they_share():
    loaded = load_dataset([require_shared_data("edge-iiotset")])
    assert (loaded.rows_read, len(loaded.rows.schema.features)) == (33_322 + 1_229 + 1_001 + 9_999, 34)
    assert loaded.rows.schema.classes == tuple(known_formats.ATTACK_FAMILIES)
    assert DroppedItem("mqtt.topic", "not in sample.csv") in loaded.dropped


def test_rt_iot2022_loads_as_downloaded():
    options = TableOptions(
        drop_columns=("id.orig_p", "id.resp_p"), normal_labels=("MQTT_Publish", "Thing_Speak", "Wipro_bulb")
    )
    loaded = load_dataset([require_shared_data("rt-iot2022/RT_IOT2022.zip")], options)
    assert (loaded.rows_read, len(loaded.rows), loaded.duplicate_count) == (123_117, 123_117, 123_117 - 18_283)
    assert len(loaded.rows.schema.features) == 81
