"""Checks a SQLite file for damage, and copies the rows that are still readable. Neither changes the file."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

MAX_FORMAT_VERSION = 100  # A greater `user_version` is a damaged header, not a later release.

_PAGE_ROWS = 256
_MIN_ROWID, _MAX_ROWID = -(1 << 63), (1 << 63) - 1

type TableColumns = dict[str, list[str]]
type _Row = tuple[Any, ...]


def is_damage_error(error: BaseException) -> bool:
    """Return whether `error` reports damaged content, as opposed to a full disk, a lock or a missing permission."""
    if not isinstance(error, sqlite3.DatabaseError):
        return False
    if (code := getattr(error, "sqlite_errorcode", None)) is None:  # The module itself failed to decode a text.
        return isinstance(error, sqlite3.OperationalError)
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _is_unreadable(error: Exception) -> bool:
    """Like `is_damage_error`, for this module's own queries, which are valid unless the header or schema is damaged."""
    is_sql_error = getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)
    return is_damage_error(error) or is_sql_error or isinstance(error, UnicodeDecodeError)


def open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def read_version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    return version


def read_table_columns(connection: sqlite3.Connection) -> TableColumns:
    """Return the stored columns of each ordinary table."""
    query = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table' AND name NOT LIKE 'sqlite%'"
    return {
        table: [name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])]
        for (table,) in connection.execute(query).fetchall()
    }


