"""Discovery of table files in the paths, directories and zip archives that a user passes."""

import csv
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO, cast

import charset_normalizer
import pyarrow as pa

from models.errors import DataError

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".csv.gz", ".tsv.gz", ".arff", ".log.labeled")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODING_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class TableFile:
    """A file on disk, or a member of a zip."""

    disk_path: Path
    zip_member: str | None = None
    class_name: str | None = None  # of every row, from `TABLE=CLASS`

    @property
    def path(self) -> Path:
        return self.disk_path / self.zip_member.lstrip("/") if self.zip_member else self.disk_path

    @property
    def is_parquet(self) -> bool:
        return self.path.suffix.lower() in (".parquet", ".pq")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _translate_read_errors(self.path), self._open_raw() as raw_stream:
            if self.path.suffix.lower() == ".gz":
                with gzip.open(raw_stream) as gzip_stream:
                    yield cast(IO[bytes], gzip_stream)
            else:
                yield raw_stream

    @contextmanager
    def open_text(self, newline: str = "") -> Iterator[IO[str]]:
        """Open the file as text with its line endings unchanged. A workbook is read as CSV."""
        if self.path.suffix.lower() in _WORKBOOK_SUFFIXES:
            yield io.StringIO(self._workbook_csv, newline)
            return
        with self.open() as stream, io.TextIOWrapper(stream, self._encoding, "replace", newline) as text_stream:
            yield text_stream

    @cached_property
    def _encoding(self) -> str:
        with self.open() as stream:
            sample = stream.read(_ENCODING_SAMPLE_BYTES)
        if len(sample) == _ENCODING_SAMPLE_BYTES:
            sample = sample[: (sample.rfind(b"\n") + 1) & ~1]  # a character boundary in each of _ENCODINGS
        match = charset_normalizer.from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False
        ).best()
        if match is None:
            raise make_encoding_error(self)
        return match.encoding

    @cached_property
    def _workbook_csv(self) -> str:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with self.open() as stream:
                workbook = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
            sheets = {
                name: rows
                for name in workbook.sheet_names
                if (rows := workbook.get_sheet_by_name(name, load_merged_cells=False).to_python())
            }
        except CalamineError as error:
            raise DataError(f"Cannot read the workbook {self.path}: {error}. Save it as CSV.") from error
        if len(sheets) > 1:
            raise DataError(f"{self.path} has data in {len(sheets)} sheets: {list(sheets)}. Save one of them as CSV.")
        text = io.StringIO()
        csv.writer(text).writerows(next(iter(sheets.values()), []))
        return text.getvalue()

    def _open_raw(self) -> IO[bytes]:
        if self.zip_member is None:
            return self.disk_path.open("rb")
        with zipfile.ZipFile(self.disk_path) as archive:
            if archive.getinfo(self.zip_member).flag_bits & 1:
                raise DataError(f"{self.path} is encrypted. Unpack it first.")
            return archive.open(self.zip_member)


def make_encoding_error(file: TableFile, evidence: str = "") -> DataError:
    return DataError(f"{file.path} {evidence}is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (OSError, EOFError, NotImplementedError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}. If it is corrupt, copy or export it again.") from error


def _is_hidden(path: PurePath) -> bool:
    return any(component.startswith((".", "__MACOSX")) for component in path.parts)


def _list_directory_tables(directory: Path) -> list[TableFile]:
    paths = [path for path in directory.rglob("*") if path.name.lower().endswith((*_TABLE_SUFFIXES, ".zip"))]
    paths = [path for path in paths if path.is_file() and not _is_hidden(path.relative_to(directory))]
    return [file for path in sorted(paths) for file in _list_tables(path)]


def _list_zip_tables(path: Path) -> list[TableFile]:
    """Return the members with a table suffix, or the archive's only member regardless of its name."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not _is_hidden(PurePath(name))]
    return [
        TableFile(path, name) for name in sorted(names) if len(names) == 1 or name.lower().endswith(_TABLE_SUFFIXES)
    ]


def _list_tables(path: Path) -> list[TableFile]:
    with _translate_read_errors(path):
        path.stat()
        if path.is_dir():
            return _list_directory_tables(path)
        if not path.is_file():
            raise DataError(f"{path} is a pipe or a device. Save the table to a file first.")
        return _list_zip_tables(path) if path.suffix.lower() == ".zip" else [TableFile(path)]


def _split_class_name(argument: Path) -> tuple[Path, str | None]:
    """Split `TABLE=CLASS` into (path, class). An existing path is not split, even if it contains `=`."""
    text = str(argument)
    if not argument.exists():
        for index in range(len(text) - 2, 0, -1):
            if text[index] == "=" and Path(text[:index]).exists():
                return Path(text[:index]), text[index + 1 :]
    return argument, None


def find_table_files(paths: Sequence[Path]) -> list[TableFile]:
    if not paths:
        raise DataError("No table was given. Name a file or a directory.")
    files = []
    for path, class_name in map(_split_class_name, paths):
        if not (table_files := _list_tables(path)):
            raise DataError(f"{path} contains no table. Tables are named {', '.join(_TABLE_SUFFIXES)}.")
        files += [replace(file, class_name=class_name) for file in table_files]
    return files
