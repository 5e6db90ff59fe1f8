from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

from wire.storage.sqlite import open_connection

WRITER_COUNT = 8


def test_concurrent_writers_of_a_new_database_share_one_file(tmp_path):
    path, barrier = tmp_path / "new.sqlite", Barrier(WRITER_COUNT)

    def insert_row(value):
        barrier.wait()
        with closing(open_connection(path, "CREATE TABLE t (x)")) as connection, connection:
            connection.execute("INSERT INTO t VALUES (?)", (value,))

    with ThreadPoolExecutor(WRITER_COUNT) as executor:
        list(executor.map(insert_row, range(WRITER_COUNT)))
    with closing(open_connection(path, "CREATE TABLE t (x)")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert connection.execute("SELECT count(*) FROM t").fetchone() == (WRITER_COUNT,)
    assert not list(tmp_path.glob("*damaged*"))
