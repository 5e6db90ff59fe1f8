"""The `InferenceRuntime` adapter for LiteRT."""

import threading
from collections.abc import Callable, Sequence

from ai_edge_litert.interpreter import Interpreter

from models.arrays import FloatArray
from models.errors import DataError
from models.export import to_tflite
from models.model import Model


class LiteRtRuntime:
    display_name = "LiteRT"

    def __init__(self, providers: Sequence[str]) -> None:
        if providers:
            raise DataError("LiteRT has no execution providers.", hint="Leave them out, or use the runtime onnx.")

    def load_model(self, model: Model, embedded_input: bool) -> Callable[[FloatArray], FloatArray]:
        return _LiteRtSession(to_tflite.export_model(model, embedded_input))


class _LiteRtSession:
    def __init__(self, model_content: bytes) -> None:
        self._interpreter = Interpreter(model_content=model_content, num_threads=1)
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_index = self._interpreter.get_output_details()[0]["index"]
        self._row_count = 0
        self._lock = threading.Lock()  # The baseline's thread scores clean labels while rows are being scored.

    def __call__(self, x: FloatArray) -> FloatArray:
        with self._lock:
            return self._invoke_interpreter(x)

    def _invoke_interpreter(self, x: FloatArray) -> FloatArray:
        interpreter = self._interpreter
        if len(x) != self._row_count:
            interpreter.resize_tensor_input(self._input_index, x.shape)
            interpreter.allocate_tensors()
            self._row_count = len(x)
        interpreter.set_tensor(self._input_index, x)
        interpreter.invoke()
        scores: FloatArray = interpreter.get_tensor(self._output_index)
        return scores
