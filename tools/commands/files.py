"""Commands that process files: extract, evaluate, detect, finetune and export."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from models import export as exports
from models.runtimes import RuntimeName
from tools.commands import options
from tools.commands.options import EXISTING_FILE_TYPE, PATH_TYPE
from wire.service import shutdown

if TYPE_CHECKING:
    from models.runtimes.scorer import InferenceRuntime

_runtime_option = click.option(
    "--runtime",
    "runtime_name",
    type=click.Choice(get_args(RuntimeName)),
    help="ONNX Runtime or LiteRT. Default: the first that loads.",
)
_providers_option = click.option(
    "--providers",
    multiple=True,
    callback=options.parse_name_list,
    metavar="NAMES",
    help="ONNX Runtime's execution providers, best first.",
)


def _load_runtime(name: RuntimeName | None, providers: tuple[str, ...]) -> InferenceRuntime:
    """Return the runtime. There is no fallback if `name` or `providers` is specified."""
    from models.runtimes import selection

    if name or providers:
        return selection.load_runtime(name or "onnx", providers)
    return selection.load_runtime_with_fallback()


@click.command()
@click.argument("model_path", metavar="MODEL", type=EXISTING_FILE_TYPE)
@click.argument("data_paths", metavar="DATA...", nargs=-1, required=True, type=PATH_TYPE)
@options.label_option
@options.normal_option
@options.columns_option
@_runtime_option
@_providers_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def evaluate(
    model_path: Path,
    data_paths: tuple[Path, ...],
    label: str | None,
    normal: tuple[str, ...],
    columns: tuple[str, ...],
    runtime_name: RuntimeName | None,
    providers: tuple[str, ...],
    as_json: bool,
) -> None:
    """Score a model on labelled tables, or on captures given as CAPTURE=CLASS."""
    import msgspec

    from models.model import Model
    from tools.files.evaluate import evaluate_tables
    from tools.files.extract import convert_to_tables

    model = Model.from_file(model_path, inference_only=True)
    with convert_to_tables(data_paths, label) as tables:
        score = evaluate_tables(model, _load_runtime(runtime_name, providers), tables, label, normal, columns)
    if as_json:
        click.echo(msgspec.json.encode(score))
    else:
        from tools.console import print_score

        print_score(score)


@click.command()
@click.argument("input_paths", metavar="INPUT...", nargs=-1, required=True, type=PATH_TYPE)
@click.option(
    "--model", "model_path", type=EXISTING_FILE_TYPE, help="A model file from `federate`. Default: the starter model."
)
@click.option(
    "--baseline", "baseline_paths", multiple=True, type=PATH_TYPE, help="Clean traffic. What is new raises Unknown."
)
@click.option("--no-classifier", is_flag=True, help="Detect with the baseline alone.")
@_runtime_option
@_providers_option
def detect(
    input_paths: tuple[Path, ...],
    model_path: Path | None,
    baseline_paths: tuple[Path, ...],
    no_classifier: bool,
    runtime_name: RuntimeName | None,
    providers: tuple[str, ...],
) -> None:
    """Print alerts, one JSON object a line, for captures, tables or directories. `-` is a capture on stdin."""
    if no_classifier and not baseline_paths:
        raise click.UsageError("--no-classifier needs --baseline, or nothing would score the traffic.")
    from chain.cid import compute_cid
    from edge_agent.detection.detector import Detector
    from models import starter
    from models.model import Model
    from tools.files.baseline import fit_baseline
    from tools.files.detect import detect_files
    from tools.files.readers import expand_capture_directories

    model = Model.from_file(model_path, inference_only=True) if model_path else starter.load_model()
    detector = Detector(
        model, None if no_classifier else _load_runtime(runtime_name, providers), compute_cid(model.to_bytes())
    )
    clean = fit_baseline(detector, expand_capture_directories(baseline_paths)) if baseline_paths else None
    row_count, alert_count = detect_files(detector, expand_capture_directories(input_paths), sys.stdout.buffer, clean)
    click.echo(f"{row_count:,} rows, {alert_count:,} alerts", err=True)


@click.command()
@click.argument("model_path", metavar="MODEL", type=EXISTING_FILE_TYPE)
@click.option(
    "--format",
    "export_format",
    type=click.Choice(get_args(exports.ExportFormat)),
    help="Default: the output's suffix, or else onnx.",
)
@click.option("-o", "--output", "output_path", type=PATH_TYPE, required=True, help="The file to write.")
def export(model_path: Path, export_format: exports.ExportFormat | None, output_path: Path) -> None:
    """Write a stand-alone model: raw float32 features in, probabilities out."""
    from models.model import Model
    from wire.storage.atomic_file import write_atomically

    if output_path.exists() and output_path.samefile(model_path):
        raise click.BadParameter("that is the model itself. Name another file.", param_hint="--output")
    if output_path.is_file() and output_path.stat().st_size and not exports.is_exported_model(output_path):
        raise click.BadParameter(
            f"{output_path} is not an earlier export. Name another file, or remove it first.", param_hint="--output"
        )
    format_by_suffix: dict[str, exports.ExportFormat] = {f".{name}": name for name in get_args(exports.ExportFormat)}
    export_format = export_format or format_by_suffix.get(output_path.suffix.lower(), "onnx")
    # An exporter's own temporary files then go with this directory, at a shutdown too.
    with shutdown.temporary_directory() as directory:
        default_directory, tempfile.tempdir = tempfile.tempdir, directory
        try:
            exported = exports.export_model(Model.from_file(model_path, inference_only=True), export_format)
        finally:
            tempfile.tempdir = default_directory
    write_atomically(output_path, exported)


@click.command()
@click.argument(
    "capture_paths",
    metavar="CAPTURE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
@click.option("--label", metavar="NAME", help="The class of every packet, such as Normal.")
@click.option(
    "-o", "--output", "output_path", type=PATH_TYPE, required=True, help="A .csv, .csv.gz or .parquet file to write."
)
def extract(capture_paths: tuple[Path, ...], label: str | None, output_path: Path) -> None:
    """Write the sensor's features as a table, a row for each packet. `-` reads standard input."""
    from tools.files.extract import extract_to_table

    click.echo(f"{extract_to_table(capture_paths, label, output_path):,} rows in {output_path}", err=True)


