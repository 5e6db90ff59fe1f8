"""Mapping of a table's labels to a model's classes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from models.errors import DataError
from models.schema import MAX_CLASSES, Schema, normalize_name, normalize_text
from models.tables import known_formats
from models.tables.reader import format_names

NORMAL_CLASS = "Normal"
ATTACK_CLASS = "Attack"

# In order of priority, so that a column of attack types is preferred to a binary one.
LABEL_COLUMNS = ("attack_type", "attack_cat", "label", "class", "category", "attack", "target", "attack_label")
DEFAULT_NORMAL_LABELS = ("normal", "normal.", "benign", "benigntraffic", "benign_traffic")


def normalize_label(label: str) -> str:
    """Return the comparison key of a label or site (`1.0` becomes `1`), or "" for a missing value."""
    return "" if normalize_name(label) in ("", "nan") else normalize_text(label) or "0"


def format_label(label: str) -> str:
    key = normalize_label(label)
    return label.strip() if key == normalize_name(label) else key


def _matches_pattern(label: str, pattern: str) -> bool:
    key, pattern_key = normalize_label(label), normalize_label(pattern)
    return key == pattern_key or (bool(key) and fnmatchcase(key, pattern_key))


def is_normal_label(label: str, normal_labels: Sequence[str]) -> bool:
    """Return whether `label` is a default normal label, or matches a name or glob pattern in `normal_labels`."""
    return normalize_label(label) in DEFAULT_NORMAL_LABELS or any(
        _matches_pattern(label, pattern) for pattern in normal_labels
    )


def _canonicalize_label(label: str, column: str, normal_labels: Sequence[str]) -> str:
    if is_normal_label(label, normal_labels):
        return NORMAL_CLASS
    key = normalize_label(label)
    if (column, key) == ("attack_cat", "backdoors"):  # UNSW-NB15 has both spellings.
        return "Backdoor"
    return {"0": NORMAL_CLASS, "1": ATTACK_CLASS}.get(key, label) if column == "attack_label" else label


def assign_classes(
    labels: Sequence[str], column: str, normal_labels: Sequence[str], class_count: int | None, is_edge_iiotset: bool
) -> tuple[tuple[str, ...], list[int]]:
    """Return the class names, Normal first, and the class index of each of the distinct `labels`.

    Raises DataError unless there is a normal class, an attack class, and at most MAX_CLASSES in total.
    """
    label_summary = format_names(sorted(labels, key=normalize_name))
    for name in normal_labels:
        if not any(_matches_pattern(label, name) for label in labels):
            raise DataError(f'No row has the class "{name}". Check --normal (found: {label_summary}).')

    def get_class_name(label: str) -> str:
        name = _canonicalize_label(label, column, normal_labels)
        if name != NORMAL_CLASS and class_count == 2:
            return ATTACK_CLASS
        type_and_family = known_formats.get_attack_type_and_family(name) if is_edge_iiotset else None
        return name if type_and_family is None else type_and_family[0] if class_count == 15 else type_and_family[1]

    names = [get_class_name(label) for label in labels]
    name_by_key = {normalize_name(name): name for name in sorted(names)}
    keys = sorted(name_by_key, key=lambda key: (name_by_key[key] != NORMAL_CLASS, key))
    if len(keys) == 1:
        raise DataError(f"Every row is of one class ({label_summary}). Training needs normal rows and attack rows.")
    if NORMAL_CLASS not in names:
        raise DataError(
            f"No class is named normal or benign. Name the benign classes with --normal (found: {label_summary})."
        )
    if len(keys) > MAX_CLASSES:
        raise DataError(f'Column "{column}" has over {MAX_CLASSES} classes. Name the label column with --label.')
    return tuple(name_by_key[key] for key in keys), [keys.index(normalize_name(name)) for name in names]


def find_class_index(schema: Schema, label: str, column: str, normal_labels: Sequence[str]) -> int | None:
    """Return the index of the class of `label` in `schema`, or None."""
    classes = {normalize_label(name): index for index, name in enumerate(schema.classes)}
    name = _canonicalize_label(label, column, normal_labels)
    if name == NORMAL_CLASS:
        matches = [normal for normal in schema.normal if normalize_label(normal) == normalize_label(label)]
        candidates = matches or list(schema.normal)
    else:
        type_and_family = known_formats.get_attack_type_and_family(name)
        candidates = [label, name, *(type_and_family or ())]
        # Without `normal_labels`, an unknown label could be benign.
        if len(classes) == 2 and (type_and_family or normal_labels) and normalize_label(label):
            candidates.append(ATTACK_CLASS)
    return next((classes[key] for key in map(normalize_label, candidates) if key in classes), None)
