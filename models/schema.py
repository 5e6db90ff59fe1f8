"""The names and kinds of a model's input features, and the names of its output classes."""

import unicodedata
import zlib
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

MAX_FEATURES = 1024
MAX_CLASSES = 256
MAX_TEXT_CODE = 511
MAX_CATEGORY_CODE = 511
MAX_CATEGORY_VALUE = 65_535
MAX_VOCABULARIES = 64  # distinct ones in a schema; each needs a table of 256 KiB

_DEFAULT_VOCABULARY = tuple(range(1, MAX_CATEGORY_CODE + 1))

SchemaName = Annotated[str, Meta(min_length=1, max_length=256)]


class Feature(Struct, frozen=True, forbid_unknown_fields=True):
    """One input column. For every kind, zero means absent.

    A `presence` column is a number that identifies a capture, such as a checksum, so the default network reads only
    whether it is present. A `text` column holds the result of `encode_text`. A `category` column holds an integer
    whose magnitude has no meaning, such as a port. Each value in its `vocabulary`, by default 1 to 511, has its own
    code (see `models.categories`).
    """

    name: SchemaName
    kind: Literal["number", "presence", "text", "category"] = "number"
    vocabulary: tuple[int, ...] | UnsetType = UNSET  # not serialized if unset

    def __post_init__(self) -> None:
        if self.vocabulary is UNSET:
            return
        if self.kind != "category":
            raise ValueError(f"feature {self.name} is of kind {self.kind}; only a category has a vocabulary")
        if not 0 < len(set(self.vocabulary)) == len(self.vocabulary) <= MAX_CATEGORY_CODE:
            raise ValueError(f"the vocabulary of {self.name} must have 1 to {MAX_CATEGORY_CODE} distinct values")
        if min(self.vocabulary) < 1 or max(self.vocabulary) > MAX_CATEGORY_VALUE:
            raise ValueError(f"the vocabulary of {self.name} must have values from 1 to {MAX_CATEGORY_VALUE}")

    @property
    def categories(self) -> tuple[int, ...]:
        """The values that have their own code. Empty unless `kind` is `category`."""
        if self.vocabulary is not UNSET:
            return self.vocabulary
        return _DEFAULT_VOCABULARY if self.kind == "category" else ()


class Schema(Struct, frozen=True, forbid_unknown_fields=True):
    """Features and classes in the order of the arrays. `normal` lists the classes that raise no alert."""

    features: Annotated[tuple[Feature, ...], Meta(min_length=1, max_length=MAX_FEATURES)]
    classes: Annotated[tuple[SchemaName, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    normal: tuple[SchemaName, ...]

    def __post_init__(self) -> None:
        if len(set(self.feature_names)) < len(self.features) or len(set(self.classes)) < len(self.classes):
            raise ValueError("feature and class names must be distinct")
        if not set(self.normal) <= set(self.classes):
            raise ValueError("every normal class must be one of the classes")
        if len({feature.categories for feature in self.features if feature.kind == "category"}) > MAX_VOCABULARIES:
            raise ValueError(f"the features may have at most {MAX_VOCABULARIES} distinct vocabularies")

    @property
    def format_version(self) -> int:
        """The lowest file format version that can store this schema."""
        return 2 if any(feature.kind == "category" for feature in self.features) else 1

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @property
    def is_attack(self) -> tuple[bool, ...]:
        return tuple(name not in self.normal for name in self.classes)


def normalize_name(name: str) -> str:
    """Return the canonical form in which column and class names are compared."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def normalize_text(text: str) -> str:
    """Return the canonical form of a text cell: `0`, `0.0` and the empty string are absent, and `16.0` is `16`."""
    text = normalize_name(text)
    try:
        number = float(int(text, 16)) if text.startswith("0x") else float(text)
    except ValueError, OverflowError:
        return text
    return "" if number == 0 or number != number else f"{number:.17g}"


def encode_text(text: str) -> int:
    """Return the hash code of a text cell: 0 if it is absent, otherwise 1 to MAX_TEXT_CODE."""
    value = normalize_text(text)
    return 1 + zlib.crc32(value.encode()) % MAX_TEXT_CODE if value else 0
