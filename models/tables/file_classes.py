"""Classes from file names, for data sets that have one file for each class and no label column, such as N-BaIoT."""

import re
from collections.abc import Sequence
from pathlib import Path

from models.tables.labels import LABEL_COLUMNS, is_normal_label
from models.tables.reader import TableReader

# A leading number is a device, as in `3.mirai.scan.csv`.
_FILE_NAME_PATTERN = re.compile(r"(?:\d+[._-](?=.+\.))?(.+?)(?:\.[a-z]+)?(?:\.gz)?", re.IGNORECASE | re.DOTALL)


def assign_file_classes(tables: Sequence[TableReader], normal_labels: Sequence[str]) -> None:
    """Give each table the class in its file name, if no table has a label and one is named as normal traffic.

    A file in a subdirectory beside a normal file also has that subdirectory in its class, as in `mirai_attacks/udp`.
    """
    if any(name in table.column_indices for table in tables for name in LABEL_COLUMNS):
        return
    normal_paths = [table.path for table in tables if is_normal_label(_get_class_name(table.path), normal_labels)]
    normal_directories = {path.parent for path in normal_paths}
    for table in tables if normal_paths else ():
        root = next((parent for parent in table.path.parents if parent in normal_directories), table.path.parent)
        table.set_class("/".join([*table.path.parent.relative_to(root).parts, _get_class_name(table.path)]))


def _get_class_name(path: Path) -> str:
    match = _FILE_NAME_PATTERN.fullmatch(path.name)
    assert match
    return match[1]
