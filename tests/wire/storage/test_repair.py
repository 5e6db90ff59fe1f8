import errno
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.disks import fill_disk, mount_small_tmpfs
from wire.errors import WireError
from wire.storage import damage, salvage, sqlite
from wire.storage.database import Database

SCHEMA_SQL = "CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY AUTOINCREMENT, text TEXT)"
ROW_COUNT, PAGE_BYTES, MAX_ROWS_PER_PAGE = 1000, 4096, 40


def create_database(path):
    with closing(Database(path, SCHEMA_SQL)) as database, database.open_transaction() as connection:
        connection.executemany("INSERT INTO items VALUES (NULL, ?)", [["x" * 100]] * ROW_COUNT)
    return path


@pytest.fixture
def path(tmp_path):
    return create_database(tmp_path / "items.sqlite")


def destroy_pages(path, *page_indices):
    with path.open("r+b") as file:
        for page_index in page_indices:
            file.seek(page_index * PAGE_BYTES)
            file.write(b"\xff" * PAGE_BYTES)


def count_rows(database):
    with database.open_transaction() as connection:
        return connection.execute("SELECT count(text) FROM items").fetchone()[0]


def test_only_the_rows_of_damaged_pages_are_lost_and_their_ids_are_not_reused(path):
    page_indices = 5, 6, 15, path.stat().st_size // PAGE_BYTES - 1
    destroy_pages(path, *page_indices)
    with closing(Database(path, SCHEMA_SQL)) as database, pytest.raises(sqlite3.DatabaseError):
        count_rows(database)  # This process has already checked the file, so the query finds the damage.
    assert ROW_COUNT - len(page_indices) * MAX_ROWS_PER_PAGE <= count_rows(database) < ROW_COUNT
    assert database.connection.execute("INSERT INTO items VALUES (NULL, '')").lastrowid == ROW_COUNT + 1
    assert database.generation == 1


def test_concurrent_repairs_set_one_file_aside_and_open_connections_follow(path):
    idle_database, barrier = Database(path, SCHEMA_SQL), threading.Barrier(4)
    assert idle_database.connection
    destroy_pages(path, 5)

    def repair_file(_):
        barrier.wait()
        sqlite.repair_database(path, SCHEMA_SQL)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(repair_file, range(4)))
    assert len(list(path.parent.glob("*.damaged-*Z"))) == 1
    with closing(idle_database), idle_database.open_transaction() as connection:
        connection.execute("DELETE FROM items")
    assert count_rows(Database(path, SCHEMA_SQL)) == 0


def test_lock_is_not_damage(path):
    with closing(Database(path, SCHEMA_SQL, pragmas="PRAGMA busy_timeout = 0")) as database:
        with closing(sqlite3.connect(path)) as other, pytest.raises(sqlite3.OperationalError, match="locked"):
            other.execute("BEGIN IMMEDIATE")
            with database.open_transaction() as connection:
                connection.execute("DELETE FROM items")
        assert count_rows(database) == ROW_COUNT and not damage.has_damaged_copy(path)


def test_later_format_and_read_only_file_are_not_damage(path):
    with closing(salvage.open_read_only(path)) as connection, pytest.raises(sqlite3.Error) as error:
        connection.execute("DELETE FROM items")
    assert not salvage.is_damage_error(error.value)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 7")
    sqlite.repair_database(path, SCHEMA_SQL)
    with pytest.raises(WireError, match="later release"):
        sqlite.open_connection(path, SCHEMA_SQL)
    assert not damage.has_damaged_copy(path)


def test_full_disk_is_not_damage_and_postpones_a_repair(tmp_path):
    with mount_small_tmpfs(tmp_path / "disk") as disk:
        intact_path, damaged_path = (create_database(disk / name) for name in ("intact.sqlite", "damaged.sqlite"))
        destroy_pages(damaged_path, 5)
        data, filler_path = damaged_path.read_bytes(), fill_disk(disk)
        for path in (intact_path, damaged_path, disk / "new.sqlite"):
            with pytest.raises((sqlite3.Error, OSError)) as error, Database(path, SCHEMA_SQL).open_transaction() as db:
                db.execute("UPDATE items SET text = text || text")
            assert getattr(error.value, "errno", errno.ENOSPC) == errno.ENOSPC
        assert damaged_path.read_bytes() == data and damage.list_damaged_files([disk]) == []
        filler_path.unlink()
        sqlite.repair_database(damaged_path, SCHEMA_SQL)
        counts = [count_rows(Database(path, SCHEMA_SQL)) for path in (intact_path, damaged_path, disk / "new.sqlite")]
        assert counts[0] == ROW_COUNT > counts[1] > counts[2] == 0
        assert [file.original_name for file in damage.list_damaged_files([disk])] == ["damaged.sqlite"]


def test_the_first_and_the_latest_damaged_copies_are_kept(tmp_path):
    for index in range(10):
        (tmp_path / "file").write_text(str(index))
        damage.set_aside_file(tmp_path / "file", "test")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["0", "6", "7", "8", "9"]
