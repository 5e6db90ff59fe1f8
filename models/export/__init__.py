"""Stand-alone models: raw float32 features in, class probabilities out."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # The CLI imports `ExportFormat` for its help text, and must not load NumPy.
    from models.model import Model

ExportFormat = Literal["onnx", "tflite", "keras"]

INPUT_NAME = "features"
OUTPUT_NAME = "probabilities"

_MAX_EXPORT_BYTES = 1 << 28
# The offset and bytes of each format's signature: ONNX's producer_name field, TFLite's identifier, and ZIP's magic.
_SIGNATURES = ((2, b"\x12\x08blockhfl"), (4, b"TFL3"), (0, b"PK\x03\x04"))


def export_model(model: Model, export_format: ExportFormat) -> bytes:
    """Return the exported file's content. Imports only the library that `export_format` needs."""
    data: bytes = import_module(f"models.export.to_{export_format}").export_model(model)
    return data


def is_exported_model(path: Path) -> bool:
    """Return whether `path` has an export format's signature and the metadata key that `export_model` writes."""
    if not path.is_file() or path.stat().st_size > _MAX_EXPORT_BYTES:
        return False
    data = path.read_bytes()
    return b"text_features" in data and any(data.startswith(signature, offset) for offset, signature in _SIGNATURES)
