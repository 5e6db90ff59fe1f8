"""Loads a user's merge rule, attack or Keras network from a Python file that the command line names."""

import hashlib
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.arrays import AnyArray
from models.plugins import PluginSet
from tools.errors import RunError

_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class PluginReference:
    path: Path
    function_name: str

    @classmethod
    def from_argument(cls, argument: str, default_function_name: str) -> PluginReference:
        """Return the reference in `FILE.py` or `FILE.py:NAME`."""
        path, _, name = (argument, "", "") if argument.endswith(".py") else argument.rpartition(":")
        return cls(Path(path), name or default_function_name)

    def __str__(self) -> str:
        return f"{self.path}:{self.function_name}"

    def compute_identity(self) -> str:
        """Return the text that identifies this version of the plug-in in a model. It has no directory name."""
        digest = hashlib.sha256(self.path.read_bytes()).hexdigest()[:_DIGEST_LENGTH]
        return f"{self.path.name}:{self.function_name[:128]} sha256:{digest}"

    def load_function(self) -> Callable[..., Any]:
        """Run the file, and return its function. Both raise RunError in place of the plug-in's exception."""
        # Last, so that a user's `tools` or `models` beside the file does not replace a package of Block-HFL.
        if (directory := str(self.path.resolve().parent)) not in sys.path:
            sys.path.append(directory)
        function = self._call_function(runpy.run_path, str(self.path)).get(self.function_name)
        if not callable(function):
            raise RunError(
                f"{self.path} defines no function {self.function_name}. Define it, or name one as {self.path}:NAME."
            )
        return lambda *arguments: self._call_function(function, *arguments)

    def _call_function(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)]
            location = f" at line {frames[-1].lineno}" if frames else ""
            raise RunError(f"The plug-in {self} raised {type(error).__name__}{location}: {error}") from error

    def load_update_function(self) -> Callable[..., AnyArray]:
        """Like `load_function`, for one that must return a finite vector as wide as its first argument."""
        function = self.load_function()

        def compute_update(first_argument: AnyArray, *arguments: object) -> AnyArray:
            result, width = function(first_argument, *arguments), first_argument.shape[-1]
            try:
                with np.errstate(over="ignore"):
                    vector = np.asarray(result, np.float32)
            except TypeError, ValueError:
                raise RunError(f"The plug-in {self} returned a {type(result).__name__}, not a vector.") from None
            if vector.shape != (width,):
                raise RunError(f"The plug-in {self} returned an array of shape {vector.shape}; expected ({width},).")
            if not np.isfinite(vector).all():
                raise RunError(f"The plug-in {self} returned NaN, or a value beyond the range of float32.")
            return vector

        return compute_update


@dataclass(frozen=True)
class PluginReferences:
    merge: PluginReference | None = None
    attack: PluginReference | None = None
    network: PluginReference | None = None

    def load_plugins(self) -> PluginSet:
        network = None
        if self.network:
            from models.training.keras_network import import_tensorflow
            from models.training.keras_plugin import KerasNetworkPlugin

            import_tensorflow()  # It selects the backend before the plug-in imports Keras.
            network = KerasNetworkPlugin(str(self.network), self.network.load_function())
        return PluginSet(
            self.merge.load_update_function() if self.merge else None,
            self.attack.load_update_function() if self.attack else None,
            network,
        )
