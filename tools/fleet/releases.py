"""A release: a model that the owner publishes, with the validation set for its rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from chain.records.certificate import Certificate
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from chain.stores.store import DirectoryStore
from models import starter
from models.errors import DataError
from models.model import Model
from models.rows import LabeledRows
from models.schema import MAX_CLASSES, Schema, normalize_name
from wire.protocol import MAX_CONTENT_BYTES

# How far a new class's logit starts below the mean of the others.
_NEW_CLASS_LOGIT_OFFSET = 2.0


@dataclass(frozen=True, eq=False)
class ModelRelease:
    model: Model
    validation: LabeledRows

    @classmethod
    def from_starter(cls) -> ModelRelease:
        return cls(starter.load_model(), starter.load_validation_set())

    @classmethod
    def from_run(cls, run_directory: Path) -> ModelRelease:
        """Return the final model of a `federate` run. Raises DataError if `run_directory` is not a run."""
        blocks = DirectoryStore(run_directory / "blocks")
        try:
            genesis = msgspec.json.decode((run_directory / "rounds" / "0.json").read_bytes(), type=Certificate)
        except FileNotFoundError, msgspec.DecodeError:
            raise DataError(f"{run_directory} is not a run. Give the directory that blockhfl federate wrote.") from None
        manifest = Manifest.from_bytes(blocks.get_block(genesis.head.manifest, MAX_MANIFEST_BYTES))
        validation = LabeledRows.from_bytes(blocks.get_block(manifest.validation, MAX_CONTENT_BYTES))
        model = Model.from_file(run_directory / "model.safetensors")
        return cls(model, _convert_to_schema(validation, model.schema))


@dataclass(frozen=True)
class ReleaseChange:
    """Changes to a release. An empty field leaves that part unchanged."""

    model_path: Path | None = None
    added_classes: Sequence[str] = ()
    validation_paths: Sequence[Path] = ()
    label_column: str | None = None
    normal_classes: Sequence[str] = ()

    def apply_to(self, release: ModelRelease) -> ModelRelease:
        model = Model.from_file(self.model_path) if self.model_path else release.model
        for name in self.added_classes:
            model = _add_class(model, name)
        schema = model.schema
        validation = (
            self._load_validation_set(schema)
            if self.validation_paths
            else _convert_to_schema(release.validation, schema)
        )
        if self.validation_paths or self.added_classes:
            class_priors = Model.create_genesis(model.spec.recipe, validation, seed=0).spec.class_shares
            model = replace(model, spec=structs.replace(model.spec, class_shares=class_priors))
        return ModelRelease(model, validation)

    def _load_validation_set(self, schema: Schema) -> LabeledRows:
        from models.tables import stream_chunks

        x, y, byte_count = [], [], 0
        for chunk in stream_chunks(
            self.validation_paths, schema, self.label_column, with_labels=True, normal_labels=self.normal_classes
        ):
            assert chunk.y is not None
            x.append(chunk.x)
            y.append(chunk.y)
            if (byte_count := byte_count + chunk.x.nbytes) > MAX_CONTENT_BYTES:
                raise DataError(f"The validation set is over {MAX_CONTENT_BYTES >> 20} MiB. Use fewer rows.")
        if not byte_count:
            raise DataError("The validation data has no rows. Give a table with labelled rows.")
        rows = LabeledRows(schema, np.concatenate(x), np.concatenate(y))
        if len(np.unique(np.array(schema.is_attack)[rows.y])) < 2:
            raise DataError("A validation set needs normal rows and attack rows, or it cannot detect a harmful update.")
        return rows


def _add_class(model: Model, name: str) -> Model:
    """Return `model` with class `name`, whose logit is below the mean so that no prediction changes."""
    schema, tensors = model.schema, dict(model.weights.tensors)
    if not (name.isprintable() and len(name) <= 256):
        raise DataError("A class's name is up to 256 printable characters.")
    if normalize_name(name) in map(normalize_name, schema.classes):
        raise DataError(f"The model already has the class {name}.")
    if len(schema.classes) == MAX_CLASSES:
        raise DataError(f"A model has at most {MAX_CLASSES} classes.")
    for tensor_name, offset in (("output", 0.0), ("output_bias", _NEW_CLASS_LOGIT_OFFSET)):
        values = tensors[tensor_name]
        tensors[tensor_name] = np.concatenate([values, values.mean(axis=-1, keepdims=True) - np.float32(offset)], -1)
    spec = structs.replace(
        model.spec,
        schema=structs.replace(schema, classes=(*schema.classes, name)),
        class_shares=(*model.spec.class_shares, min(model.spec.class_shares)),
    )
    return Model(spec, replace(model.weights, tensors=tensors))


def _convert_to_schema(rows: LabeledRows, schema: Schema) -> LabeledRows:
    if rows.schema.features != schema.features or not set(rows.schema.classes) <= set(schema.classes):
        raise DataError("The model's features or classes do not fit the validation set. Give one with --validation.")
    class_indices = np.array([schema.classes.index(name) for name in rows.schema.classes], np.int32)
    return LabeledRows(schema, rows.x, class_indices[rows.y])