@click.command()
@click.argument("arguments", metavar="CAPTURE=CLASS...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--model", "model_path", type=EXISTING_FILE_TYPE, help="The model to start from. Default: the starter.")
@click.option("-o", "--output", "output_path", type=PATH_TYPE, required=True, help="The model file to write.")
def finetune(arguments: tuple[Path, ...], model_path: Path | None, output_path: Path) -> None:
    """Teach a model labelled captures, as a fleet would. CAPTURE=Normal gives traffic that must raise no alert."""
    from models import starter
    from models.errors import DataError
    from models.model import Model
    from tools.files.extract import split_class_suffix
    from tools.files.finetune import finetune_model, load_capture_labels
    from wire.storage.atomic_file import write_atomically

    model = Model.from_file(model_path) if model_path else starter.load_model()
    labels = load_capture_labels(arguments, model.schema)
    if output_path.exists() and any(output_path.samefile(split_class_suffix(item)[0]) for item in arguments):
        raise click.BadParameter("that is one of the captures. Name another file.", param_hint="--output")
    result = finetune_model(model, labels)
    for argument, outcome in zip(arguments, result.outcomes, strict=True):
        status = f"learnt, recall {outcome.recall:.1%}" if outcome.is_accepted else f"rejected. {outcome.reason}"
        click.echo(f"{argument}: {status}")
    # A normal label often needs no training, so it counts only if there is no attack label.
    counted_labels = [label for label in labels if model.schema.is_attack[label.class_index]] or labels
    if not any(result.outcomes[label.id].is_accepted for label in counted_labels):
        raise DataError(f"No label was learnt, so {output_path} was not written.")
    write_atomically(output_path, result.model.to_bytes())


COMMANDS = (extract, evaluate, detect, finetune, export)
