import numpy as np
import pytest

from models.errors import DataError
from models.schema import Feature, Schema, encode_text
from models.tables import load_dataset, stream_chunks
from tests.support.environment import require_shared_data

FEATURES = (Feature("Size"), Feature("proto", "text"), Feature("sum", "presence"))


def make_schema(*attacks):
    return Schema(FEATURES, ("Normal", *attacks), ("Normal",))


def test_columns_match_by_name_and_no_row_is_dropped(write_table_file, caplog):
    path = write_table_file("sum,other,PROTO,size\n0xff,,tcp,1e99\nname,,16.0,nan\n,x,,\n\n,x,,\n0,,-,oops\n")
    (chunk,) = stream_chunks([path], make_schema("dos"))
    assert chunk.x.tolist() == [
        [np.finfo("f4").max, encode_text("tcp"), 255],
        [0, encode_text("16"), 1],
        [0, 0, 0],
        [0, 0, 0],
        [0, encode_text("-"), 0],
    ]
    assert (chunk.path, chunk.first_row_index, chunk.y) == (path, 0, None)
    assert '"Size" was read as 0 (1 cells)' in caplog.text


def test_first_row_index_restarts_in_each_file(write_table_file):
    path = write_table_file("size,proto,sum\n" + "".join(f"{row},{'x' * 200},0\n" for row in range(50_000)))
    chunks = list(stream_chunks([path, path], make_schema("dos")))
    assert len(chunks) > 4
    assert [chunk.first_row_index for chunk in chunks] == [chunk.x[0, 0] for chunk in chunks]
    assert np.concatenate([chunk.x[:, 0] for chunk in chunks]).tolist() == [*range(50_000)] * 2


@pytest.mark.parametrize(
    ("attacks", "labels", "normal", "expected"),
    [
        (("DDoS", "Scanning"), "OS_Fingerprinting benign ddos_udp DDOS", (), [2, 0, 1, 1]),
        (("DDoS_TCP", "DDoS_UDP"), "DDoS_UDP normal", (), [2, 0]),
        (("Attack",), "XSS Normal", (), [1, 0]),
        (("Attack",), "web worm", ("Web",), [0, 1]),
        (("1", "2"), "2.0 0 1", ("0",), [2, 0, 1]),
    ],
)
def test_labels_map_to_the_models_classes(write_table_file, attacks, labels, normal, expected):
    path = write_table_file("size,proto,sum,label\n" + "".join(f"1,1,1,{label}\n" for label in labels.split()))
    (chunk,) = stream_chunks([path], make_schema(*attacks), with_labels=True, normal_labels=normal)
    assert chunk.y.tolist() == expected


@pytest.mark.parametrize(
    ("text", "normal", "message"),
    [
        ("size,label\n1,dos\n", (), "model reads: proto, sum"),
        ("size,proto,sum\n1,1,1\n", (), "--label"),
        ("size,proto,sum,label\n1,1,1,normal\n1,1,1,web\n", (), 'row 2: "web" is not a class.*--normal'),
        ("size,proto,sum,label\n1,1,1,\n", ("web",), "row 1 has no label"),
    ],
)
def test_table_incompatible_with_the_schema_is_rejected(write_table_file, text, normal, message):
    with pytest.raises(DataError, match=message):
        list(stream_chunks([write_table_file(text)], make_schema("Attack"), with_labels=True, normal_labels=normal))


def test_streamed_rows_equal_loaded_rows():
    paths = sorted(require_shared_data("edge-iiotset").glob("*_*.csv"))
    rows = load_dataset(paths).rows
    assert len(rows.schema.features) == 46
    streamed = {
        (x.tobytes(), y)
        for chunk in stream_chunks(paths, rows.schema, with_labels=True)
        for x, y in zip(chunk.x, chunk.y, strict=True)
    }
    assert streamed == {(x.tobytes(), y) for x, y in zip(rows.x, rows.y, strict=True)}