def find_damage(path: Path, schemas: Sequence[TableColumns] = (), reads_rows: bool = True) -> str | None:
    """Return the damage in the database `path`, or None. Raises sqlite3.Error or OSError if that cannot be decided.

    `schemas` has the expected tables of each format version, from 1.
    """
    if not path.stat().st_size:
        return "the file is empty"
    try:
        with closing(open_read_only(path)) as connection:
            connection.execute("BEGIN")  # Another process may migrate between two reads.
            version, tables = read_version(connection), read_table_columns(connection)
            if not 0 <= version <= MAX_FORMAT_VERSION:
                return f"its format version is {version}"
            if 1 <= version <= len(schemas) and not schemas[version - 1].items() <= tables.items():
                return f"its tables are not those of format version {version}"
            if reads_rows:
                if (result := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                    return str(result)
                for table in tables:  # The integrity check does not decode text.
                    for _ in connection.execute(f"SELECT * FROM {_quote(table)}"):
                        pass
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if not _is_unreadable(error):
            raise
        return str(error)
    return None


def read_damaged_version(path: Path) -> int:
    """Return the format version that `path` states, or 0 if it is unreadable."""
    with suppress(sqlite3.DatabaseError, UnicodeDecodeError), closing(_open_damaged(path)) as connection:
        return read_version(connection)
    return 0


def copy_readable_rows(path: Path, target: sqlite3.Connection) -> int:
    """Insert the readable rows of the database `path` into the tables of `target`, and return their number."""
    if not path.stat().st_size:
        return 0
    row_count = 0
    with closing(_open_damaged(path)) as source:
        _copy_other_definitions(source, target)
        for table, columns in read_table_columns(target).items():
            key_query = "SELECT key.name FROM pragma_table_list(?1), pragma_table_info(?1) AS key WHERE wr AND pk"
            key = [name for (name,) in target.execute(f"{key_query} ORDER BY pk", [table])]
            reader = _TableReader(source, table, columns, key)
            insert_sql = (
                f"INSERT OR IGNORE INTO {_quote(table)} ({reader.column_list}) "
                f"VALUES ({', '.join('?' * (len(key or ['rowid']) + len(columns)))})"
            )
            for row in reader.read_rows():
                with suppress(sqlite3.IntegrityError):
                    row_count += target.execute(insert_sql, row).rowcount
        _copy_sequences(source, target)
    return row_count


def _open_damaged(path: Path) -> sqlite3.Connection:
    connection = open_read_only(path)
    # SQLite then opens a truncated file, and skips the entries of the schema that it cannot parse.
    connection.execute("PRAGMA writable_schema = ON")
    return connection


def _copy_other_definitions(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Create the tables and indexes that were added outside the versioned schema."""
    for _, sql in _TableReader(source, "sqlite_schema", ["sql"], []).read_rows():
        if isinstance(sql, str) and sql.startswith(("CREATE TABLE", "CREATE INDEX", "CREATE UNIQUE INDEX")):
            try:
                target.execute(sql)
            except (sqlite3.Error, ValueError) as error:  # It exists already, or its text is damaged.
                if not (_is_unreadable(error) or isinstance(error, ValueError | sqlite3.ProgrammingError)):
                    raise


def _copy_sequences(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Keep the AUTOINCREMENT counters, so that the ids of lost rows are not used again."""
    if target.execute("SELECT 1 FROM sqlite_schema WHERE name = 'sqlite_sequence'").fetchone():
        for _, table, last_id in _TableReader(source, "sqlite_sequence", ["name", "seq"], []).read_rows():
            if isinstance(last_id, int):
                target.execute("DELETE FROM sqlite_sequence WHERE name = ? AND seq <= ?", [table, last_id])
                target.execute(
                    "INSERT INTO sqlite_sequence SELECT ?1, ?2 WHERE ?1 NOT IN (SELECT name FROM sqlite_sequence)",
                    [table, last_id],
                )


class _TableReader:
    """Reads around damaged pages. Each row starts with its key: the columns `key`, or the rowid if that is empty."""

    def __init__(self, connection: sqlite3.Connection, table: str, columns: list[str], key: list[str]) -> None:
        self._connection, self._table, self._has_rowid = connection, _quote(table), not key
        self._key = [*map(_quote, key)] or ["rowid"]
        # Qualified, since SQLite reads the quoted name of a missing column as a string.
        names = [*self._key, *map(_quote, columns)]
        self.column_list, self._selection = ", ".join(names), ", ".join(f"{self._table}.{name}" for name in names)

    def read_rows(self) -> Iterator[_Row]:
        """Yield the readable rows, some of them twice."""
        if not self._has_rowid:
            yield from self._scan_rows(None, is_descending=False)
            yield from self._scan_rows(None, is_descending=True)
            return
        last_rowid, step = 0, 0
        while (start := last_rowid + step) < _MAX_ROWID:  # The step doubles until it passes the damaged range.
            if step:
                yield from self._scan_rows((start + 1,), is_descending=True, stop_rowid=last_rowid)
            for row in self._scan_rows((start if start else _MIN_ROWID,), is_descending=False):
                yield row
                last_rowid, step = max(last_rowid, row[0]), 0
            step = max(1, 2 * step)

    def _scan_rows(self, after_key: _Row | None, is_descending: bool, stop_rowid: int | None = None) -> Iterator[_Row]:
        """Yield the rows that follow `after_key`, up to the first unreadable one."""
        operator, direction = ("<", "DESC") if is_descending else (">", "ASC")
        order, page_rows = ", ".join(f"{name} {direction}" for name in self._key), _PAGE_ROWS
        while True:
            condition = f"({', '.join(self._key)}) {operator} ({', '.join('?' * len(self._key))})"
            query = f"SELECT {self._selection} FROM {self._table} NOT INDEXED WHERE {condition if after_key else 1}"
            try:
                rows = self._connection.execute(f"{query} ORDER BY {order} LIMIT {page_rows}", after_key or ())
                page = rows.fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if not _is_unreadable(error):
                    raise
                if page_rows == 1:
                    return
                page_rows //= 2
                continue
            if not page or not self._is_progress(page[-1], after_key, is_descending):
                return
            yield from page
            after_key = page[-1][: len(self._key)]
            if stop_rowid is not None and after_key[0] <= stop_rowid:
                return

    def _is_progress(self, row: _Row, after_key: _Row | None, is_descending: bool) -> bool:
        """A damaged key can be out of order, which would make a scan repeat itself."""
        try:
            key = row[: len(self._key)]
            return after_key is None or (key < after_key if is_descending else key > after_key)
        except TypeError:
            return False


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
