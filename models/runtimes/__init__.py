"""Inference runtimes. `selection` loads a working runtime, and a `Scorer` runs an exported model in it."""

from typing import Literal

# Each runtime is named after the export format that it runs.
RuntimeName = Literal["onnx", "tflite"]
