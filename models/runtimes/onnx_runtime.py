"""The `InferenceRuntime` adapter for ONNX Runtime."""

import logging
import os
from collections.abc import Callable, Sequence

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from models.arrays import FloatArray
from models.errors import DataError
from models.export import INPUT_NAME, to_onnx
from models.model import Model

log = logging.getLogger(__name__)


class OnnxRuntime:
    display_name = "ONNX Runtime"

    def __init__(self, providers: Sequence[str]) -> None:
        self._providers = list(dict.fromkeys(providers)) or ["CPUExecutionProvider"]
        available = onnxruntime.get_available_providers()
        if missing := [name for name in self._providers if name not in available]:
            raise DataError(
                f"This build of ONNX Runtime has no {' or '.join(missing)} (it has {', '.join(available)}).",
                hint="Name one that it has, or install a build made for the device.",
            )

    def load_model(self, model: Model, embedded_input: bool) -> Callable[[FloatArray], FloatArray]:
        options = onnxruntime.SessionOptions()
        # The networks are too small to benefit from threads, and training needs the other cores.
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(to_onnx.export_model(model, embedded_input), options, self._providers)
        for name in set(self._providers) - set(session.get_providers()):
            log.warning("%s did not start, so scoring continues without it. Check its drivers.", name)
        return lambda x: session.run(None, {INPUT_NAME: x})[0]
